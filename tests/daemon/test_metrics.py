from simref.core.result import Defect, Result
from simref.daemon.metrics import MAX_CLASS_LABELS, OTHER_CLASSES_LABEL, Metrics


def test_class_labels_are_bounded_and_every_defect_is_counted():
    metrics = Metrics()
    defects = tuple(Defect(0, 0, (0, 0, 1, 1), 1, 2.0, class_name=f"c{index}") for index in range(MAX_CLASS_LABELS + 5))
    metrics.observe_results([Result(verdict="defective", defects=defects, recipe={"name": "m1"})], True, 0.0)
    [family] = (family for family in metrics.registry.collect() if family.name == "simref_class_defects")

    counts = {sample.labels["class"]: sample.value for sample in family.samples}
    assert len(counts) == MAX_CLASS_LABELS + 1 and counts[OTHER_CLASSES_LABEL] == 5
