"""Merging a new trace with the previous one, so that biased data cannot loosen the thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeexit.policy.trace import Trace
from edgeexit.progress import logger

MIN_IMAGES_PER_CLASS = 10
_MAX_CLASS_FRACTION = 0.6
"""A class with a larger fraction of the images would mask the errors on the other classes."""
_MIN_IMAGE_COUNT = 200
_MIN_CAPACITY_FRACTION = 0.02
"""Any class may grow to this fraction of the old trace, however small the other classes are."""


def merge_traces(new: Trace, old: Trace, labels: Sequence[str]) -> tuple[Trace, bool]:
    """Return the trace to solve thresholds on, and whether it includes rows of `old`."""
    new_counts, old_counts = (np.bincount(t.targets, minlength=len(labels)) for t in (new, old))
    is_scarce, old_only = new_counts < MIN_IMAGES_PER_CLASS, _remove_duplicates(old, new)
    # Thresholds solved without a class could lose all of its recall.
    scarce_labels = [labels[i] for i in np.unique(old_only.targets).tolist() if is_scarce[i]]
    if scarce_labels:
        remainder = f" and {len(scarce_labels) - 5} more" if scarce_labels[5:] else ""
        logger.info(
            f"There are under {MIN_IMAGES_PER_CLASS} images of {', '.join(scarce_labels[:5])}"
            f"{remainder}, so the model's earlier validation results count too."
        )
    if not has_dominant_class(new_counts, labels) and is_scarce.mean() <= 0.5:
        if not len(old_only) or not (reason := _find_reason_to_keep_old(new, old_only)):
            return new.concatenate(old_only.take(is_scarce[old_only.targets])), bool(scarce_labels)
        logger.info(f"{reason}, so the model's earlier validation results count too.")
    # Each easy image added and each hard image dropped would raise the other classes' error
    # budget. So no class grows beyond the median class, and old hard images have priority.
    is_hard = _find_hard_images(old_only)
    pool = old_only.take(is_hard).concatenate(new).concatenate(old_only.take(~is_hard))
    ranks = np.arange(3).repeat([int(is_hard.sum()), len(new), int((~is_hard).sum())])
    pool_counts = np.bincount(pool.targets, minlength=len(labels))
    median_count = np.quantile(pool_counts, 0.5, method="lower")
    min_capacity = max(median_count, int(_MIN_CAPACITY_FRACTION * len(old)), 1)
    indices = subsample_classes(pool.targets, np.maximum(old_counts, min_capacity), ranks)
    return pool.take(indices), bool(len(old_only))


def has_dominant_class(counts: NDArray[Any], labels: Sequence[str]) -> bool:
    """Return whether one class has so many of the images that it must be subsampled, and log it."""
    is_dominant = bool(counts.max() > _MAX_CLASS_FRACTION * counts.sum())
    if is_dominant:
        logger.info(
            f"{counts.max()} of the {counts.sum()} images show '{labels[int(counts.argmax())]}'. "
            "They count only as much as another class, so that they cannot loosen its thresholds."
        )
    return is_dominant


def subsample_classes(
    targets: NDArray[Any], capacities: NDArray[Any], ranks: NDArray[Any] | int = 0
) -> NDArray[np.intp]:
    """Return the sorted indices of up to `capacities[c]` images of each class c.

    Images with the lowest `ranks` are selected first.
    """
    order = np.argsort(ranks + np.random.default_rng(0).random(len(targets)))
    by_class = [order[targets[order] == index][: capacities[index]] for index in np.unique(targets)]
    return np.sort(np.concatenate(by_class))


def _find_reason_to_keep_old(new: Trace, old: Trace) -> str | None:
    """Return why `new` must not replace `old`, or None if it may."""
    if len(new) < min(_MIN_IMAGE_COUNT, len(old)):
        return f"{len(new)} images are too few to calibrate the modes"
    old_rate, new_rate = _find_hard_images(old).mean(), _find_hard_images(new).mean()
    standard_error = np.sqrt(old_rate * (1 - old_rate) * (1 / len(old) + 1 / len(new)))
    if old_rate - new_rate > 2 * standard_error:
        return "These images are unusually easy, as those that the model was trained on would be"
    return None


def _find_hard_images(trace: Trace) -> NDArray[np.bool_]:
    """Return a mask of the images that any exit misclassifies."""
    return np.asarray((trace.probabilities.argmax(axis=-1) != trace.targets).any(axis=0))


def _remove_duplicates(old: Trace, new: Trace) -> Trace:
    """Return `old` without the rows of `new`, so that a repeated calibration counts them once."""

    def hash_rows(trace: Trace) -> list[int]:
        rows = zip(trace.probabilities.swapaxes(0, 1), trace.ood_scores.T, strict=True)
        return [hash(probabilities.tobytes() + scores.tobytes()) for probabilities, scores in rows]

    new_hashes = set(hash_rows(new))
    return old.take(np.array([row_hash not in new_hashes for row_hash in hash_rows(old)], bool))
