"""The simulator's wafer layouts, and their patterning defects.

A shape is a signed distance field: the distance in pixels to its edge, positive inside. The union of two shapes is
their maximum, and adding a smooth random field roughens an edge. Layout coordinates are in pixels too: `u` runs along
the tracks and `v` across them, and grid nodes lie at multiples of the pitch.
"""

from dataclasses import dataclass

import numpy as np

# Design rules of the logic layer, in grid nodes. Opens and bridges violate them, so are detectable with no reference.
WIRE_LENGTH_NODES = (3, 10)
GAP_LENGTH_NODES = (1, 3)
JOG_PROBABILITY = 0.4  # that a wire's end continues into the next track, at full width


@dataclass(frozen=True, slots=True)
class Layout:
    """Wires of one width on a square grid. Lines are wires of unbounded length, and contacts of zero length."""

    pitch: float
    width: float
    nodes: np.ndarray  # (tracks, columns) bool: the node is part of a wire
    connected_along: np.ndarray  # the node is connected to the next node of its track
    connected_across: np.ndarray  # the node is connected to the same column of the next track

    @classmethod
    def generate(cls, layer: str, pitch: float, width: float, size: int, rng: np.random.Generator) -> Layout:
        """Generate a grid of `size` × `size` nodes."""
        all_nodes = np.ones((size, size), bool)
        if layer != "logic":
            return cls(pitch, width, all_nodes, all_nodes & (layer == "lines"), ~all_nodes)
        nodes = np.stack([_generate_track(size, rng) for _ in range(size)])
        connected_along = nodes & np.roll(nodes, -1, axis=1)
        wire_ends = connected_along ^ np.roll(connected_along, 1, axis=1)
        connected_across = wire_ends & np.roll(nodes, -1, axis=0) & (rng.random(nodes.shape) < JOG_PROBABILITY)
        return cls(pitch, width, nodes, connected_along, connected_across)

    def compute_signed_distance(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the signed distance in pixels from each (`u`, `v`) to the nearest wire edge, positive inside."""
        column, track = np.rint(u / self.pitch), np.rint(v / self.pitch)
        du, dv = u - column * self.pitch, v - track * self.pitch
        # Bits 0 to 3: the node is connected forwards or backwards, along or across its track. Bit 4: it is in a wire.
        flags = (
            self.connected_along,
            np.roll(self.connected_along, 1, 1),
            self.connected_across,
            np.roll(self.connected_across, 1, 0),
            self.nodes,
        )
        codes = np.packbits(np.stack(flags), axis=0, bitorder="little")[0]
        code = codes.take((track * len(codes) + column).astype(np.int32))
        on_track = (code & (1 + (du < 0).view(np.uint8))) > 0
        on_jog = (code & (4 + 4 * (dv < 0).view(np.uint8))) > 0
        du2, dv2 = du * du, dv * dv
        squared_distance = np.minimum(du2 * ~on_track + dv2, du2 + dv2 * ~on_jog) + (code < 16) * np.float32(
            self.pitch**2
        )
        return self.width / 2 - np.minimum(np.sqrt(squared_distance), self.pitch / 2)

    def add_pattern_defect(
        self,
        kind: str,
        size_px: float,
        position: tuple[float, float],
        u: np.ndarray,
        v: np.ndarray,
        distance: np.ndarray,
    ) -> np.ndarray | None:
        """Return `distance` with a defect of `kind` near `position`, or None if the layout there allows none.

        `kind` is "bridge", "open" or "missing" (a missing contact).
        """
        column, track = int(position[0] / self.pitch), int(position[1] / self.pitch)
        if not (self.nodes[track, column] and self.nodes[track, column + 1]):
            return None
        du, dv = u - column * self.pitch, v - track * self.pitch
        if kind == "missing":
            return np.minimum(distance, 4 * (np.hypot(du, dv) - self.pitch / 2) - self.pitch / 4)

        is_connected = self.connected_along[track, column]
        if is_connected:
            du = du - self.pitch / 2  # midway between two nodes, where no wire ends or turns
        if is_connected and not self.connected_along.all():
            size_px = min(size_px, self.pitch / 2 if kind == "open" else 0.6 * self.width)  # below any legal gap or jog
        if kind == "open":
            return np.minimum(distance, -_compute_box_distance(du, dv, size_px, self.pitch))
        if not (self.nodes[track + 1, column] and self.nodes[track + 1, column + 1]):
            return None
        if self.connected_across[track, column : column + 2].any():
            return None
        return np.maximum(
            distance,
            _compute_box_distance(
                du, dv - self.pitch / 2, size_px if is_connected else min(size_px, self.width), self.pitch
            ),
        )


def _generate_track(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return which of a track's `size` nodes are in a wire: alternating wires and gaps of legal lengths."""
    run_lengths = np.stack(
        [rng.integers(*WIRE_LENGTH_NODES, size, endpoint=True), rng.integers(*GAP_LENGTH_NODES, size, endpoint=True)], 1
    )
    in_wire = np.repeat(np.tile([True, False], size), run_lengths.ravel())
    return in_wire[rng.integers(size) :][:size]


def _compute_box_distance(du: np.ndarray, dv: np.ndarray, length: float, height: float) -> np.ndarray:
    """Return the signed distance field of a `length` × `height` rectangle centred on the origin."""
    return np.minimum(length / 2 - np.abs(du), height / 2 - np.abs(dv))
