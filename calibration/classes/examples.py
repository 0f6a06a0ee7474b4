"""The labelled defects that a recipe keeps, so that its classes can be refitted after its networks change."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from simref.classification.labels import ClassPoint
from simref.core.care_areas import box_to_slices
from simref.core.errors import FrameError, RecipeError, SimrefError
from simref.core.frame import Box, Frame, compute_pixel_digest
from simref.inspection.bit_depth import infer_full_scale, match_channels
from simref.inspection.registration import crop_reference
from simref.io.databar import find_image_area
from simref.io.discovery import pair_files
from simref.io.image_files import format_frame_id, read_frame, read_reference
from simref.recipe.manifest import CLASS_EXAMPLES_FILE, Recipe, compute_sha256

MAX_WHOLE_SIDE_PX = 768  # a longer side of a frame is cropped
CROP_GRID_PX, CROP_MARGIN_PX = 256, 128  # a crop is the grid cell that holds the point, plus this margin


class ClassExample(msgspec.Struct, frozen=True):
    crop_key: str
    frame_digest: str
    frame_name: str
    x: float  # in the frame
    y: float
    class_name: str
    line_number: int | None = None  # in the classes file; None once the example is stored


class CropMetadata(msgspec.Struct, frozen=True):
    origin: tuple[int, int]  # x and y of its first pixel, in the frame
    bits: int
    pixel_size_nm: float | None


class _Index(msgspec.Struct):
    examples: list[ClassExample]
    crops: dict[str, CropMetadata]


@dataclass(slots=True)
class ExampleSet:
    """Examples, oldest first, and the crops that contain them."""

    examples: list[ClassExample]
    crops: dict[str, CropMetadata]
    arrays: dict[str, np.ndarray]  # each crop's pixels by its key, and any captured reference by KEY.reference

    @classmethod
    def load(cls, recipe: Recipe) -> ExampleSet:
        if not recipe.manifest.classes:
            return cls([], {}, {})
        path = recipe.path / CLASS_EXAMPLES_FILE
        if not path.is_file() or compute_sha256(path) != recipe.manifest.files.get(CLASS_EXAMPLES_FILE):
            raise RecipeError(f'recipe "{recipe.path}" is damaged: {path.name} is missing or changed; copy it again')
        with np.load(path) as archive:
            arrays = dict(archive)
        index = msgspec.json.decode(arrays.pop("index").tobytes(), type=_Index)
        return cls(index.examples, index.crops, arrays)

    def save(self, path: Path) -> None:
        """Write the examples, and only the crops that they use."""
        examples = [msgspec.structs.replace(example, line_number=None) for example in self.examples]
        crops = {example.crop_key: self.crops[example.crop_key] for example in examples}
        arrays = {key: array for key, array in self.arrays.items() if key.removesuffix(".reference") in crops}
        arrays["index"] = np.frombuffer(msgspec.json.encode(_Index(examples, crops)), np.uint8)
        np.savez_compressed(path, allow_pickle=False, **arrays)

    def get_crop(self, crop_key: str) -> Frame:
        pixels, metadata = self.arrays[crop_key], self.crops[crop_key]
        area = (0, 0, pixels.shape[1], pixels.shape[0])
        reference = self.arrays.get(f"{crop_key}.reference")
        return Frame(pixels, metadata.bits, metadata.pixel_size_nm, area, reference=reference)

    def add_points(self, points: list[ClassPoint], recipe: Recipe, reference_paths: dict[Path, Path]) -> None:
        """Read the frames of `points`, and append an example for each. Raises SimrefError."""
        points_by_frame = defaultdict(list)
        for point in points:
            points_by_frame[point.path, point.page].append(point)
        for (path, page), frame_points in points_by_frame.items():
            try:
                frame = read_frame(path, page)
                reference = read_reference(reference_paths[path], page) if path in reference_paths else None
                self.examples += self._crop_points(frame, reference, frame_points, recipe)
            except FrameError as error:
                raise SimrefError(f"line {frame_points[0].line_number} of the classes file: {error}") from error

    def _crop_points(
        self, frame: Frame, reference: np.ndarray | None, points: list[ClassPoint], recipe: Recipe
    ) -> Iterator[ClassExample]:
        manifest, name = recipe.manifest, format_frame_id(points[0].path.name, points[0].page)
        area = left, top, width, height = find_image_area(frame, manifest.image_area)
        pixels = match_channels(frame.pixels[box_to_slices(area)], manifest.channels, recipe.name)
        bits, digest = infer_full_scale(pixels, frame.bits, manifest.levels).bit_length(), compute_pixel_digest(pixels)
        if reference is not None:
            reference = crop_reference(reference, frame.pixels.shape, area)
        for point in points:
            if not (-0.5 <= point.x - left < width and -0.5 <= point.y - top < height):
                raise SimrefError(
                    f"line {point.line_number} of the classes file: ({point.x:g}, {point.y:g}) is outside the image "
                    f"area {list(area)} of {name}; give x and y in pixels from its top left corner"
                )
            box = _select_crop(point.x - left, point.y - top, width, height)
            key, window = f"{digest}-{box[0]}-{box[1]}", box_to_slices(box)
            self.crops[key] = CropMetadata((left + box[0], top + box[1]), bits, frame.pixel_size_nm)
            self.arrays[key] = pixels[window].copy()
            if reference is not None:
                self.arrays[f"{key}.reference"] = reference[window].copy()
            yield ClassExample(key, digest, name, point.x, point.y, point.class_name, point.line_number)


def pair_references(points: list[ClassPoint], classes_csv: Path, references: Path | None) -> dict[Path, Path]:
    """Map the files of `points` to their captured references in the directory `references`."""
    files, roots = dict.fromkeys(point.path for point in points), [classes_csv.parent, classes_csv.parent / "images"]
    return pair_files(files, roots, references) if references else {}


def _select_crop(x: float, y: float, width: int, height: int) -> Box:
    def select_span(position: float, length: int) -> tuple[int, int]:
        if length <= MAX_WHOLE_SIDE_PX:
            return 0, length
        size = CROP_GRID_PX + 2 * CROP_MARGIN_PX
        return min(max(int(position) // CROP_GRID_PX * CROP_GRID_PX - CROP_MARGIN_PX, 0), length - size), size

    (left, crop_width), (top, crop_height) = select_span(x, width), select_span(y, height)
    return left, top, crop_width, crop_height
