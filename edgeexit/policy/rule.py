"""The exit rule: after each exit, whether to stop, and with which outcome.

Every function is pure, and takes either one image's scalars or a whole trace's arrays. So the
live runtime, calibration and the benchmarks all make the same decisions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from edgeexit.config.modes import StopRule
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.thresholds import Thresholds
from edgeexit.policy.trace import MIN_PROBABILITY, Floats

History = Sequence[Floats]
"""The probabilities of every exit so far."""

NEVER = 1e30
"""A threshold that no score reaches. JSON has no infinity."""
_MIN_GROUP_PROBABILITY = 0.5


class ExitScores(Struct, frozen=True):
    """One exit's outputs, before any threshold is applied."""

    probabilities: Floats
    confidence: Any
    """The stop rule's score."""
    ood_score: Any
    selected_probability: Any
    """The summed probability of the selected classes; None if all are selected."""
    group_probabilities: Floats | None
    """The summed probability of each group that may be predicted."""


def score_exit(
    history: History, ood_score: Any, stop_rule: StopRule, label_map: LabelMap, is_last: bool
) -> ExitScores:
    """Score the latest exit in `history`. The last exit is the reference, so it uses "top"."""
    probabilities, confidence = STOP_RULES["top" if is_last else stop_rule](history)
    selected = groups = None
    if label_map.selected_mask is not None:
        selected = zero_negligible(probabilities)[..., label_map.selected_mask].sum(axis=-1)
    if label_map.group_names:
        groups = zero_negligible(probabilities) @ label_map.group_members.T
    return ExitScores(probabilities, confidence, ood_score, selected, groups)


def should_exit(scores: ExitScores, thresholds: Thresholds, exit_index: int) -> Any:
    """Return whether inference stops at the zero-based `exit_index`, which is not the last."""
    is_confident = scores.confidence >= thresholds.confidence[exit_index]
    if scores.group_probabilities is not None:
        group_threshold = _get_group_threshold(thresholds, exit_index)
        is_confident = is_confident | (scores.group_probabilities.max(axis=-1) >= group_threshold)
    is_accepted = is_confident & (scores.ood_score <= thresholds.deferral[exit_index])
    is_decided = is_accepted | (scores.ood_score > thresholds.rejection[exit_index])
    if scores.selected_probability is None:
        return is_decided
    return is_decided | (scores.selected_probability <= thresholds.ruled_out[exit_index])


def is_unknown(
    scores: ExitScores, thresholds: Thresholds, exit_index: int, is_cut_short: bool = False
) -> Any:
    """Return whether an inference that ends at `exit_index` has the outcome "unknown"."""
    ood_thresholds = thresholds.rejection_if_cut_short if is_cut_short else thresholds.rejection
    return scores.ood_score > ood_thresholds[exit_index]


def is_ignored(
    scores: ExitScores, thresholds: Thresholds, exit_index: int, label_map: LabelMap
) -> Any:
    """Return whether an inference that ends at `exit_index`, and is not unknown, is "ignored"."""
    if label_map.selected_mask is None:
        return False
    is_ruled_out = scores.selected_probability <= thresholds.ruled_out[exit_index]
    is_unselected = ~label_map.selected_mask[scores.probabilities.argmax(axis=-1)]
    return is_ruled_out | (is_unselected & (select_group(scores, thresholds, exit_index) < 0))


def select_group(scores: ExitScores, thresholds: Thresholds, exit_index: int) -> Any:
    """Return the index of the smallest confident group if no class is confident, or else -1."""
    if scores.group_probabilities is None:
        return np.int64(-1)
    group_threshold = np.expand_dims(_get_group_threshold(thresholds, exit_index), -1)
    is_confident = scores.group_probabilities >= group_threshold
    use_group = is_confident.any(axis=-1) & (scores.confidence < thresholds.confidence[exit_index])
    return np.where(use_group, is_confident.argmax(axis=-1), -1)


def zero_negligible(probabilities: Floats) -> Floats:
    """Return `probabilities` as a trace stores them: zero below `MIN_PROBABILITY`."""
    return probabilities * (probabilities >= MIN_PROBABILITY)


def _get_group_threshold(thresholds: Thresholds, exit_index: int) -> Any:
    return np.maximum(thresholds.confidence[exit_index], _MIN_GROUP_PROBABILITY)


def _score_top(history: History) -> tuple[Floats, Any]:
    latest = history[-1]
    # For one image, item() is several times faster than max(), and so is the rule on its float.
    return latest, latest.item(latest.argmax()) if latest.ndim == 1 else latest.max(axis=-1)


def _score_entropy(history: History) -> tuple[Floats, Any]:
    stored = zero_negligible(history[-1])
    entropy = -(stored * np.log(np.maximum(stored, MIN_PROBABILITY))).sum(axis=-1)
    # The zeroed mass counts as spread at MIN_PROBABILITY, or a flat output would score as certain.
    entropy -= (1 - stored.sum(axis=-1)).clip(0) * math.log(MIN_PROBABILITY)
    return history[-1], (1 - entropy / math.log(stored.shape[-1])).clip(0)


def _matches_previous_exit(history: History) -> Any:
    predicted_class = history[-1].argmax(axis=-1)
    return predicted_class == (history[-2].argmax(axis=-1) if len(history) > 1 else -1)


def _score_agreement(history: History) -> tuple[Floats, Any]:
    return history[-1], np.where(_matches_previous_exit(history), np.float32(1), np.float32(-1))


def _score_entropic_agreement(history: History) -> tuple[Floats, Any]:
    return history[-1], np.maximum(_score_entropy(history)[1], _matches_previous_exit(history))


def _score_evidence(history: History) -> tuple[Floats, Any]:
    """Score a geometric mean of the exits so far, each with twice the previous one's weight."""
    logs = np.log(np.maximum(history[0], MIN_PROBABILITY))
    for index, probabilities in enumerate(history[1:], 1):
        logs += 2**index * np.log(np.maximum(probabilities, MIN_PROBABILITY))
    # Without the subtraction, a thousand classes at MIN_PROBABILITY would outweigh the top one.
    pooled = np.exp(logs / (2 ** len(history) - 1)) - np.float32(0.999) * MIN_PROBABILITY
    return _score_top([pooled / pooled.sum(axis=-1, keepdims=True)])


STOP_RULES: dict[StopRule, Callable[[History], tuple[Floats, Any]]] = {
    "top": _score_top,
    "entropy": _score_entropy,
    "agreement": _score_agreement,
    "entropic-agreement": _score_entropic_agreement,
    "evidence": _score_evidence,
}
"""Each function returns the probabilities to predict from, and a confidence of at most 1.

None depends on probabilities below `MIN_PROBABILITY`, so a stored trace scores exactly as the
live model did.
"""
