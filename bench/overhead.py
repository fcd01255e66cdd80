"""Measure the time that the service adds to capture plus inference, at 640x480 and at 1920x1080.

python -m bench.overhead flowers.edgeexit video/car-detection.mp4
"""

import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

import click
import cv2

from bench.support import interleaving
from bench.support.results import save_result
from edgeexit.data.video import read_video
from tests.camera import fakes

SIZES = ((640, 480), (1920, 1080))
FRAME_COUNT = 100
CASES = {
    interleaving.PLAIN: "",
    "gate_off": "web.port = 0\nmotion.gate = false",
    # The worst case: the gate does all its work, and then lets every frame through.
    "gate_on": "web.port = 0\nmotion.refresh_seconds = 0",
}


def measure_overhead(
    model: Path, video: Path, size: tuple[int, int], round_count: int
) -> dict[str, float]:
    frames = list(read_video(video))
    # Use the frames with the most motion, because the gate does almost no work on a still one.
    differences = [cv2.norm(a, b, cv2.NORM_L1) for a, b in pairwise(frames)]
    start = max(
        range(len(frames) - FRAME_COUNT),
        key=lambda index: sum(differences[index : index + FRAME_COUNT]),
    )
    images = [cv2.resize(frame, size) for frame in frames[start : start + FRAME_COUNT]]
    with tempfile.TemporaryDirectory() as directory:
        clip = fakes.write_video(Path(directory, "clip.mp4"), images, 15)
        with interleaving.start_processes(
            interleaving.write_configs(Path(directory), model, clip, CASES), FRAME_COUNT
        ) as processes:
            times = processes.time_rounds(round_count)
    plain = times.pop(interleaving.PLAIN)
    metrics = {"plain_ms": round(statistics.median(plain), 3)}
    for name, case_times in times.items():
        ratio = statistics.median(ms / base for ms, base in zip(case_times, plain, strict=True))
        metrics[f"{name}_added_percent"] = round(100 * (ratio - 1), 1)
    return metrics


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("video", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--rounds", "round_count", default=9)
def main(model: Path, video: Path, round_count: int) -> None:
    sizes = {
        "{}x{}".format(*size): measure_overhead(model, video, size, round_count) for size in SIZES
    }
    save_result(
        "overhead",
        {"model": model.name, "video": video.name, "rounds": round_count, "sizes": sizes},
    )


if __name__ == "__main__":
    main()
