"""Screening frozen candidate exits with closed-form heads, in NumPy.

Every score is cross-fitted: a sample's head and out-of-distribution model come from the other
folds. So each image serves for fitting, selection and calibration alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeexit.cascade.selection import Candidate, estimate_mean_ms, search_cascades
from edgeexit.estimators import (
    Array,
    LinearMap,
    Mahalanobis,
    compute_softmax,
    cross_fit_ridge,
    fit_mahalanobis,
    fit_mixing_weights,
    mix_logits,
    normalize_rows,
)
from edgeexit.policy.trace import Floats

_LOGIT_SCALE = 8.0
"""Brings ridge outputs near calibrated logits, where `fit_mixing_weights` has its prior."""
_CLASS_WEIGHT_POWER = -0.7
_MIN_LOSS_RATIO = 0.97
"""A slower candidate is considered only if its loss is below this fraction of any faster one's."""
_MAX_EXTRA_ERROR = 0.005
"""Of a last exit over the best candidate."""
_ACCEPTED_QUANTILE = 0.965
"""The most that an early exit accepts under the default `unknown_percent`."""
_MAX_EXTRA_ESCAPES = 0.04
"""The fraction of outliers that an exit may accept beyond those that the slowest one does."""
_MAX_LAST_EXIT_COUNT = 4
_MAX_MIRROR_RECALL_LOSS = 0.075


@dataclass(frozen=True)
class Samples:
    """What is known of each row of a probe's histograms."""

    targets: NDArray[np.int32]
    class_count: int
    image_indices: NDArray[np.intp]
    """Augmented copies have the index, and so the fold, of their original."""
    folds: NDArray[np.intp]
    is_calibration: NDArray[np.bool_]
    """The other rows are only fitted on."""

    @property
    def calibration_targets(self) -> NDArray[np.int32]:
        return self.targets[self.is_calibration]


@dataclass(frozen=True, eq=False)
class Probe:
    """A candidate exit's pooled features."""

    stage: str
    ms: float
    head_ms: float
    """These three are as in `Candidate`."""
    histograms: Array
    outlier_histograms: Array
    """Of images that show no class."""
    is_general: bool = False
    """Whether it reads a whole backbone, at a size at which that suits most tasks."""


class FittedExit(NamedTuple):
    classifier: LinearMap
    """It reads the concatenated histograms of all exits up to this one."""
    ood_model: Mahalanobis
    """It reads this exit's histogram, at unit length."""
    logit_offsets: Floats
    score_offsets: Floats
    """For each calibration row, what turns these models' outputs into cross-fitted ones."""


class Selection(NamedTuple):
    indices: list[int]
    """Of the probes to run, in order."""
    error: float
    """The cross-fitted error of the last one, averaged over classes."""
    best_index: int
    """Of the most accurate probe."""


def select_probes(probes: Sequence[Probe], samples: Samples, ood_directions: int) -> Selection:
    """Return the fastest cascade whose last exit is about as accurate as any of `probes`."""
    targets, rows = samples.calibration_targets, np.arange(samples.is_calibration.sum())
    logits = [cross_fit_head(probe.histograms, samples)[1] for probe in probes]
    # The expected error under an exit's own probabilities is less noisy than the error count.
    errors = [1 - compute_softmax(values)[rows, targets] for values in logits]
    class_weights = 1 / np.bincount(targets)[targets]
    losses = [float(np.average(error, weights=class_weights)) for error in errors]
    best_index = int(np.argmin(losses))
    by_time = sorted(range(len(probes)), key=lambda index: probes[index].ms)
    slowest_index = by_time[-1]

    @cache
    def measure_escapes(index: int) -> float:
        return _measure_escapes(probes[index], samples, ood_directions) if ood_directions else 0

    max_escapes = measure_escapes(slowest_index) + _MAX_EXTRA_ESCAPES
    frontier: list[int] = []
    for index in by_time:
        is_better = not frontier or losses[index] < _MIN_LOSS_RATIO * losses[frontier[-1]]
        if is_better and measure_escapes(index) <= max_escapes:
            frontier.append(index)
    bounds = [_bound_mean(error - errors[best_index], samples) for error in errors]
    last_indices = [index for index in frontier if bounds[index][1] <= _MAX_EXTRA_ERROR]
    if not last_indices and bounds[best_index][1] <= _MAX_EXTRA_ERROR:
        last_indices = [best_index] if measure_escapes(best_index) <= max_escapes else []
    if not last_indices:
        # Few images prove no exit sufficient, so take a general one that is not clearly worse.
        general = [index for index in by_time if probes[index].is_general] or [slowest_index]
        plausible = [index for index in general if bounds[index][0] <= _MAX_EXTRA_ERROR]
        last_indices = plausible[:1] or [min(general, key=losses.__getitem__)]

    def create_cascade(indices: Sequence[int]) -> list[Candidate]:
        mixed = [values for _, values in _mix_exits([logits[i] for i in indices], targets)]
        return [
            Candidate(probes[i].stage, probes[i].ms, compute_softmax(values), probes[i].head_ms)
            for i, values in zip(indices, mixed, strict=True)
        ]

    def search_before(last_index: int) -> list[int]:
        options = [index for index in frontier if probes[index].ms < probes[last_index].ms]
        selected = search_cascades(
            range(len(options)),
            lambda subset: create_cascade([*(options[i] for i in subset), last_index]),
            targets,
        )
        return [*(options[i] for i in selected), last_index]

    indices = min(
        map(search_before, last_indices[:_MAX_LAST_EXIT_COUNT]),
        key=lambda indices: estimate_mean_ms(create_cascade(indices), targets),
    )
    is_wrong = create_cascade(indices)[-1].probabilities.argmax(1) != targets
    return Selection(indices, float(np.average(is_wrong, weights=class_weights)), best_index)


def fit_exits(
    histograms: Sequence[Array], samples: Samples, ood_directions: int
) -> list[FittedExit]:
    """Return the hierarchical exits that read these `histograms`, fitted on all `samples`."""
    heads, logits = zip(*(cross_fit_head(values, samples) for values in histograms), strict=True)
    mixtures = _mix_exits(logits, samples.calibration_targets)
    exits: list[FittedExit] = []
    inputs = np.empty((samples.is_calibration.sum(), 0), np.float32)
    for values, head, (weights, mixed) in zip(histograms, heads, mixtures, strict=True):
        weight, bias = weights[0] * head.weight, weights[0] * head.bias
        if exits:
            previous = exits[-1].classifier
            weight = np.hstack([weights[1] * previous.weight, weight])
            bias = bias + weights[1] * previous.bias
        classifier = LinearMap(weight, bias)
        inputs = np.hstack([inputs, values[samples.is_calibration]])
        points = normalize_rows(values.astype(np.float32))
        ood_model = fit_mahalanobis(points, ood_directions)
        scores = _cross_fit_scores(points, samples.folds, ood_directions)
        score_offsets = (scores - ood_model(points))[samples.is_calibration]
        exits.append(FittedExit(classifier, ood_model, mixed - classifier(inputs), score_offsets))
    return exits


def cross_fit_head(histograms: Array, samples: Samples) -> tuple[LinearMap, Floats]:
    """Return a calibrated classifier of all rows, and the calibration rows' cross-fitted logits."""
    head, outputs = _cross_fit_classes(histograms, samples, np.arange(len(histograms)))
    outputs = outputs[samples.is_calibration]
    scale = _LOGIT_SCALE * float(
        fit_mixing_weights(_LOGIT_SCALE * outputs[None], samples.calibration_targets)[0]
    )
    return LinearMap(scale * head.weight, scale * head.bias), scale * outputs


def is_mirror_safe(histograms: Array, mirrored: Array, samples: Samples) -> bool:
    """Return whether no class is clearly harder to recognize in its `mirrored` images.

    Both arrays are of the first rows of `samples`.
    """
    targets, folds = samples.targets[: len(mirrored)], samples.folds[: len(mirrored)]
    is_correct = np.empty((2, len(targets)), bool)
    for fold in np.unique(folds):
        in_fold = folds == fold
        head, _ = _cross_fit_classes(histograms, samples, np.flatnonzero(~in_fold))
        for row, features in zip(is_correct, (histograms, mirrored), strict=True):
            row[in_fold] = head(features[in_fold]).argmax(1) == targets[in_fold]
    counts = np.bincount(targets).clip(1)
    lost, gained = (np.bincount(targets, a & ~b) for a, b in (is_correct, is_correct[::-1]))
    # Two standard deviations of McNemar's statistic allow for chance.
    excess = lost - gained - 2 * np.sqrt(lost + gained)
    return bool((excess / counts).max() <= _MAX_MIRROR_RECALL_LOSS)


def _cross_fit_classes(
    histograms: Array, samples: Samples, rows: NDArray[np.intp]
) -> tuple[LinearMap, Floats]:
    targets = samples.targets[rows]
    one_hot = np.eye(samples.class_count, dtype=np.float32)[targets]
    weights = np.bincount(targets)[targets] ** _CLASS_WEIGHT_POWER
    return cross_fit_ridge(
        histograms[rows].astype(np.float32), one_hot, samples.folds[rows], weights
    )


def _mix_exits(logits: Sequence[Floats], targets: NDArray[np.int32]) -> list[tuple[Floats, Floats]]:
    """Return each exit's weights, of its logits and the previous exit's, and the weighted sum."""
    mixtures = [(np.ones(1, np.float32), logits[0])]
    for values in logits[1:]:
        mixtures.append(mix_logits([values, mixtures[-1][1]], targets))
    return mixtures


def _cross_fit_scores(points: Array, folds: NDArray[np.intp], ood_directions: int) -> Floats:
    scores = np.zeros(len(points), np.float32)
    for fold in np.unique(folds):
        in_fold = folds == fold
        scores[in_fold] = fit_mahalanobis(points[~in_fold], ood_directions)(points[in_fold])
    return scores


def _measure_escapes(probe: Probe, samples: Samples, ood_directions: int) -> float:
    """Return the fraction of outliers that score as low as images of the classes."""
    points = normalize_rows(probe.histograms.astype(np.float32))
    scores = _cross_fit_scores(points, samples.folds, ood_directions)
    threshold = np.quantile(scores[samples.is_calibration], _ACCEPTED_QUANTILE)
    outliers = normalize_rows(probe.outlier_histograms.astype(np.float32))
    return float((fit_mahalanobis(points, ood_directions)(outliers) <= threshold).mean())


def _bound_mean(values: Floats, samples: Samples) -> tuple[float, float]:
    """Return bounds on the mean of `values`: a standard error, and above one more image's error.

    An image and its copies count as one.
    """
    _, indices = np.unique(samples.image_indices[samples.is_calibration], return_inverse=True)
    means = np.bincount(indices, values) / np.bincount(indices)
    margin = means.std() / np.sqrt(len(means))
    return float(means.mean() - margin), float(means.mean() + margin + 1 / (len(means) + 1))
