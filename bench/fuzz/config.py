"""Fuzzes the config: valid TOML with mutated keys and values, and corrupted text.

An accepted config is edited, and the service's components are built from it and run on a frame,
except those that would open a file, run a command or connect to an address that it names.
"""

import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np
import tomlkit

from bench.fuzz.cases import FuzzCase, create_small_bundle
from bench.fuzz.mutate import mutate_encoded, mutate_tree
from edgeexit.camera import MotionGate
from edgeexit.camera.geometry import orient_image
from edgeexit.config.editor import set_mode
from edgeexit.config.loader import load_config
from edgeexit.config.settings import Config, get_scheduled_mode
from edgeexit.power import BatteryReading, Governor, SensorReadings, Workload, find_board
from edgeexit.runtime.model import Model
from edgeexit.service.mqtt.messages import Topics, build_discovery_messages
from edgeexit.service.regions import RegionCropper, get_regions

_PARTS = (
    'mode = "eco"\nstate_dir = "state"\nthreads = 2\ndeadline_ms = 90\nunknown_percent = 2',
    'only = ["warm", "blue"]\nrecall_loss = 2\nanswer_groups = true\ngroups = {warm = ["red"]}',
    '[modes.eco]\nmax_loss = 2\nidle_fps = 0.5\ngate = false\nstop_rule = "entropy"',
    '[modes.night]\nlike = "survival"\nbudget_ms = 2\nmax_fps = 0.05',
    '[[schedule]]\nfrom = "21:30"\nto = 06:00:00\nmode = "pause"\ndays = ["sat", "sun"]',
    "[regions.door]\narea = [0, 0.2, 0.3, 0.8]\n[regions.feeder]\ncrops = true",
    '[camera]\nsource = "csi:1"\nwidth = 640\nheight = 480\nfps = 15\nrotate = 90\nflip = "both"\n'
    'crop = [0.1, 0.1, 0.8, 0.8]\noptions = ["--ev -1", "--awb", "auto"]\noff_seconds = 5',
    '[camera]\nsource = "rtsp://me:secret@camera.invalid:554/1"\ntimeout_seconds = 5',
    '[camera]\nsource = "clips/a.mp4"\nloop = true\nrealtime = false\noptions = "--ev 1"',
    "[motion]\nthreshold = 12\nmasks = [[0, 0, 0.5, 0.1]]\ncrops = true\nmin_size = 0.03\n"
    "max_crops = 4\nrefresh_seconds = 10\nabsorb_seconds = 600",
    '[events]\nconfirm_seconds = 0.6\nbackground = ["green"]\n[log]\nmax_mb = 10',
    '[power]\ntarget_fps = 5\nhot_celsius = 70\nboard = "4b"\nidle_watts = 2\nbusy_watts = 5\n'
    'camera_watts = 1\npoll = "2s"',
    '[power.battery]\nsource = "ina219"\ncapacity_wh = 37\nrun_for = "1d 6h"\ncells = 2\n'
    'survival_percent = 15\nsave_below_percent = 50\nshunt_ohms = 0.1\nshutdown_command = "a -b"',
    '[power.battery]\nsource = "file"\nfile = "charge"\ncapacity_wh = 9\ncritical_percent = 5',
    '[web]\npassword = "secret"\nport = 8080\n[teaching]\nkeep_unsure = 20',
    '[mqtt]\nhost = "broker.invalid"\nname = "Garden"\nusername = "me"\npassword = "secret"\n'
    'labels = ["red"]\nprefix = "a/b"\nca_file = "ca.pem"',
    '[[on_event]]\ncommand = ["notify", "a b"]\nlabels = "red"\ncooldown = "5m"\n[[on_event]]\n'
    'webhook = "https://me:secret@hook.invalid/x"\nheaders = {X-Token = "secret"}',
)
_IMAGES = np.random.default_rng(0).integers(0, 256, (3, 48, 64, 3), np.uint8)


@contextmanager
def open_target(directory: Path) -> Iterator[FuzzCase]:
    model, path = Model(create_small_bundle()), directory / "edgeexit.toml"

    def run_case(rng: Random) -> None:
        path.write_bytes(_create_mutated_config(rng))
        config = load_config(path)
        _check_values(config)
        _run_components(config, model, directory)
        set_mode(path, "full")
        assert load_config(path) == msgspec.structs.replace(config, mode="full")

    yield run_case


def _create_mutated_config(rng: Random) -> bytes:
    indices = sorted(rng.sample(range(len(_PARTS)), rng.randint(1, 3)))
    # One of each table, in an order that keeps the top-level keys at the top.
    parts = {_PARTS[index].partition("\n")[0]: _PARTS[index] for index in indices}
    text = "\n".join(['model = "garden.edgeexit"', *parts.values()])
    if rng.random() < 0.25:
        return mutate_encoded(rng, text)
    with suppress(ValueError, TypeError):  # TOML has no null
        text = tomlkit.dumps(mutate_tree(rng, tomllib.loads(text)))
    text = text.replace("\n", rng.choice(["\n", "\n", "\r\n", "\r"]))
    return text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def _check_values(value: Any) -> None:
    """Assert that every number is finite, and that the OS accepts every path and string."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            _check_values(item)
    elif isinstance(value, float):
        assert math.isfinite(value), value
    elif isinstance(value, str | Path):
        assert b"\0" not in os.fsencode(value), value
        if isinstance(value, Path):
            assert max(map(len, bytes(value).split(b"/"))) <= 255, value


def _run_components(config: Config, model: Model, directory: Path) -> None:
    modes = config.get_fixed_modes()
    for mode in modes.values():
        model.predict(_IMAGES[0], mode.goal, deadline_ms=mode.deadline_ms)
    assert get_scheduled_mode(config.schedule, datetime(2025, 6, 7, 23)) in (
        None,
        *config.get_mode_names(),
    )
    assert config.camera.name
    assert all(isinstance(action.name, str) for action in config.on_event)
    for region in get_regions(config).values():
        gate, cropper = MotionGate(config.motion, region.area), RegionCropper(region, config.motion)
        for now, image in enumerate(orient_image(frame, config.camera) for frame in _IMAGES):
            gate.check(image, now)
            model.predict_many([box.cut(image) for box in cropper.find_boxes(image, now)])
    if config.mqtt:
        for topic in build_discovery_messages(config, config.mqtt, Topics(config.mqtt)):
            assert topic.isprintable(), topic
            assert not {"+", "#"} & set(topic), topic

    power = msgspec.structs.replace(config.power, sysfs=directory)
    rate_limits = {name: mode.rate_limit for name, mode in modes.items()}
    governor = Governor(
        power, find_board(power), [(0.9, 50), (0.8, 20)], rate_limits, config.threads
    )
    state = governor.create_state()
    for battery in (BatteryReading(percent=60), BatteryReading(percent=30, plugged=False), None):
        workload = Workload(seconds=60, frame_count=30, inference_s=1.5, busy_s=2, camera_on_s=60)
        state = governor.update_state(state, SensorReadings(celsius=72, battery=battery), workload)
        _check_values(state.budget)
