import numpy as np
from factories import make_inspected_frame

from simref.core.result import Defect
from simref.evaluation.matching import LabelRegions, list_false_detections


def test_match_labels_gives_each_region_its_largest_defect_or_else_a_nuisance():
    nuisances = tuple(Defect(x, 12, (x, 10, 30, 8), 240, 2.0, class_name="dust") for x in (10, 100))
    _, result = make_inspected_frame([(8, 10, 4, 4), (20, 10, 8, 8), (250, 150, 4, 4)], nuisances=nuisances)
    truth_mask = make_inspected_frame([(10, 10, 20, 8), (100, 10, 8, 8), (10, 100, 8, 8)])[1].mask > 0

    labels = LabelRegions(truth_mask).match_labels(result, {"fused": np.zeros(truth_mask.shape)})

    assert [label.detection for label in labels] == [result.defects[1], nuisances[1], None]
    assert [bool(label.found_by) for label in labels] == [True, False, False]
    assert list_false_detections(result.defects, truth_mask) == [result.defects[2]]
