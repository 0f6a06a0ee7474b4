import pytest

from simref.evaluation.class_metrics import ClassPair, ClassRow, compute_class_metrics


def test_compute_class_metrics_counts_unknown_as_wrong_and_leaves_out_undetected_defects():
    counts = {
        ("open", "open"): 6,
        ("Open", "short"): 1,
        ("open", "unknown"): 1,
        ("open", None): 2,
        ("short", "short"): 2,
        ("spur", "short"): 1,
        ("spur", "unknown"): 3,
    }
    pairs = [ClassPair(*names) for names, count in counts.items() for _ in range(count)]
    metrics = compute_class_metrics(pairs, ["open", "short", "dust"])

    assert metrics.confusion["open"] == {"open": 6, "short": 1, "dust": 0, "unknown": 1}
    assert metrics.by_class == {
        "open": ClassRow(10, 8, 0.75, 1.0),
        "short": ClassRow(2, 2, 1.0, 0.5),
        "dust": ClassRow(0, 0, None, None),
        "spur": ClassRow(4, 4, None, None),
    }
    assert (metrics.accuracy, metrics.correct, metrics.detected) == (0.8, 8, 10)


@pytest.mark.parametrize("class_names", [[], ["open"]])
def test_compute_class_metrics_is_undefined_without_a_true_class_of_the_recipe(class_names):
    assert compute_class_metrics([ClassPair("defect", None)], class_names) is None
