"""Thresholds on the out-of-distribution (OOD) score, set from in-distribution images alone."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgeexit.policy.replay import Replay
from edgeexit.policy.rule import NEVER
from edgeexit.policy.thresholds import Thresholds

_DEFERRAL_MULTIPLES = (5, 4, 3, 2, 1.5, 1)
"""Candidate fractions to defer to a later exit, as multiples of the rejection fraction."""
_MAX_DEFERRAL_OVERHEAD = 0.09
"""The fraction by which deferral may lengthen the mean inference time."""
_REJECTION_LOSS_FRACTION = 0.1
"""The part of a goal's loss that early rejection may use. It saves no time on known images."""
_OUTLIER_DISTANCE = 2
"""From the median score, in multiples of the distance of the highest in-distribution score."""


def compute_rejection_fraction(percent: float, image_count: int) -> float:
    """Return one standard error below `percent`, which then holds for most models, not half."""
    fraction = percent / 100
    return max(fraction / 2, fraction - math.sqrt(fraction * (1 - fraction) / image_count))


def estimate_tail_threshold(scores: NDArray[Any], fraction: float) -> float:
    """Return a score that at most `fraction` of new images is expected to exceed."""
    if not fraction or not np.ptp(scores):
        return NEVER
    rank = int(fraction * (len(scores) + 1))
    if rank:
        return float(np.sort(scores)[-min(rank, len(scores))])
    # The quantile lies beyond the highest score, so extrapolate with a normal tail.
    inverse_cdf = NormalDist().inv_cdf
    median, scale = np.median(scores), inverse_cdf(fraction) / inverse_cdf(1 / (len(scores) + 1))
    return float(np.float32(median + scale * (scores.max() - median)))


def create_full_thresholds(replay: Replay, rejection_fraction: float) -> Thresholds:
    """Return thresholds under which every image reaches the last exit."""
    ood_thresholds = tuple(
        estimate_tail_threshold(scores, rejection_fraction) for scores in replay.trace.ood_scores
    )
    disabled = (NEVER,) * replay.last_exit_index
    return Thresholds(
        stop_rule=replay.stop_rule,
        confidence=(*disabled, 0.5),  # Below this, the last exit predicts a group if it can.
        deferral=(*disabled, NEVER),
        rejection=(*disabled, ood_thresholds[-1]),
        rejection_if_cut_short=ood_thresholds,
        ruled_out=(-1.0,) * len(ood_thresholds),
    )


def add_early_ood_thresholds(
    replay: Replay, thresholds: Thresholds, rejection_fraction: float, loss: float
) -> Thresholds:
    """Reject clear outliers at early exits, and defer as many borderline images as time allows.

    `loss` is the goal's, from 0 to 1. The last exit keeps the threshold that it has in `full`, so
    only an early exit can reject an image that `full` classifies.
    """

    def compute_mean_ms(candidate: Thresholds) -> Any:
        return replay.compute_mean_ms(replay.compute_exit_indices(candidate))

    early_scores = replay.trace.ood_scores[:-1]
    max_ms = (1 + _MAX_DEFERRAL_OVERHEAD) * compute_mean_ms(thresholds)
    rejection_thresholds = _compute_rejection_thresholds(replay, thresholds, loss)
    thresholds = replace(thresholds, rejection=rejection_thresholds)
    if (early_scores == replay.trace.ood_scores[-1]).all():  # No later exit has a better score.
        return replace(thresholds, deferral=thresholds.rejection_if_cut_short)
    for multiple in _DEFERRAL_MULTIPLES:
        fraction = rejection_fraction * multiple
        deferral_thresholds = (estimate_tail_threshold(scores, fraction) for scores in early_scores)
        thresholds = replace(thresholds, deferral=(*deferral_thresholds, NEVER))
        if compute_mean_ms(thresholds) <= max_ms:
            break
    return thresholds


def _compute_rejection_thresholds(
    replay: Replay, thresholds: Thresholds, loss: float
) -> tuple[float, ...]:
    """Return `rejection` thresholds whose expected loss is within their part of `loss`.

    A threshold at the k-th highest score among the images that rejection would lose has an
    expected loss of k / (images + 1). Where even k = 1 costs too much, the threshold lies far
    beyond every known image, as one exit's score can drift while the last exit's does not.
    """
    scores, is_correct = replay.trace.ood_scores, replay.is_correct_by_exit
    error_budget = _REJECTION_LOSS_FRACTION * loss * (len(replay.trace) + 1)
    max_rank = int(error_budget / replay.last_exit_index)
    is_accepted = scores[-1] <= thresholds.rejection[-1]
    early_thresholds = []
    for index, min_threshold in enumerate(thresholds.rejection_if_cut_short[:-1]):
        # An exit with the last exit's score rejects only what `full` rejects.
        rank = max(max_rank, int(np.array_equal(scores[index], scores[-1])))
        is_lost = is_correct[-1] & (is_accepted | ~is_correct[index])
        descending = np.sort(scores[index, is_lost])[::-1]
        median = np.median(scores[index])
        outlier_score = float(median + _OUTLIER_DISTANCE * (scores[index].max() - median))
        candidates = [outlier_score, *descending[:rank].tolist(), min_threshold]
        early_thresholds.append(max(candidates[min(rank, len(candidates) - 1)], min_threshold))
    return (*early_thresholds, thresholds.rejection[-1])
