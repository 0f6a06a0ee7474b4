"""Reads the context of image files from a CSV table with one row per file."""

import csv
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simref.core.context_keys import check_context_keys, find_aliases
from simref.core.errors import SimrefError
from simref.core.wafer_context import KEY_TYPES, NUMBER_KEYS, convert_context_value
from simref.io.csv_table import Row, parse_file_cell, read_table


@dataclass(frozen=True, slots=True)
class ContextTable:
    contexts_by_file: dict[Path, dict[int, dict[str, Any]]] = field(default_factory=dict)  # then by page
    unmatched_files: list[Path] = field(default_factory=list)  # named by a row, from the manifest's directory

    def get_context(self, file: Path, page: int) -> dict[str, Any]:
        """Return the context of `page` of `file`. If the file's only row is for page 0, it applies to every page."""
        contexts_by_page = self.contexts_by_file.get(file, {})
        return contexts_by_page.get(0 if contexts_by_page.keys() == {0} else page, {})

    def get_pages(self, file: Path) -> list[int]:
        """Return the pages of `file` that have a row, or page 0 if it has none."""
        return list(self.contexts_by_file.get(file, [0]))

    def find_absent_files(self, paths: Iterable[Path]) -> list[Path]:
        """Return the files that have a row and should be under `paths`, but do not exist."""
        directories = [path.resolve() for path in paths if path.is_dir()]
        return [
            file
            for file in self.unmatched_files
            # The file's own directory may be a broken link, so its ancestors are tested too.
            if not os.path.lexists(file)
            and any(parent.resolve() in directories for parent in _make_absolute(file).parents)
        ]


def read_context_table(path: Path, files: list[Path]) -> ContextTable:
    try:
        rows = read_table(path, NUMBER_KEYS, "file,lot,wafer", _resolve_column_names)
        table = _match_rows_to_files(rows, files, path.parent)
    except UnicodeDecodeError as error:
        raise SimrefError(f'manifest {path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    except (SimrefError, csv.Error) as error:
        raise SimrefError(f"manifest {path}: {error}") from error
    return table


def _resolve_column_names(titles: list[str], column_names: list[str], line_number: int) -> list[str]:
    """Return `column_names` with each alias renamed to its context key. Errors quote `titles`, as the user typed."""
    try:
        check_context_keys(
            [name if name in KEY_TYPES else title for name, title in zip(column_names, titles, strict=True)]
        )
    except SimrefError as error:
        raise SimrefError(f"line {line_number}: column {error}") from error
    keys_by_alias = find_aliases(tuple(column_names))
    return [keys_by_alias.get(name, name) for name in column_names]


def _match_rows_to_files(rows: list[Row], files: list[Path], base_directory: Path) -> ContextTable:
    """Match each row to one of `files`, by its path relative to `base_directory` or else by a unique path suffix."""
    files_by_path = {_make_absolute(file): file for file in files}
    files_by_path_suffix: dict[int, dict[tuple[str, ...], list[Path]]] = {}
    table = ContextTable()
    for line_number, row in rows:
        name, relative_path, page = parse_file_cell(row.pop("file"))
        depth = len(relative_path.parts)
        if depth not in files_by_path_suffix:
            files_by_path_suffix[depth] = defaultdict(list)
            for path, file in files_by_path.items():
                files_by_path_suffix[depth][path.parts[-depth:]].append(file)
        exact_match = files_by_path.get(_make_absolute(base_directory / relative_path))
        matches = [exact_match] if exact_match else files_by_path_suffix[depth][relative_path.parts]
        if len(matches) > 1:
            raise SimrefError(f"line {line_number}: {name} may be {matches[0]} or {matches[1]}; include its directory")
        try:
            context = {key: convert_context_value(key, value) for key, value in row.items()}
        except SimrefError as error:
            raise SimrefError(f"line {line_number}: {error}") from error
        file = matches[0] if matches else base_directory / relative_path
        if not matches and file not in table.contexts_by_file:
            table.unmatched_files.append(file)
        if table.contexts_by_file.setdefault(file, {}).setdefault(page, context) != context and matches:
            raise SimrefError(f"line {line_number} contradicts an earlier row for {name}; keep one of them")
    return table


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow a symlink to a different file name)
