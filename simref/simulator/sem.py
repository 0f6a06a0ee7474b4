"""Simulates SEM frames of three layers, with defects whose ground-truth masks are known.

It shares no code with the synthetic defects of training, so that it is an independent test of a recipe.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from simref.core.errors import SimrefError
from simref.simulator.layouts import Layout

DEFECT_KINDS = {
    "lines": ("bridge", "open", "particle", "scratch"),
    "contacts": ("missing", "bridge", "particle", "scratch"),
    "logic": ("bridge", "open", "particle", "scratch"),
}
LAYERS = tuple(DEFECT_KINDS)
MIN_DEFECT_PX, MAX_DEFECT_PX = 4.0, 40.0
CONTRAST_SIGMAS = (3.0, 10.0)  # the range of a defect's contrast, in standard deviations of the noise
MIN_DEFECT_AREA_PX = 10  # a disc whose diameter is MIN_DEFECT_PX, less its corner pixels
MAX_DEFECT_RADIUS_PX = 72  # no defect extends further from its sampled position

# The IDs of a frame's independent random streams. Those of further dies follow.
_LAYOUT_STREAM, _DIE_STREAM, _REFERENCE_DIE_STREAM, _DEFECT_STREAM = range(4)


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedFrame:
    """A simulated frame and its ground truth."""

    pixels: np.ndarray  # (h, w) uint8
    mask: np.ndarray  # (h, w) uint8; 255 where the defect changed the frame
    kind: str | None  # None for a clean frame


@dataclass(frozen=True, slots=True)
class Process:
    """The parameters that all frames of one simulator share. Lengths are in pixels, and the rest in grey levels."""

    pitch: float
    width: float
    vertical: bool
    inside_level: float
    outside_level: float
    edge_brightness: float  # edges emit more secondary electrons than flat surfaces do
    noise_std: float  # at a signal midway between `inside_level` and `outside_level`
    roughness_std: float  # of an edge's position
    correlation_length: float  # the distance along an edge over which that position changes
    beam_sigma: float  # standard deviation of the beam's Gaussian profile

    @classmethod
    def create_typical(cls, layer: str) -> Process:
        pitch = {"lines": 26.4, "contacts": 33.3, "logic": 24.6}[layer]
        inside_level, outside_level = (60, 135) if layer == "contacts" else (135, 60)
        return cls(pitch, 0.48 * pitch, layer == "lines", inside_level, outside_level, 55, 7, 0.5, 7, 0.9)

    @classmethod
    def sample_random(cls, layer: str, inverted: bool, rng: np.random.Generator) -> Process:
        typical = cls.create_typical(layer)
        pitch = typical.pitch * rng.uniform(0.75, 1.5)
        dark_level, contrast = rng.uniform(45, 80), rng.uniform(50, 85)
        bright_inside = (typical.inside_level > typical.outside_level) != inverted
        return cls(
            pitch=pitch,
            width=pitch * rng.uniform(0.4, 0.56),
            vertical=bool(rng.integers(2)),
            inside_level=dark_level + contrast * bright_inside,
            outside_level=dark_level + contrast * (not bright_inside),
            edge_brightness=rng.uniform(25, 70),
            noise_std=contrast / rng.uniform(7, 14),
            roughness_std=rng.uniform(0.3, 0.7),
            correlation_length=rng.uniform(5, 11),
            beam_sigma=rng.uniform(0.7, 1.2),
        )

    def render_signal(self, distance: np.ndarray, beam_sigma: float) -> np.ndarray:
        """Return the noiseless signal of the signed distance field `distance`, blurred by the beam."""
        coverage = np.clip(distance + 0.5, 0, 1)
        edge_profile = np.square(np.maximum(1 - np.square(distance / 2.8), 0))
        signal = (
            self.outside_level
            + (self.inside_level - self.outside_level) * coverage
            + self.edge_brightness * edge_profile * (0.7 + 0.6 * coverage)
        )
        return cv2.GaussianBlur(signal, (0, 0), beam_sigma)


@dataclass(frozen=True, slots=True, eq=False)
class _FieldOfView:
    """One die's surface in the field of view."""

    layout: Layout
    u: np.ndarray  # the layout coordinates of each pixel
    v: np.ndarray
    distance: np.ndarray
    beam_sigma: float


class Simulator:
    """One layer made by one process. Seed 0 is a typical process, and odd seeds have the opposite polarity."""

    def __init__(self, layer: str, seed: int = 0) -> None:
        if layer not in LAYERS:
            raise SimrefError(f'layer "{layer}" is unknown to the simulator; choose from {", ".join(LAYERS)}')
        self.layer, self.seed = layer, seed
        self._entropy = (LAYERS.index(layer), seed)
        rng = np.random.default_rng(self._entropy)
        self.process = Process.sample_random(layer, seed % 2 == 1, rng) if seed else Process.create_typical(layer)

    def generate_frame(
        self,
        index: int,
        shape: tuple[int, int] = (512, 512),
        defective: bool = False,
        *,
        kind: str | None = None,
        defect_count: int = 1,
        die: int = 0,
    ) -> SimulatedFrame:
        """Return the frame at site `index`. With `defective`, it is identical except for `defect_count` defects.

        `kind` selects their kind. Each `die` has its own roughness and noise, but the same layout and defects.
        """
        kinds = DEFECT_KINDS[self.layer]
        if kind not in (None, *kinds):
            raise SimrefError(f'kind "{kind}" does not occur on layer "{self.layer}"; choose from {", ".join(kinds)}')
        rng = self._create_rng(index, _DEFECT_STREAM + die if die else _DIE_STREAM)
        field = self._generate_field(index, shape, rng, offset=(0, 0))
        signal = self.process.render_signal(field.distance, field.beam_sigma)
        mask, added_kind = np.zeros(shape, np.uint8), None
        if defective:
            defect_rng = self._create_rng(index, _DEFECT_STREAM)
            for _ in range(defect_count):
                added_kind = self._add_defect(field, signal, mask, (kind,) * len(kinds) if kind else kinds, defect_rng)
        return SimulatedFrame(self._simulate_detector(signal, rng), mask, added_kind)

    def generate_reference(self, index: int, shape: tuple[int, int] = (512, 512)) -> np.ndarray:
        """Return site `index` of another die: independent roughness and noise, and up to 3 px of stage error."""
        rng = self._create_rng(index, _REFERENCE_DIE_STREAM)
        field = self._generate_field(index, shape, rng, offset=(rng.uniform(-3, 3), rng.uniform(-3, 3)))
        return self._simulate_detector(self.process.render_signal(field.distance, field.beam_sigma), rng)

    def _create_rng(self, index: int, stream_id: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=(index, stream_id)))

    def _generate_field(
        self, index: int, shape: tuple[int, int], rng: np.random.Generator, offset: tuple[float, float]
    ) -> _FieldOfView:
        process, layout_rng = self.process, self._create_rng(index, _LAYOUT_STREAM)
        margin = 2 * process.pitch + 0.01 * max(shape)  # covers the skew, and a defect's neighbouring nodes
        x0, y0 = (margin + layout_rng.uniform(0, process.pitch) + shift for shift in offset)
        grid_size = int((max(shape) + 2 * margin) / process.pitch) + 3
        layout = Layout.generate(self.layer, process.pitch, process.width, grid_size, layout_rng)

        rows, columns = np.arange(shape[0], dtype=np.float32)[:, None], np.arange(shape[1], dtype=np.float32)
        # Stage drift during the scan skews the frame, and each row has a horizontal timing jitter.
        jitter = 0.1 * rng.standard_normal(rows.shape, np.float32)
        x = columns + (x0 + rng.uniform(-0.003, 0.003) * rows + jitter)
        y = rows + (y0 + rng.uniform(-0.002, 0.002) * columns)
        u, v = (y, x) if process.vertical else (x, y)

        roughness = process.roughness_std * _sample_smooth_field(shape, process.correlation_length, rng)
        distance = layout.compute_signed_distance(u, v) + roughness
        # Dose and etch variation changes the line width.
        distance += 0.015 * process.width * (rng.uniform(-1.5, 1.5) + _sample_smooth_field(shape, 150, rng))
        return _FieldOfView(layout, u, v, distance, process.beam_sigma * rng.uniform(0.92, 1.1))

    def _add_defect(
        self,
        field: _FieldOfView,
        signal: np.ndarray,
        mask: np.ndarray,
        kinds: tuple[str, ...],
        rng: np.random.Generator,
    ) -> str:
        """Add one defect of one of `kinds` to `signal`, mark it in `mask` and return its kind."""
        size_px = float(np.exp(rng.uniform(np.log(MIN_DEFECT_PX), np.log(MAX_DEFECT_PX))))
        contrast = self.process.noise_std * rng.uniform(*CONTRAST_SIGMAS)
        # A small frame of sparse logic may have no valid position for a bridge, so the other kinds are fallbacks.
        for kind in np.repeat(rng.permutation(kinds), 100).tolist():
            y, x = (int(rng.integers(side)) for side in signal.shape)
            window = np.s_[
                max(y - MAX_DEFECT_RADIUS_PX, 0) : y + MAX_DEFECT_RADIUS_PX,
                max(x - MAX_DEFECT_RADIUS_PX, 0) : x + MAX_DEFECT_RADIUS_PX,
            ]
            position, u, v = (float(field.u[y, x]), float(field.v[y, x])), field.u[window], field.v[window]
            if kind in ("particle", "scratch"):
                sample_shape = _sample_particle if kind == "particle" else _sample_scratch
                defect_distance = sample_shape(u - position[0], v - position[1], size_px, rng)
                change = cv2.GaussianBlur(np.clip(defect_distance + 0.5, 0, 1), (0, 0), 0.7 * field.beam_sigma)
                darkens = rng.random() < 0.4 and signal[window].min() > 1.2 * contrast
                change *= (-contrast if darkens else contrast) / max(_measure_contrast(change), 0.1)
            else:
                distance = field.layout.add_pattern_defect(kind, size_px, position, u, v, field.distance[window])
                if distance is None:
                    continue
                clean_signal = self.process.render_signal(field.distance[window], field.beam_sigma)
                change = self.process.render_signal(distance, field.beam_sigma) - clean_signal
                border_change = max(np.abs(change[[0, -1]]).max(), np.abs(change[:, [0, -1]]).max())
                if self.layer == "logic" and border_change > self.process.noise_std:
                    continue  # an open that the frame's border truncates looks like a legal line end
                # A reduced contrast models a residue or a partial etch.
                change *= contrast / max(_measure_contrast(change), contrast)
            change = np.clip(signal[window] + change, 0, 255) - signal[window]
            measured_contrast = _measure_contrast(change)
            changed = np.abs(change) > measured_contrast / 2
            # After truncation by the border and clipping to 0–255, the defect must still meet both minimums.
            if measured_contrast >= CONTRAST_SIGMAS[0] * self.process.noise_std and changed.sum() >= MIN_DEFECT_AREA_PX:
                signal[window] += change
                mask[window][changed] = 255
                return kind
        raise SimrefError(f"no defect fits in a frame of shape {signal.shape}; increase shape")

    def _simulate_detector(self, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `signal` as uint8 pixels, with the detector's shot noise, gain and offset."""
        mid_level = (self.process.inside_level + self.process.outside_level) / 2
        # Charging varies the gain across the field of view.
        gain = rng.uniform(0.95, 1.05) + 0.012 * _sample_smooth_field(signal.shape, 250, rng)
        # With tens of electrons per pixel, shot noise is Gaussian, and its variance is proportional to the signal.
        shot_std = np.sqrt(signal * (self.process.noise_std**2 / mid_level))
        shot_noise = shot_std * rng.standard_normal(signal.shape, np.float32)
        return np.clip((signal + shot_noise) * gain + (rng.uniform(-4, 4) + 0.5), 0, 255).astype(np.uint8)


def _sample_smooth_field(shape: tuple[int, ...], length: float, rng: np.random.Generator) -> np.ndarray:
    """Return a smooth random field of about unit variance, with a correlation length of `length` pixels."""
    knots = rng.standard_normal([int(side / length) + 2 for side in shape], np.float32)
    return cv2.resize(knots, None, fx=length, fy=length, interpolation=cv2.INTER_CUBIC)[: shape[0], : shape[1]]


def _sample_particle(du: np.ndarray, dv: np.ndarray, size_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return the signed distance field of a lobed particle whose diameter is about `size_px`."""
    angle = np.arctan2(dv, du)
    lobes = sum(rng.uniform(0, 0.3 / order) * np.cos(order * angle + rng.uniform(0, 2 * np.pi)) for order in (2, 3, 5))
    return size_px / 2 * (1 + lobes) - np.hypot(du, dv)


def _sample_scratch(du: np.ndarray, dv: np.ndarray, size_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return the signed distance field of a thin, slightly curved scratch."""
    angle, length = rng.uniform(0, np.pi), 10 + 0.75 * size_px
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    along = du * cos + dv * sin
    across = dv * cos - du * sin - rng.uniform(-0.01, 0.01) * along**2
    return np.minimum(length / 2 - np.abs(along), rng.uniform(0.8, 1.6) - np.abs(across))


def _measure_contrast(change: np.ndarray) -> float:
    """Return the median of `abs(change)` over the pixels that reach half of its maximum."""
    magnitude = np.abs(change)
    return float(np.median(magnitude[magnitude >= magnitude.max() / 2]))
