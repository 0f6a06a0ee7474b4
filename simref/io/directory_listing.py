"""Lists a watched directory tree. Unlike `discovery`, it continues past errors, and is fast enough to repeat."""

import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from simref.io.discovery import DOCUMENT_SUFFIXES, IMAGE_SUFFIXES
from simref.io.sidecars import SIDECAR_SUFFIXES, list_sidecars

# Hidden names, and the temporary names under which programs write a file before they rename it.
DEFAULT_EXCLUDES = (".*", "~*", "*.tmp", "*.tmp.*", "*.part", "*.part.*", "*.partial", "*.partial.*")


@dataclass(slots=True)
class Listing:
    """Paths are strings, which are several times cheaper than `Path` objects."""

    images: set[str] = field(default_factory=set)
    markers: set[str] = field(default_factory=set)
    sidecars: set[str] = field(default_factory=set)  # files that may be one
    errors: dict[str, str] = field(default_factory=dict)  # by the path that could not be listed


class DirectoryLister:
    """`roots` are absolute. `excludes` and `marker` are wildcard patterns for a name, in any letter case."""

    def __init__(self, roots: Sequence[Path], excludes: Iterable[str] = (), marker: str | None = None) -> None:
        self._roots = roots
        self._exclude_regex = _compile_patterns([*DEFAULT_EXCLUDES, *excludes])
        self._marker_regex = _compile_patterns([marker]) if marker else None

    def is_marker(self, name: str) -> bool:
        return bool(self._marker_regex and self._marker_regex.match(name.lower()))

    def list_files(self) -> Listing:
        listing, directories = Listing(), list(map(str, self._roots))
        listed_trees = [Path(os.path.realpath(root)) for root in self._roots]
        while directories:
            directory = directories.pop()
            try:
                with os.scandir(directory) as entries:
                    for entry in entries:
                        if self._add_entry(listing, entry) and _claim_tree(entry, listed_trees):
                            directories.append(entry.path)
            except NotADirectoryError:
                listing.images.add(directory)  # a root that is a file
                listing.sidecars.update(map(str, list_sidecars(Path(directory))))
            except OSError as error:
                listing.errors[directory] = error.strerror or str(error)
        return listing

    def _add_entry(self, listing: Listing, entry: os.DirEntry[str]) -> bool:
        """Add `entry` to `listing` if it is a file of interest. Return whether it is a directory to list."""
        name = entry.name.lower()
        if self.is_marker(name):
            listing.markers.add(entry.path)
        elif not self._exclude_regex.match(name):
            try:
                if entry.is_dir():
                    return True
                is_file = entry.is_file()
            except OSError:  # a link that cannot be followed
                is_file = False
            if not is_file:
                if entry.is_symlink() and not name.endswith(DOCUMENT_SUFFIXES):
                    listing.errors[entry.path] = "the link's target cannot be reached"
            elif name.endswith(IMAGE_SUFFIXES):
                listing.images.add(entry.path)
            elif name.endswith(SIDECAR_SUFFIXES):
                listing.sidecars.add(entry.path)
        return False


def _compile_patterns(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(pattern.lower()) for pattern in patterns))


def _claim_tree(entry: os.DirEntry[str], listed_trees: list[Path]) -> bool:
    """Return False for a link into a tree that is listed anyway, or to a directory that contains the link."""
    if not entry.is_symlink():
        return True
    target, parent = Path(os.path.realpath(entry.path)), Path(os.path.realpath(Path(entry.path).parent))
    if parent.is_relative_to(target) or any(target.is_relative_to(tree) for tree in listed_trees):
        return False
    listed_trees.append(target)
    return True
