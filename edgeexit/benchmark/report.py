"""A whole benchmark: every mode and baseline on each thread count, and the board's conditions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, repeat
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from msgspec import Struct, structs

from edgeexit.benchmark.baselines import Baseline, create_no_exits_baseline
from edgeexit.benchmark.conditions import POLL_INTERVAL_S, ConditionMonitor, Conditions
from edgeexit.benchmark.machine import describe_machine, describe_software
from edgeexit.benchmark.results import (
    BenchmarkResult,
    compute_accuracy_metrics,
    compute_cost_metrics,
    compute_speed_metrics,
)
from edgeexit.benchmark.runner import (
    BenchmarkCase,
    create_mode_cases,
    create_scripted_cases,
    run_interleaved,
)
from edgeexit.bundle.archive import read_bundle
from edgeexit.bundle.manifest import Manifest, Measure
from edgeexit.config.power import PowerSettings
from edgeexit.config.values import Duration
from edgeexit.data.datasets import read_labelled_images, scan_held_out_split
from edgeexit.data.images import ImageArray
from edgeexit.names import to_printable
from edgeexit.power import Sensors
from edgeexit.progress import track_progress
from edgeexit.runtime.executor import create_noise_frame
from edgeexit.runtime.model import Model
from edgeexit.runtime.planner import Plan

_MIN_FRAME_COUNT, _MAX_FRAME_COUNT = 40, 200
_TARGET_MS_PER_MODE = 2000


@dataclass(frozen=True)
class BenchmarkDataset:
    """Labelled images. `read` is called once for each thread count."""

    description: str
    read: Callable[[], Iterable[tuple[ImageArray, int]]]


class BenchmarkReport(Struct, frozen=True, kw_only=True):
    """Field names are JSON keys."""

    model: str
    engine: str
    machine: str
    software: str
    data: str | None
    """The dataset's description. None if there was none, so that no accuracy was measured."""
    measure: Measure
    """The metric of the scores: accuracy with a dataset, and otherwise the bundle's."""
    conditions: Conditions
    power_board: str
    """The board whose power draw an estimate assumes."""
    power_board_is_here: bool
    modes: list[BenchmarkResult]
    baselines: list[BenchmarkResult]


def open_labelled_directory(directory: Path, manifest: Manifest) -> BenchmarkDataset:
    files = scan_held_out_split(directory, ("test", "val")).list_with_targets(manifest.labels)
    read_images = partial(read_labelled_images, files, manifest.min_decode_side)
    return BenchmarkDataset(to_printable(str(directory)), read_images)


def run_benchmark(
    model: Model,
    plans: Mapping[str, Plan],
    dataset: BenchmarkDataset | None,
    thread_counts: Sequence[int] = (1,),
    power: PowerSettings | None = None,
    load_baseline: Callable[[int], Baseline] | None = None,
) -> BenchmarkReport:
    """Measure `plans` and the network without exits, on `dataset` or else on synthetic frames.

    `model` must come from a file. `load_baseline` loads a further baseline for a thread count.
    Without `power`, energy is estimated and no time is spent sampling a power sensor.
    """
    if model.path is None:
        raise ValueError("model.path is None, but the baseline is built from the bundle's file.")
    frame = create_noise_frame()
    full_ms = min(model.predict(frame, "full").ms for _ in range(3))
    memory_mb = psutil.Process().memory_info().rss / 1e6
    frame_count = int(np.clip(_TARGET_MS_PER_MODE / full_ms, _MIN_FRAME_COUNT, _MAX_FRAME_COUNT))
    bundle = read_bundle(model.path)

    def measure_cases(threads: int) -> Iterator[BenchmarkResult]:
        baselines = [create_no_exits_baseline(bundle, model.engine, threads)]
        baselines += [load_baseline(threads)] if load_baseline else []
        baseline_cases = [BenchmarkCase(baseline.name, baseline.classify) for baseline in baselines]
        threaded_model = model if threads == model.threads else model.with_threads(threads)
        if dataset:
            mode_cases, labelled_images = create_mode_cases(threaded_model, plans), dataset.read()
        else:
            mode_cases = create_scripted_cases(threaded_model, plans, frame_count)
            title = f"Timing, threads: {threads}"
            labelled_images = track_progress(repeat((frame, 0), frame_count), title, frame_count)
        cases = mode_cases + baseline_cases
        images = cycle(run_interleaved(cases, labelled_images, monitor.poll_sensors))

        def create_result(case: BenchmarkCase, plan: Plan | None, **fields: Any) -> BenchmarkResult:
            """`plan` is the one whose predictions `case` gives, or None if it is only timed."""
            fields |= compute_speed_metrics(case, baseline_cases[0])
            energy = monitor.measure_energy(
                (lambda: case.classify(next(images))) if power else None,
                seconds=fields["mean_ms"] / 1000,
                cores=1000 * case.cpu_seconds / sum(case.ms),
            )
            if plan and dataset:
                fields |= compute_accuracy_metrics(case, plan)
                fields["efficiency"] = fields["accuracy"] * fields["speed_up"]
            elif plan:
                fields[f"expected_{model.manifest.measure}"] = plan.expected.accuracy
                if case in mode_cases:  # A baseline rejects no image as unknown.
                    fields["expected_correct_fraction"] = plan.expected.correct_fraction
            return BenchmarkResult(
                mode=case.name,
                threads=threads,
                watts=energy.watts,
                joules_per_frame=energy.joules,
                energy_source=energy.source,
                **fields,
            )

        for case in mode_cases:
            yield create_result(
                case,
                plans[case.name],
                unknown_fraction=case.unknown_counts.total() / len(case.ms) if dataset else None,
                peak_memory_mb=memory_mb,
                **compute_cost_metrics(case, model.manifest),
            )
        for case, baseline in zip(baseline_cases, baselines, strict=True):
            yield create_result(case, model.plan("full") if baseline.is_scored else None)

    settings = structs.replace(power or PowerSettings(), poll=Duration(POLL_INTERVAL_S))
    with Sensors(settings) as sensors:
        monitor = ConditionMonitor(settings, sensors)
        results = [result for threads in thread_counts for result in measure_cases(threads)]
        conditions = monitor.get_conditions()
    return BenchmarkReport(
        model=to_printable(model.path.name),
        engine=model.engine,
        machine=describe_machine(),
        software=describe_software(),
        data=dataset.description if dataset else None,
        measure="accuracy" if dataset else model.manifest.measure,
        conditions=conditions,
        power_board=monitor.board.name,
        power_board_is_here=monitor.board.is_host,
        modes=[result for result in results if result.exit_fractions],
        baselines=[result for result in results if not result.exit_fractions],
    )
