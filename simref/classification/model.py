"""Learns classes from a few feature vectors each, and rejects a vector that fits none of them or several.

Kernel ridge regression selects the class. The distance to that class's nearest examples, relative to the distances
between its own examples, shows whether the defect belongs to it at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

UNKNOWN_INDEX = -1
MIN_CONFIDENCE = 0.55

# The scales of the hidden layer, the morphology and the polarity. Two morphologies have a squared distance of 2.
GROUP_SCALES = (0.3 / 8, 1.0, 0.4)
MEASUREMENT_SCALE = 0.5  # of all measurements together, each in units of its standard deviation within a class
PRIOR_STD, MIN_STD = 0.3, 0.1  # of a measurement within a class
PRIOR_WEIGHT = 3  # the number of examples that a prior counts as
# The ridge is a very narrow kernel, so that the model reproduces each example's class without bending towards it.
RIDGE, RIDGE_DISTANCE, JITTER = 0.05, 0.01, 1e-3
OUTPUT_GAIN = 10.0  # converts the regression's outputs to logits
NEIGHBOUR_COUNT, MIN_DISTANCE = 3, 0.002
MIN_DETECTED_COUNT = 10
PRIOR_SPACING, SPACING_RANGE = 0.2, (0.08, 0.6)  # the squared distance from an example to its neighbours in its class
MAX_SPACING_RATIO, REJECTION_GAIN = 7.5, 3.0  # a defect at this multiple of the spacing has even odds of belonging


class Evidence(NamedTuple):
    outputs: np.ndarray  # (n, class count) of the regression
    distances: np.ndarray  # (n, example count), squared


@dataclass(frozen=True, slots=True, eq=False)
class ClassModel:
    feature_scales: np.ndarray  # (d,)
    examples: np.ndarray  # (n, d), scaled
    labels: np.ndarray  # (n,) class indices; UNKNOWN_INDEX for an example that does not count as a neighbour
    coefficients: np.ndarray  # (n, class count)
    max_distances: np.ndarray  # (class count,)

    def to_arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_evidence(self, features: np.ndarray) -> Evidence:
        distances = _compute_squared_distances(features * self.feature_scales, self.examples)
        return Evidence(_compute_kernel(distances) @ self.coefficients, distances)

    def select_classes(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's class index or UNKNOWN_INDEX, and the confidence in its most probable class."""
        outputs, distances = evidence
        indices = outputs.argmax(1)
        probabilities = 1 / np.exp(OUTPUT_GAIN * (outputs - outputs.max(1, keepdims=True))).sum(1)
        class_distances = _average_nearest(np.where(self.labels == indices[:, None], distances, np.inf))
        confidences = probabilities / (1 + (class_distances / self.max_distances[indices]) ** REJECTION_GAIN)
        return np.where(confidences >= MIN_CONFIDENCE, indices, UNKNOWN_INDEX), confidences


def fit_class_model(
    features: np.ndarray, labels: np.ndarray, is_detected: np.ndarray, group_sizes: Sequence[int]
) -> tuple[ClassModel, Evidence]:
    """Return the model, and its evidence for each example when that example is left out.

    `labels` must use every index up to their maximum. `group_sizes` are those of `FeatureExtractor`.
    """
    targets = np.eye(labels.max() + 1)[labels]
    class_sizes = targets.sum(0)
    measurements = features[:, sum(group_sizes) :]
    residuals = measurements - (targets.T @ measurements / class_sizes[:, None])[labels]
    degrees_of_freedom = len(labels) - len(class_sizes)
    variances = (np.square(residuals).sum(0) + PRIOR_WEIGHT * PRIOR_STD**2) / (degrees_of_freedom + PRIOR_WEIGHT)
    measurement_scales = MEASUREMENT_SCALE / np.sqrt((variances + MIN_STD**2) * len(variances))
    feature_scales = np.r_[np.repeat(GROUP_SCALES, group_sizes), measurement_scales]

    examples = features * feature_scales
    distances = _compute_squared_distances(examples, examples)
    precision = np.linalg.inv(_compute_kernel(distances) + JITTER * np.eye(len(labels)))
    coefficients = precision @ targets
    np.fill_diagonal(distances, np.inf)
    # An undetected example has only an approximate outline, so it extends its class only if that has few others.
    is_neighbour = is_detected | (np.bincount(labels, is_detected) < MIN_DETECTED_COUNT)[labels]
    neighbour_labels = np.where(is_neighbour, labels, UNKNOWN_INDEX)
    max_distances = MAX_SPACING_RATIO * _estimate_spacings(
        distances[is_neighbour][:, is_neighbour], labels[is_neighbour]
    )
    model = ClassModel(feature_scales, examples, neighbour_labels, coefficients, max_distances)
    left_out_outputs = targets - coefficients / precision.diagonal()[:, None]
    return model, Evidence(left_out_outputs, distances)


def _estimate_spacings(distances: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each class's distance between neighbours: its own median, with that of all classes as a prior."""
    log_spacings = np.log(_average_nearest(np.where(labels == labels[:, None], distances, np.inf)))

    def compute_median(values: np.ndarray, prior: float) -> float:
        return float(np.median(np.r_[values[np.isfinite(values)], [prior] * PRIOR_WEIGHT]))

    overall = compute_median(log_spacings, np.log(PRIOR_SPACING))
    by_class = np.array([compute_median(log_spacings[labels == label], overall) for label in range(labels.max() + 1)])
    return np.exp(by_class).clip(*SPACING_RANGE)


def _average_nearest(distances: np.ndarray) -> np.ndarray:
    """Return the geometric mean of each row's NEIGHBOUR_COUNT smallest finite distances, or infinity if it has none."""
    count = min(NEIGHBOUR_COUNT, distances.shape[1])
    log_nearest = np.log(np.partition(distances, count - 1, axis=1)[:, :count] + MIN_DISTANCE)
    is_finite = np.isfinite(log_nearest)
    means = np.exp(log_nearest.sum(1, where=is_finite) / np.maximum(is_finite.sum(1), 1))
    return np.where(is_finite.any(1), means, np.inf)


def _compute_squared_distances(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
    squared_norms = np.square(rows).sum(1, keepdims=True) + np.square(examples).sum(1)
    return np.maximum(squared_norms - 2 * rows @ examples.T, 0)


def _compute_kernel(distances: np.ndarray) -> np.ndarray:
    return np.exp(-distances) + RIDGE * np.exp(-np.minimum(distances / RIDGE_DISTANCE, 50))
