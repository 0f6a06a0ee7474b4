"""Finds the image files that an inspector's KLARF names, and copies them beside the KLARF that is written from it."""

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from simref.core.errors import FrameError
from simref.io.decoders import MISSING_PAGE, list_pages, translate_decode_errors
from simref.io.image_files import format_frame_id
from simref.reporting.klarf_files import publish_file
from simref.reporting.klarf_format.image_lists import ImageReference
from simref.reporting.output_files import check_replaceable


class ImageLocation(NamedTuple):
    file: Path
    page: int  # as `read_frame` counts them, unless there is an error
    error: str = ""  # why the image must not or cannot be read


class _ImageFile(NamedTuple):
    path: Path
    pages_by_index: dict[int, int]  # a KLARF counts all of a TIFF's images, but `read_frame` skips thumbnails
    error: str = ""


class KlarfImages:
    """A KLARF comes from another system, so it may name only files under its own directory."""

    def __init__(self, klarf_path: Path, images: Iterable[ImageReference]) -> None:
        self._directory = klarf_path.parent
        self._resolved_directory = self._directory.resolve()
        self._files = {name: self._open_file(name) for name in dict.fromkeys(image.file_name for image in images)}

    def locate_image(self, image: ImageReference) -> ImageLocation:
        path, pages_by_index, error = self._files[image.file_name]
        if (index := image.page_number - 1) >= 0 and index in pages_by_index:
            return ImageLocation(path, pages_by_index[index])
        cause = "is truncated" if MISSING_PAGE in pages_by_index else "has no such page, or only a thumbnail there"
        error = error or f"the KLARF names page {image.page_number} of {format_frame_id(path)}, which {cause}"
        return ImageLocation(path, max(index, 0), error)

    def list_files(self) -> list[Path]:
        """Return the files that exist and may be read."""
        return list(dict.fromkeys(file.path for file in self._files.values() if not file.error))

    def plan_copies(self, output_directory: Path) -> dict[Path, Path]:
        """Return the source of each file that a KLARF in `output_directory` lacks. Refuse to replace another file."""
        copies = {}
        for name, (source, _, error) in self._files.items():
            destination = output_directory / _parse_file_name(name)
            if not (error or (destination.is_file() and filecmp.cmp(source, destination))):
                check_replaceable(destination, lambda _: False, "--klarf")
                copies[destination] = source
        return copies

    def _open_file(self, name: str) -> _ImageFile:
        path = self._directory / _parse_file_name(name)
        try:
            with translate_decode_errors(format_frame_id(path)):
                self._check_path(name, path)
                with path.open("rb") as stream:
                    return _ImageFile(path, {index: page for page, index in enumerate(list_pages(stream))})
        except FrameError as error:
            return _ImageFile(path, {}, str(error))

    def _check_path(self, name: str, path: Path) -> None:
        if not name:
            raise FrameError("the defect has images, but no TiffFileName before it names their file")
        windows_path = PureWindowsPath(name)
        if (
            windows_path.drive
            or ".." in windows_path.parts
            or not path.resolve().is_relative_to(self._resolved_directory)
        ):
            raise FrameError(
                "it is outside the KLARF's directory; move the image there, and name it by a relative path"
            )
        if path.exists() and not path.is_file():
            raise FrameError("it is not a regular file")


def copy_images(copies: dict[Path, Path]) -> None:
    for destination, source in copies.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=destination.parent, prefix=".simref-") as staging_directory:
            publish_file(shutil.copyfile(source, Path(staging_directory, "image")), destination)


def _parse_file_name(name: str) -> Path:
    return Path(name.replace("\\", "/"))  # most tools run Windows
