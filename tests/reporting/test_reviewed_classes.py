from classified_outcomes import make_classified_outcome

from simref.core.result import Result
from simref.reporting.reviewed_classes import ReviewedClass, apply_reviewed_classes


def test_reviewed_classes_move_detections_and_decide_the_verdict():
    original, thumbnails = make_classified_outcome(["bridge", "particle"], ["grain"])
    result = apply_reviewed_classes(original, {1: ReviewedClass("dust", True), 3: ReviewedClass("pit", False, 7)})
    assert [(defect.id, defect.class_name, defect.class_number) for defect in result.defects] == [
        (2, "particle", 4),
        (3, "pit", 7),
    ]
    assert [(item.id, item.class_name, item.class_number, item.class_confidence) for item in result.nuisances] == [
        (1, "dust", None, None)
    ]
    assert thumbnails.find_windows(result) == [thumbnails.windows[index] for index in (1, 2, 0)]

    all_nuisances = dict.fromkeys((1, 2), ReviewedClass("dust", True))
    assert (result.verdict, apply_reviewed_classes(original, all_nuisances).verdict) == ("defective", "clean")
    assert apply_reviewed_classes(Result(verdict="uninspectable"), {}).verdict == "uninspectable"
