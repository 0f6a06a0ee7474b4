"""The inspector: the single inference path from frames to results."""

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import cv2
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from simref.backends.selection import open_backend
from simref.classification.classifier import DefectClassifier
from simref.classification.patches import FramePlanes
from simref.core.care_areas import box_to_slices, build_care_mask, compute_bounding_box, downsample_mask
from simref.core.errors import DeviceError, FrameError, SimrefError
from simref.core.frame import MIN_SIDE_PX, WHOLE_FRAME, Box, CareAreas, Frame
from simref.core.result import DETECTORS, Result
from simref.inspection.bit_depth import infer_full_scale, match_channels
from simref.inspection.excluded_pixels import FrameInputs, select_quality_regions, suppress_excluded_responses
from simref.inspection.nuisances import NuisanceFilter
from simref.inspection.postprocessing import ClassifyFunction, Detections, find_defects
from simref.inspection.registration import register_reference
from simref.inspection.tiling import TiledFrame, run_tiled_inference, submit_tiled_inference
from simref.io.databar import detect_image_areas, find_declared_area, find_image_area
from simref.quality.checks import RECIPE_REMEDY, QualityResult
from simref.recipe.graph_spec import SCORE_STRIDE_PX
from simref.recipe.manifest import Recipe, TailModels
from simref.routing.router import PIXEL_SIZE_TOLERANCE

MIN_GROUP_SIZE = 16  # frames whose statistics are computed together, which shares the cost of each NumPy call
MAX_LISTING_RATE = 0.5  # the highest probability that a defective frame lists a false detection
# Detections are widespread if they cover this fraction of the cells, and touch this fraction of the squares of cells.
WIDESPREAD_CELL_FRACTION, WIDESPREAD_SQUARE_FRACTION = 0.5, 0.9
SQUARE_SIDE_CELLS = 4
MIN_SQUARE_COUNT = 9  # one ordinary defect can cover a smaller area


class _CroppedFrame(Struct, frozen=True, eq=False):
    """A frame's image area, converted to the recipe's channel count."""

    frame: Frame
    area: Box
    pixels: np.ndarray
    scale: float  # multiplier that maps `pixels` to 0..1
    pixel_size_nm: float | None


class _PreparedFrame(Struct, frozen=True, eq=False):
    """A frame that has passed validation and is ready for inference."""

    shape: tuple[int, ...]
    area: Box
    care_mask: np.ndarray | None
    care_area_px: int
    noise_factor: float  # by which the frame's noise raises every threshold
    thresholds: np.ndarray  # float32, in the channel order of `cells`
    tiled_frame: TiledFrame
    inputs: FrameInputs
    inspected: Box
    pixel_size_nm: float | None
    pixel_height_nm: float | None
    quality_metrics: dict[str, float]

    def get_planes(self) -> FramePlanes:
        """Return what classification reads. Call it only after inference has downloaded the reference."""
        assert self.tiled_frame.reference is not None
        return FramePlanes(*self.inputs[:2], self.tiled_frame.reference.transpose(1, 2, 0), self.area[:2])


@lru_cache(maxsize=64)
def _compute_thresholds(tails: TailModels, area_px: int, false_alarm_rate: float) -> np.ndarray:
    return np.array([tail.compute_threshold(area_px, false_alarm_rate) for tail in astuple(tails)], np.float32)


def _list_tiled_frames(prepared_frames: Sequence[_PreparedFrame | Result]) -> list[TiledFrame]:
    return [prepared.tiled_frame for prepared in prepared_frames if isinstance(prepared, _PreparedFrame)]


def _describe_widespread_detections(is_detected: np.ndarray, care_mask: np.ndarray | None) -> str | None:
    """Return a reason if the cells of `is_detected` cover the inspected area, as they do on another layer."""
    is_inspected = np.ones_like(is_detected) if care_mask is None else downsample_mask(care_mask, SCORE_STRIDE_PX)
    cell_fraction = np.count_nonzero(is_detected) / np.count_nonzero(is_inspected)
    if cell_fraction < WIDESPREAD_CELL_FRACTION:
        return None
    detected_count, square_count = (
        np.count_nonzero(downsample_mask(mask, SQUARE_SIDE_CELLS)) for mask in (is_detected, is_inspected)
    )
    if square_count < MIN_SQUARE_COUNT or detected_count < WIDESPREAD_SQUARE_FRACTION * square_count:
        return None
    return f"{cell_fraction:.0%} of the inspected area scores above the threshold; {RECIPE_REMEDY}"


class Inspector:
    """Inspects frames with one recipe. It is thread-safe."""

    def __init__(
        self,
        recipe_path: str | os.PathLike[str],
        backend: str = "auto",
        precision: str | None = None,
        false_alarm_rate: float | None = None,
        min_defect_px: int | None = None,
    ) -> None:
        """Verify the recipe, and validate the back end on its probes.

        `false_alarm_rate` and `min_defect_px` override the recipe's values.
        """
        if false_alarm_rate is not None and not 0 < false_alarm_rate < 1:
            raise SimrefError(f"false_alarm_rate is {false_alarm_rate}, but it must be between 0 and 1, exclusive")
        self.recipe = Recipe.load(recipe_path)
        self.backend = open_backend(self.recipe, backend, precision)
        self._classifier = DefectClassifier.load(self.recipe) if self.recipe.manifest.classes else None
        self.false_alarm_rate = false_alarm_rate or self.recipe.manifest.false_alarm_rate
        self.min_defect_px = self.recipe.manifest.min_defect_px if min_defect_px is None else min_defect_px
        recipe_identity = {"name": self.recipe.name, "sha256": self.recipe.sha256}
        settings = {"false_alarm_rate": self.false_alarm_rate, "min_defect_px": self.min_defect_px}
        self._make_result = Result(
            verdict="clean", recipe=recipe_identity, backend=self.backend.name, settings=settings
        ).copy_with

    def inspect(self, frame: np.ndarray | Frame, keep_reference: bool = False) -> Result:
        """Inspect one frame. Raises FrameError if it is malformed or incompatible with the recipe."""
        prepared = self._prepare_frame(frame, keep_reference)
        run_tiled_inference(_list_tiled_frames([prepared]), self.backend)
        return self._finish_frame(prepared)

    def inspect_batch(self, frames: Sequence[np.ndarray | Frame], keep_reference: bool = False) -> list[Result]:
        """Inspect `frames`. A frame for which `inspect` would raise FrameError gets an `error` result."""
        group_size, prepared_frames, futures = max(self.backend.batch_size, MIN_GROUP_SIZE), [], []
        for start in range(0, len(frames), group_size):
            group = self._prepare_frames(frames[start : start + group_size], keep_reference)
            prepared_frames += group
            if start + group_size < len(frames):  # the back end runs this group while the next one is prepared
                futures += submit_tiled_inference(_list_tiled_frames(group), self.backend)
            else:
                run_tiled_inference(_list_tiled_frames(group), self.backend)
        for future in futures:
            future.result()
        return [self._finish_frame(prepared) for prepared in prepared_frames]

    def inspect_with_maps(self, frame: np.ndarray | Frame) -> tuple[Result, dict[str, np.ndarray]]:
        """Return the result, and the score maps of each detector and of their fusion, at the frame's size.

        Scores are 1 at the threshold and 0 outside the inspected area. An uninspectable frame has no maps.
        """
        prepared = self._prepare_frame(frame, keep_reference=True)
        if isinstance(prepared, Result):
            return prepared, {}
        self._run_inference(prepared)
        assert prepared.tiled_frame.detail is not None
        planes = [
            *((cells, SCORE_STRIDE_PX) for cells in prepared.tiled_frame.cells[:-1]),
            (prepared.tiled_frame.detail[0], 2),
        ]
        maps = {}
        for name, (plane, stride), threshold in zip((*DETECTORS, "fused"), planes, prepared.thresholds, strict=True):
            scores = (plane / threshold).repeat(stride, 0).repeat(stride, 1)[: prepared.area[3], : prepared.area[2]]
            maps[name] = np.zeros(prepared.shape[:2], np.float32)
            maps[name][box_to_slices(prepared.area)] = (
                scores if prepared.care_mask is None else scores * prepared.care_mask
            )
        return self._build_result(prepared), maps

    def inspect_example(self, frame: Frame, classify: ClassifyFunction) -> FramePlanes:
        """Inspect a crop around labelled defects, pass its detections to `classify`, and return its planes.

        The quality limits and the recipe's care areas describe whole frames, so neither applies. Raises FrameError.
        """
        cropped = self._crop_frame(frame, find_image_area(frame, self.recipe.manifest.image_area))
        if isinstance(cropped, Result):
            raise FrameError(cropped.reason)
        [quality] = self.recipe.manifest.imaging.check_frames(
            [(cropped.pixels, cropped.scale)], [select_quality_regions(cropped.area, WHOLE_FRAME, WHOLE_FRAME)]
        )
        quality = QualityResult(quality.metrics, failure_reason=None)
        prepared = self._prepare_inference(cropped, quality, WHOLE_FRAME, keep_reference=True)
        assert isinstance(prepared, _PreparedFrame)
        self._run_inference(prepared)
        self._build_result(prepared, classify)
        return prepared.get_planes()

    def _prepare_frames(
        self, frames: Sequence[np.ndarray | Frame], keep_reference: bool
    ) -> list[_PreparedFrame | Result]:
        """Return a `_PreparedFrame` for each inspectable frame, and the final `Result` for each of the others."""
        located_frames = [self._catch_frame_error(self._validate_frame, frame) for frame in frames]
        detected_areas = iter(
            detect_image_areas([item[0].pixels for item in located_frames if isinstance(item, tuple) and not item[1]])
        )
        cropped_frames = [
            self._catch_frame_error(self._crop_frame, item[0], item[1] or next(detected_areas))
            if isinstance(item, tuple)
            else item
            for item in located_frames
        ]
        manifest = self.recipe.manifest
        valid_frames = [cropped for cropped in cropped_frames if isinstance(cropped, _CroppedFrame)]
        quality_results = iter(
            manifest.imaging.check_frames(
                [(cropped.pixels, cropped.scale) for cropped in valid_frames],
                [select_quality_regions(cropped.area, manifest.care, cropped.frame.care) for cropped in valid_frames],
            )
        )
        return [
            self._catch_frame_error(
                self._prepare_inference, cropped, next(quality_results), manifest.care, keep_reference
            )
            if isinstance(cropped, _CroppedFrame)
            else cropped
            for cropped in cropped_frames
        ]

    def _prepare_frame(self, frame: np.ndarray | Frame, keep_reference: bool) -> _PreparedFrame | Result:
        [prepared] = self._prepare_frames([frame], keep_reference)
        if isinstance(prepared, Result) and prepared.verdict == "error":
            raise FrameError(prepared.reason)
        return prepared

    def _catch_frame_error[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | Result:
        try:
            return function(*args, **kwargs)
        except FrameError as error:
            return self._make_result(verdict="error", reason=str(error))

    def _build_uninspectable_result(
        self, reason: str, pixel_size_nm: float | None, quality_metrics: dict[str, float] | None = None
    ) -> Result:
        return self._make_result(
            verdict="uninspectable", reason=reason, pixel_size_nm=pixel_size_nm, imaging=quality_metrics
        )

    def _validate_frame(self, frame: np.ndarray | Frame) -> tuple[Frame, Box | None]:
        """Return `frame` as a `Frame`, and its image area unless that must be detected."""
        frame = frame if isinstance(frame, Frame) else Frame(np.asarray(frame))
        return frame, find_declared_area(frame, self.recipe.manifest.image_area)

    def _crop_frame(self, frame: Frame, area: Box) -> _CroppedFrame | Result:
        manifest, recipe_name = self.recipe.manifest, self.recipe.name
        if manifest.reference == "captured" and frame.reference is None:
            raise FrameError(
                f'recipe "{recipe_name}" was calibrated with captured references, but this frame has none; '
                "pass --references, or use a recipe that was calibrated without captured references"
            )
        pixels = match_channels(frame.pixels[box_to_slices(area)], manifest.channels, recipe_name)
        pixel_size_nm = frame.pixel_size_nm or manifest.pixel_size_nm
        if min(area[2:]) < MIN_SIDE_PX:
            reason = f"the image area is {area[2]}×{area[3]} px, but each side must be at least {MIN_SIDE_PX} px"
            return self._build_uninspectable_result(reason, pixel_size_nm)
        if pixel_size_nm and not math.isclose(
            pixel_size_nm, manifest.pixel_size_nm or pixel_size_nm, rel_tol=PIXEL_SIZE_TOLERANCE
        ):
            reason = (
                f'pixel size is {pixel_size_nm:g} nm, but recipe "{recipe_name}" expects {manifest.pixel_size_nm:g} nm'
            )
            return self._build_uninspectable_result(reason, pixel_size_nm)
        return _CroppedFrame(
            frame, area, pixels, 1 / infer_full_scale(pixels, frame.bits, manifest.levels), pixel_size_nm
        )

    def _prepare_inference(
        self, cropped: _CroppedFrame, quality: QualityResult, recipe_care: CareAreas, keep_reference: bool
    ) -> _PreparedFrame | Result:
        frame, area, pixels, scale, pixel_size_nm = astuple(cropped)
        manifest, quality_metrics = self.recipe.manifest, quality.metrics
        if quality.failure_reason:
            return self._build_uninspectable_result(quality.failure_reason, pixel_size_nm, quality_metrics)
        care_mask = build_care_mask(area, recipe_care, frame.care)
        area_px = area[2] * area[3] if care_mask is None else np.count_nonzero(care_mask)
        if area_px == 0:
            return self._build_uninspectable_result(
                "the care areas exclude every pixel of this frame", pixel_size_nm, quality_metrics
            )
        compensation = manifest.noise_compensation
        noise_factor = compensation.compute_factor(quality_metrics["noise"]) if compensation else 1.0
        thresholds = _compute_thresholds(manifest.tails, int(area_px), self.false_alarm_rate) * noise_factor
        captured_reference = None
        if frame.reference is not None:
            captured_reference = register_reference(frame, area, pixels * np.float32(scale), manifest.levels)
        # Care-area boundaries can cross cells, so the score must be computed from the `detail` map.
        download_threshold = -np.inf if keep_reference or care_mask is not None else float(thresholds[-1])
        tiled_frame = TiledFrame(pixels, scale, download_threshold, captured_reference)
        inspected = area if care_mask is None else compute_bounding_box(care_mask, area)
        pixel_height_nm = frame.pixel_height_nm or (pixel_size_nm and pixel_size_nm * manifest.pixel_aspect_ratio)
        return _PreparedFrame(
            frame.pixels.shape,
            area,
            care_mask,
            int(area_px),
            noise_factor,
            thresholds,
            tiled_frame,
            (pixels, scale, captured_reference),
            inspected,
            pixel_size_nm,
            pixel_height_nm,
            quality_metrics,
        )

    def _run_inference(self, prepared: _PreparedFrame) -> None:
        run_tiled_inference([prepared.tiled_frame], self.backend)
        self._suppress_excluded_responses(prepared)

    def _suppress_excluded_responses(self, prepared: _PreparedFrame) -> None:
        if prepared.care_mask is not None:
            threshold = float(prepared.thresholds[-1])
            suppress_excluded_responses(
                prepared.tiled_frame, prepared.inputs, prepared.care_mask, threshold, self.backend
            )

    def _finish_frame(self, prepared: _PreparedFrame | Result) -> Result:
        """Return the result of a frame whose tiles have been run."""
        if isinstance(prepared, Result):
            return prepared
        self._suppress_excluded_responses(prepared)
        return self._build_result(prepared)

    def _build_result(self, prepared: _PreparedFrame, classify: ClassifyFunction | None = None) -> Result:
        cells, reference = prepared.tiled_frame.cells, prepared.tiled_frame.reference
        masked_cells = (
            cells if prepared.care_mask is None else cells * downsample_mask(prepared.care_mask, SCORE_STRIDE_PX)
        )
        *detector_scores, score = (masked_cells.max((1, 2)) / prepared.thresholds).tolist()
        if not math.isfinite(score + sum(detector_scores)):
            raise DeviceError(f"the {self.backend.name} back end returned non-finite scores; run simref selftest")
        detections = Detections((), None, score)
        reason = None
        if prepared.tiled_frame.detail is not None and (score > 1 or prepared.care_mask is not None):
            detected_cells = masked_cells[-1] > prepared.thresholds[-1]
            reason = _describe_widespread_detections(detected_cells, prepared.care_mask) if score > 1 else None
            extract = partial(self._extract_defects, prepared, prepared.tiled_frame.detail, detected_cells)
            if classify is None and self._classifier is not None:
                # Widespread detections indicate another layer, on which no example can justify a clean verdict.
                allow_nuisances = reason is None and self._classifier.has_nuisance_classes
                classify = partial(self._classifier.classify, prepared.get_planes(), allow_nuisances=allow_nuisances)
                if allow_nuisances:
                    nuisance_filter = NuisanceFilter(
                        prepared.tiled_frame, prepared.inputs, prepared.area[:2], prepared.care_mask, self.backend
                    )
                    extract = partial(nuisance_filter.extract_detections, extract)
            detections = extract(classify)
        if reference is not None:
            reference = reference.transpose(1, 2, 0)[box_to_slices(prepared.inspected, prepared.area[:2])]
            reference = reference[..., 0] if reference.shape[2] == 1 else reference
        return self._make_result(
            verdict="defective" if detections.defects else "clean",
            reason=reason if detections.defects else None,
            score=detections.score,
            detectors=dict(zip(DETECTORS, detector_scores, strict=True)),
            defects=detections.defects,
            nuisances=detections.nuisances,
            inspected=prepared.inspected,
            imaging=prepared.quality_metrics,
            pixel_size_nm=prepared.pixel_size_nm,
            pixel_height_nm=prepared.pixel_height_nm,
            mask=detections.mask,
            reference=reference,
        )

    def _extract_defects(
        self,
        prepared: _PreparedFrame,
        detail: np.ndarray,
        detected_cells: np.ndarray,
        classify: ClassifyFunction | None,
    ) -> Detections:
        # Benjamini and Hochberg's rule: among n detections, a rate n times as high keeps the expected fraction of false
        # ones at `false_alarm_rate`. So a frame with many defects lists its fainter ones too. The verdict is unchanged.
        detection_count = max(cv2.connectedComponents(detected_cells.view(np.uint8))[0] - 1, 1)
        listing_rate = max(min(detection_count * self.false_alarm_rate, MAX_LISTING_RATE), self.false_alarm_rate)
        listing_threshold = _compute_thresholds(self.recipe.manifest.tails, prepared.care_area_px, listing_rate)[-1]
        listing_threshold *= prepared.noise_factor
        fused = np.divide(detail[0], listing_threshold, out=detail[0])
        frame_threshold = float(prepared.thresholds[-1] / listing_threshold)
        if prepared.care_mask is not None:
            fused *= downsample_mask(prepared.care_mask, 2)
        if (peak := float(fused.max())) <= frame_threshold:
            return Detections((), None, peak / frame_threshold)
        return find_defects(
            fused,
            detail[1],
            prepared.area,
            prepared.shape,
            prepared.care_mask,
            self.min_defect_px,
            prepared.pixel_size_nm,
            prepared.pixel_height_nm,
            frame_threshold=frame_threshold,
            classify=classify,
        )
