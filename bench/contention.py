"""Check that `auto` holds a frame rate that `balanced` misses while every core is busy.

python -m bench.contention flowers.edgeexit flowers-test/
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click
import cv2

import edgeexit
from bench.support.clips import list_labelled_photos
from bench.support.results import save_result
from edgeexit.bundle.archive import read_bundle
from edgeexit.camera import Frame, FrameSource
from edgeexit.data.images import ImageArray, read_image
from edgeexit.policy.replay import Replay
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.service.loop import Dependencies, Service
from edgeexit.service.models.timings import apply_timings

MIN_FPS_FRACTION = 0.9
CAMERA_FPS = 10_000
# The loop is orphaned, because the service counts its children's CPU load as its own.
# The alarm ends it if the benchmark is killed.
BUSY_LOOP_SCRIPT = """
import os, signal
if child := os.fork():
    raise SystemExit(print(child))
os.close(1)
signal.alarm(180)
while True: pass
"""


class PhotoSource(FrameSource):
    """A source that is faster than any target rate, and returns the next photo at each read."""

    name = "photos"

    def __init__(self, photos: Sequence[tuple[ImageArray, str]]) -> None:
        self._photos, self._started = photos, time.monotonic()
        self.read_count = 0

    def read(self, timeout: float = 0.5) -> Frame:
        now = time.monotonic()
        self.read_count += 1
        self.frame_count = int((now - self._started) * CAMERA_FPS)
        return Frame(now, lambda: self._photos[self.read_count % len(self._photos)][0])

    def close(self) -> None:
        pass


class ServiceMeter:
    """Measures a service. `accuracies` maps each plan's expected ms to its test accuracy."""

    def __init__(
        self, service: Service, camera: PhotoSource, accuracies: dict[float, float]
    ) -> None:
        self._service, self._camera, self._accuracies = service, camera, accuracies

    def measure_for(self, seconds: float) -> dict[str, Any]:
        """Run the service for `seconds`, and return its frame rate and accuracy.

        A short run covers few photos, so each frame is scored with the active plan's accuracy.
        """
        frame_counts: Counter[float] = Counter()
        started = time.monotonic()
        while time.monotonic() - started < seconds:
            count, poll_time = self._camera.read_count, time.monotonic() + 0.25
            while time.monotonic() < poll_time:
                self._service.run_step()
            status = self._service.status()
            frame_counts[status.expected_ms or 0] += self._camera.read_count - count
        accuracies = self._accuracies
        accuracy_sum = sum(
            accuracies[min(accuracies, key=lambda k: abs(k - ms))] * n
            for ms, n in frame_counts.items()
        )
        return {
            "fps": round(frame_counts.total() / (time.monotonic() - started), 1),
            "accuracy": round(accuracy_sum / frame_counts.total(), 2),
            "expected_ms": round(status.expected_ms or 0, 4),
            "reason": status.reason,
        }


@contextmanager
def load_cpu(process_count: int) -> Iterator[None]:
    cores, pids = sorted(os.sched_getaffinity(0)), []
    try:
        for index in range(process_count):
            pids.append(int(subprocess.check_output([sys.executable, "-ISc", BUSY_LOOP_SCRIPT])))
            os.sched_setaffinity(pids[-1], {cores[index % len(cores)]})
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def compare_modes(
    path: Path, photos: Sequence[tuple[ImageArray, str]], process_count: int, directory: Path
) -> dict[str, Any]:
    @contextmanager
    def start_service(settings: str) -> Iterator[ServiceMeter]:
        config, camera = directory / "edgeexit.toml", PhotoSource(photos)
        config.write_text(f"model = '{path}'\nstate_dir = '.'\n{settings}\n[motion]\ngate = false")
        with Service(config, dependencies=Dependencies(open_source=lambda _: camera)) as service:
            meter = ServiceMeter(service, camera, accuracies)
            meter.measure_for(2.5)  # Loads the cached timings and the operating points.
            yield meter

    def measure_fixed_point(step: int, fps: float) -> dict[str, Any]:
        goal = operating_points[step].goal
        goal_toml = (
            f"budget_ms = {goal.budget_ms}" if goal.budget_ms else f"max_loss = {goal.max_loss}"
        )
        with start_service(
            f"mode = 'a'\n[modes.a]\nlike = 'full'\nmax_fps = {fps}\n{goal_toml}"
        ) as meter:
            return meter.measure_for(5) | {"step": step}

    model = edgeexit.load(path)
    apply_timings(model, directory, nullcontext())
    operating_points = model.ladder("balanced", "survival")
    # Each photo runs every segment once, and each plan is replayed on that trace.
    labelled_images = ((image, model.labels.index(label)) for image, label in photos)
    trace = SegmentExecutor(read_bundle(path)).record_trace(labelled_images)
    replay = Replay(
        trace,
        model.timings,
        operating_points[0].thresholds.stop_rule,
        operating_points[0].label_map,
    )
    scores = [100 * replay.compute_expected(plan.thresholds).accuracy for plan in operating_points]
    accuracies = {
        plan.expected.ms: score for plan, score in zip(operating_points, scores, strict=True)
    }
    with load_cpu(process_count):
        # The target is the geometric mean of the rates at the first and last operating points.
        extremes = [
            measure_fixed_point(step, CAMERA_FPS) for step in (0, len(operating_points) - 1)
        ]
        target = round(math.sqrt(extremes[0]["fps"] * extremes[1]["fps"]))
        attempts, failing_step, passing_step = (
            [measure_fixed_point(0, target)],
            0,
            len(operating_points) - 1,
        )
        while passing_step - failing_step > 1:
            attempts.append(measure_fixed_point(step := (failing_step + passing_step) // 2, target))
            failing_step, passing_step = (
                (failing_step, step)
                if attempts[-1]["fps"] >= MIN_FPS_FRACTION * target
                else (step, passing_step)
            )
    with start_service(f"[power]\ntarget_fps = {target}") as meter:
        auto = {"before": meter.measure_for(4)}
        with load_cpu(process_count):
            auto |= {"first_8_s": meter.measure_for(8), "busy": meter.measure_for(30)}
        unloaded_at = time.monotonic()
        while meter.measure_for(0.5)["expected_ms"] != auto["before"]["expected_ms"]:
            if time.monotonic() - unloaded_at > 60:
                raise click.ClickException("auto did not return to balanced within a minute.")
        recovery_s = round(time.monotonic() - unloaded_at, 1)
        auto["after"] = meter.measure_for(4)
    return {
        "busy_processes": process_count,
        "target_fps": target,
        "unpaced_fps": {"balanced": extremes[0]["fps"], "survival": extremes[1]["fps"]},
        "balanced": attempts[0],
        "fixed": attempts[1:],
        "operating_point_accuracy": [round(score, 2) for score in scores],
        "best_fixed_accuracy": round(max(scores[passing_step:]), 2),
        "auto": auto,
        "back_at_balanced_s": recovery_s,
    }


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--per-core", default=3, help="Busy processes on each core.")
def main(model: Path, directory: Path, per_core: int) -> None:
    cv2.setNumThreads(0)
    photos = [(read_image(photo.path), photo.label) for photo in list_labelled_photos(directory)]
    with tempfile.TemporaryDirectory() as scratch:
        metrics = compare_modes(
            model, photos, per_core * len(os.sched_getaffinity(0)), Path(scratch)
        )
    save_result("contention", {"model": model.name, "photos": len(photos), **metrics})


if __name__ == "__main__":
    main()
