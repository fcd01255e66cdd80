"""The soak's environment: `edgeexit serve` with every feature on, and its fake dependencies."""

import http.client
import json
import os
import re
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np
import psutil

from bench.support.cli import EDGEEXIT_COMMAND
from bench.support.service import format_mqtt_table
from edgeexit.config.editor import set_value
from edgeexit.service.control import get_live_status
from edgeexit.service.status import Status
from tests import models, waiting
from tests.camera import fakes as camera_fakes
from tests.power.fakes import FakeSysfs
from tests.service import live_service

VIDEO_SOURCE = {"source": "video.mp4", "loop": True, "realtime": False}
_TIMEOUT_S = 120
# The frame rates ensure that no level of the governor skips frames of the video.
_CONFIG = """
model = "colours.edgeexit"
mode = "auto"
modes.eco = {{ max_fps = 30, idle_fps = 30 }}
modes.survival.max_fps = 30
camera = {{ source = "video.mp4", loop = true, realtime = false }}
regions.door.area = [0, 0, 0.25, 1]
regions.lawn = {{ area = [0.25, 0, 0.75, 1], crops = true }}
log.interval_seconds = 1
web.port = 0
teaching.keep_unsure = 10
on_event = [{{ command = "cat", timeout = "60s" }}, {{ webhook = "{webhook_url}" }}]
[power]
sysfs = "sys"
target_fps = 30
poll = "0.5s"
battery.source = "kernel"
{mqtt}
labels = ["unknown"]
"""


class SoakEnvironment:
    """Starts the service and its dependencies in `directory`. Closing `stack` stops them."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.directory, self.state_dir = directory, directory / "state"
        self.config, self.model = directory / "edgeexit.toml", directory / "colours.edgeexit"
        _write_video(directory / "video.mp4")
        self.csi_camera = camera_fakes.FakeCsiCamera(directory / "csi")
        # The fake inherits the service's file size limit, so it must write no file.
        (calls := self.csi_camera.directory / "calls.jsonl").unlink()
        calls.symlink_to(os.devnull)
        self.stream = stack.enter_context(camera_fakes.FakeStream(fps=60))
        self.live_frame_count = 0
        self.sysfs = FakeSysfs(directory / "sys")
        self.sysfs.set_temperature(45)
        self.sysfs.set_battery(90)
        self.webhook = stack.enter_context(live_service.run_webhook_server())
        self.broker = stack.enter_context(closing(live_service.Broker(directory)))
        self.start_broker()
        self.subscriber = self.broker.create_subscriber("edgeexit/soak/event", session="subscriber")
        models.write_colour_model(self.model)
        mqtt = format_mqtt_table(self.broker.port, "soak")
        webhook_url = f"http://127.0.0.1:{self.webhook.server_port}/"
        self.config.write_text(_CONFIG.format(webhook_url=webhook_url, mqtt=mqtt))
        self.command_event_ids: set[str] = set()
        """The IDs of the events that the `on_event` command has printed."""
        self.reload_count = self.traceback_count = 0
        self._journal = deque[str](maxlen=30)
        self._service = subprocess.Popen(
            [*EDGEEXIT_COMMAND, "serve", "--config", self.config],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PATH": self.csi_camera.path},
        )
        stack.enter_context(self._service)
        self._reader = threading.Thread(target=self._read_journal, daemon=True)
        self._reader.start()
        stack.callback(self.stop)
        self.process = psutil.Process(self._service.pid)

    def start_broker(self) -> None:
        self.broker.start(
            f"allow_anonymous true\npersistence true\npersistence_location {self.directory}/"
        )

    def stop(self) -> int:
        """Stop the service, and return its exit status."""
        self._service.terminate()
        self._reader.join(_TIMEOUT_S)
        self._service.kill()
        return self._service.wait()

    def wait_until(self, description: str, condition: Callable[[Status], object]) -> Status:
        def poll_status() -> Status | None:
            assert self._service.poll() is None
            status = get_live_status(self.state_dir)
            return status if status and condition(status) else None

        try:
            status: Status = waiting.wait_until(poll_status, _TIMEOUT_S, interval=0.2)
        except AssertionError:
            journal = "".join(self._journal)
            raise click.ClickException(
                f"Waiting for {description} failed. The service's last output:\n{journal}"
            ) from None
        return status

    def edit_config(self, key: str, value: object) -> None:
        """Change the config, and wait until the service has reloaded it."""
        previous_count = self.reload_count
        set_value(self.config, key, value)
        self.wait_until(f"new {key}", lambda _: self.reload_count > previous_count)

    @property
    def port(self) -> int:
        return urlsplit(self.wait_until("page", lambda status: status.page).page or "").port or 0

    def has_broker_connection(self) -> bool:
        addresses = (tuple(connection.raddr) for connection in self.process.net_connections())
        return ("127.0.0.1", self.broker.port) in addresses

    def send_request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_S)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            if response.status >= 300:
                raise click.ClickException(f"{method} {path} failed: {response.read().decode()}")
            return response.read()

    def scrape_frame_counts(self) -> dict[str, int]:
        """Return the frame counters of `/metrics`, which are independent of the log's."""
        text = self.send_request("GET", "/metrics").decode()
        matches = re.findall(r"^edgeexit_(\w*frames)_total (\S+)$", text, re.MULTILINE)
        return {name: round(float(count)) for name, count in matches}

    def _read_journal(self) -> None:
        for line in self._service.stderr or ():
            if line.startswith("{"):
                self.command_event_ids.add(json.loads(line)["id"])
            elif "Event in" not in line:
                self._journal.append(line)
                self.reload_count += "new settings are applied" in line
                self.traceback_count += "Traceback" in line


def _write_video(path: Path) -> None:
    """Write 80 s in which the door turns red, then unknown, and a blue subject crosses the lawn."""
    frames = np.random.default_rng(0).integers(100, 130, (6, 8, 1), np.uint8)
    frames = np.tile(frames.repeat(8, 0).repeat(8, 1), (1200, 1, 1, 3))
    frames[:, :, :16] = models.COLOURS["green"]
    frames[100:250, :, :16] = models.COLOURS["red"]
    frames[900:1000, :, :16] = models.create_ood_image()[0, 0]
    for step, frame in enumerate(frames[600:660]):
        frame[16:32, 20 + step // 4 : 36 + step // 4] = models.COLOURS["blue"]
    camera_fakes.write_video(path, frames, fps=15)
