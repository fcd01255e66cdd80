"""Running the exit rule over a trace, without the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeexit.config.modes import StopRule
from edgeexit.policy.labels import ALL_CLASSES, LabelMap
from edgeexit.policy.rule import is_ignored, is_unknown, score_exit, select_group, should_exit
from edgeexit.policy.thresholds import Expected, Thresholds
from edgeexit.policy.trace import Trace


class Outcomes(NamedTuple):
    """The result for each image. Images are on the last axis of each array."""

    exit_index: NDArray[Any]
    """Zero-based."""
    is_correct: NDArray[Any]
    """Whether the top class or group is correct, whatever the outcome."""
    reference_probability: NDArray[Any]
    """The probability that the last exit gives to that class or group."""
    is_unknown: NDArray[Any]
    is_ignored: NDArray[Any]


class Replay:
    """A trace, scored under `stop_rule`, with `timings` in milliseconds per segment."""

    def __init__(
        self,
        trace: Trace,
        timings: Sequence[float],
        stop_rule: StopRule,
        label_map: LabelMap = ALL_CLASSES,
    ) -> None:
        self.trace, self.stop_rule, self.label_map = trace, stop_rule, label_map
        self.ms_at_exit = np.cumsum(timings)
        self.last_exit_index = last_index = len(timings) - 1
        history = list(trace.probabilities)
        self.exit_scores = [
            score_exit(history[: index + 1], ood_scores, stop_rule, label_map, index == last_index)
            for index, ood_scores in enumerate(trace.ood_scores)
        ]
        predictions = [scores.probabilities.argmax(axis=-1) for scores in self.exit_scores]
        self.is_correct_by_exit = [classes == trace.targets for classes in predictions]
        self.reference_probabilities = [
            history[-1][np.arange(len(trace)), classes] for classes in predictions
        ]
        """For each exit, the probability that the last exit gives to its predicted classes."""

    def compute_exit_indices(self, thresholds: Thresholds) -> NDArray[Any]:
        """Return the zero-based exit at which each image stops.

        A threshold may be a column of candidates: the result then has a row for each.
        """
        exit_indices = np.full(len(self.trace), self.last_exit_index, np.int8)
        for index in reversed(range(self.last_exit_index)):
            stops = should_exit(self.exit_scores[index], thresholds, index)
            exit_indices = np.where(stops, np.int8(index), exit_indices)
        return exit_indices

    def compute_outcomes(self, thresholds: Thresholds) -> Outcomes:
        exit_indices = self.compute_exit_indices(thresholds)
        image_indices, targets = np.arange(len(self.trace)), self.trace.targets
        arrays = [np.zeros(exit_indices.shape, dtype) for dtype in (bool, "f4", bool, bool)]
        for index, scores in enumerate(self.exit_scores):
            correct, reference = self.is_correct_by_exit[index], self.reference_probabilities[index]
            if (reference_groups := self.exit_scores[-1].group_probabilities) is not None:
                group = select_group(scores, thresholds, index)
                is_member = self.label_map.group_members[group, targets] > 0
                correct = np.where(group < 0, correct, is_member)
                reference = np.where(group < 0, reference, reference_groups[image_indices, group])
            unknown = is_unknown(scores, thresholds, index)
            ignored = ~unknown & is_ignored(scores, thresholds, index, self.label_map)
            stops = exit_indices == index
            for array, values in zip(arrays, (correct, reference, unknown, ignored), strict=True):
                np.copyto(array, values, where=stops)
        return Outcomes(exit_indices, *arrays)

    def compute_mean_ms(self, exit_indices: NDArray[Any]) -> Any:
        return self.ms_at_exit[exit_indices].mean(axis=-1)

    def compute_expected(self, thresholds: Thresholds) -> Expected:
        outcomes = self.compute_outcomes(thresholds)
        image_counts = np.bincount(self.trace.targets)
        correct_counts = np.bincount(self.trace.targets, outcomes.is_correct)
        recalls = np.where(image_counts > 0, correct_counts / image_counts.clip(1), np.inf)
        exit_counts = np.bincount(outcomes.exit_index, minlength=self.last_exit_index + 1)
        return Expected(
            accuracy=float(outcomes.is_correct.mean()),
            weakest_class=int(recalls.argmin()),
            weakest_recall=float(recalls.min()),
            ms=float(self.compute_mean_ms(outcomes.exit_index)),
            exit_fractions=tuple((exit_counts / len(self.trace)).tolist()),
            unknown_fraction=float(outcomes.is_unknown.mean()),
            correct_fraction=float((outcomes.is_correct & ~outcomes.is_unknown).mean()),
        )
