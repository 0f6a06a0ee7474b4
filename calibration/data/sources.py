"""Lists the input frames of a calibration, pairs them with masks and references, and reads them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simref.core.errors import FrameError, SimrefError
from simref.core.frame import Frame
from simref.evaluation.dataset import pair_labels
from simref.io.discovery import AnyPath, exclude_directory, find_images, pair_files
from simref.io.image_files import count_pages, format_frame_id, read_frame, read_mask, read_reference

log = logging.getLogger(__name__)

Source = str | Path | np.ndarray | Frame


@dataclass(frozen=True, slots=True, eq=False)
class FrameEntry:
    """A frame that has not been read yet."""

    name: str
    source: Path | np.ndarray | Frame
    page: int = 0
    mask: Path | None = None
    reference: Path | None = None

    @property
    def has_reference(self) -> bool:
        return self.reference is not None or (isinstance(self.source, Frame) and self.source.reference is not None)

    def read_frame_and_mask(self) -> tuple[Frame, np.ndarray | None]:
        """Return the frame with its captured reference, and its mask. Raises FrameError."""
        source = read_frame(self.source, self.page) if isinstance(self.source, Path) else self.source
        frame = source if isinstance(source, Frame) else Frame(source)
        if self.reference:
            frame = replace(frame, reference=read_reference(self.reference, self.page))
        mask = read_mask(self.mask) if self.mask else None
        if mask is not None and mask.shape != frame.pixels.shape[:2]:
            raise FrameError(f"it has shape {frame.pixels.shape[:2]}, but its mask {self.mask} has {mask.shape}")
        return frame, mask


def list_entries(
    clean: Sequence[Source], labels: AnyPath | None = None, references: AnyPath | None = None
) -> list[FrameEntry]:
    """List the clean and the labelled frames. Either every entry has a captured reference, or none has."""
    clean = [clean] if isinstance(clean, str | Path) else clean
    labels, references = (None if directory is None else Path(directory) for directory in (labels, references))
    entries = [
        FrameEntry(f"frame {index}", source)
        for index, source in enumerate(clean)
        if isinstance(source, np.ndarray | Frame)
    ]
    labelled_entries = _list_labelled_entries(labels, references) if labels else []
    if paths := [Path(source) for source in clean if isinstance(source, str | Path)]:
        # A clean directory may contain the `labels` and `references` directories, whose files are not clean frames.
        files = exclude_directory(find_images(paths), references, paths)
        for name in ("images", "masks"):
            files = exclude_directory(files, labels and labels / name)
        reference_paths = pair_files(files, paths, references) if references else {}
        for file in files:
            pages = range(count_pages(file))
            entries += [
                FrameEntry(format_frame_id(file, page), file, page, reference=reference_paths.get(file))
                for page in pages
            ]
    entries += labelled_entries
    if not entries:
        raise SimrefError("calibration needs at least one clean frame")

    paired_entries = [entry for entry in entries if entry.has_reference]
    if references and not paired_entries:
        raise SimrefError(
            f"{references} has no captured reference for any frame, such as {entries[0].name}; "
            "give each its frame's relative path, or a stem that only those two files share"
        )
    if paired_entries and (unpaired_names := [entry.name for entry in entries if not entry.has_reference]):
        log.warning(
            "%d frames, such as %s, have no captured reference and are skipped", len(unpaired_names), unpaired_names[0]
        )
    return paired_entries or entries


def _list_labelled_entries(labels: Path, references: Path | None) -> list[FrameEntry]:
    return [
        FrameEntry(task.frame_id, task.path, mask=mask_path, reference=task.reference)
        for task, mask_path in pair_labels(labels, references)
    ]
