"""One row of a benchmark report, and the metrics in it."""

from typing import Any, Literal

import numpy as np
from msgspec import Struct, field

from edgeexit.benchmark.runner import BenchmarkCase
from edgeexit.bundle.manifest import Manifest
from edgeexit.runtime.planner import Plan


class BenchmarkResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A row of `bench --json`. Fractions run from 0 to 1. A None is omitted from the JSON."""

    mode: str
    """A mode's name, or a baseline's."""
    threads: int
    image_count: int = field(name="pictures")
    fps: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    speed_up: float
    """Relative to the network without exits, on the same number of threads."""
    watts: float
    joules_per_frame: float
    energy_source: Literal["sensor", "calibrated", "estimate"]

    # Only with labelled images:
    accuracy: float | None = None
    correct_fraction: float | None = field(default=None, name="correct_share")
    """`accuracy`, with each unknown image counted as an error."""
    efficiency: float | None = None
    """The speed-up times the accuracy."""
    unknown_fraction: float | None = field(default=None, name="unknown_share")

    # Only without images, as stored in the bundle:
    expected_accuracy: float | None = None
    expected_agreement: float | None = None
    expected_correct_fraction: float | None = field(default=None, name="expected_correct_share")

    # Only for modes:
    macs: int | None = None
    exit_fractions: list[float] | None = field(default=None, name="exit_shares")
    peak_memory_mb: float | None = None
    """The process's resident size after the model has run, before any baseline is loaded."""

    @property
    def score(self) -> float | None:
        """The measured accuracy, or else the stored accuracy or agreement."""
        scores = (self.accuracy, self.expected_accuracy, self.expected_agreement)
        return next((score for score in scores if score is not None), None)


def compute_speed_metrics(case: BenchmarkCase, baseline: BenchmarkCase) -> dict[str, Any]:
    mean_ms = float(np.mean(case.ms))
    p50_ms, p99_ms = np.percentile(case.ms, [50, 99]).tolist()
    return {
        "image_count": len(case.ms),
        "fps": 1000 / mean_ms,
        "mean_ms": mean_ms,
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
        "speed_up": sum(baseline.ms) / sum(case.ms),
    }


def compute_cost_metrics(case: BenchmarkCase, manifest: Manifest) -> dict[str, Any]:
    macs_at_exit = np.cumsum([segment.macs for segment in manifest.segments])
    fractions = [case.exit_counts[index + 1] / len(case.ms) for index in range(len(macs_at_exit))]
    return {"macs": round(macs_at_exit @ fractions), "exit_fractions": fractions}


def compute_accuracy_metrics(case: BenchmarkCase, plan: Plan) -> dict[str, float]:
    """Return `accuracy` and `correct_fraction`. A group is correct if it has the true class."""
    label_map = plan.label_map
    groups = dict(zip(label_map.group_names, label_map.group_members, strict=True))
    correct_pairs = [
        (predicted, target)
        for predicted, target in case.prediction_counts
        if predicted in (target, label_map.labels[target])
        or (predicted in groups and groups[predicted][target])
    ]
    correct_count = sum(case.prediction_counts[pair] for pair in correct_pairs)
    rejected_count = sum(case.unknown_counts[pair] for pair in correct_pairs)
    return {
        "accuracy": correct_count / len(case.ms),
        "correct_fraction": (correct_count - rejected_count) / len(case.ms),
    }
