import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeexit.config.power import RATE_LIMITS, BatterySettings, PowerSettings, RateLimit
from edgeexit.config.values import Duration
from edgeexit.power import (
    BatteryReading,
    Governor,
    OperatingPoint,
    RunProgressFile,
    SensorReadings,
    Workload,
)
from edgeexit.power.levels import MAX_LEVEL, interpolate_rate_limits
from edgeexit.power.meter import BOARDS

OPERATING_POINTS = [OperatingPoint(0.94 - 0.005 * index, 40 - 1.5 * index) for index in range(20)]
RUN = {"capacity_wh": 37, "run_for": Duration.parse("12h")}


class Harness:
    """A governor, its state, and the history of its budgets."""

    def __init__(self, run=None, target_fps=None, threads=1, **battery):
        power = PowerSettings(target_fps=target_fps, battery=BatterySettings(**battery))
        self.governor = Governor(power, BOARDS["3b+"], OPERATING_POINTS, threads=threads)
        self.state = self.governor.create_state(run)
        self.history = []

    def update_state(self, readings, workload):
        self.state = self.governor.update_state(self.state, readings, workload)
        self.history.append(self.state.budget)
        return self.state.budget

    def repeat_readings(self, update_count=10, seconds=2, percent=None, plugged=False, **readings):
        battery = None if percent is None else BatteryReading(percent=percent, plugged=plugged)
        for _ in range(update_count):
            workload = Workload(seconds=seconds, camera_on_s=seconds)
            budget = self.update_state(SensorReadings(battery=battery, **readings), workload)
        return budget

    def simulate_contention(self, update_count, slowdown, camera_fps=30, target=10, overhead_ms=3):
        """Return the frame rates at a latency factor of `slowdown(operating point index)`."""
        rates = []
        for _ in range(update_count):
            index = self.state.budget.operating_point_index
            stretch = slowdown(index)
            frame_s = stretch * (OPERATING_POINTS[index].ms + overhead_ms) / 1000
            target_fps = min(target, camera_fps)
            fps = min(target_fps, 1 / frame_s)
            workload = Workload(
                seconds=2,
                frame_count=2 * fps,
                inference_s=2 * fps * stretch * OPERATING_POINTS[index].ms / 1000,
                busy_s=2 * fps * frame_s,
                target_fps=target_fps,
            )
            self.update_state(SensorReadings(other_cores=3.5 if stretch > 1 else 0), workload)
            rates.append(fps)
        return rates

    def count_changes(self, budget_count):
        return sum(
            (a.level, a.operating_point_index) != (b.level, b.operating_point_index)
            for a, b in pairwise(self.history[-budget_count:])
        )


def test_governor_without_readings_is_balanced():
    budget = Harness().repeat_readings()
    assert (budget.rate_limit, budget.operating_point_index, budget.nearest_mode) == (
        RATE_LIMITS["balanced"],
        0,
        "balanced",
    )
    assert (budget.is_critical, budget.hours_left) == (False, None)


def test_governor_discharge_lowers_the_rate_before_accuracy_and_recharge_reverts():
    harness = Harness()
    down = {percent: harness.repeat_readings(percent=percent) for percent in range(100, 9, -1)}
    assert (down[50].level, down[38].nearest_mode) == (0, "eco")
    assert len({budget.level for budget in down.values()}) == MAX_LEVEL + 1
    assert all(
        budget.operating_point_index == 0 or budget.rate_limit == RATE_LIMITS["survival"]
        for budget in down.values()
    )
    assert down[15].operating_point_index == len(OPERATING_POINTS) - 1
    assert down[15].reason == "the battery is at 15%"
    up = {
        percent: harness.repeat_readings(percent=percent, plugged=True) for percent in range(10, 60)
    }
    assert up[54].level > 0 == up[55].level


@pytest.mark.parametrize(
    ("key", "middle", "noise"),
    [("percent", 50, 2), ("percent", 29.6, 2), ("celsius", 70, 1.4), ("celsius", 75.2, 1.4)],
)
def test_governor_noise_at_a_threshold_does_not_oscillate(key, middle, noise):
    harness, rng = Harness(), random.Random(0)
    for _ in range(500):
        harness.repeat_readings(1, **{key: middle + rng.uniform(-noise, noise)})
    levels = [budget.level for budget in harness.history]
    assert levels == sorted(levels)
    assert levels[-1] > 0


def test_governor_single_outlier_changes_nothing():
    harness = Harness()
    harness.repeat_readings(percent=80, celsius=50)
    harness.repeat_readings(1, percent=0, celsius=120)
    harness.repeat_readings(percent=80, celsius=50)
    assert not any(budget.level or budget.is_critical for budget in harness.history)


def test_governor_temperature_sets_the_level():
    harness = Harness()
    assert harness.repeat_readings(celsius=65).level == 0
    assert harness.repeat_readings(celsius=73).rate_limit == RATE_LIMITS["eco"]
    assert harness.repeat_readings(celsius=79).level == MAX_LEVEL
    assert harness.state.budget.reason == "the CPU is at 79 °C"
    assert harness.repeat_readings(celsius=67).level == 0
    harness.repeat_readings(celsius=79)
    assert harness.repeat_readings().level == 0, "the values of a lost sensor expire"


def test_governor_intermittent_under_voltage_stays_in_eco():
    harness = Harness()
    for _ in range(5):
        harness.repeat_readings(1, under_voltage=True)
        harness.repeat_readings(10, under_voltage=False)
    assert {budget.nearest_mode for budget in harness.history} == {"eco"}
    assert "voltage" in harness.state.budget.reason
    assert harness.repeat_readings().level == 0


def test_governor_critical_needs_a_sustained_discharging_reading():
    harness = Harness()
    assert not harness.repeat_readings(20, percent=4, plugged=True).is_critical
    assert not harness.repeat_readings(2, percent=4).is_critical
    assert harness.repeat_readings(percent=4).is_critical
    assert harness.repeat_readings(percent=6).is_critical
    assert not harness.repeat_readings(percent=6, plugged=True).is_critical


def test_governor_falling_charge_on_a_weak_charger_is_critical():
    harness = Harness()
    for percent in range(12, 3, -1):
        budget = harness.repeat_readings(percent=percent, plugged=True)
    assert budget.is_critical


def test_governor_lost_gauge_counts_down_without_shutdown():
    harness = Harness(capacity_wh=37)
    harness.repeat_readings(percent=60)
    assert harness.repeat_readings(5).level == 0
    budget = harness.repeat_readings(100, seconds=600)
    assert (budget.level, budget.is_critical) == (MAX_LEVEL, False)
    assert "estimated" in budget.reason
    assert harness.repeat_readings(1, percent=90).level == 0


def test_governor_gauge_lost_while_plugged_stops_at_eco():
    harness = Harness()
    harness.repeat_readings(percent=100, plugged=True)
    assert harness.repeat_readings(100, seconds=3600).nearest_mode == "eco"


@pytest.mark.parametrize("slowdown", [2.6, 3, 4, 5, 6.5])
def test_governor_contention_selects_the_best_sustainable_point_and_reverts(slowdown):
    harness, rng = Harness(target_fps=10), random.Random(1)
    rates = harness.simulate_contention(60, lambda index: slowdown * rng.uniform(0.96, 1.04))
    best = next(point for point in OPERATING_POINTS if slowdown * (point.ms + 3) <= 1000 / 9)
    assert min(rates[4:]) >= 9
    assert all(
        OPERATING_POINTS[b.operating_point_index].accuracy >= best.accuracy - 0.0101
        for b in harness.history[4:]
    )
    assert harness.count_changes(50) <= 1
    assert "too slow for 10 frames/s" in harness.state.budget.reason
    harness.simulate_contention(6, lambda index: 1)
    assert harness.state.budget.operating_point_index == 0


def test_governor_failed_probes_back_off():
    harness = Harness(target_fps=10)
    rates = harness.simulate_contention(300, lambda index: 4 if index < 8 else 1.5)
    assert sum(rate < 9 for rate in rates[100:]) <= 5
    assert min(budget.operating_point_index for budget in harness.history[-100:]) <= 8
    assert harness.history[-1].operating_point_index <= 9


def test_governor_rate_not_limited_by_inference_keeps_accuracy():
    harness = Harness(target_fps=10)
    harness.simulate_contention(20, lambda index: 1, camera_fps=4)
    harness.simulate_contention(20, lambda index: 1, overhead_ms=400)
    assert {budget.operating_point_index for budget in harness.history} == {0}


def test_governor_unreachable_rate_selects_the_cheapest_point():
    harness = Harness(target_fps=10)
    harness.simulate_contention(20, lambda index: 9)
    assert harness.state.budget.operating_point_index == len(OPERATING_POINTS) - 1


def test_governor_without_target_fps_sustains_only_the_eco_rate():
    harness = Harness()
    harness.simulate_contention(20, lambda index: 4, target=30)
    assert harness.state.budget.operating_point_index == 0
    assert harness.simulate_contention(20, lambda index: 16, target=30)[-1] > 1.8


def test_governor_thread_count_follows_free_cores_after_a_delay():
    harness = Harness(threads=4)
    assert harness.repeat_readings(5, other_cores=2).threads == 4
    assert harness.repeat_readings(15, other_cores=2).threads == 2
    assert harness.repeat_readings(20, other_cores=0.1).threads == 4
    assert harness.repeat_readings(20, other_cores=0.1, celsius=78).threads == 1


def test_governor_with_fewer_operating_points_accepts_the_state():
    harness = Harness(target_fps=10)
    harness.simulate_contention(10, lambda index: 6)
    harness.governor = Governor(PowerSettings(), BOARDS["3b+"], OPERATING_POINTS[:2])
    assert harness.repeat_readings(1).operating_point_index == 1


def test_governor_infeasible_run_warns_at_once_and_keeps_accuracy():
    budget = Harness(capacity_wh=10, run_for=Duration.parse("12h")).repeat_readings(1, percent=100)
    assert "cannot be met" in budget.warning
    assert (budget.rate_limit, budget.operating_point_index) == (RATE_LIMITS["survival"], 0)
    assert Harness(**RUN).repeat_readings(1, percent=100).warning is None


def test_governor_hours_left_is_estimated_only_on_battery():
    harness = Harness(capacity_wh=37)
    assert harness.repeat_readings(percent=55).hours_left == pytest.approx(
        18.5 / (2.8 * 1.1), rel=0.02
    )
    assert harness.repeat_readings(percent=55, plugged=True).hours_left is None


def test_run_progress_restarts_after_a_full_recharge_but_not_a_partial_one():
    harness = Harness(**RUN)
    low = harness.repeat_readings(60, seconds=60, percent=70)
    for percent in range(70, 96):
        high = harness.repeat_readings(2, seconds=60, percent=percent, plugged=True)
    assert high.level < low.level
    assert harness.state.run.elapsed_s > 6000
    harness.repeat_readings(20, seconds=60, percent=100, plugged=True)
    assert harness.state.run.elapsed_s == 0


@pytest.fixture
def restart(tmp_path):
    def restart(harness, reboot=False, **battery):
        boot = tmp_path / "boot_id"
        boot.write_text("a")
        RunProgressFile(tmp_path / "run.json", boot).save(harness.state.run, force=True)
        boot.write_text("b" if reboot else "a")
        return Harness(RunProgressFile(tmp_path / "run.json", boot).load(), **{**RUN, **battery})

    return restart


@pytest.mark.parametrize(
    ("percent", "change", "elapsed_s"),
    [
        (60, {}, 3602),
        (60, {"reboot": True}, 3602),
        (90, {"reboot": True}, 0),
        (60, {"run_for": Duration(7200)}, 0),
    ],
)
def test_run_progress_resumes_unless_the_battery_or_run_for_changed(
    restart, percent, change, elapsed_s
):
    harness = Harness(**RUN)
    harness.repeat_readings(61, seconds=60, percent=60)
    harness = restart(harness, **change)
    harness.repeat_readings(1, percent=percent)
    assert harness.state.run.elapsed_s == elapsed_s


def test_run_progress_late_gauge_after_a_reboot_resumes(restart):
    harness = Harness(**RUN)
    harness.repeat_readings(61, seconds=60, percent=60)
    harness = restart(harness, reboot=True, source="pisugar")
    harness.repeat_readings(5)
    harness.repeat_readings(1, percent=60)
    assert harness.state.run.elapsed_s > 3600


def test_run_progress_without_a_gauge_counts_down_until_a_reboot(restart):
    harness = Harness(**RUN)
    harness.repeat_readings(61, seconds=60)
    assert harness.state.run.percent == pytest.approx(100 - 100 * 2.8 * 1.1 / 37)
    assert (
        restart(harness).repeat_readings(1).hours_left
        < restart(harness, reboot=True).repeat_readings(1).hours_left - 0.5
    )


def test_run_progress_file_is_written_rarely_and_tolerates_errors(tmp_path):
    harness, path = Harness(**RUN), tmp_path / "run.json"
    file, contents = RunProgressFile(path), set()
    for _ in range(20):
        harness.repeat_readings(1, seconds=60, percent=60)
        file.save(harness.state.run)
        contents.add(path.read_bytes())
    assert len(contents) == 4
    original = path.read_bytes()
    for pattern, replacement in (
        (b"}}", b""),
        (b'"percent":', b'"percent":-'),
        (b'"boot":"', b'"boot":"\xff'),
    ):
        path.write_bytes(original.replace(pattern, replacement))
        assert RunProgressFile(path).load() is None
    unwritable = RunProgressFile(tmp_path / "missing" / "run.json")
    unwritable.save(harness.state.run)
    assert unwritable.load() is None


rates = st.none() | st.floats(0.001, 1000)
rate_limits = st.builds(RateLimit, max_fps=rates, idle_fps=rates, camera_off=st.booleans())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(rate_limits, rate_limits, rate_limits, rates)
def test_interpolate_rate_limits_any_modes_never_rise(balanced, eco, survival, target):
    levels = interpolate_rate_limits(
        {"balanced": balanced, "eco": eco, "survival": survival}, target, 5
    )
    assert all(b.max_fps <= (a.max_fps or 15) * 1.01 for a, b in pairwise(levels))


batteries = st.builds(BatteryReading, percent=st.floats(0, 100), plugged=st.none() | st.booleans())
any_readings = st.builds(
    SensorReadings,
    battery=st.none() | batteries,
    celsius=st.none() | st.floats(-40, 120),
    other_cores=st.none() | st.floats(0, 4),
)
times = st.just(0.0) | st.floats(0.001, 1e5)
any_workload = st.builds(
    Workload, seconds=times, frame_count=times, inference_s=times, busy_s=times
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(any_readings, any_workload), max_size=15), st.sampled_from([{}, RUN]))
def test_governor_any_input_gives_a_valid_deterministic_budget(inputs, battery):
    harness = Harness(target_fps=10, threads=3, **battery)
    for readings, workload in inputs:
        expected = harness.governor.update_state(harness.state, readings, workload).budget
        budget = harness.update_state(readings, workload)
        assert budget == expected
        assert 0 <= budget.operating_point_index < len(OPERATING_POINTS)
        assert 1 <= budget.threads <= 3
        assert budget.reason
