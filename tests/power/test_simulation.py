import dataclasses
import json

import pytest
from click.testing import CliRunner
from msgspec import structs

import edgeexit
from edgeexit.bundle.archive import write_bundle
from edgeexit.bundle.costs import TARGETS, estimate_timings
from edgeexit.cli import main
from edgeexit.config.power import RATE_LIMITS, BatterySettings, PowerSettings
from edgeexit.config.settings import Config
from edgeexit.config.values import Duration
from edgeexit.power import OperatingPoint
from edgeexit.power.battery_life import estimate_mode_costs
from edgeexit.power.profiles import Profile
from edgeexit.power.simulation import Scenario, simulate_modes
from tests.models import get_colour_bundle, write_colour_model

OPERATING_POINTS = [OperatingPoint(0.94 - 0.01 * index, 40 - 3 * index) for index in range(10)]
MODE_POINTS = {
    "full": OperatingPoint(0.945, 110),
    "balanced": OPERATING_POINTS[0],
    "eco": OPERATING_POINTS[3],
    "survival": OPERATING_POINTS[9],
}


def simulate_by_mode(run_for=None, **scenario):
    battery = BatterySettings(capacity_wh=37, run_for=run_for and Duration.parse(run_for))
    config = Config(model="any", power=PowerSettings(board="3b+", battery=battery))
    modes = {name: (point, RATE_LIMITS[name]) for name, point in MODE_POINTS.items()}
    results = simulate_modes(Scenario(capacity_wh=37, **scenario), config, modes, OPERATING_POINTS)
    return {mode_result.mode: mode_result for mode_result in results}


def test_simulate_modes_survival_matches_the_closed_form():
    survival = simulate_by_mode()["survival"]
    assert survival.watts == pytest.approx(1.9 + 0.15 * (0.9 + 0.15 * 0.8), abs=0.002)
    assert survival.hours == pytest.approx(0.95 * 37 / survival.watts, abs=0.01)
    assert survival.frames == pytest.approx(survival.hours * 360, rel=0.001)


@pytest.mark.parametrize("error", [-0.1, 0.1])
@pytest.mark.parametrize("hours", [13.5, 15])
def test_simulate_modes_auto_meets_run_for_and_beats_feasible_fixed_modes(hours, error):
    *fixed, auto = simulate_by_mode(f"{hours}h", model_error=error).values()
    assert fixed[1].hours < hours <= auto.hours
    assert auto.left_percent < 10
    assert auto.right_hours > max(
        mode_result.right_hours for mode_result in fixed if mode_result.hours >= hours
    )


def test_simulate_modes_applies_solar_and_load_profiles():
    baseline = simulate_by_mode()["eco"]
    solar = simulate_by_mode(solar_watts=Profile((8, 18), (9, 0)), hours=48, start_hour=6)
    assert not solar["survival"].ran_out
    assert simulate_by_mode(load_watts=Profile((0,), (1,)))["eco"].watts == pytest.approx(
        baseline.watts + 1
    )
    assert simulate_by_mode(load_cpu_percent=Profile((0,), (25,)))["eco"].watts == pytest.approx(
        baseline.watts + 0.8
    )


@pytest.fixture
def run_simulate(tmp_path):
    model = write_colour_model(tmp_path / "colours.edgeexit")
    return lambda *options: CliRunner().invoke(main, ["simulate", str(model), *map(str, options)])


def test_simulate_reads_modes_and_battery_from_the_config(run_simulate, tmp_path):
    config = tmp_path / "edgeexit.toml"
    config.write_text(
        'model = "colours.edgeexit"\n[modes.night]\nmax_fps = 0.01\n'
        '[power]\nboard = "zero2w"\n[power.battery]\ncapacity_wh = 10\nrun_for = "9h"\n'
    )
    result = json.loads(run_simulate("--config", config, "--json").stdout)
    hours = {mode_result["mode"]: mode_result["hours"] for mode_result in result["modes"]}
    assert hours["full"] < hours["balanced"] < 9 <= hours["auto"] < hours["night"] < 10 / 0.6


def test_simulate_infeasible_run_prints_a_warning(run_simulate):
    result = run_simulate("--capacity-wh", 5, "--run-for", "12h")
    assert "survival" in result.stdout
    assert "cannot be met" in result.stderr


def test_simulate_ignores_the_clock_of_the_calibrating_machine(tmp_path):
    bundle, path, outputs = get_colour_bundle(), tmp_path / "timed.edgeexit", []
    for ms in (0.5, 500):
        segments = tuple(structs.replace(segment, ms=ms) for segment in bundle.manifest.segments)
        manifest = structs.replace(bundle.manifest, segments=segments, target=None)
        write_bundle(dataclasses.replace(bundle, manifest=manifest), path)
        result = CliRunner().invoke(main, ["simulate", str(path), "--until", "1h", "--json"])
        outputs.append(json.loads(result.stdout))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("board", "options", "ratio"),
    [
        ("3b+", {}, 1),
        ("3b+", {"target": "pi3b"}, 1.4 / 1.2),
        ("zero2w", {}, 1.4),
        ("4b", {}, 0.4),
        ("4b", {"slowdown": 7}, None),
    ],
)
def test_estimate_mode_costs_follow_the_simulated_board(colour_path, board, options, ratio):
    model = edgeexit.load(colour_path)
    stored_ms, estimated_ms = sum(model.timings), sum(estimate_timings(model.manifest, "pi3b+"))
    modes, _ = estimate_mode_costs(
        model, Config(model="any", power=PowerSettings(board=board)), **options
    )
    assert modes["full"][0].ms == pytest.approx(estimated_ms * ratio if ratio else stored_ms * 7)


@pytest.mark.parametrize("target", TARGETS)
def test_simulate_target_replaces_the_configured_board(run_simulate, tmp_path, target):
    (tmp_path / "pi5.toml").write_text('model = "colours.edgeexit"\n[power]\nboard = "5"')
    result = run_simulate(
        "--config", tmp_path / "pi5.toml", "--target", target, "--until", "1h", "--json"
    )
    expected = "Raspberry Pi Zero 2" if target == "zero2w" else "Raspberry Pi 3"
    assert json.loads(result.stdout)["board"] == expected


def simulate_schedule(run_simulate, tmp_path, period, *options):
    config = tmp_path / "edgeexit.toml"
    config.write_text(f'model = "colours.edgeexit"\n[power]\nboard = "3b+"\n{period}')
    result = run_simulate(
        "--config", config, "--capacity-wh", 500, "--until", "24h", "--json", *options
    )
    return {mode_result["mode"]: mode_result for mode_result in json.loads(result.stdout)["modes"]}


def test_simulate_with_a_scheduled_pause_idles_every_mode(run_simulate, tmp_path):
    baseline = simulate_schedule(run_simulate, tmp_path, "")
    paused = simulate_schedule(
        run_simulate, tmp_path, '[[schedule]]\nfrom = "17:00"\nto = "7:00"\nmode = "pause"'
    )
    for mode, mode_result in paused.items():
        assert mode_result["frames"] == pytest.approx(baseline[mode]["frames"] * 10 / 24, rel=0.003)
        expected_watts = (10 * baseline[mode]["watts"] + 14 * 1.9) / 24
        assert mode_result["watts"] == pytest.approx(expected_watts, abs=0.003)


@pytest.mark.parametrize("mode", ["Eco", "auto", "pause"])
def test_simulate_applies_a_scheduled_mode_only_on_its_days(run_simulate, tmp_path, mode):
    period = f'[[schedule]]\nfrom = "0:00"\nto = "24:00"\nmode = "{mode}"\ndays = ["sat"]'
    baseline = simulate_schedule(run_simulate, tmp_path, "")
    assert simulate_schedule(run_simulate, tmp_path, period) == baseline
    saturday = simulate_schedule(run_simulate, tmp_path, period, "--start-day", "sat", "--start", 0)
    expected = 0 if mode == "pause" else baseline[mode.lower()]["frames"]
    assert saturday["full"]["frames"] == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--run-for", "12"], "number and a unit"),
        (["--target", "pi9"], "no target"),
        (["--charge", "4"], "already critical"),
        (["--capacity-wh", "nan"], "Give a number"),
        (["--run-for", "2d", "--until", "1d"], "ends before"),
        (["--solar", "missing.csv"], "missing.csv"),
    ],
)
def test_simulate_invalid_option_is_named(run_simulate, options, message):
    result = run_simulate(*options)
    assert result.exit_code
    assert message in result.stderr
