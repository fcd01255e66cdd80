"""The suggestions, warnings and summaries that commands print for new users."""

import json

import pytest
from msgspec.structs import replace

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.deploy import card
from tests.cli.runner import run_cli
from tests.deploy.cards import write_card
from tests.models import TIMINGS, get_colour_bundle
from tests.service.harness import write_config

MQTT = '[mqtt]\nhost = "broker.local"\nname = "Porch"\nlabels = ["gren", "cool", "unknown"]\n'


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_main_with_mistyped_command_suggests_nearest():
    assert "The nearest are: serve," in run_cli("sevre", exit_code=2).stderr


@pytest.mark.parametrize("line", ["info my.onnx", "bench my.ONNX", "predict my.tflite ."])
def test_model_argument_with_plain_network_suggests_export(line):
    assert "edgeexit export" in run_cli(*line.split(), exit_code=1).stderr


@pytest.mark.parametrize(
    ("text", "line"),
    [("[camera]", 'model = "general"'), ('model = "a"\n[mqtt]\nhost = "b"', 'name = "Porch"')],
)
def test_serve_with_missing_key_prints_example_line(tmp_path, text, line):
    (tmp_path / "edgeexit.toml").write_text(text)
    assert line in run_cli("serve", exit_code=1).stderr


def test_simulate_without_config_option_loads_default_path(tmp_path):
    write_config(tmp_path, "[power]\n[power.battery]\ncapacity_wh = 0.5")
    result = json.loads(run_cli("simulate", "--json").stdout)
    assert (result["model"], result["capacity_wh"]) == (str(tmp_path / "colours.edgeexit"), 0.5)
    assert "settings of edgeexit.toml" in run_cli("simulate").stderr


def test_info_speed_up_is_relative_to_last_stage(tmp_path):
    bundle = get_colour_bundle()
    modes = bundle.manifest.modes | {"balanced": bundle.manifest.modes["full"]}
    manifest = replace(bundle.manifest, modes=modes)
    write_bundle(Bundle(manifest, bundle.graphs, bundle.trace), tmp_path / "slow.edgeexit")
    write_bundle(bundle, tmp_path / "fast.edgeexit")
    slow, fast = run_cli("info", "slow.edgeexit"), run_cli("info", "fast.edgeexit")
    [row] = (line for line in slow.stdout.splitlines() if line.startswith("full"))
    assert f" {TIMINGS[-1] / sum(TIMINGS):.1f}x " in row
    assert "no faster" in slow.stderr
    assert "no faster" not in fast.stderr


def test_serve_check_with_unknown_labels_warns(tmp_path):
    write_config(tmp_path, MQTT + '[[on_event]]\ncommand = "true"\nlabels = ["unavailable", "rde"]')
    first, second = run_cli("serve", "--check").stderr.splitlines()
    assert "`mqtt.labels`: The model has no label 'gren'" in first
    assert "`on_event.labels`: The model has no label 'rde'" in second


def test_provision_prints_model_camera_and_broker(tmp_path, monkeypatch):
    monkeypatch.setattr(card, "fetch_libraries", lambda *_: [])
    monkeypatch.setattr(card, "pack_wheel", lambda _: tmp_path / "edgeexit.toml")
    write_card(tmp_path / "boot", "trixie")
    write_config(tmp_path, MQTT)
    implicit = run_cli("provision", "boot", "--model", "colours.edgeexit")
    assert "--config edgeexit.toml" in implicit.stderr
    assert "Model:    colours.edgeexit\nCamera:   auto\nMQTT:     none" in implicit.stdout
    explicit = run_cli("provision", "boot", "--config", "edgeexit.toml")
    assert "not used" not in explicit.stderr
    assert "no label 'gren'" in explicit.stderr
    assert "MQTT:     broker.local, as Porch" in explicit.stdout
