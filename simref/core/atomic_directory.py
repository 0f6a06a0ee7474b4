"""Atomic creation of a directory and its contents."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from simref.core.errors import SimrefError


@contextmanager
def create_atomic_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a staging directory, and rename it to `output_directory` if the block raises no exception."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise SimrefError(
            f"{output_directory} exists already, and may contain a recipe in use or corrected labels; "
            "specify a new directory"
        )
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory.parent, prefix=".simref-") as temporary_directory:
        staging_directory = Path(temporary_directory, output_directory.name)
        staging_directory.mkdir()
        yield staging_directory
        staging_directory.rename(output_directory)
