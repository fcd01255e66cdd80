"""Timing services in separate processes, one at a time, in alternating rounds.

Drift in the machine's speed then affects all cases equally. Each process runs this module.
"""

import itertools
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import cv2

import edgeexit
from edgeexit.config.loader import load_config
from edgeexit.service.daemon import serve
from edgeexit.service.models.timings import apply_timings
from edgeexit.service.observer import FrameResult, Observer

PLAIN = "plain"
"""The baseline case: a loop of `VideoCapture.read` and `predict`, without a service."""
_WARM_UP_S = 1.5  # The service solves its operating points in the background at first.


def write_configs(
    directory: Path, model: Path, video: Path, cases: Mapping[str, str]
) -> list[Path]:
    """Write a config for each of `cases`, which maps a name to extra TOML, and return the paths.

    All cases get the same segment timings, and therefore the same thresholds.
    """
    apply_timings(edgeexit.load(model), directory, nullcontext())
    source = f"[camera]\nsource = '{video}'\nloop = true\nrealtime = false"
    for name, case_toml in cases.items():
        (directory / name).mkdir()
        shutil.copy(directory / "timings.json", directory / name)
        header = f"model = '{model}'\nmode = 'balanced'\nstate_dir = '{name}'"
        (directory / f"{name}.toml").write_text(f"{header}\n{case_toml}\n{source}")
    return [directory / f"{name}.toml" for name in cases]


class InterleavedProcesses:
    def __init__(self, processes: dict[str, subprocess.Popen[str]]) -> None:
        self._processes = processes
        for name in processes:
            self._read_time(name)

    def time_rounds(self, round_count: int) -> dict[str, list[float]]:
        """Return each case's milliseconds per frame, in each round."""
        times: dict[str, list[float]] = {name: [] for name in self._processes}
        for _, (name, process) in itertools.product(range(round_count), self._processes.items()):
            print(file=process.stdin, flush=True)
            times[name].append(self._read_time(name))
        return times

    def _read_time(self, name: str) -> float:
        if line := next(iter(self._processes[name].stdout or ()), ""):
            return float(line)
        raise RuntimeError(f"{name} exited. Run `edgeexit serve` on its config to see why.")


@contextmanager
def start_processes(configs: list[Path], frame_count: int) -> Iterator[InterleavedProcesses]:
    """Yield a warmed-up process per config. A round is `frame_count` frames: the whole video."""
    with ExitStack() as stack:
        processes = {}
        for config in configs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(config), str(frame_count)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            processes[config.stem] = stack.enter_context(process)
            stack.callback(process.kill)
        yield InterleavedProcesses(processes)


class _FrameTimer(Observer):
    def __init__(self, frame_count: int) -> None:
        self._frames_per_round, self._frame_count, self._round_started = frame_count, 0, 0.0
        self._warm_up_end: float | None = None

    def on_frame(self, result: FrameResult) -> None:
        self.count_frame()

    def count_frame(self) -> None:
        self._frame_count += 1
        if self._frame_count % self._frames_per_round == 0:
            now = time.perf_counter()
            self._warm_up_end = self._warm_up_end or now + _WARM_UP_S
            if now >= self._warm_up_end:
                print(1000 * (now - self._round_started) / self._frames_per_round, flush=True)
                sys.stdin.readline()
                self._round_started = time.perf_counter()


def _run_plain_loop(path: Path, timer: _FrameTimer) -> None:
    config = load_config(path)
    model = edgeexit.load(config.model)
    apply_timings(model, config.state_dir, nullcontext())
    cv2.setNumThreads(0)
    while True:
        video = cv2.VideoCapture(config.camera.address, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        frame = None
        while (read := video.read(frame))[0]:
            model.predict(frame := read[1])
            timer.count_frame()


if __name__ == "__main__":
    _config, _timer = Path(sys.argv[1]), _FrameTimer(int(sys.argv[2]))
    if _config.stem == PLAIN:
        _run_plain_loop(_config, _timer)
    serve(_config, [_timer])
