"""Recognises the frames that a recipe was calibrated on, since they would make its metrics optimistic."""

import logging
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from simref.core.care_areas import box_to_slices
from simref.core.frame import Box, compute_pixel_digest
from simref.recipe.manifest import FRAMES_FILE, Recipe, compute_sha256

log = logging.getLogger(__name__)

_DTYPES = {"U8": "u1", "U16": "<u2"}


class CalibrationFrameIndex:
    """Identifies frames by their pixels, whatever their file name or lossless format.

    The manifest lists a digest for each frame. If it lacks some, as in a recipe of simref 0.1 or an update of one,
    frames are also compared with the crops that the recipe stores for `update`.
    """

    def __init__(self, recipe: Recipe) -> None:
        calibration, path = recipe.manifest.calibration, recipe.path / FRAMES_FILE
        digests = calibration.get("frame_digests", [])
        self._digests = frozenset(digests)
        self._stored_frames: list[dict[Box, str]] = []
        if len(digests) >= calibration.get("frames_read", 1):
            return
        if path.is_file() and compute_sha256(path) == recipe.manifest.files.get(FRAMES_FILE):
            self._stored_frames = _read_crop_digests(path)
        else:
            log.warning(
                'recipe "%s" has no intact %s, so its calibration frames cannot be recognised', recipe.name, FRAMES_FILE
            )

    def contains_frame(self, pixels: np.ndarray) -> bool:
        if compute_pixel_digest(pixels) in self._digests:
            return True
        digests: dict[Box, str] = {}

        def get_digest(box: Box) -> str:
            if box not in digests:
                digests[box] = _compute_gradient_digest(pixels[box_to_slices(box)])
            return digests[box]

        return any(all(get_digest(box) == digest for box, digest in crops.items()) for crops in self._stored_frames)


def _read_crop_digests(path: Path) -> list[dict[Box, str]]:
    """Return the digest of each crop of each stored frame. The safetensors library is not on an inspection host."""
    data = np.memmap(path, np.uint8, "r")
    data_offset = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = msgspec.json.decode(data[8:data_offset].tobytes())
    crops_by_name: dict[str, dict[Box, str]] = defaultdict(dict)
    for index, record in enumerate(msgspec.json.decode(header["__metadata__"]["sheets"])):
        tensor = header[f"{index}.pixels"]
        pixels = np.ndarray(tensor["shape"], _DTYPES[tensor["dtype"]], data, data_offset + tensor["data_offsets"][0])
        if np.ptp(pixels):  # a blank crop identifies no frame
            x, y = record["origin"]
            crops_by_name[record["name"]][x, y, pixels.shape[1], pixels.shape[0]] = _compute_gradient_digest(pixels)
    return list(crops_by_name.values())


def _compute_gradient_digest(pixels: np.ndarray) -> str:
    """Return a digest that a change of bit depth preserves, since stored crops are scaled to the full range."""
    plane = np.atleast_3d(pixels)[..., 0]
    return compute_pixel_digest(np.dstack([plane[1:, 1:] > plane[1:, :-1], plane[1:, 1:] > plane[:-1, 1:]]))
