"""Resumable inference on one image, and the scheduling of several images under one deadline."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal

from edgeexit.data.images import ImageArray
from edgeexit.data.pixels import YuvImage
from edgeexit.errors import EdgeExitError
from edgeexit.policy.rule import (
    ExitScores,
    is_ignored,
    is_unknown,
    score_exit,
    select_group,
    should_exit,
)
from edgeexit.policy.trace import Floats
from edgeexit.runtime.executor import SegmentExecutor, TensorCache
from edgeexit.runtime.planner import Plan

Outcome = Literal["classified", "unknown", "ignored"]
_TOP_COUNT = 5
_MAX_SORTED_LABELS = 32
"""Up to this many labels, sorting in Python is faster than repeated numpy argmax calls."""
_PROBABILITY_KEY = itemgetter(1)
_FIRST_SEGMENT_SPEEDUP = 1.3
"""How much faster than its timing a first segment can be on the same CPU: a crop is resized
faster than a frame, and a small network stays in the CPU cache."""


@dataclass(slots=True)
class Answer:
    label: str | None
    """None unless the outcome is "classified"."""
    outcome: Outcome
    top: list[tuple[str, float]]
    """Up to five (label, probability) pairs, most probable first, whatever the outcome."""
    confidence: float
    """The probability of `top[0]`."""
    exit: int
    """The exit at which inference stopped, counting from 1."""
    ms: float
    """The time spent on this image."""


class Inference:
    """One image's progress through the segments. It can pause after any exit."""

    __slots__ = ("_image", "_plan", "_scores", "cache", "exit_count", "is_finished")
    _scores: ExitScores

    def __init__(self, cache: TensorCache, image: ImageArray | YuvImage, plan: Plan) -> None:
        self.cache, self._image, self._plan = cache, image, plan
        self.exit_count = 0
        """The number of exits run so far."""
        self.is_finished = False

    def run_next_segment(self) -> None:
        """Run the next segment, and set `is_finished` by the exit rule."""
        cache, plan, exit_index = self.cache, self._plan, self.exit_count
        cache.run_segment(exit_index, self._image)
        self.exit_count = exit_index + 1
        is_last = self.exit_count == len(cache.segment_calls)
        self._scores = score_exit(
            cache.probabilities[: exit_index + 1],
            cache.ood_scores[exit_index].item(),
            plan.thresholds.stop_rule,
            plan.label_map,
            is_last,
        )
        self.is_finished = is_last or should_exit(self._scores, plan.thresholds, exit_index)

    def create_answer(self, ms: float) -> Answer:
        """Return the latest exit's prediction. It shares no memory with the cache."""
        scores, exit_index = self._scores, self.exit_count - 1
        thresholds, label_map = self._plan.thresholds, self._plan.label_map
        top = get_top_labels(scores.probabilities, label_map.labels)
        groups = scores.group_probabilities
        if groups is not None and (group := int(select_group(scores, thresholds, exit_index))) >= 0:
            top = [(label_map.group_names[group], float(groups[group])), *top[: _TOP_COUNT - 1]]
        label, confidence = top[0]
        if not 0 <= confidence <= 1.01:  # A graph can pass the test at load, and overflow later.
            raise EdgeExitError("The model outputs no valid numbers. Train or export it again.")
        if is_unknown(scores, thresholds, exit_index, is_cut_short=not self.is_finished):
            return Answer(None, "unknown", top, confidence, self.exit_count, ms)
        if is_ignored(scores, thresholds, exit_index, label_map):
            return Answer(None, "ignored", top, confidence, self.exit_count, ms)
        return Answer(label, "classified", top, confidence, self.exit_count, ms)


def get_top_labels(probabilities: Floats, labels: tuple[str, ...]) -> list[tuple[str, float]]:
    """Return `Answer.top`. Labels with equal probabilities keep their order."""
    if len(labels) <= _MAX_SORTED_LABELS:
        pairs = zip(labels, probabilities.tolist())  # noqa: B905
        return sorted(pairs, key=_PROBABILITY_KEY, reverse=True)[:_TOP_COUNT]
    remaining, top = probabilities.copy(), []
    for _ in range(_TOP_COUNT):
        index = remaining.argmax()
        top.append((labels[index], remaining.item(index)))
        remaining[index] = -1
    return top


def predict_by_deadline(
    deadline: float,
    images: Sequence[ImageArray | YuvImage],
    executor: SegmentExecutor,
    plan: Plan,
    timings: Sequence[float],
    clock: Callable[[], float],
) -> list[Answer]:
    """Run the first exit on every image, then further exits on the least confident images.

    `deadline` is a time on `clock`, in seconds. A segment starts only if it should end by then,
    estimated from how this call's segments have compared with their `timings` so far. So the
    estimate adapts at once to a busy or throttled CPU.
    """
    answers: dict[int, Answer] = {}
    queue: list[tuple[float, int, Inference]] = []
    started = now = clock()
    planned_ms = 0.0

    def run_next_segment(index: int, inference: Inference) -> None:
        nonlocal now, planned_ms
        planned_ms += timings[inference.exit_count]
        inference.run_next_segment()
        previous_ms = answers[index].ms if index in answers else 0.0
        answers[index] = inference.create_answer(previous_ms + 1000 * (clock() - now))
        if inference.is_finished:
            executor.release_cache(inference.cache)
        else:
            heapq.heappush(queue, (answers[index].confidence, index, inference))
        now = clock()

    for index, image in enumerate(images):
        run_next_segment(index, Inference(executor.acquire_cache(), image, plan))
    while queue:
        _, index, inference = heapq.heappop(queue)
        slowdown = _estimate_slowdown(1000 * (now - started) / planned_ms)
        if now + slowdown * timings[inference.exit_count] / 1000 <= deadline:
            run_next_segment(index, inference)
        else:
            executor.release_cache(inference.cache)
    return list(answers.values())


def _estimate_slowdown(observed: float) -> float:
    """Return the next segment's expected ratio of actual to planned time, from that `observed`."""
    return observed if observed >= 1 else min(1, _FIRST_SEGMENT_SPEEDUP * observed)
