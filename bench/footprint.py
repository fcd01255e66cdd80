"""Measure the memory of `edgeexit serve` with the web page and MQTT, from a model's first start.

python -m bench.footprint video/car-detection.mp4 flowers.edgeexit general      # needs mosquitto
"""

import http.client
import time
from contextlib import closing
from pathlib import Path

import click

from bench.support.results import save_result
from bench.support.service import (
    connect_viewers,
    format_mqtt_table,
    get_web_port,
    start_broker,
    start_service,
)
from edgeexit.embedded import locate_bundle


def measure_memory(model: Path, video: Path, broker_port: int, seconds: float) -> dict[str, float]:
    def record_memory(stage: str) -> None:
        time.sleep(seconds)
        metrics[f"{stage}_mb"] = round(service.process.memory_info().rss / 1e6, 1)
        metrics[f"{stage}_peak_mb"] = service.read_peak_mb()

    metrics: dict[str, float] = {}
    camera_toml = f"source = '{video}'\nloop = true\nrealtime = false\n[motion]\ngate = false\n"
    with start_service(model, camera_toml + format_mqtt_table(broker_port, "memory")) as service:
        port = get_web_port(service.config)
        record_memory("unvisited")
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as prometheus:
            prometheus.request("GET", "/metrics")
            prometheus.getresponse().read()
        record_memory("scraped")
        with connect_viewers(port):
            record_memory("watched")
    return metrics


@click.command(help=__doc__)
@click.argument("video", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--seconds", default=10.0, help="Duration of each of the three stages.")
def main(video: Path, models: tuple[str, ...], seconds: float) -> None:
    with start_broker() as broker_port:
        paths = {Path(model).name: locate_bundle(model).absolute() for model in models}
        metrics = {
            name: measure_memory(path, video, broker_port, seconds) for name, path in paths.items()
        }
    save_result("footprint", {"video": video.name, "models": metrics})


if __name__ == "__main__":
    main()
