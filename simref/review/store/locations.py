"""Where review databases are kept by default, and which of them belong to a source."""

import hashlib
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import platformdirs

from simref.core.errors import SimrefError
from simref.review.store.database import open_read_only
from simref.review.store.schema import FILE_NAME


def get_default_database(sources: Sequence[Path]) -> Path:
    """Return a database that one of `sources` already has, so that adding or removing a source keeps the judgements."""
    return next(iter(_find_user_databases(sources)), _name_user_database(sources[0]))


def find_databases(state_directories: Sequence[Path]) -> list[Path]:
    """Return the existing databases of this user, and of simref-review.service, for `state_directories`."""
    # The units keep a daemon's state in %S/simref/INSTANCE, and the review database in %S/simref-review.
    parents = (directory.resolve().parent for directory in state_directories)
    service_directories = dict.fromkeys(
        parent.with_name("simref-review") for parent in parents if parent.name == "simref"
    )
    return [*_find_user_databases(state_directories), *filter(_may_have_database, service_directories)]


def _name_user_database(source: Path) -> Path:
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:12]
    return platformdirs.user_data_path("simref") / "review" / name


def _find_user_databases(sources: Sequence[Path]) -> list[Path]:
    """A database is named after its first source, and records the paths of the others."""
    named = [_name_user_database(source) for source in sources]
    paths = {os.fsencode(source.resolve()) for source in sources}
    others = (directory for directory in sorted(named[0].parent.glob("*")) if paths & _read_source_paths(directory))
    return list(dict.fromkeys([*filter(_may_have_database, named), *others]))


def _may_have_database(directory: Path) -> bool:
    """A directory that this user cannot search counts, so that its judgements are not omitted silently."""
    return (directory / FILE_NAME).exists() or (directory.is_dir() and not os.access(directory, os.X_OK))


def _read_source_paths(directory: Path) -> set[bytes]:
    try:
        with closing(open_read_only(directory)) as connection:
            return {path for (path,) in connection.execute("SELECT path FROM sources")}
    except SimrefError, sqlite3.Error:  # a damaged database of another source must not stop this command
        return set()
