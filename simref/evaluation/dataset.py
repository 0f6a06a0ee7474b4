"""A labelled test set: the MVTec AD layout, or a labels directory with images/ and masks/."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simref.core.errors import FrameError, SimrefError
from simref.core.frame import Frame
from simref.io.discovery import IMAGE_SUFFIXES, find_images, find_link_error, pair_files
from simref.io.image_files import MAX_MASK_FRACTION, count_pages, format_frame_id, read_mask
from simref.offline.tasks import FileTask, InspectionSettings, read_task_frame

log = logging.getLogger(__name__)

CLEAN_DIRECTORY = "good"
MASK_SUFFIX = "_mask"
UNNAMED_KIND = "defect"  # of a defective frame in a labels directory


@dataclass(frozen=True, slots=True)
class LabelledFrame:
    """One test frame and its ground truth."""

    task: FileTask
    kind: str  # the name of its directory under test/
    defective: bool
    mask_path: Path | None

    def read_truth_mask(self) -> np.ndarray | None:
        if self.mask_path is None:
            return None
        truth_mask = read_mask(self.mask_path)
        if (marked_fraction := truth_mask.mean()) > MAX_MASK_FRACTION:
            log.warning("mask %s marks %.1f%% of its frame, and may be inverted", self.mask_path, 100 * marked_fraction)
        return truth_mask

    def read_frame(self, settings: InspectionSettings, truth_mask: np.ndarray | None) -> Frame:
        """Raises FrameError if the file is not one readable frame, and SimrefError if it does not fit `truth_mask`."""
        if count_pages(self.task.path) > 1:
            raise FrameError("the file has several pages, but a label is for one frame; save each page as a file")
        frame = read_task_frame(self.task, settings)
        if truth_mask is not None and truth_mask.shape != (shape := frame.pixels.shape[:2]):
            raise SimrefError(f"mask {self.mask_path} has shape {truth_mask.shape}, but its frame has {shape}")
        return frame


def find_labelled_frames(dataset: Path, references: Path | None) -> list[LabelledFrame]:
    if (dataset / "test").is_dir():
        return _find_mvtec_frames(dataset, references)
    if not (dataset / "images").is_dir():
        raise SimrefError(
            f"dataset {dataset} has no test/ subdirectory and no images/; "
            "pass the parent of test/ and ground_truth/, or of images/ and masks/"
        )
    return [
        LabelledFrame(task, UNNAMED_KIND, True, mask_path)
        if read_mask(mask_path).any()
        else LabelledFrame(task, CLEAN_DIRECTORY, False, mask_path)
        for task, mask_path in pair_labels(dataset, references)
    ]


def pair_labels(labels: Path, references: Path | None) -> list[tuple[FileTask, Path]]:
    """Return each frame in the images/ of a labels directory, with the path of its mask."""
    image_directory, mask_directory = labels / "images", labels / "masks"
    if not (image_directory.is_dir() and mask_directory.is_dir()):
        raise SimrefError(f"{labels} needs the subdirectories images and masks, with a mask of the same name per image")
    files = find_images(image_directory)
    mask_paths = pair_files(files, image_directory, mask_directory)
    reference_paths = pair_files(files, image_directory, references) if references else {}
    for file in files:
        if file not in mask_paths:
            raise SimrefError(
                f"{mask_directory} has no mask for {file}; add one of the same name, all black if it is clean"
            )
        if count_pages(file) > 1:
            raise SimrefError(f"{file} is a stack, but a mask is for one frame; save each page as a file")
    return [
        (FileTask(format_frame_id(file), file, 0, reference_paths.get(file), overview=False), mask_paths[file])
        for file in files
    ]


def _find_mvtec_frames(dataset: Path, references: Path | None) -> list[LabelledFrame]:
    """List the frames in test/KIND/, with their masks in ground_truth/KIND/.

    A mask has the same stem as its frame, with or without the suffix `_mask`.
    """
    test_directory, mask_directory = dataset / "test", dataset / "ground_truth"
    files = find_images(test_directory)
    reference_paths = pair_files(files, test_directory, references) if references else {}
    mask_files = find_images(mask_directory) if mask_directory.is_dir() else []
    for path in (*files, mask_directory, *mask_files):
        # Without the frames or masks of a directory, the metrics would describe another dataset.
        if path.suffix.lower() not in IMAGE_SUFFIXES and (link_error := find_link_error(path)):
            raise SimrefError(f"{path}: {link_error}")
    mask_paths = {_get_relative_stem(file, mask_directory): file for file in mask_files}

    labelled_frames = []
    for file in files:
        if file.parent == test_directory:
            raise SimrefError(
                f"{file} has no label; move it to test/{CLEAN_DIRECTORY}/, or to test/KIND/ for its defect"
            )
        name = _get_relative_stem(file, test_directory)
        kind = name.parts[0]
        defective = kind.casefold() != CLEAN_DIRECTORY
        mask_path = mask_paths.get(name.with_name(name.name + MASK_SUFFIX), mask_paths.get(name)) if defective else None
        task = FileTask(format_frame_id(file), file, 0, reference_paths.get(file), overview=False)
        labelled_frames.append(LabelledFrame(task, format_frame_id(kind), defective, mask_path))
    unmasked_ids = [frame.task.frame_id for frame in labelled_frames if frame.defective and frame.mask_path is None]
    if unmasked_ids:
        log.warning(
            "%d defective frames, such as %s, have no mask and count only in frame-level metrics",
            len(unmasked_ids),
            unmasked_ids[0],
        )
    return labelled_frames


def _get_relative_stem(file: Path, root: Path) -> Path:
    """Return the path of `file` relative to `root`, without its extension."""
    return file.relative_to(root).with_name(file.stem)
