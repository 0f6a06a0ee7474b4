"""Draws the synthetic defects on which the embedding network of classification is pretrained.

They are generic morphologies, and no recipe's classes. Each comes with a reference and a mask that have the errors of
a real recipe's.
"""

from typing import NamedTuple

import cv2
import numpy as np

from simref.classification.patches import DefectView, FramePlanes

# The first three put one phase of a two-phase pattern into the other: right across it, from one edge, or inside it.
PATTERN_MORPHOLOGIES = ("spanning", "one-sided", "enclosed", "missing")
SURFACE_MORPHOLOGIES = ("blob", "scratch", "rough", "pit", "ring", "specks", "diffuse")
RELIEF_MORPHOLOGIES = ("rough", "pit")
MORPHOLOGIES = (*PATTERN_MORPHOLOGIES, *SURFACE_MORPHOLOGIES, "none")
MORPHOLOGY_WEIGHTS = np.array([5, 4, 2, 1, 3.5, 3.5, 1.6, 1.2, 0.6, 0.5, 0.5, 0.6])
CANVAS_SIDE_PX = 72
MIN_MASK_AREA_PX = 6
_ROWS, _COLUMNS = np.mgrid[:CANVAS_SIDE_PX, :CANVAS_SIDE_PX].astype(np.float32) - (CANVAS_SIDE_PX - 1) / 2


class SyntheticDefect(NamedTuple):
    view: DefectView
    morphology_index: int
    is_brighter: bool  # than the reference


def draw_defect(rng: np.random.Generator) -> SyntheticDefect:
    """Return a defect of a random morphology, on a random pattern."""
    index = int(rng.choice(len(MORPHOLOGIES), p=MORPHOLOGY_WEIGHTS / MORPHOLOGY_WEIGHTS.sum()))
    while (defect := _Scene(rng).try_draw_defect(index)) is None:
        pass
    return defect


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def _compute_coverage(distance: np.ndarray) -> np.ndarray:
    return np.clip(distance + 0.5, 0, 1)


class _Scene:
    """A canvas with random imaging conditions. Shapes are signed distance fields, positive inside, in (u, v)."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.4 else np.pi / 2 * rng.integers(4)
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        self._u, self._v = _COLUMNS * cos + _ROWS * sin + rng.random(), _ROWS * cos - _COLUMNS * sin + rng.random()
        self._polarity = self._sample_sign()
        self._edge_brightness = rng.uniform(0, 1) * (rng.random() < 0.6)
        self._edge_width_px, self._beam_sigma = rng.uniform(1.5, 4), self._sample_log(0.6, 1.8)
        self._noise_std = self._sample_log(0.025, 0.25)

    def try_draw_defect(self, morphology_index: int) -> SyntheticDefect | None:
        """Return None if the defect that was drawn is too small or too faint to be detected."""
        rng, morphology = self._rng, MORPHOLOGIES[morphology_index]
        is_binarised = morphology not in SURFACE_MORPHOLOGIES and rng.random() < 0.4
        if is_binarised:
            self._edge_brightness, self._beam_sigma = 0.0, 0.6
        roughness = self._sample_field(self._sample_log(3, 12)) * rng.uniform(0.1, 0.5 if is_binarised else 0.8)
        if morphology in PATTERN_MORPHOLOGIES:
            distance, shape = self._draw_pattern_defect(morphology)
            clean = self._render_pattern(distance + roughness)
            change = self._render_pattern(np.minimum(distance, -shape) + roughness) - clean
            change *= 1 if is_binarised or rng.random() < 0.35 else rng.uniform(0.2, 1)
            extent = _compute_coverage(np.minimum(distance, shape))
        else:
            clean = self._draw_background(roughness, is_binarised, 0.5 if morphology in RELIEF_MORPHOLOGIES else 0.22)
            change, extent = self._draw_surface_defect(morphology, clean)
        is_changed = extent > 0.5
        if is_changed.sum() < MIN_MASK_AREA_PX:
            return None
        if morphology != "none":
            self._noise_std = min(self._noise_std, float(np.abs(change[is_changed]).mean()) / rng.uniform(1.2, 3))
        frame = self._add_noise(clean + change)
        reference = self._simulate_reference(clean, change, extent, is_binarised)
        if is_binarised:
            frame = np.sign(clean + change + rng.uniform(0, 0.2) * np.tanh(self._sample_field(1))) / 2
            reference = np.tanh(reference * rng.uniform(4, 12)) / 2
        view = self._create_view(frame, reference, self._simulate_mask(extent))
        return view and SyntheticDefect(view, morphology_index, bool(change[is_changed].mean() > 0))

    def _sample_log(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self._rng.random())

    def _sample_sign(self) -> int:
        return 1 if self._rng.random() < 0.5 else -1

    def _sample_field(self, length_px: float) -> np.ndarray:
        """Return a random field of about unit variance, with a correlation length of `length_px`."""
        knots = self._rng.standard_normal((max(round(CANVAS_SIDE_PX / length_px), 2),) * 2, np.float32)
        return cv2.resize(knots, (CANVAS_SIDE_PX,) * 2, interpolation=cv2.INTER_CUBIC)

    def _draw_bar(
        self, length_px: float, width_px: float, angle: float, centre: tuple[float, float] = (0, 0), bend: float = 0
    ) -> np.ndarray:
        """Return a bent rectangle with rounded corners, whose length is along v if `angle` is 0."""
        u, v, cos, sin = self._u - centre[0], self._v - centre[1], float(np.cos(angle)), float(np.sin(angle))
        along = v * cos + u * sin
        across = u * cos - v * sin - bend * along**2
        radius = min(length_px, width_px) / 2 * min(self._rng.uniform(0.2, 1.8), 1)
        excess = np.abs(along) - (length_px / 2 - radius), np.abs(across) - (width_px / 2 - radius)
        return radius - cv2.magnitude(*(np.maximum(side, 0) for side in excess)) - np.minimum(np.maximum(*excess), 0)

    def _draw_blob(self, size_px: float, max_aspect_ratio: float = 1.8) -> np.ndarray:
        aspect_ratio = self._sample_log(1, max_aspect_ratio) ** 0.5
        angle = self._rng.uniform(0, np.pi)
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        radius = cv2.magnitude(
            (self._u * cos + self._v * sin) / aspect_ratio, (self._v * cos - self._u * sin) * aspect_ratio
        )
        return size_px / 2 - radius + self._sample_field(max(size_px / 2, 2)) * (size_px * self._rng.uniform(0, 0.1))

    def _draw_lines(self, width_px: float, offset_px: float = 0) -> np.ndarray:
        """Return parallel lines along u. One of `width_px` is centred on v = `offset_px`."""
        rng, v = self._rng, self._v - offset_px
        if rng.random() < 0.2:  # an arc or a corner
            v = v + (self._u**2 / self._sample_log(25, 150) if rng.random() < 0.6 else self._draw_corner())
        is_periodic, space_px = rng.random() < 0.6, width_px * self._sample_log(0.6, 1.6)
        edges = []
        for _ in range(2):
            steps = np.tile([space_px, width_px], 10) if is_periodic else 4 * 12 ** rng.random(20)
            edges.append(width_px / 2 + np.r_[0, np.cumsum(steps)])
        positions = np.r_[-edges[0][::-1], edges[1]]
        knots = np.sort(np.r_[positions, (positions[1:] + positions[:-1]) / 2])
        values = np.zeros(len(knots))
        values[1::2] = np.diff(positions) / 2 * (-1) ** np.arange(len(positions) - 1)
        distance = np.interp(v, knots, values).astype(np.float32)
        for _ in range(rng.choice([0, 0, 1, 2, 3])):  # pads, jogs and line ends, clear of the centre
            size_px, angle = rng.uniform(8, 30), rng.uniform(0, 2 * np.pi)
            radius_px = 0.6 * size_px + min(width_px / 2, 8) + rng.uniform(5, 16)
            centre = radius_px * float(np.cos(angle)), radius_px * float(np.sin(angle))
            shape = self._draw_bar(size_px, size_px * rng.uniform(0.5, 1), np.pi / 2 * rng.integers(2), centre)
            distance = np.maximum(distance, shape) if rng.random() < 0.5 else np.minimum(distance, -shape)
        return distance

    def _draw_corner(self) -> np.ndarray:
        return np.maximum(self._u - self._rng.uniform(0, 14), 0) * self._sample_sign()

    def _draw_discs(self, pitch_px: float, diameter_px: float, offset: tuple[float, float] = (0, 0)) -> np.ndarray:
        """Return a square lattice of discs, with one at `offset`."""
        u, v = ((axis - shift) / pitch_px for axis, shift in zip((self._u, self._v), offset, strict=True))
        return diameter_px / 2 - pitch_px * cv2.magnitude(u - np.rint(u), v - np.rint(v))

    def _draw_pattern_defect(self, morphology: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a pattern, and the shape that the defect removes from it."""
        rng = self._rng
        tilt, bend = rng.normal(0, 0.45) * (rng.random() < 0.6), rng.normal(0, 0.025) * (rng.random() < 0.4)
        tilt, outline = float(np.clip(tilt, -1.1, 1.1)), self._sample_field(4) * rng.uniform(0, 0.6)
        pitch_px = self._sample_log(14, 50)
        diameter_px = pitch_px * rng.uniform(0.35, 0.7)
        if morphology == "missing":
            shape = diameter_px / 2 + 0.15 * pitch_px - cv2.magnitude(self._u, self._v)
            if rng.random() < 0.3:  # a remnant stays
                shape = np.minimum(shape, cv2.magnitude(self._u, self._v) - diameter_px * rng.uniform(0.1, 0.3))
            return self._draw_discs(pitch_px, diameter_px), shape
        if morphology == "spanning":
            if rng.random() < 0.15:
                shape = self._draw_bar(pitch_px, max(diameter_px * rng.uniform(0.2, 1), 3), 0)
                return -self._draw_discs(pitch_px, diameter_px, (0, pitch_px / 2)), shape
            width_px = self._sample_log(3.5, 30)
            gap_px = self._sample_log(3, 36) if rng.random() < 0.5 else self._sample_log(2.5, 10)
            band = width_px / 2 + 3 - np.abs(self._v)
            shape = np.minimum(self._draw_bar(90, gap_px, tilt if gap_px < 14 else 0, bend=bend), band)
            return self._draw_lines(width_px), shape + outline
        if morphology == "one-sided":
            width_px = self._sample_log(5, 70)
            depth_px = min(width_px * rng.uniform(0.3, 0.85), width_px - 1.5, self._sample_log(5, 22))
            gap_px, edge = self._sample_log(3, 15), -depth_px / 2
            taper = (self._v - edge) * (rng.uniform(0, 0.3) * gap_px / depth_px * (rng.random() < 0.5))
            shape = self._draw_bar(2 * depth_px / float(np.cos(tilt)), gap_px, tilt, (0, edge), bend) - taper + outline
            shape = np.minimum(shape, np.minimum(self._v - edge + 3, edge + width_px - 1.5 - self._v))
            return self._draw_lines(width_px, edge + width_px / 2), shape
        length_px = self._sample_log(4, 28)
        shape = self._draw_bar(length_px, min(length_px, self._sample_log(3, 12)), rng.uniform(0, np.pi), bend=2 * bend)
        if rng.random() < 0.3:
            centre = rng.normal(0, length_px / 5), rng.normal(0, length_px / 5)
            shape = np.maximum(shape, self._draw_bar(0.7 * length_px, rng.uniform(3, 6), rng.uniform(0, np.pi), centre))
        half_height_px = float(np.abs(self._v[shape > -0.5]).max(initial=2))
        clearances_px = [half_height_px + self._sample_log(1.5, 60) for _ in range(2)]
        return self._draw_lines(sum(clearances_px), (clearances_px[0] - clearances_px[1]) / 2), shape + outline

    def _render_pattern(self, distance: np.ndarray) -> np.ndarray:
        edge_profile = np.square(np.maximum(1 - np.square(distance / self._edge_width_px), 0))
        signal = self._polarity * (_compute_coverage(distance) - 0.5) + self._edge_brightness * edge_profile
        return _blur(signal, self._beam_sigma)

    def _draw_background(self, roughness: np.ndarray, is_binarised: bool, bare_probability: float) -> np.ndarray:
        rng = self._rng
        if not is_binarised and rng.random() < bare_probability:
            return self._sample_field(self._sample_log(2, 20)) * self._sample_log(0.005, 0.25)
        if rng.random() < 0.85:
            width_px = self._sample_log(5, 30)
            return self._render_pattern(self._draw_lines(width_px, rng.uniform(-1.5, 1.5) * width_px) + roughness)
        pitch_px = self._sample_log(14, 50)
        offset = rng.uniform(0, pitch_px), rng.uniform(0, pitch_px)
        return self._render_pattern(self._draw_discs(pitch_px, pitch_px * rng.uniform(0.35, 0.7), offset))

    def _draw_surface_defect(self, morphology: str, clean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the defect's change to `clean`, and its coverage."""
        rng, size_px = self._rng, self._sample_log(4 if morphology in ("blob", "none") else 9, 38)
        contrast = self._sample_sign() * self._sample_log(0.2, 1.3)
        if morphology == "scratch":
            length_px = self._sample_log(11, 56)
            width_px, bend = min(self._sample_log(1.2, 4.5), length_px / 4), rng.normal(0, 0.35 / length_px)
            angle = rng.uniform(0, np.pi) if rng.random() < 0.8 else rng.normal(0, 0.15)
            shape = self._draw_bar(length_px, width_px, angle, bend=bend)
        else:
            size_px = min(size_px, 12) if morphology == "none" else size_px
            shape = self._draw_blob(size_px, 3 if morphology == "rough" else 1.8)
        extent = _compute_coverage(shape)
        if morphology == "none":
            return self._sample_field(3) * extent * 0.05, extent
        profile, relief = extent, np.zeros_like(extent)
        if morphology == "scratch" and rng.random() < 0.3:  # interrupted
            profile = extent * np.clip(0.7 + self._sample_field(rng.uniform(2, 5)) * 0.6, 0, 1.5)
        elif morphology == "pit":
            # One wall is in shadow and the opposite one is lit, and nothing falls outside the pit.
            contrast, position = -abs(contrast), self._v * (2 / size_px)
            profile = extent * (1 + self._sample_field(rng.uniform(2, 4)) * rng.uniform(0, 0.4))
            lit_wall = np.exp(-np.maximum(shape, 0) / rng.uniform(1, 1 + size_px / 6)) * np.clip(position, 0, 1) ** 2
            relief = extent * (position * rng.uniform(0, 0.8) + lit_wall * rng.uniform(1, 5))
        elif morphology == "ring":
            profile = _compute_coverage(rng.uniform(0.8, 2.5) - np.abs(shape)) - extent * rng.uniform(0, 0.8)
        elif morphology == "specks":
            profile = extent * np.clip(3 * (self._sample_field(rng.uniform(2, 4)) - 0.4), 0, 1)
        elif morphology == "diffuse":
            profile = _blur(extent, size_px / 4)
        elif morphology == "rough":
            rim = _compute_coverage(rng.uniform(1, 2.5) - np.abs(shape)) * rng.uniform(0, 1) * float(np.sign(contrast))
            profile = extent * (1 + self._sample_field(rng.uniform(2, 6)) * rng.uniform(0.25, 0.7)) + rim
            if rng.random() < 0.7:  # a shadow
                shadow = np.roll(extent, np.rint(rng.uniform(-0.35, 0.35, 2) * size_px).astype(int), (0, 1))
                relief = -_blur(shadow, 1 + size_px * rng.uniform(0, 0.25)) * (1 - extent) * rng.uniform(0.3, 1.2)
        change = contrast * profile + abs(contrast) * relief
        if rng.random() < {"rough": 0.7, "pit": 0.6, "ring": 0.5, "blob": 0.3, "scratch": 0.15}.get(
            morphology, 0
        ):  # opaque
            change += extent * (float(clean.mean()) + float(np.sign(contrast) * clean.std()) - clean)
        return _blur(change, self._beam_sigma * rng.uniform(0.6, 1)), np.maximum(extent, _compute_coverage(shape + 0.5))

    def _add_noise(self, signal: np.ndarray) -> np.ndarray:
        noise = self._sample_field(1 if self._rng.random() < 0.7 else self._rng.uniform(1, 3))
        return signal + self._noise_std * noise

    def _simulate_reference(
        self, clean: np.ndarray, change: np.ndarray, extent: np.ndarray, is_binarised: bool
    ) -> np.ndarray:
        """Return `clean` with a generator's errors: displaced edges, blur, a trace of the defect, and wrong regions."""
        rng, centre = self._rng, (CANVAS_SIDE_PX - 1) / 2
        displacement_px = rng.uniform(0, 0.9)
        maps = (axis + centre + displacement_px * self._sample_field(18) for axis in (_COLUMNS, _ROWS))
        reference = cv2.remap(clean, next(maps), next(maps), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        reference = _blur(reference, self._sample_log(0.4, 1.5)) + _blur(change, 2.5) * rng.uniform(0, 0.85) ** 2
        if rng.random() < (0.4 if is_binarised else 0.1):
            centre_uv = rng.normal(0, 9), rng.normal(0, 9)
            region = self._draw_bar(rng.uniform(8, 30), rng.uniform(8, 30), 0, centre_uv)
            weight = _blur(_compute_coverage(region), 2.5) * rng.uniform(0.5, 1)
            reference += weight * (0.5 * self._sample_sign() - reference)
        if rng.random() < 0.08:  # a captured reference has noise of its own
            reference = self._add_noise(reference)
        return reference + _blur(extent, 2) * rng.normal(0, 0.03)

    def _simulate_mask(self, extent: np.ndarray) -> np.ndarray:
        """Return `extent` as detection would outline it: dilated, irregular, and at half resolution."""
        rng = self._rng
        response = _blur(extent, self._sample_log(1, 3))
        response *= (1 + self._sample_field(7) * rng.uniform(0, 0.3)) / response.max()
        if rng.random() < 0.12:
            centre = rng.normal(0, 5), rng.normal(0, 5)
            response += _compute_coverage(self._draw_bar(rng.uniform(5, 22), rng.uniform(5, 14), 0, centre))
        coarse = cv2.resize(response, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) > rng.uniform(0.2, 0.6)
        return coarse.repeat(2, 0).repeat(2, 1) * np.uint8(255)

    def _create_view(self, frame: np.ndarray, reference: np.ndarray, mask: np.ndarray) -> DefectView | None:
        rng = self._rng
        window: tuple[slice, slice] = np.s_[:, :]
        if rng.random() < 0.15:  # the frame's border is near the defect
            start = CANVAS_SIDE_PX // 2 - int(rng.integers(0, 14))
            window = np.s_[start:, :] if rng.random() < 0.5 else np.s_[:, start:]
        x, y, width, height = cv2.boundingRect(mask[window])
        if width == 0:
            return None
        gain = rng.uniform(30, 75)
        pixels, reference = (
            np.clip(plane[window] * gain + 110, 0, 255).astype(np.uint8) for plane in (frame, reference)
        )
        return DefectView(
            FramePlanes(pixels[..., None], 1 / 255, reference[..., None]),
            (x, y, width, height),
            mask[window][y : y + height, x : x + width],
        )
