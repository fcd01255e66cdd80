"""Measure the service's frame rate, energy, memory, start-up time and idle CPU, by source.

python -m bench.service flowers.edgeexit video/*.mp4
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from bench.support.cli import EDGEEXIT_COMMAND
from bench.support.results import save_result
from bench.support.service import start_service
from edgeexit.config.editor import set_mode
from edgeexit.data.video import read_video
from edgeexit.service.control import read_status
from tests.camera import fakes

REPORT_KEYS = (
    "frames",
    "classified",
    "fps",
    "latency_ms",
    "watts",
    "joules_per_frame",
    "energy_source",
)


def read_report(config: Path) -> dict[str, Any]:
    report = json.loads(
        subprocess.check_output([*EDGEEXIT_COMMAND, "report", "--json", "-c", str(config)])
    )
    return {key: report[key] for key in REPORT_KEYS}


def measure_video(model: Path, video: Path) -> dict[str, Any]:
    with start_service(model, f"source = '{video}'") as service:
        if service.process.wait():
            raise click.ClickException(f"The service failed on {video}.")
        return read_report(service.config) | {"first_answer_s": service.first_answer_s}


def measure_live_source(model: Path, camera_toml: str, idle_s: float) -> dict[str, Any]:
    """Run a live source in `auto`, then switch to `survival` and leave it there."""
    with start_service(model, camera_toml) as service:
        process, config = service.process, service.config
        time.sleep(6)
        metrics = read_report(config) | {"first_answer_s": service.first_answer_s}
        started = time.monotonic()
        set_mode(config, "survival")
        while read_status(config).active_mode != "survival":
            time.sleep(0.02)
        metrics["mode_switch_s"] = round(time.monotonic() - started, 2)
        time.sleep(1)
        cpu_before_s = sum(process.cpu_times()[:2])
        time.sleep(idle_s)
        idle = (sum(process.cpu_times()[:2]) - cpu_before_s) / idle_s
        return metrics | {
            "survival_cpu_percent": round(100 * idle, 2),
            "peak_mb": service.read_peak_mb(),
        }


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument(
    "videos", nargs=-1, required=True, type=click.Path(resolve_path=True, path_type=Path)
)
@click.option("--idle", default=30.0, help="Seconds in survival for each live source.")
def main(model: Path, videos: tuple[Path, ...], idle: float) -> None:
    image = next(read_video(videos[0]))
    sources = {video.name: measure_video(model, video) for video in videos}
    sources["looping video"] = measure_live_source(
        model, f"source = '{videos[0]}'\nloop = true", idle
    )
    with fakes.FakeStream(image, fps=15) as stream:
        sources["MJPEG stream"] = measure_live_source(model, f"source = '{stream.url}'", idle)
    with tempfile.TemporaryDirectory() as directory:
        csi_camera = fakes.FakeCsiCamera(directory)
        csi_camera.set_image(image)
        os.environ["PATH"] = csi_camera.path
        sources["fake rpicam-vid"] = measure_live_source(model, "source = 'csi'", idle)
    first_s = statistics.median(metrics["first_answer_s"] for metrics in sources.values())
    save_result(
        "service", {"model": model.name, "median_first_answer_s": first_s, "sources": sources}
    )


if __name__ == "__main__":
    main()
