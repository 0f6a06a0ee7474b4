from itertools import islice

import cv2

from simref.analysis.patterns import find_patterns
from simref.analysis.sites import Site
from simref.simulator.lot import DIE_PITCH_UM, DIES, PIXEL_SIZE_NM, generate_lot
from simref.simulator.sem import Simulator


def build_site(context, frame):
    pixel_size_um, centroids = PIXEL_SIZE_NM / 1000, cv2.connectedComponentsWithStats(frame.mask)[3][1:]
    origin = context["x_um"], context["y_um"]
    defects = [tuple(point) for point in (centroids * pixel_size_um + origin).tolist()]
    return Site((context["die_x"], context["die_y"]), origin, (len(frame.mask) * pixel_size_um,) * 2, defects)


def test_lot_has_a_wafer_with_a_repeater_and_one_with_a_cluster():
    lot = generate_lot(Simulator("lines"), (256, 256))
    wafers = [[build_site(*item[1:]) for item in islice(lot, len(DIES))] for _ in range(3)]
    kinds = [[pattern.kind for pattern in find_patterns(sites, (DIE_PITCH_UM,) * 2)] for sites in wafers]
    assert kinds == [["repeater"], ["cluster"], []]
