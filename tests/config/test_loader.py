from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.config.convert import convert_table
from edgeexit.config.loader import find_config, find_state_dir, load_config, parse_config
from edgeexit.config.modes import GOALS
from edgeexit.config.power import RATE_LIMITS
from edgeexit.config.settings import Config
from edgeexit.errors import EdgeExitError

PATH = Path("/home/pi/edgeexit.toml")
CLEAN = """\
model = "garden.edgeexit"
mode = "eco"
only = ["robin"]
stop_rule = "entropic-agreement"

[modes.eco]
max_fps = 3

[motion]
masks = [[0, 0, 0.5, 0.1]]

[power.battery]
source = "waveshare-hat"
"""


def parse_text(text):
    return parse_config(text if "model" in text else f'model = "general"\n{text}', PATH)


def test_parse_config_minimal_file_has_the_default_modes():
    config = parse_text('[camera]\nsource = "auto"')
    assert (config.model, config.mode) == ("general", "auto")
    assert config.state_dir == Path("/home/pi/state")
    modes = config.get_fixed_modes()
    assert {name: mode.goal for name, mode in modes.items()} == GOALS
    assert {name: mode.rate_limit for name, mode in modes.items()} == RATE_LIMITS


def test_parse_config_relative_paths_resolve_against_the_file():
    config = parse_text(
        'model = "m.edgeexit"\nstate_dir = "s"\n[camera]\nsource = "clips/a.mp4"\n'
        '[power.battery]\nsource = "file"\nfile = "charge"\ncapacity_wh = 9\nrun_for = "12h"'
    )
    paths = [config.model, config.state_dir, config.camera.source, config.power.battery.file]
    assert list(map(Path, paths)) == [
        PATH.parent / name for name in ("m.edgeexit", "s", "clips/a.mp4", "charge")
    ]
    assert config.power.battery.run_for == 12 * 3600


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.replace('"eco"', '" Eco "'),
        CLEAN.replace("modes.eco", "Modes.ECO").replace("max_fps", "Max-FPS"),
        CLEAN.replace('["robin"]', '"robin "'),
        CLEAN.replace("= 3", '= "3"'),
        CLEAN.replace("[[0, 0, 0.5, 0.1]]", "[0, 0, 0.5, 0.1]"),
        CLEAN.replace("entropic-agreement", "Entropic agreement").replace("e-hat", "e_HAT"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_load_config_any_spelling_or_encoding_gives_the_same_settings(tmp_path, typed, encoding):
    path = tmp_path / "edgeexit.toml"
    path.write_bytes(typed.encode(encoding))
    config, clean = load_config(path), parse_config(CLEAN, path)
    assert config.get_fixed_modes() == clean.get_fixed_modes()
    assert (config.mode, config.motion, config.power) == ("eco", clean.motion, clean.power)


@pytest.mark.parametrize("mode_name", ["caf\u00e9", "cafe\u0301", " CAF\u00c9 "])
@pytest.mark.parametrize("table_name", ["caf\u00e9", "cafe\u0301"])
def test_parse_config_composed_and_decomposed_names_match(mode_name, table_name):
    tables = f'[modes."{table_name}"]\n[regions." {table_name}"]'
    config = parse_text(f'model = "m"\nmode = "{mode_name}"\n{tables}')
    assert (config.mode, list(config.regions)) == ("caf\u00e9", ["caf\u00e9"])


@pytest.mark.parametrize("source", ["/clips/a.mp4", "csi", "rtsp://camera/1"])
def test_parse_config_source_that_is_no_relative_path_is_unchanged(source):
    assert parse_text(f'[camera]\nsource = "{source}"').camera.source == source


def test_fixed_mode_table_overrides_its_base_and_the_top_level():
    modes = parse_text(
        'only = "robin"\ndeadline_ms = 90\n[groups]\ntits = ["blue tit"]\n'
        "[modes.eco]\nmax_loss = 2\ndeadline_ms = 40\n"
        '[modes.night]\nlike = "Eco"\nonly = "owl"\nmax_fps = 0.05'
    ).get_fixed_modes()
    night = modes["night"]
    assert (night.goal.max_loss, night.goal.only, night.deadline_ms) == (2, ("owl",), 40)
    assert (night.rate_limit.idle_fps, night.rate_limit.camera_off) == (0.05, True)
    assert night.goal.groups == {"tits": ("blue tit",)}
    assert (modes["full"].goal.only, modes["full"].deadline_ms) == (("robin",), 90)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ('mdoe = "eco"', ["`mdoe`", "mode"]),
        ("[camera]\nrotaet = 90", ["`camera.rotaet`", "rotate"]),
        ('[camera]\nmode = "eco"', ["`camera.mode`", "at the top"]),
        ("max_loss = 1", ["under [modes.NAME]"]),
        ('mode = "ecco"', ["`mode`", "Did you mean 'eco'"]),
        ("mode = eco", ["`mode`", "line 2", "quotes"]),
        ('mode = "eco"\nMode = "full"', ["twice"]),
        ("threads = 0", ["`threads`", ">= 1"]),
        ("threads = true", ["`threads`", "whole number"]),
        ("[modes.eco]\nmax_fps = -1", ["`modes.eco.max_fps`"]),
        ("[modes.eco]\nmax_loss = nan", ["`modes.eco.max_loss`"]),
        ("[modes.eco]\n[modes.Eco]", ["`modes`", "twice"]),
        ("[modes.auto]", ["`modes.auto`"]),
        ('[modes.mine]\nlike = "ec"', ["`modes.mine.like`", "eco"]),
        ("[camera]\nrotate = 45", ["`camera.rotate`", "90"]),
        ("[regions.door]\narea = [0, 0, 640, 480]", ["`regions.door.area[3]`", "<= 1"]),
        ('[groups]\nbirds = ["robin", 7]', ["`groups.birds[2]`: expected text in quotes."]),
        ("state_dir = 3", ["`state_dir`: expected text in quotes."]),
        ('[modes."a - at `$b`"]\nlike = "ec"', [".toml: `modes.a - at `$b`.like` is no"]),
        ("[regions.door]\narea = [0.8, 0, 0.5, 1]", ["regions.door", "leaves the frame"]),
        ("".join(f"[regions.r{n}]\n" for n in range(33)), ["more than 32"]),
        ('[[schedule]]\nfrom = "9pm"\nto = "6:00"\nmode = "eco"', ["schedule[1]", "`from`"]),
        ('[[schedule]]\nfrom = "21:00"\nmode = "eco"', ["`schedule[1].to` is missing"]),
        ('[[schedule]]\nfrom = "1:00"\nto = "6:00"\nmode = "of"', ["`schedule.mode`", "pause"]),
        ("[power.battery]\nrun_for = 12", ["`power.battery.run_for`", "12h"]),
        ("# no model", ["`model` is missing"]),
        ("only = " + "[" * 5000 + "]" * 5000, ["nests too deeply"]),
        ("a" + '."b"' * 20_000 + " = 1", ["nests too deeply"]),
        ("only = " + "[" * 20 + "]" * 20, ["`only` nests too deeply"]),
        ('deadline_ms = "inf"', ["`deadline_ms` is not a usable number"]),
        ("[camera]\nrotate = 0x" + "f" * 5000, ["`camera.rotate` is not a usable number"]),
        ('[camera]\noptions = ["\\u0000"]', ["`camera.options`", "null character"]),
        (f'model = "{"a" * 300}"', ["`model` is too long for a path"]),
        (f'[camera]\nsource = "{"9" * 5000}"', ["`camera.source` is too long"]),
        ('state_dir = "~nobody-at-all/state"', ["`state_dir`", "unknown ~user"]),
        ('[regions." "]', ["`regions` has the name ' '"]),
        ('[modes."a\\u001b[2J"]', ["`modes` has the name 'a\\x1b[2J'"]),
        ('"\\u001b[2J" = 1', ["`\\x1b[2J` is not a setting"]),
        ("a" * 9000 + " = 1", ["aaa ... aaa", "is not a setting"]),
        (f'[power]\npoll = "{"1s " * 40}soon"', ["`power.poll`", "not a duration"]),
        ("[modes.eco]\nmax_loss = 5e-324", ["`modes.eco.max_loss` is not a usable number"]),
        ("[power.battery]\ncapacity_wh = 1e-9", ["`power.battery.capacity_wh`"]),
        ("[motion]\nmasks = [" + "[0, 0, 1, 1]," * 101 + "]", ["more than 100 `motion.masks`"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_parse_config_invalid_setting_is_named(text, phrases):
    with pytest.raises(EdgeExitError) as caught:
        parse_text(text)
    for phrase in (str(PATH), *phrases):
        assert phrase in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "source = rtsp://me:hunter2@cam/1",
        'source = "rtsp://me:hunter2@cam/1',
        'source = ["rtsp://me:hunter2@cam/1"]',
        'source = "rstp://me:hunter2@cam/1"',
        'sorce = "rtsp://me:hunter2@cam/1"',
    ],
)
def test_parse_config_error_omits_the_stream_password(line):
    with pytest.raises(EdgeExitError) as caught:
        parse_text(f"[camera]\n{line}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("# caf\u00e9".encode("cp1252"), "UTF-8"), (b"#" * 250_001, "250 kB")],
    ids=["ansi", "huge"],
)
def test_load_config_wrong_encoding_or_size_is_rejected(tmp_path, content, cause):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(EdgeExitError, match=cause):
        load_config(tmp_path / "c.toml")


def test_find_state_dir_invalid_config_still_gives_it(tmp_path):
    (tmp_path / "c.toml").write_text('mode = eco\nstate_dir = "here" # note\n')
    assert find_state_dir(tmp_path / "c.toml") == tmp_path / "here"


def test_find_config_default_is_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "edgeexit.toml").touch()
    assert find_config(None) == tmp_path / "edgeexit.toml"


KEYS = st.sampled_from(
    [*Config.__struct_fields__, "eco", "like", "area", "masks", "from", "to", "battery", "file"]
)
VALUES = st.recursive(
    st.sampled_from([True, 0, -1, 0.5, 10**400, float("inf"), "", "eco", "\0", "1:00"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_convert_table_any_input_gives_a_config_or_an_error(table):
    try:
        outcome = convert_table({"model": "general"} | table, Config, PATH.parent).get_mode_names()
    except EdgeExitError as error:
        outcome = str(error)
    assert outcome
