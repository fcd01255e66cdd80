import re
import shutil
import tomllib
from pathlib import Path, PurePosixPath

import pytest
from PIL import Image

from edgeexit.config.loader import parse_config
from edgeexit.deploy.layout import read_template
from edgeexit.deploy.payload import prepare_payload
from edgeexit.errors import EdgeExitError


@pytest.fixture
def prepare(tmp_path, colour_path):
    shutil.copy(colour_path, tmp_path)

    def prepare_config(text, model=None):
        (tmp_path / "input.toml").write_bytes(text.encode())
        payload = prepare_payload(
            tmp_path / "input.toml", model, tmp_path / "existing.toml", PurePosixPath("/far")
        )
        return payload, parse_config(payload.config_text, Path("/etc/edgeexit/edgeexit.toml"))

    return prepare_config


MODEL = 'model = "colours.edgeexit"\n'


@pytest.mark.parametrize(
    "text",
    [
        MODEL + "[web]\nport = 81  # kept",
        '\ufeffModel = "colours.edgeexit"\r\nState-Dir = "x"\r\n[WEB]\r\nPort = 81  # kept\r\n',
        "# kept\n" + MODEL + "camera.fps = 5\nweb.port = 81",
        MODEL + "web = {port = 81}  # kept\n",
        MODEL + "web.port = 81  # kept\nmode = 'eco'\n[camera]\nfps = 5\n",
        MODEL + "[power.battery]\ncells = 2\n[web]\nport = 81  # kept\n[power]\nboard = '4b'\n",
    ],
)
def test_payload_in_any_toml_style_gets_password_and_target_paths(prepare, tmp_path, text):
    payload, config = prepare(text)
    assert re.fullmatch(r"(\w{4}-){3}\w{4}", payload.new_password)
    assert (config.web.password, config.web.port) == (payload.new_password, 81)
    assert config.state_dir == Path("/var/lib/edgeexit")
    assert payload.files == {
        PurePosixPath(config.model).relative_to("/far"): tmp_path / "colours.edgeexit"
    }
    assert "# kept" in payload.config_text
    assert "\r" not in payload.config_text


@pytest.mark.parametrize(
    ("web", "password"),
    [('password = "mine"', "mine"), ('password = ""', ""), ("enabled=false", "")],
)
def test_payload_with_explicit_password_keeps_it(prepare, tmp_path, web, password):
    (tmp_path / "existing.toml").write_text('[web]\npassword = "older"')
    payload, config = prepare(f"{MODEL}[web]\n{web}")
    assert (payload.new_password, config.web.password) == (None, password)


def test_payload_without_password_inherits_existing_one(prepare, tmp_path):
    (tmp_path / "existing.toml").write_text('typo = 1\n[web]\npassword = "older"')
    payload, config = prepare(MODEL)
    assert (payload.new_password, config.web.password) == (None, "older")


def test_payload_collects_local_files_and_not_target_paths(prepare, tmp_path):
    (tmp_path / "clips: día").mkdir()
    for name in ("clips: día/.DS_Store", "ca.pem", "tell.py", "off.sh"):
        (tmp_path / name).write_text("#!/bin/sh\n")
    Image.new("RGB", (8, 8)).save(tmp_path / "clips: día/1.jpg")
    payload, config = prepare(
        MODEL
        + f"""
        camera.source = "clips: día"
        mqtt = {{host = "broker", name = "a", ca_file = "ca.pem"}}
        power.battery = {{source = "file", file = "/run/b", shutdown_command = "./off.sh now"}}
        [[on_event]]
        command = "/usr/local/bin/bell {"x" * 300}"
        [[on_event]]
        command = ["python3", "tell.py", "--loud"]
        """
    )

    def get_source_path(path):
        return payload.files[PurePosixPath(path).relative_to("/far")].relative_to(tmp_path)

    assert get_source_path(f"{config.camera.source}/1.jpg") == Path("clips: día/1.jpg")
    assert get_source_path(config.mqtt.ca_file) == Path("ca.pem")
    assert get_source_path(config.power.battery.shutdown_command[0]) == Path("off.sh")
    assert get_source_path(config.on_event[1].command[1]) == Path("tell.py")
    assert config.on_event[1].command[::2] == ("python3", "--loud")
    assert config.on_event[0].command[0] == "/usr/local/bin/bell"
    assert config.power.battery.file == Path("/run/b")
    assert len(payload.files) == 5
    assert all(re.fullmatch(r"[\w ./-]+", str(name), re.ASCII) for name in payload.files)


@pytest.mark.parametrize(
    ("text", "model", "cause"),
    [
        ('model = "gone.edgeexit"', None, "There is no model"),
        ("", "gone.edgeexit", "There is no model"),
        ('model = "input.toml"', None, "input.toml"),
        (MODEL + 'only = "purple"', None, "purple"),
        (MODEL + "mdoe = 1", None, "not a setting"),
        (MODEL + "mode = eco", None, "quotes"),
        (MODEL + 'camera.source = "gone.mp4"', None, "gone.mp4, which is missing"),
        (MODEL + 'camera.source = "input.toml"', None, "holds no frame"),
        (
            MODEL + 'on_event.command = "./input.toml"',
            None,
            "not executable. Start it with a shebang",
        ),
        (MODEL + 'power.battery.shutdown_command = "sudo poweroff"', None, "starts with sudo"),
    ],
)
def test_payload_with_unusable_config_raises(prepare, text, model, cause):
    with pytest.raises(EdgeExitError, match=cause):
        prepare(text, model)


def test_payload_quotes_program_name_with_space(prepare, tmp_path):
    (tmp_path / "my bell.sh").write_text("#!/bin/sh\n")
    _, config = prepare(MODEL + """on_event.command = '"./my bell.sh"'""")
    assert [Path(argument).name for argument in config.on_event[0].command] == ["my bell.sh"]


def test_payload_with_embedded_model_copies_nothing(prepare):
    payload, config = prepare(MODEL, " Fashion")
    assert (config.model, payload.files) == ("fashion", {})


def test_config_template_with_all_examples_enabled_parses():
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", read_template("edgeexit.toml"))
    config = parse_config(text, Path("/etc/edgeexit/edgeexit.toml"))
    assert config.power.battery.shutdown_command[:2] == ("systemctl", "poweroff")
    assert (config.camera.rotate, len(config.only), len(config.schedule)) == (180, 2, 1)
    # The password is added at the very end, where no example may capture it.
    assert list(tomllib.loads(text))[-1] == "web"


def test_systemd_directory_links_to_installed_templates():
    links = list((Path(__file__).parents[2] / "systemd").iterdir())
    assert {"edgeexit.service", "edgeexit.toml"} <= {path.name for path in links}
    assert all(path.is_symlink() and path.read_text() == read_template(path.name) for path in links)
