"""Measure the service's CPU time for a 640x480 frame of the CSI camera, without inference.

python -m bench.frame flowers.edgeexit

It runs the service with the default config and all built-in observers. A fake `rpicam-vid`
relays frames from a FIFO, and a virtual clock advances at 15 frames/s. Only device dependencies
are imported, and every time is read from `time.perf_counter`, so that it runs on the simulated Pi.
"""

import argparse
import json
import os
import pkgutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any, BinaryIO
from unittest.mock import patch

import cv2
import numpy as np
from cv2.typing import MatLike

from bench.support.clips import FPS, NoisySensor, encode_i420
from edgeexit.camera import Box, FrameSource, MotionGate, SubjectFinder, open_source
from edgeexit.config.camera import CameraSettings, MotionSettings
from edgeexit.data.pixels import YuvImage
from edgeexit.service.daemon import JournalLogger, SystemdNotifier, add_plugins
from edgeexit.service.loop import Dependencies, Service
from edgeexit.service.observer import FrameResult, Observer

SIZE = (640, 480)
ENGINE_CALLS = (
    "onnxruntime.InferenceSession.run_with_iobinding",
    "ai_edge_litert.interpreter.Interpreter.invoke",
)
"""The methods whose time counts as inference."""
_RPICAM_VID = """#!/bin/sh
[ "$1" = --list-cameras ] && exec echo '0 : imx219 [3280x2464 10-bit RGGB] (/base/imx219)'
exec cat "$(dirname "$0")/frames"
"""
_SENSOR = NoisySensor(SIZE, drift=0)


def create_scene(seed: int) -> MatLike:
    """Return smooth colour gradients with sharp lines."""
    rng = np.random.default_rng(seed)
    scene = cv2.resize(rng.integers(60, 190, (6, 8, 3), np.uint8), SIZE)
    for start, end in (rng.random((12, 2, 2)) * SIZE).astype(int).tolist():
        cv2.line(scene, start, end, rng.integers(20, 230, 3).tolist(), 9)
    return scene


def add_subjects(scene: MatLike, count: int, step: int) -> MatLike:
    """Return `scene` with `count` subjects of 120x100 pixels, moved 8 pixels for each `step`."""
    scene = scene.copy()
    for index in range(count):
        texture = np.random.default_rng(index).integers(0, 256, (5, 5, 3), np.uint8)
        box = Box(40 + 8 * step % 440, 60 + 240 * index, 120, 100)
        box.cut(scene)[:] = cv2.resize(texture, box[2:], interpolation=cv2.INTER_NEAREST)
    return scene


def capture_frames(get_scene: Callable[[int], MatLike], count: int) -> list[bytes]:
    """Return noisy I420 frames. They are made on a thread that the simulator does not time."""

    def encode_frames() -> list[bytes]:
        return [encode_i420(_SENSOR.expose(get_scene(step), 0)) for step in range(count)]

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(encode_frames).result()


class Harness(Observer):
    """Sends one frame at a time through the CSI camera's pipe, and times the loop's step."""

    service: Service
    source: FrameSource

    def __init__(self, pipe: BinaryIO) -> None:
        self.now = self.engine_s = 0.0
        self.result: FrameResult | None = None
        self.ticked = False
        self._pipe = pipe

    def open_source(self, settings: CameraSettings) -> FrameSource:
        self.source = open_source(settings, lambda: self.now)
        return self.source

    def time_engine_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            self.engine_s += time.perf_counter() - started
            return result

        return call_timed

    def time_frame(self, frame: bytes) -> float:
        """Return the milliseconds of the step that processes `frame`, without inference."""
        self.now += 1 / FPS
        # The loop waits for the frame, as it does for a real camera's.
        sender = threading.Timer(0.05, self._send_frame, [frame])
        sender.start()
        self.result = None
        while self.result is None:
            self.ticked, self.engine_s = False, 0.0
            started = time.perf_counter()
            self.service.run_step()
            elapsed = time.perf_counter() - started
        sender.join()
        return 1000 * (elapsed - self.engine_s)

    def _send_frame(self, frame: bytes) -> None:
        self._pipe.write(frame)
        self._pipe.flush()

    def on_frame(self, result: FrameResult) -> None:
        self.result = result

    def on_tick(self) -> None:
        self.ticked = True


@contextmanager
def start_service(model: str) -> Iterator[Harness]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "rpicam-vid").write_text(_RPICAM_VID)
        (directory / "rpicam-vid").chmod(0o755)
        os.mkfifo(directory / "frames")
        stack.enter_context(patch.dict(os.environ, PATH=f"{directory}{os.pathsep}{os.defpath}"))
        descriptor = os.open(directory / "frames", os.O_RDWR)
        harness = Harness(stack.enter_context(os.fdopen(descriptor, "wb")))
        for name in ENGINE_CALLS:
            stack.enter_context(patch(name, harness.time_engine_call(pkgutil.resolve_name(name))))
        # Timing the segments would take minutes on the simulator.
        stack.enter_context(patch("edgeexit.service.models.loading.apply_timings"))
        config = directory / "edgeexit.toml"
        config.write_text(f"model = {json.dumps(model)}\n[camera]\nsettle_seconds = 0\n")
        dependencies = Dependencies(clock=lambda: harness.now, open_source=harness.open_source)
        service = add_plugins(
            Service(config, [JournalLogger(), SystemdNotifier(), harness], dependencies)
        )
        harness.service = stack.enter_context(service)
        while not harness.source.is_powered:
            service.run_step()
        [frame] = capture_frames(create_scene, 1)
        while not service.active_config.loaded_model.is_tuned:
            harness.time_frame(frame)
            time.sleep(0.5)
        yield harness


def time_steps(harness: Harness, frames: list[bytes], classified: bool) -> dict[str, float]:
    """Return the median step time by exit, with and without the 4 Hz housekeeping tick."""
    samples: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)
    harness.time_frame(frames[0])
    for frame in frames[1:]:
        ms = harness.time_frame(frame)
        assert harness.result
        fresh = harness.result.fresh
        if bool(fresh) == bool(harness.engine_s) == classified:
            name = f"exit_{fresh[0].prediction.exit}" if fresh else "gated"
            samples[name, harness.ticked].append(ms)
    # A periodic refresh classifies one still frame.
    if sum(map(len, samples.values())) < len(frames) - 2:
        raise SystemExit("The gate misjudged frames, or ENGINE_CALLS lacks this model's engine.")
    return {
        f"{name}{'_with_tick' if ticked else ''}": round(median(times), 3)
        for (name, ticked), times in sorted(samples.items())
    }


def time_finder(subject_count: int, frame_count: int) -> dict[str, float]:
    """Return the milliseconds of `SubjectFinder.find`, after the gate as in the service."""
    gate, finder = MotionGate(MotionSettings()), SubjectFinder(MotionSettings())
    empty = create_scene(0)
    frames = capture_frames(
        lambda step: add_subjects(empty, subject_count if step else 0, step), frame_count + 2
    )
    samples = []
    for step, frame in enumerate(frames):
        image = YuvImage.from_i420(frame, *SIZE)
        gate.check(image, step / FPS)
        started = time.perf_counter()
        boxes = finder.find(image, step / FPS)
        samples.append(1000 * (time.perf_counter() - started))
        if step and len(boxes) != subject_count:
            raise SystemExit(f"Found {len(boxes)} subjects, expected {subject_count}.")
    return {"mean": round(mean(samples[2:]), 3), "max": round(max(samples[2:]), 3)}


def measure_frame(model: str, frame_count: int) -> dict[str, object]:
    cv2.setNumThreads(0)
    scene, count = create_scene(0), frame_count + 1
    still = capture_frames(lambda _: scene, count)
    moving = capture_frames(lambda step: add_subjects(scene, 1, step), count)
    changing = capture_frames(create_scene, count)
    with start_service(model) as harness:
        return {
            "input_px": harness.service.active_config.loaded_model.model.manifest.inputs[0].width,
            "still_ms": time_steps(harness, still, classified=False),
            "moving_subject_ms": time_steps(harness, moving, classified=True),
            "new_scene_ms": time_steps(harness, changing, classified=True),
            # Long enough to include one update of the background.
            "finder_ms_by_subjects": {count: time_finder(count, 2 * FPS) for count in range(3)},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a bundle's path, or an embedded model's name")
    parser.add_argument("--frames", type=int, default=12, help="frames timed for each metric")
    arguments = parser.parse_args()
    path = Path(arguments.model)
    model = str(path.resolve()) if path.exists() else arguments.model
    print(json.dumps(measure_frame(model, arguments.frames), indent=2))


if __name__ == "__main__":
    main()
