"""Statistics on features and predictions. Features have shape (images, width)."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from edgeexit.policy.trace import Floats

ConfusionMatrix = Counter[tuple[int, int]]
"""Image counts by (true class, predicted class). A difference of two may have negative counts."""

MAX_SUBMATRIX_CLASSES = 10
"""The largest table that fits a phone's screen."""
_MAX_HEATMAP_SIZE = 50
_PROBE_C_TIMES_WIDTH = 30.0
"""The probe's C is inversely proportional to the width, to regularize all layers equally."""


@dataclass(frozen=True)
class Submatrix:
    """The rows and columns of a confusion matrix for a subset of its classes."""

    classes: list[int]
    counts: NDArray[Any]
    """If some predictions are outside `classes`, an extra column holds their sum."""


def cross_validate_probe(features: Floats, targets: NDArray[Any], folds: NDArray[Any]) -> Floats:
    """Return each image's class probabilities, from a linear classifier of the other `folds`."""
    probabilities = np.zeros((len(targets), targets.max() + 1), np.float32)
    classifier = make_pipeline(StandardScaler(), LogisticRegression())
    for fold in np.unique(folds):
        is_test = folds == fold
        # A uniform sample weight equals C. scikit-learn 1.10 deprecates C, but needs Python 3.12.
        weights = np.full((~is_test).sum(), _PROBE_C_TIMES_WIDTH / features.shape[1])
        # The last iterations before convergence change no prediction.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier.fit(
                features[~is_test], targets[~is_test], logisticregression__sample_weight=weights
            )
        indices = np.ix_(is_test, classifier.classes_)
        probabilities[indices] = classifier.predict_proba(features[is_test])
    return probabilities


def compute_class_separation(features: Floats, targets: NDArray[Any]) -> float:
    """Return R²: 1 - the mean cosine distance within a class / that between any two images.

    Classes have equal weight. Self-pairs are excluded: they would inflate small classes' scores.
    """
    unit_vectors = normalize(features.astype(np.float64))
    classes = [unit_vectors[targets == target] for target in np.unique(targets)]
    # The mean over pairs follows from the sum of the unit vectors, without forming the pairs.
    within = np.array(
        [
            (np.square(members.sum(0)).sum() - np.square(members).sum())
            / (len(members) * (len(members) - 1))
            for members in classes
        ]
    )
    centroids = np.array([members.mean(0) for members in classes])
    between = np.square(centroids.sum(0)).sum() - np.square(centroids).sum()
    overall = 1 - (within.sum() + between) / len(classes) ** 2
    return float(1 - (1 - within.mean()) / overall) if overall > 1e-12 else 0.0


def compute_linear_cka(layer_features: Sequence[Floats]) -> NDArray[np.float64]:
    """Return the linear centered kernel alignment of each pair of layers, from 0 to 1."""
    centered = [features - features.mean(axis=0) for features in layer_features]
    hsic = np.zeros((len(centered), len(centered)))
    for first, second in zip(*np.triu_indices(len(centered)), strict=True):
        covariance = centered[first].T @ centered[second]
        hsic[first, second] = hsic[second, first] = np.square(covariance, dtype="f8").sum()
    norms = np.sqrt(hsic.diagonal())
    return np.asarray(hsic / np.maximum(np.outer(norms, norms), 1e-300))


def compute_paired_margin(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return half the 95% interval of the difference of two accuracies on the same images.

    `first` and `second` say whether each prediction is correct. 0.5 is added to each cell of the
    2x2 table (Agresti and Min), so that a small sample without disagreement has a nonzero margin.
    """
    gained, lost, count = (first > second).sum() + 0.5, (first < second).sum() + 0.5, len(first) + 2
    return 1.96 * math.sqrt(gained + lost - (gained - lost) ** 2 / count) / count


def count_confusion(targets: NDArray[Any], predicted_classes: NDArray[Any]) -> ConfusionMatrix:
    return Counter(zip(targets.tolist(), predicted_classes.tolist(), strict=True))


def subtract_confusion(matrix: ConfusionMatrix, reference: ConfusionMatrix) -> ConfusionMatrix:
    difference = matrix.copy()
    difference.subtract(reference)
    return difference


def rank_confusions(matrix: ConfusionMatrix) -> list[tuple[int, int]]:
    """Return the nonzero off-diagonal cells of `matrix`, by descending absolute count."""
    cells = [cell for cell, count in matrix.items() if count and cell[0] != cell[1]]
    return sorted(cells, key=lambda cell: (-abs(matrix[cell]), cell))


def extract_submatrix(matrix: ConfusionMatrix) -> Submatrix:
    """Return up to MAX_SUBMATRIX_CLASSES classes that have images, most confused preferred."""
    present = {target for target, _ in matrix}
    ranked = [index for cell in rank_confusions(matrix) for index in cell if index in present]
    classes = sorted(list(dict.fromkeys([*ranked, *sorted(present)]))[:MAX_SUBMATRIX_CLASSES])
    rows = {class_index: row for row, class_index in enumerate(classes)}
    counts = np.zeros((len(classes), len(classes) + 1), int)
    for (target, predicted_class), count in matrix.items():
        if target in rows:
            counts[rows[target], rows.get(predicted_class, -1)] += count
    return Submatrix(classes, counts if counts[:, -1].any() else counts[:, :-1])


def count_classes_per_bin(class_count: int) -> int:
    return math.ceil(class_count / _MAX_HEATMAP_SIZE)


def compute_binned_errors(matrix: ConfusionMatrix, class_count: int) -> NDArray[Any]:
    """Return the off-diagonal counts of `matrix`, summed in squares of `count_classes_per_bin`."""
    bin_size = count_classes_per_bin(class_count)
    bin_count = math.ceil(class_count / bin_size)
    counts = np.zeros((bin_count, bin_count), int)
    for target, predicted_class in rank_confusions(matrix):
        counts[target // bin_size, predicted_class // bin_size] += matrix[target, predicted_class]
    return counts
