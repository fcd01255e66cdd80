"""The trace: every exit's outputs on validation images, from which thresholds are solved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MIN_PROBABILITY = np.float32(1e-3)
"""Lower probabilities are stored as zero, which compresses well. The exit rule ignores them."""

_MAX_IMAGE_COUNT = 5_000
_MAX_PROBABILITY_COUNT = 8_000_000


@dataclass(frozen=True)
class Trace:
    probabilities: Floats
    """Shape (exits, images, classes)."""
    ood_scores: Floats
    """Shape (exits, images). Zero before the first exit that has an out-of-distribution score."""
    targets: NDArray[np.int32]
    """Shape (images,): the true class indices."""
    copy_fraction: float = 0.0
    """The fraction of the images that are augmented copies of the others."""

    @classmethod
    def from_probabilities(
        cls, probabilities: Sequence[Floats], targets: NDArray[np.int32]
    ) -> "Trace":
        """Return a trace without OOD scores, from one (images, classes) array per exit."""
        stacked = np.stack(probabilities)
        return cls(stacked, np.zeros(stacked.shape[:2], np.float32), targets)

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, selection: NDArray[Any]) -> "Trace":
        """Return the trace of the images in `selection`, an index array or a mask."""
        return Trace(
            self.probabilities[:, selection],
            self.ood_scores[:, selection],
            self.targets[selection],
            self.copy_fraction,
        )

    def concatenate(self, other: "Trace") -> "Trace":
        copy_count = self.copy_fraction * len(self) + other.copy_fraction * len(other)
        return Trace(
            np.concatenate([self.probabilities, other.probabilities], axis=1),
            np.concatenate([self.ood_scores, other.ood_scores], axis=1),
            np.concatenate([self.targets, other.targets]),
            copy_count / max(len(self) + len(other), 1),
        )


class SparseTrace:
    """A trace without its zeros, to keep in memory. For 1,000 classes it is 7 MB smaller."""

    def __init__(self, trace: Trace) -> None:
        self._shape = trace.probabilities.shape
        self._indices = np.flatnonzero(trace.probabilities).astype(np.int32)
        self._values = trace.probabilities.take(self._indices)
        self._ood_scores, self._targets = trace.ood_scores, trace.targets
        self._copy_fraction = trace.copy_fraction

    def to_dense(self) -> Trace:
        probabilities = np.zeros(self._shape, np.float32)
        probabilities.put(self._indices, self._values)
        return Trace(probabilities, self._ood_scores, self._targets, self._copy_fraction)


def get_trace_capacity(exit_count: int, class_count: int) -> int:
    """Return the maximum number of images in a trace that a device stores and solves on."""
    return max(1, min(_MAX_IMAGE_COUNT, _MAX_PROBABILITY_COUNT // (exit_count * class_count)))
