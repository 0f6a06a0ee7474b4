"""Converts the output of `inspect` or `export` into a label directory, for manual correction and then calibration."""

import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from simref.core.atomic_directory import create_atomic_directory
from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError, SimrefError
from simref.io.image_files import count_pages, read_mask
from simref.io.sidecars import list_sidecars
from simref.reporting.output_files import RESULTS_FILE_NAME
from simref.reporting.output_images import encode_frame_tiff
from simref.reporting.result_frames import FrameFile, ResultRecord, read_result_frame
from simref.reporting.thumbnails import encode_mask

log = logging.getLogger(__name__)

MAX_STEM_BYTES = 200  # with its prefix and suffix, a label's name must fit the usual limit of 255


class LabelCounts(NamedTuple):
    written_count: int
    skipped_count: int  # streamed frames with detections, whose pixels or mask are not in the export


def export_labels(results_directory: Path, output_directory: Path, include_clean: bool = False) -> LabelCounts:
    """Write `images/` and `masks/` for the frames that have defects or nuisances. A nuisance is not in the mask.

    With `include_clean`, the other clean frames are written too, with empty masks.
    """
    results_path = results_directory / RESULTS_FILE_NAME
    try:
        records = msgspec.json.Decoder(ResultRecord).decode_lines(results_path.read_bytes())
    except msgspec.DecodeError as error:
        raise SimrefError(f"{results_path} is not valid output of simref inspect or export: {error}") from error
    written_count = skipped_count = 0
    partly_inspected_lines = []
    with create_atomic_directory(output_directory) as staging_directory:
        for name in ("images", "masks"):
            (staging_directory / name).mkdir()
        for line_number, record in enumerate(records, 1):
            has_detections = record.verdict == "defective" or bool(record.nuisances)
            if not (has_detections or (include_clean and record.verdict == "clean")):
                continue
            if frame_file := _find_frame_file(results_directory, record):
                _write_label(staging_directory, line_number, record, frame_file, results_directory)
                written_count += 1
                if record.frame_care:
                    partly_inspected_lines.append(line_number)
            else:
                skipped_count += has_detections
        if skipped_count:
            problem = f"the export has no pixels for {skipped_count:,} streamed frame(s) with detections"
            if not written_count:
                raise SimrefError(
                    f"{problem}, so no label was written; the daemon did not keep them, or has pruned them"
                )
            log.warning("the labels are incomplete: %s", problem)
        if not written_count:
            verdicts = "defective or clean" if include_clean else "defective"
            raise SimrefError(f"{results_directory} has no {verdicts} frame to export as a label")
    if partly_inspected_lines:
        log.warning(
            "%d frame(s), such as %06d, were inspected only within their care areas, but a label covers the whole"
            " frame; paint any defect outside them, or delete those labels",
            len(partly_inspected_lines),
            partly_inspected_lines[0],
        )
    return LabelCounts(written_count, skipped_count)


def _find_frame_file(results_directory: Path, record: ResultRecord) -> FrameFile | None:
    """Return None for a streamed frame that has no stored pixels, unless the file that it was sent from exists."""
    if record.verdict == "defective" and not record.mask:
        return None  # an empty mask would teach that the frame is clean
    try:
        return read_result_frame(results_directory, record)
    except FrameError, OSError:
        if record.source is None or record.frame_image:
            raise
        return None


def _write_label(
    label_directory: Path, line_number: int, record: ResultRecord, frame_file: FrameFile, results_directory: Path
) -> None:
    path, frame, mask_area = frame_file.path, frame_file.frame, record.frame_image_area
    # The line number distinguishes files that have the same name in different directories. Labelling tools need UTF-8.
    name = "frame" if record.frame_image else os.fsencode(path.stem)[:MAX_STEM_BYTES].decode(errors="ignore")
    stem, shape = f"{line_number:06}-{name}", frame.pixels.shape[:2]
    if count_pages(path) == 1:
        # A sidecar has the pixel size and the position of the data bar, and is found by the image's name.
        for file in path, *list_sidecars(path):
            shutil.copyfile(file, label_directory / "images" / f"{stem}{file.name.removeprefix(path.stem)}")
    else:
        (label_directory / "images" / f"{stem}.tif").write_bytes(encode_frame_tiff(frame))
        if mask_area := frame.image_area:
            shape = mask_area[3], mask_area[2]
    if not record.mask:
        mask_png = encode_mask(np.zeros(shape, np.uint8))
    elif mask_area:
        mask_png = encode_mask(read_mask(results_directory / record.mask)[box_to_slices(mask_area)] * np.uint8(255))
    else:
        mask_png = (results_directory / record.mask).read_bytes()
    (label_directory / "masks" / f"{stem}.png").write_bytes(mask_png)
