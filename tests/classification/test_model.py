import numpy as np
import pytest

from simref.classification.model import UNKNOWN_INDEX, fit_class_model

GROUP_SIZES = (1, 3, 1)


def sample_features(morphology, count, seed):
    features = np.random.default_rng(seed).normal(0, 0.05, (count, sum(GROUP_SIZES) + 4))
    features[:, 1:4] += morphology
    return features


def fit_detected(features, labels):
    return fit_class_model(features, labels, np.ones(len(labels), bool), GROUP_SIZES)


def fit_two_classes(labels):
    features = np.r_[sample_features((1, 0, 0), 10, 0), sample_features((0.6, 0.8, 0), 10, 1)]
    return features, *fit_detected(features, labels)


@pytest.mark.parametrize(
    ("morphology", "expected_index"), [((1, 0, 0), 0), ((0.6, 0.8, 0), 1), ((0, 0, 1), UNKNOWN_INDEX)]
)
def test_model_selects_the_class_or_rejects_a_novel_vector(morphology, expected_index):
    _, model, _ = fit_two_classes(np.repeat([0, 1], 10))
    indices, confidences = model.select_classes(model.compute_evidence(sample_features(morphology, 20, 2)))
    assert set(indices) == {expected_index}
    assert ((confidences > 0.55) == (expected_index != UNKNOWN_INDEX)).all()


def test_model_rejects_a_vector_between_two_classes():
    features = np.r_[sample_features((0.8, 0.1, 0), 10, 0), sample_features((0.8, 0.1, 0), 10, 0)]
    features[10:, 2] = 0.6 - features[10:, 2]  # the mirror image of the first class, in the plane at 0.3
    model, _ = fit_detected(features, np.repeat([0, 1], 10))
    queries = features[:10].copy()
    queries[:, 2] = 0.3
    assert set(model.select_classes(model.compute_evidence(queries))[0]) == {UNKNOWN_INDEX}


def test_model_reproduces_a_mislabelled_example_and_cross_validation_exposes_it():
    labels = np.repeat([1, 0, 1], [1, 9, 10])
    features, model, left_out_evidence = fit_two_classes(labels)
    assert model.select_classes(model.compute_evidence(features))[0].tolist() == labels.tolist()
    assert model.select_classes(left_out_evidence)[0][0] == 0


def test_model_of_one_example_accepts_only_similar_vectors():
    model, left_out_evidence = fit_detected(sample_features((1, 0, 0), 1, 0), np.array([0]))
    queries = np.r_[sample_features((1, 0, 0), 1, 1), sample_features((0, 1, 0), 1, 1)]
    assert model.select_classes(model.compute_evidence(queries))[0].tolist() == [0, UNKNOWN_INDEX]
    assert model.select_classes(left_out_evidence)[0].tolist() == [UNKNOWN_INDEX]


@pytest.mark.parametrize(("detected_count", "expected_index"), [(10, UNKNOWN_INDEX), (2, 0)])
def test_undetected_examples_extend_only_a_class_with_few_detected_ones(detected_count, expected_index):
    features = np.r_[sample_features((1, 0, 0), detected_count, 0), sample_features((0, 1, 0), 3, 1)]
    is_detected = np.arange(len(features)) < detected_count
    model, _ = fit_class_model(features, np.zeros(len(features), int), is_detected, GROUP_SIZES)
    assert model.select_classes(model.compute_evidence(sample_features((0, 1, 0), 1, 2)))[0] == expected_index
