"""Control characters in users' names never reach the terminal."""

import dataclasses
import os
import subprocess
import sys

import cv2
from click.testing import CliRunner
from msgspec.structs import replace

from edgeexit.bundle.archive import write_bundle
from edgeexit.cli import main
from tests.models import (
    create_colour_image,
    get_colour_bundle,
    write_colour_directory,
    write_colour_model,
)

NAME, ESCAPED_NAME = "a\x1b]0;title\x07b", r"a\x1b]0;title\x07b"


def assert_escaped(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), color=True)
    assert result.exit_code == 0, result.output
    assert ESCAPED_NAME in result.output
    assert "\x07" not in result.output


def test_info_source_with_control_characters_is_escaped(tmp_path):
    manifest = replace(get_colour_bundle().manifest, source={"data": NAME})
    write_bundle(
        dataclasses.replace(get_colour_bundle(), manifest=manifest), tmp_path / "m.edgeexit"
    )
    assert_escaped("info", tmp_path / "m.edgeexit")


def test_calibrate_and_bench_paths_with_control_characters_are_escaped(tmp_path):
    model = write_colour_model(tmp_path / f"{NAME}.edgeexit")
    directory = write_colour_directory(tmp_path / NAME, 12)
    assert_escaped("calibrate", model, "--data", directory)
    assert_escaped("bench", model, "--data", directory, "--threads", "1")


def test_serve_and_status_paths_with_control_characters_are_escaped(tmp_path):
    (directory := tmp_path / NAME).mkdir()
    write_colour_model(directory / f"{NAME}.edgeexit")
    cv2.imwrite(str(directory / "1.png"), create_colour_image("red"))
    config = directory / "edgeexit.toml"
    config.write_text(
        'model = "a\\u001b]0;title\\u0007b.edgeexit"\n'
        '[camera]\nsource = "1.png"\nloop = false\n[web]\nenabled = false\n'
    )
    assert_escaped("serve", "--check", "--config", config)
    command = [sys.executable, "-m", "edgeexit", "serve", "--config", config]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr
    assert ESCAPED_NAME in log
    assert "\x07" not in log
    assert_escaped("status", "--config", config)


def test_info_label_outside_the_locale_is_escaped(tmp_path):
    manifest = replace(get_colour_bundle().manifest, labels=("青", "緑", "赤"), groups={})
    write_bundle(
        dataclasses.replace(get_colour_bundle(), manifest=manifest), tmp_path / "m.edgeexit"
    )
    command = [sys.executable, "-m", "edgeexit", "info", tmp_path / "m.edgeexit"]
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert r"labels: \u9752" in result.stdout
