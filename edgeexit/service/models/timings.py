"""The segments' latencies on this device: measured at a model's first start, then cached."""

import logging
import os
import platform
import time
from contextlib import AbstractContextManager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from edgeexit.engines.registry import get_version
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.power.sysfs import read_board_model
from edgeexit.runtime.executor import create_noise_frame, measure_median_times
from edgeexit.runtime.model import Model

log = logging.getLogger(__name__)


class _TimingsFile(Struct):
    version: Literal[1]
    conditions: list[str]
    """The cache key: board, engines, threads and graphs. An SD card may move to another board."""
    ms: tuple[float, ...]


def apply_timings(model: Model, state_dir: Path, lock: AbstractContextManager[object]) -> None:
    """Set the timings of `model` from the cache in `state_dir`, or measure and cache them.

    `lock` is held by any other thread while it runs the model.
    """
    path = state_dir / "timings.json"
    versions = (f"{name} {get_version(name)}" for name in model.engine.split("+"))
    conditions = [
        f"{read_board_model(Path('/sys'))} {platform.machine()}, {os.cpu_count()} cores",
        f"{', '.join(versions)}, {model.threads} threads",
        *model.manifest.sha256.values(),
    ]
    with suppress(OSError, msgspec.DecodeError, EdgeExitError):
        cached = msgspec.json.decode(path.read_bytes(), type=_TimingsFile)
        if cached.conditions == conditions:
            model.set_timings(cached.ms)
            return
    model.set_timings(measure_timings(model, lock))
    times = ", ".join(f"{ms:.1f}" for ms in model.timings)
    log.info("On this device the segments take %s ms.", times)
    with suppress(OSError), atomic_write(path) as file:
        file.write(msgspec.json.encode(_TimingsFile(1, conditions, model.timings)))


def measure_timings(model: Model, lock: AbstractContextManager[object]) -> tuple[float, ...]:
    """Return each segment's median milliseconds, measured between frames.

    A run that overlapped a frame would slow both down, and double the engine's buffers.
    """
    frame = create_noise_frame()

    def time_segments() -> list[float]:
        with lock:
            end_times_ms = [prediction.ms for prediction in model.refine(frame)]
        time.sleep(0.001)  # The lock has no FIFO order, so let a waiting frame acquire it.
        return [end - start for start, end in pairwise([0.0, *end_times_ms])]

    return measure_median_times(time_segments)
