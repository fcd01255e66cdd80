"""Timing benchmark cases in interleaved batches, from decoded image to prediction."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from time import perf_counter, process_time

import numpy as np
from msgspec.structs import replace

from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.policy.rule import NEVER
from edgeexit.runtime.inference import Answer
from edgeexit.runtime.model import Model
from edgeexit.runtime.planner import Plan

_BATCH_SIZE = 8
"""Images that one case runs before the next, so that all cases see the same machine load."""


@dataclass
class BenchmarkCase:
    """A mode or a baseline, and its measurements so far."""

    name: str
    classify: Callable[[ImageArray], Answer | int]
    ms: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    prediction_counts: Counter[tuple[str | int, int]] = field(default_factory=Counter)
    """The count of each (predicted name or class index, target) pair."""
    exit_counts: Counter[int] = field(default_factory=Counter)
    unknown_counts: Counter[tuple[str | int, int]] = field(default_factory=Counter)
    """The part of `prediction_counts` whose outcome was "unknown"."""

    def run_batch(self, batch: Iterable[tuple[ImageArray, int]]) -> None:
        cpu_started = process_time()
        for image, target in batch:
            started = perf_counter()
            prediction = self.classify(image)
            self.ms.append(1000 * (perf_counter() - started))
            self.record_prediction(prediction, target)
        self.cpu_seconds += process_time() - cpu_started

    def record_prediction(self, prediction: Answer | int, target: int) -> None:
        if isinstance(prediction, Answer):
            self.prediction_counts[prediction.top[0][0], target] += 1
            self.exit_counts[prediction.exit] += 1
            self.unknown_counts[prediction.top[0][0], target] += prediction.outcome == "unknown"
        else:
            self.prediction_counts[prediction, target] += 1


def run_interleaved(
    cases: Sequence[BenchmarkCase],
    labelled_images: Iterable[tuple[ImageArray, int]],
    after_batch: Callable[[], object] = lambda: None,
) -> list[ImageArray]:
    """Run every case on every image, with one batch in memory. Return the last batch's images."""
    remaining, rotation, images = iter(labelled_images), list(cases), list[ImageArray]()
    while batch := list(islice(remaining, _BATCH_SIZE)):
        for case in rotation:
            if not images:
                case.classify(batch[0][0])  # Warm up.
            case.run_batch(batch)
            after_batch()
        rotation, images = [*rotation[1:], rotation[0]], [image for image, _ in batch]
    if not images:
        raise EdgeExitError("None of the images could be read. Check the directory.")
    return images


def create_mode_cases(model: Model, plans: Mapping[str, Plan]) -> list[BenchmarkCase]:
    return [BenchmarkCase(name, partial(model.predict, mode=plan)) for name, plan in plans.items()]


def create_scripted_cases(
    model: Model, plans: Mapping[str, Plan], frame_count: int
) -> list[BenchmarkCase]:
    """Return cases whose `frame_count` frames stop at each exit as often as their plan expects."""
    quantiles = np.random.default_rng(0).permutation((np.arange(frame_count) + 0.5) / frame_count)
    forced_plans = [force_exit(model.plan("full"), index) for index in range(len(model.timings))]

    def create_classifier(plan: Plan) -> Callable[[ImageArray], Answer]:
        exit_indices = np.searchsorted(np.cumsum(plan.expected.exit_fractions)[:-1], quantiles)
        script = cycle([forced_plans[index] for index in exit_indices])
        return lambda frame: model.predict(frame, next(script))

    return [BenchmarkCase(name, create_classifier(plan)) for name, plan in plans.items()]


def force_exit(full: Plan, exit_index: int) -> Plan:
    """Return the plan `full`, changed so that every image stops at the zero-based `exit_index`."""
    min_confidences = list(full.thresholds.confidence)
    min_confidences[exit_index] = -NEVER
    thresholds = replace(full.thresholds, confidence=tuple(min_confidences))
    return dataclasses.replace(full, thresholds=thresholds)
