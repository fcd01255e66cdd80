"""Measure the frame rate with the web page and MQTT, without viewers and with ten.

python -m bench.viewers flowers.edgeexit video/car-detection.mp4      # needs mosquitto
"""

import statistics
import tempfile
import time
from pathlib import Path

import click

from bench.support import interleaving
from bench.support.results import save_result
from bench.support.service import (
    VIEWER_COUNT,
    connect_viewers,
    format_mqtt_table,
    get_web_port,
    start_broker,
)
from edgeexit.data.video import read_video

GATE_OFF = "motion.gate = false"


def measure_frame_rates(
    model: Path, video: Path, broker_port: int, round_count: int
) -> dict[str, float]:
    cases = {"bare": f"{GATE_OFF}\nweb.enabled = false"}
    for name in ("unwatched", "watched"):
        cases[name] = f"{GATE_OFF}\nweb.port = 0\n{format_mqtt_table(broker_port, name)}"
    frame_count = sum(1 for _ in read_video(video))
    with tempfile.TemporaryDirectory() as directory:
        configs = interleaving.write_configs(Path(directory), model, video, cases)
        with (
            interleaving.start_processes(configs, frame_count) as processes,
            connect_viewers(get_web_port(configs[-1])) as received,
        ):
            # The web server starts at the first request, so visit the unwatched service once.
            with connect_viewers(get_web_port(configs[1])) as first_frames:
                while not (first_frames and received):
                    time.sleep(0.1)
            times = processes.time_rounds(round_count)
    bare_times = times.pop("bare")
    metrics = {"bare_fps": round(1000 / statistics.median(bare_times), 1)}
    for name, case_times in times.items():
        ratio = statistics.median(
            base / ms for ms, base in zip(case_times, bare_times, strict=True)
        )
        metrics[f"{name}_kept_percent"] = round(100 * ratio, 1)
    watched_s = sum(times["watched"]) * frame_count / 1000
    return metrics | {"viewer_fps": round(len(received) / (VIEWER_COUNT - 1) / watched_s, 1)}


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("video", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--rounds", "round_count", default=7)
def main(model: Path, video: Path, round_count: int) -> None:
    with start_broker() as broker_port:
        rates = measure_frame_rates(model, video, broker_port, round_count)
    save_result(
        "viewers", {"model": model.name, "video": video.name, "rounds": round_count, **rates}
    )


if __name__ == "__main__":
    main()
