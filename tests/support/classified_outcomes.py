"""Factories for results with classes, and for a wafer with known patterns."""

from factories import WAFER_CONTEXT, make_inspected_frame
from msgspec.structs import replace

from simref.reporting.thumbnails import render_thumbnails

CLASS_NUMBERS = {"bridge": 3, "particle": 4, "grain": 9}
REPEATER_DIES = [(x, 0) for x in range(8)]
CLUSTER_DIE = (2, 3)


def make_classified_outcome(class_names=(), nuisance_names=(), **fields):
    """The detection with ID n is a square of 4 + 2n px, and has a score of 1 + n."""
    names = [*class_names, *nuisance_names]
    boxes = [(60 + 100 * index, 90, 6 + 2 * index, 6 + 2 * index) for index in range(len(names))]
    frame, result = make_inspected_frame(boxes, shape=(200, 100 + 100 * len(names)), **fields)
    detections = tuple(
        replace(
            defect, id=n, score=1.0 + n, class_name=name, class_confidence=0.9, class_number=CLASS_NUMBERS.get(name)
        )
        for n, (defect, name) in enumerate(zip(result.defects, names, strict=True), 1)
    )
    result = result.copy_with(defects=detections[: len(class_names)], nuisances=detections[len(class_names) :])
    if not class_names:
        result = result.copy_with(verdict="clean", mask=None, score=0.5)
    return result, render_thumbnails(frame, result)


def generate_patterned_wafer(wafer="W1"):
    """Yield 10 sites in each of 8 × 5 dies, with a repeater, a cluster in one frame, and one random defect."""
    for die in ((x, y) for x in range(8) for y in range(5)):
        for site_index in range(10):
            boxes = []
            if (site_index == 0 and die in REPEATER_DIES) or (site_index, die) == (7, (6, 4)):
                boxes = [(50, 50, 6, 6)]
            elif (site_index, die) == (5, CLUSTER_DIE):
                boxes = [(20 + 25 * index, 100, 6, 6) for index in range(10)]
            position = {"wafer": wafer, "die_x": die[0], "die_y": die[1], "x_um": 50 + 90 * site_index}
            frame, result = make_inspected_frame(boxes, context=WAFER_CONTEXT | position)
            yield result, render_thumbnails(frame, result)
