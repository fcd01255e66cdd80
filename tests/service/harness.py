"""Drivers of the real service: step by step on a virtual clock, or as a child process."""

import json
import math
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from edgeexit.camera import Frame, FrameSource
from edgeexit.cli import main
from edgeexit.files import atomic_write
from edgeexit.power import Sensors
from edgeexit.service.daemon import add_plugins
from edgeexit.service.loop import Dependencies, Service
from edgeexit.service.observer import FrameResult, Observer
from edgeexit.storage.queries import read_events, read_intervals
from tests.models import create_colour_image, create_ood_image, write_colour_model
from tests.power.fakes import FakeBus, FakeSysfs
from tests.waiting import TIMEOUT_S, wait_until

ROOT = Path(__file__).parents[2]
MONDAY_NOON = datetime(2027, 3, 1, 12).timestamp()
CAMERA_FPS = 15


def create_scene(name):
    """Return an image of the colour class `name`; "ood" gives an out-of-distribution image."""
    return create_ood_image() if name == "ood" else create_colour_image(name)


def create_garden_scene(*subjects):
    """Return a textured grey image, with a 40 px square for each (name, left) in `subjects`."""
    texture = np.random.default_rng(0).integers(100, 130, (12, 16, 1), np.uint8)
    image = np.ascontiguousarray(texture.repeat(16, 0).repeat(16, 1).repeat(3, 2))
    for name, left in subjects:
        image[60:100, left : left + 40] = create_scene(name)[0, 0]
    return image


def write_config(directory, text=""):
    """Write a config for the colour model. No real sensor is read, and no port is opened."""
    if not (directory / "colours.edgeexit").exists():
        write_colour_model(directory / "colours.edgeexit")
    model_line = "" if "model =" in text else 'model = "colours.edgeexit"\n'
    if "[power]" not in text:
        text += "\n[power]\n"
    if "[web]" not in text:
        text += "\n[web]\nenabled = false\n"
    text = text.replace("[power]", '[power]\nsysfs = "sys"')
    with atomic_write(directory / "edgeexit.toml") as file:
        file.write((model_line + text).encode())
    return directory / "edgeexit.toml"


class VirtualCamera(FrameSource):
    """Yields `harness.image` at `CAMERA_FPS` on the virtual clock. None simulates a failure."""

    name = "test camera"

    def __init__(self, harness):
        self._harness, self._is_on, self._last_index = harness, False, -1

    def read(self, timeout=0.5):
        harness, self._is_on = self._harness, True
        if harness.image is None:
            self.state, self.error = "failed", "The camera is gone."
            harness.now += timeout
            return None
        index = max(self._last_index + 1, math.floor(harness.now * CAMERA_FPS))
        self.frame_count = self._last_index = index
        harness.now = max(harness.now, index / CAMERA_FPS)
        self.state, self.error = "running", None
        return Frame(harness.now, harness.image.copy)

    def set_idle_period(self, seconds):
        self._is_on = self._is_on and seconds < 5

    @property
    def is_powered(self):
        return self._is_on

    def close(self):
        self._is_on = False


class ServiceHarness(Observer):
    """Runs a service on fake hardware and a virtual clock, and records its observer events."""

    def __init__(self, directory):
        self.directory, self.state_dir = directory, directory / "state"
        self.sysfs, self.bus = FakeSysfs(directory / "sys"), FakeBus()
        self.now, self.wall_offset = 0.0, MONDAY_NOON
        self.image = create_scene("ood")
        self.results, self.states, self.announced_events, self.configs = [], [], [], []
        self.service = None

    def start(self, text="", observers=()):
        """Start a service on the config `text`, and run it until it has metrics."""
        self.path = write_config(self.directory, text)
        dependencies = Dependencies(
            clock=lambda: self.now,
            wall_clock=lambda: self.wall_offset + self.now,
            sleep=self._advance_clock,
            open_source=self._open_source,
            open_sensors=self._open_sensors,
        )
        self.service = add_plugins(Service(self.path, [self, *observers], dependencies)).__enter__()
        self.run_for(3 if self.image is None or "pause" in text else 1)
        return self

    def stop(self):
        if self.service:
            self.service, service = None, self.service
            service.__exit__(None, None, None)

    def edit_config(self, text):
        """Save the config `text`, and run until the service has applied it."""
        config_count = len(self.configs)
        write_config(self.directory, text)
        self.run_until(lambda: len(self.configs) > config_count)

    def run_for(self, seconds, scene=None):
        """Show `scene` (a name or an image) for virtual `seconds`; return the frame results."""
        if scene is not None:
            self.image = create_scene(scene) if isinstance(scene, str) else scene
        self._end_time, result_count = self.now + seconds, len(self.results)
        while self.now < self._end_time:
            self.service.run_step()
        return self.results[result_count:]

    def run_until(self, condition):
        """Run until `condition()` is true, yielding to the threads that run in real time."""
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, self.status
            self.run_for(0.25)
            time.sleep(0.005)

    @property
    def status(self):
        return self.service.status()

    @property
    def events(self):
        return list(read_events(self.state_dir))

    @property
    def intervals(self):
        return list(read_intervals(self.state_dir))

    def on_frame(self, result):
        self.results.append(FrameResult(result.time, None, result.predictions, result.fresh))

    def on_state(self, region, state):
        self.states.append((region, state.label or state.outcome))

    def on_event(self, event):
        self.announced_events.append(event)

    def on_config(self, config):
        self.configs.append(config)

    def _advance_clock(self, seconds):
        self.now += max(min(seconds, self._end_time - self.now), 1e-4)

    def _open_source(self, settings):
        self.camera = VirtualCamera(self)
        return self.camera

    def _open_sensors(self, settings):
        self.sensors = Sensors(settings, self.bus.open)
        return self.sensors


def run_cli(config, *arguments):
    return CliRunner().invoke(main, [*arguments, "--config", str(config)], catch_exceptions=False)


def run_cli_json(config, command):
    result = run_cli(config, command, "--json")
    return json.loads(result.stdout) if result.exit_code == 0 else {}


class ServiceProcess:
    """A context manager that runs `edgeexit serve`, with its journal in a file."""

    def __init__(self, config, **options):
        self.config, self._journal_path = config, config.with_name("journal.txt")
        with self._journal_path.open("wb") as file:
            command = [sys.executable, "-m", "edgeexit", "serve", "--config", str(config)]
            self.process = subprocess.Popen(command, cwd=ROOT, stderr=file, **options)

    @property
    def journal(self):
        return self._journal_path.read_text()

    def wait_for_status(self, condition):
        """Return the first live `status --json` for which `condition` is true."""

        def poll_status():
            assert self.process.poll() is None, self.journal
            status = run_cli_json(self.config, "status")
            return status if status.get("running") and condition(status) else None

        return wait_until(poll_status)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait(TIMEOUT_S)
