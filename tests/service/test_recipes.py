"""The code in docs/recipes.md, with local fakes for its hosts and hardware."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from tests.camera.fakes import write_video
from tests.models import create_colour_image
from tests.service.harness import ROOT, create_garden_scene, write_config
from tests.service.live_service import write_relabelled_model
from tests.waiting import TIMEOUT_S

pytestmark = pytest.mark.usefixtures("two_operating_points")
PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
FEEDER, PIN, DOOR, AUTOMATION = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


def test_recipe_bird_feeder_posts_events_and_saves_power(harness, webhook_server):
    write_relabelled_model(harness.directory / "birds.edgeexit", ["blue tit", "empty", "robin"])
    text = FEEDER.replace("homeassistant.local:8123", f"127.0.0.1:{webhook_server.server_port}")
    harness.bus.set_ina219(8.2, -0.4)
    harness.image = create_garden_scene()
    harness.start(text + '[power]\npoll = "50ms"')
    for subject in ("red", "red", "green", "blue"):
        harness.run_for(2, create_garden_scene((subject, 100)))
        harness.run_for(2, create_garden_scene())
    harness.run_until(lambda: len(webhook_server.posts) == 2)
    assert [event.label for event in harness.events] == ["robin", "robin", "blue tit"]
    assert [event["label"] for _, _, event in webhook_server.posts] == ["robin", "blue tit"]
    harness.bus.set_ina219(7.04, -0.4)
    harness.run_until(lambda: harness.status.active_mode == "eco")
    harness.wall_offset += 10 * 3600
    harness.run_for(1)
    assert not harness.camera.is_powered


def test_recipe_gpio_pin_follows_the_label(tmp_path):
    pytest.importorskip("gpiozero")
    write_relabelled_model(tmp_path / "colours.edgeexit", ["dog", "lawn", "cat"])
    names = [name for name in ("green", "red", "blue", "red") for _ in range(10)]
    write_video(tmp_path / "clip.mp4", [*map(create_colour_image, names)])
    write_config(tmp_path, '[camera]\nsource = "clip.mp4"')
    script = PIN + "print(*(int(change.state) for change in sprinkler.pin.states))"
    environment = os.environ | {"GPIOZERO_PIN_FACTORY": "mock", "PYTHONPATH": str(ROOT)}
    levels = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, timeout=TIMEOUT_S
    )
    assert levels.split() == b"0 1 0 1 0".split()


def test_recipe_door_sensor_matches_the_automation(harness, broker):
    write_relabelled_model(harness.directory / "door.edgeexit", ["other", "closed", "open"])
    subscriber = broker.start().create_subscriber()
    harness.start(DOOR.replace('"homeassistant.local"', f'"127.0.0.1"\nport = {broker.port}'))
    harness.run_for(20, "green")
    harness.run_until(lambda: subscriber.latest.get("edgeexit/garage/regions/door/open") == b"OFF")
    sensor = subscriber.wait_for_message(
        "homeassistant/binary_sensor/edgeexit_garage/door__is_open/config"
    )
    # Home Assistant joins the device's name and the entity's.
    entity = f"binary_sensor.{sensor['device']['name']} {sensor['name']}".lower().replace(" ", "_")
    assert yaml.safe_load(AUTOMATION)["triggers"][0]["entity_id"] == entity
    for seconds, scene in (2, "red"), (10, "green"), (10, "red"), (10, "ood"), (10, "red"):
        harness.run_for(seconds, scene)
    subscriber.wait_for_message(sensor["state_topic"], b"ON")
    assert [state for _, state in harness.states][-2:] == ["closed", "open"]
