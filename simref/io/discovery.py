"""Finds image files, and pairs them with their masks or references."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from simref.core.errors import SimrefError

IMAGE_SUFFIXES = (".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp")
DOCUMENT_SUFFIXES = (".txt", ".hdr", ".csv", ".json", ".xml", ".log", ".md", ".html", ".pdf")

AnyPath = str | os.PathLike[str]


def find_images(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """Return the files in `paths` and the images under the directories in `paths`, sorted and deduplicated.

    A link that may be to an unmounted directory is listed as a file, so that reading it reports the error.
    """
    input_paths = _normalise_paths(paths)
    image_paths: list[Path] = []
    for path in input_paths:
        if not path.exists():
            raise SimrefError(f"{path} does not exist; specify an image file or a directory of images")
        image_paths += _walk_images(path, frozenset()) if path.is_dir() and not find_link_error(path) else [path]
    if not image_paths:
        raise SimrefError(
            f"no images in {', '.join(map(str, input_paths))}; their names must end in {', '.join(IMAGE_SUFFIXES)}"
        )
    # A symlink to a file counts as a separate frame, because its name may be what pairs it with a mask.
    unique_paths = {(path.parent.resolve(), path.name): path for path in sorted(image_paths, reverse=True)}
    return sorted(unique_paths.values())


def find_link_error(path: Path) -> str | None:
    """Return why `path` may hide frames, if it is a link to an unreachable target or to an empty mount point."""
    if not path.is_symlink():
        return None
    try:
        path.stat()
        if not path.is_dir() or any(path.iterdir()):
            return None
        problem = "is an empty directory"
    except OSError as error:
        problem = f"cannot be reached ({error.strerror})"
    target = os.fsencode(path.readlink()).decode(errors="backslashreplace")
    return f"it is a link to {target}, which {problem}; mount the target, or remove the link"


def exclude_directory(files: Sequence[Path], directory: Path | None, input_paths: Sequence[Path] = ()) -> list[Path]:
    """Return the `files` that are not under `directory`, or all of them if one of `input_paths` is under it."""
    if directory is None or any(path.resolve().is_relative_to(directory.resolve()) for path in input_paths):
        return list(files)
    is_excluded = {
        parent: parent.resolve().is_relative_to(directory.resolve()) for parent in {file.parent for file in files}
    }
    return [file for file in files if not is_excluded[file.parent]]


def pair_files(
    files: Iterable[Path], roots: AnyPath | Iterable[AnyPath], counterpart_directory: AnyPath
) -> dict[Path, Path]:
    """Map each of `files` to its counterpart in `counterpart_directory`. Files with none, or several, are omitted.

    Two files match if their paths relative to one of `roots` and to `counterpart_directory` are equal apart from the
    suffix, or else if they have a stem that is unique on both sides.
    """
    files = list(files)
    absolute_roots = [_make_absolute(root) for root in _normalise_paths(roots)]
    counterparts_by_path, counterparts_by_stem = defaultdict(list), defaultdict(list)
    for counterpart in find_images(counterpart_directory):
        counterparts_by_path[counterpart.relative_to(counterpart_directory).with_name(counterpart.stem)].append(
            counterpart
        )
        counterparts_by_stem[counterpart.stem].append(counterpart)

    stem_counts = Counter(file.stem for file in files)
    pairs = {}
    for file in files:
        path_without_suffix = _make_absolute(file).with_name(file.stem)
        matches = [
            counterparts_by_path.get(path_without_suffix.relative_to(root))
            for root in absolute_roots
            if root in path_without_suffix.parents
        ]
        candidates = next(filter(None, matches), counterparts_by_stem[file.stem] if stem_counts[file.stem] == 1 else [])
        if len(candidates) > 1:
            candidates = [candidate for candidate in candidates if candidate.name == file.name]
        if len(candidates) == 1:
            pairs[file] = candidates[0]
    return pairs


def _normalise_paths(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def _make_absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _walk_images(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (resolved_directory := directory.resolve()) in ancestors:  # a symlink cycle
        return
    try:
        entries = [entry for entry in directory.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise SimrefError(f"directory {directory} cannot be listed: {error.strerror}") from error
    for entry in entries:
        if find_link_error(entry):
            if entry.suffix.lower() not in DOCUMENT_SUFFIXES:
                yield entry
        elif entry.is_dir():
            yield from _walk_images(entry, ancestors | {resolved_directory})
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            yield entry
