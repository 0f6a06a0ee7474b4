"""Simulates a lot: wafers with one inspected site in each die, and with a repeater, a cluster and random defects."""

import math
from collections.abc import Iterator
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from simref.simulator.sem import SimulatedFrame, Simulator

PIXEL_SIZE_NM = 20.0
DIE_PITCH_UM = 32_000
DIES = tuple((x, y) for y, x in product(range(-4, 4), repeat=2) if math.hypot(x + 0.5, y + 0.5) <= 4)
LOT_SITE = 2_000_000  # the first site index, beyond those of any data set and of the class examples
RANDOM_DEFECT_COUNTS = (4, 1, 5)  # on the first wafers, and then the last of them on each further wafer
REPEATER_WAFER, REPEATER_DIE_STRIDE = 1, 5
CLUSTER_WAFER, CLUSTER_CENTRE, CLUSTER_RADIUS = 2, (1.5, 0.5), 1.6  # in dies
CLUSTER_DEFECT_COUNT = 3  # in each of its dies


class LotFrame(NamedTuple):
    frame_id: str
    context: dict[str, Any]
    frame: SimulatedFrame


def generate_lot(simulator: Simulator, shape: tuple[int, int] = (512, 512)) -> Iterator[LotFrame]:
    """Yield the frames of wafer after wafer, without end."""
    rng = np.random.default_rng(simulator.seed)
    for wafer in count(1):
        random_count = RANDOM_DEFECT_COUNTS[min(wafer, len(RANDOM_DEFECT_COUNTS)) - 1]
        defective_indices = rng.permutation(len(DIES))[:random_count]
        for die_index, die in enumerate(DIES):
            site = LOT_SITE + wafer * len(DIES) + die_index
            if wafer == REPEATER_WAFER and die_index % REPEATER_DIE_STRIDE == 0:
                frame = simulator.generate_frame(LOT_SITE, shape, defective=True, kind="bridge", die=die_index)
            elif wafer == CLUSTER_WAFER and math.dist(die, CLUSTER_CENTRE) <= CLUSTER_RADIUS:
                frame = simulator.generate_frame(
                    site, shape, defective=True, kind="particle", defect_count=CLUSTER_DEFECT_COUNT
                )
            else:
                frame = simulator.generate_frame(site, shape, defective=die_index in defective_indices)
            context = {
                "lot": "DEMO",
                "wafer": f"W{wafer:02}",
                "slot": wafer,
                "step": simulator.layer,
                "die_x": die[0],
                "die_y": die[1],
                "x_um": 12_000,
                "y_um": 18_000,
                "die_pitch_x_um": DIE_PITCH_UM,
                "die_pitch_y_um": DIE_PITCH_UM,
            }
            yield LotFrame(f"W{wafer:02}-{die_index + 1:02}", context, frame)
