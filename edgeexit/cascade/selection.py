"""The cascade search of `train`, `export` and `analyze`: which candidate exits save time.

It works on estimated times and validation probabilities, in NumPy alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.reader import MAX_BYTES
from edgeexit.policy.solver import compute_ms_at_small_losses
from edgeexit.policy.trace import Floats, Trace

_MAX_WEIGHT_BYTES = MAX_BYTES // 2
"""Each stage holds a copy of its weights, and a Pi has 1 GB."""
_COMPARED_LOSSES = (0.002, 0.005, 0.02)
"""The first is what remains of `balanced`'s loss after the solver's finite-sample correction."""
_DEFERRED_FRACTION = 0.05
"""Of images, which run every segment because an early exit finds them out of distribution."""


@dataclass(frozen=True)
class Candidate:
    """An exit that a cascade could have."""

    stage: str
    """Exits with the same name share one forward pass of a network."""
    ms: float
    """From the image to this exit, through its stage alone, on the target board."""
    probabilities: Floats
    """Of shape (validation images, classes)."""
    head_ms: float = 0.0
    """Further time that only a selected exit costs."""
    stage_bytes: int = 0


def select_exits(candidates: Sequence[Candidate], targets: NDArray[np.int32]) -> list[int]:
    """Return the indices of the `candidates` to keep, which always include the last.

    They are in execution order.
    """
    last_index = len(candidates) - 1
    early_indices = search_cascades(
        range(last_index),
        lambda indices: [candidates[index] for index in (*indices, last_index)],
        targets,
    )
    return [*early_indices, last_index]


def search_cascades(
    options: Sequence[int],
    create_cascade: Callable[[list[int]], Sequence[Candidate]],
    targets: NDArray[np.int32],
    min_saving: float = 0.04,
) -> list[int]:
    """Return the sorted subset of `options` whose cascade has the lowest mean time.

    Starting from none, one option is added, dropped or exchanged while that lowers the time. Each
    must save the fraction `min_saving`, since it also costs memory and slows `full`.
    """

    @cache
    def compute_cost(subset: frozenset[int]) -> float:
        cascade = create_cascade(sorted(subset))
        stage_bytes = {candidate.stage: candidate.stage_bytes for candidate in cascade}
        if len(stage_bytes) > 1 and sum(stage_bytes.values()) > _MAX_WEIGHT_BYTES:
            return math.inf
        return estimate_mean_ms(cascade, targets) / (1 - min_saving) ** len(subset)

    best = frozenset[int]()
    while options:
        smaller = [best - {option} for option in best]
        larger = [subset | {option} for subset in (best, *smaller) for option in options]
        neighbour = min([best, *smaller, *larger], key=compute_cost)
        if compute_cost(neighbour) == compute_cost(best):
            break
        best = neighbour
    return sorted(best)


def estimate_mean_ms(cascade: Sequence[Candidate], targets: NDArray[np.int32]) -> float:
    """Return the mean time per image of `cascade`, at small losses of accuracy."""
    trace, timings = describe_cascade(cascade, targets)
    early_ms = compute_ms_at_small_losses(trace, timings, "top", _COMPARED_LOSSES)
    return (1 - _DEFERRED_FRACTION) * early_ms + _DEFERRED_FRACTION * sum(timings)


def describe_cascade(
    cascade: Sequence[Candidate], targets: NDArray[np.int32]
) -> tuple[Trace, list[float]]:
    """Return the trace and the segment times from which the solver finds thresholds."""
    elapsed_ms: dict[str, float] = {}
    timings = []
    for candidate in cascade:
        # A segment continues from the previous exit of its stage.
        body_ms = max(candidate.ms - elapsed_ms.get(candidate.stage, 0), 0)
        timings.append(body_ms + candidate.head_ms)
        elapsed_ms[candidate.stage] = candidate.ms
    return Trace.from_probabilities([c.probabilities for c in cascade], targets), timings
