"""The calibration frames stored in a recipe, so that an update can train on them again and refit the thresholds."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from simref.calibration.data.dataset import MAX_PIXEL_VALUES, CalibrationDataset
from simref.calibration.data.samples import CalibrationSample, Point
from simref.core.errors import RecipeError
from simref.recipe.manifest import FRAMES_FILE, Recipe, compute_sha256


class _SampleRecord(msgspec.Struct):
    name: str
    origin: Point
    held_out: bool
    nuisances: tuple[Point, ...]


def save_frames(directory: Path, dataset: CalibrationDataset) -> None:
    arrays, records = {}, []
    for index, sample in enumerate(dataset.samples):
        records.append(_SampleRecord(sample.name, sample.origin, index < len(dataset.held_out), sample.nuisances))
        integer_pixels = (sample.pixels * 65535).round().astype(np.uint16)
        arrays[f"{index}.pixels"] = (
            integer_pixels if (integer_pixels % 257).any() else (integer_pixels // 257).astype(np.uint8)
        )
        if sample.mask is not None:
            arrays[f"{index}.mask"] = np.ascontiguousarray(sample.mask)
        if sample.ignore_mask is not None:
            arrays[f"{index}.ignore"] = sample.ignore_mask
        if sample.captured_reference is not None:
            arrays[f"{index}.captured"] = sample.captured_reference.astype(np.float16, order="C")
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    (directory / FRAMES_FILE).write_bytes(save(contiguous, {"sheets": msgspec.json.encode(records).decode()}))


def load_frames(recipe: Recipe) -> CalibrationDataset:
    path, manifest = recipe.path / FRAMES_FILE, recipe.manifest
    if not path.is_file() or compute_sha256(path) != manifest.files.get(FRAMES_FILE):
        raise RecipeError(
            f'recipe "{recipe.name}" cannot be updated: {FRAMES_FILE} is missing or damaged; copy it again'
        )
    samples_by_held_out: dict[bool, list[CalibrationSample]] = {False: [], True: []}
    with safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        records = msgspec.json.decode(file.metadata()["sheets"], type=list[_SampleRecord])
    for index, record in enumerate(records):
        integer_pixels, captured_reference = arrays[f"{index}.pixels"], arrays.get(f"{index}.captured")
        sample = CalibrationSample(
            record.name,
            integer_pixels / np.float32(np.iinfo(integer_pixels.dtype).max),
            record.origin,
            mask=arrays.get(f"{index}.mask"),
            captured_reference=None if captured_reference is None else captured_reference.astype(np.float32),
            nuisances=record.nuisances,
            ignore_mask=arrays.get(f"{index}.ignore"),
        )
        samples_by_held_out[record.held_out].append(sample)
    frames_given, frames_read, area_px = (
        manifest.calibration[key] for key in ("frames_given", "frames_read", "frame_area_px")
    )
    overlapping_count = manifest.calibration.get("frames_overlapping", 0)
    return CalibrationDataset(
        samples_by_held_out[False],
        samples_by_held_out[True],
        frames_given,
        frames_read,
        area_px,
        manifest.levels.bits,
        manifest.pixel_size_nm,
        overlapping_count,
        frame_digests=tuple(manifest.calibration.get("frame_digests", ())),
    )


def merge_datasets(old_dataset: CalibrationDataset, new_dataset: CalibrationDataset) -> CalibrationDataset:
    """Add the new training samples to `old_dataset`.

    Above 2 × `MAX_PIXEL_VALUES`, old training samples are evicted, oldest first, starting with those that have no
    marked points.
    """
    train = old_dataset.train + new_dataset.train
    excess_values = sum(sample.pixels.size for sample in old_dataset.held_out + train) - 2 * MAX_PIXEL_VALUES
    for sample in sorted(old_dataset.train, key=lambda sample: bool(sample.list_marked_points())):
        if excess_values > 0:
            train.remove(sample)
            excess_values -= sample.pixels.size
    frames_given = old_dataset.frames_given + new_dataset.frames_given
    frames_read = old_dataset.frames_read + new_dataset.frames_read
    return replace(
        old_dataset,
        train=train,
        frames_given=frames_given,
        frames_read=frames_read,
        frame_digests=old_dataset.frame_digests + new_dataset.frame_digests,
        crop_previews=new_dataset.crop_previews,
    )
