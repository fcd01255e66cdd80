"""A bundle's test trace, replayed with the runtime's exit rule and with MACs as the cost."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from bench.papers.curves import compute_auc
from edgeexit import Goal
from edgeexit.bundle.archive import Bundle, read_bundle
from edgeexit.config.modes import StopRule
from edgeexit.data.datasets import Examples
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.ood import create_full_thresholds
from edgeexit.policy.replay import Replay
from edgeexit.policy.rule import NEVER
from edgeexit.policy.thresholds import Thresholds
from edgeexit.policy.trace import Trace
from edgeexit.progress import track_progress
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.training import Recipe, train
from edgeexit.training.trainer import hash_text
from export.datasets import Dataset

ALPHAS = np.array([NEVER, *(1 - np.geomspace(1e-4, 0.05, 30)), *np.linspace(0.94, 0, 95), -NEVER])
"""Thresholds shared by all exits, as in the thesis: from no early exit to all at the first."""
MAX_ACCURACY_LOSS = 0.01

work_argument = click.argument("work", type=click.Path(file_okay=False, path_type=Path))


class Curve(NamedTuple):
    cost: NDArray[Any]
    """A fraction of the MACs of all segments."""
    accuracy: NDArray[Any]


@dataclass(frozen=True)
class Evaluation:
    bundle: Bundle
    validation: Trace
    test: Trace

    @property
    def macs(self) -> list[int]:
        return [segment.macs for segment in self.bundle.manifest.segments]

    @property
    def accuracies(self) -> Any:
        return round_values((self.test.probabilities.argmax(-1) == self.test.targets).mean(-1))

    def create_replay(
        self, trace: Trace, rule: StopRule = "entropy", only: tuple[str, ...] = ()
    ) -> Replay:
        cost_fractions = [macs / sum(self.macs) for macs in self.macs]
        manifest = self.bundle.manifest
        label_map = LabelMap(manifest.labels, manifest.groups, Goal(only=only))
        return Replay(trace, cost_fractions, rule, label_map)

    def compute_curve(self, trace: Trace, rule: StopRule = "entropy") -> Curve:
        replay = self.create_replay(trace, rule)
        result = replay.compute_outcomes(create_uniform_thresholds(replay, ALPHAS))
        return Curve(replay.compute_mean_ms(result.exit_index), result.is_correct.mean(-1))

    def summarize_curve(self, rule: StopRule = "entropy") -> dict[str, Any]:
        """Return the AUC, and test results at the threshold that loses one point on validation."""
        validation_curve, test_curve = (
            self.compute_curve(self.validation, rule),
            self.compute_curve(self.test, rule),
        )
        index = np.where(
            validation_curve.accuracy >= validation_curve.accuracy[0] - MAX_ACCURACY_LOSS,
            validation_curve.cost,
            2,
        ).argmin()
        return {
            "auc": compute_auc(*test_curve, test_curve.cost.min(), 1),
            "cost at a point": round_values(test_curve.cost[index]),
            "accuracy there": round_values(test_curve.accuracy[index]),
        }

    def get_metrics(self) -> dict[str, Any]:
        metrics = {"accuracy": self.accuracies, "million MACs": to_millions(np.cumsum(self.macs))}
        return metrics | (self.summarize_curve() if self.macs[1:] else {})


def create_uniform_thresholds(replay: Replay, alphas: NDArray[Any]) -> Thresholds:
    """Return a column of candidates, each with one threshold for all the early exits."""
    thresholds = create_full_thresholds(replay, 0)
    return replace(
        thresholds,
        confidence=(*[to_column(alphas)] * replay.last_exit_index, thresholds.confidence[-1]),
    )


def to_column(values: NDArray[Any]) -> Any:
    return values.astype(np.float32)[:, None]


def evaluate_bundle(path: Path, test: Examples, build: Callable[[Path], object]) -> Evaluation:
    """Run the bundle at `path` on `test`. If the file is missing, call `build` first."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        build(path)
    bundle = read_bundle(path)
    assert bundle.trace is not None
    return Evaluation(
        bundle,
        bundle.trace,
        SegmentExecutor(bundle).record_trace(track_progress(test, "Testing", len(test))),
    )


def evaluate_recipe(recipe: Recipe, data: Dataset, work: Path) -> Evaluation:
    """Train `recipe`, unless `work` has it already, and measure its bundle."""
    return evaluate_bundle(
        get_cache_path(work, (recipe, data.training_set.compute_fingerprint())),
        data.test,
        lambda path: train(data.training_set, path, recipe, "fp32", checkpoints=work),
    )


def get_cache_path(work: Path, settings: object) -> Path:
    return work / f"{hash_text(repr(settings))}.edgeexit"


def round_values(values: Any) -> Any:
    return np.round(np.asarray(values, float), 4).tolist()


def to_millions(macs: Any) -> Any:
    return np.round(np.asarray(macs) / 1e6, 3).tolist()
