"""The battery estimator, driven through the governor with distinct, timestamped readings."""

import math
import random
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from edgeexit.config.power import BatterySettings, PowerSettings
from edgeexit.config.values import Duration
from edgeexit.power import BatteryReading, Governor, SensorReadings, Workload
from edgeexit.power.battery.reader import read_battery
from edgeexit.power.meter import BOARDS
from tests.power.fakes import FakeBus

SOURCES = [{"source": "kernel"}, {"source": "file", "file": "charge"}]
deterministic = settings(max_examples=60, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32)


class Harness:
    """A governor that steps every 2 s, or faster, however seldom the source reports."""

    def __init__(self, **battery):
        self.settings = PowerSettings(battery=BatterySettings(**battery))
        self.governor = Governor(self.settings, BOARDS["3b+"], [(0.9, 40), (0.8, 20)])
        self.state, self.time_s, self.budgets = self.governor.create_state(), 0.0, []

    def publish_reading(self, percent, seconds=2, **fields):
        """Publish one reading, which stays the latest for `seconds`."""
        return self.advance_time(
            BatteryReading(percent=percent, **{"timestamp": self.time_s, **fields}), seconds
        )

    def publish_readings(self, count, percent, seconds=2, **fields):
        return [self.publish_reading(percent, seconds, **fields) for _ in range(count)][-1]

    def advance_time(self, battery, seconds):
        step_count = min(math.ceil(seconds / 2), 15)
        for _ in range(step_count):
            work = Workload(seconds=seconds / step_count)
            self.state = self.governor.update_state(
                self.state, SensorReadings(battery=battery), work
            )
            self.budgets.append(self.state.budget)
        self.time_s += seconds
        return self.state.budget

    @property
    def has_shut_down(self):
        return any(budget.is_critical for budget in self.budgets)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("plugged", [None, False])
@pytest.mark.parametrize(("count", "seconds"), [(1, 22), (1, 30), (2, 60), (1, 890), (11, 2)])
def test_estimator_zero_glitch_does_not_shut_down(source, plugged, count, seconds):
    harness = Harness(**source)
    harness.publish_readings(5, 80, seconds, plugged=plugged)
    harness.publish_readings(count, 0, seconds, plugged=plugged)
    assert harness.publish_readings(5, 80, seconds, plugged=plugged).level == 0
    assert not harness.has_shut_down


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("good_count", [0, 1, 5])
def test_estimator_zero_then_silence_keeps_the_confirmed_charge(source, good_count):
    harness = Harness(capacity_wh=37, **source)
    for percent in [80] * good_count + [0]:
        harness.publish_reading(percent, 30)
    assert harness.advance_time(None, 600).level == 0
    assert not harness.has_shut_down


@pytest.mark.parametrize("inherited_percent", [4, 80])
@pytest.mark.parametrize("plugged", [None, False])
def test_estimator_inherited_reading_is_not_evidence(inherited_percent, plugged):
    harness = Harness(**SOURCES[1])
    budget = harness.publish_reading(inherited_percent, 890, plugged=plugged, is_inherited=True)
    assert budget.nearest_mode == ("survival" if inherited_percent == 4 else "balanced")
    harness.publish_readings(10, 3, 30)
    assert not harness.has_shut_down


def test_estimator_unflagged_rise_from_empty_reports_charging():
    harness = Harness(source="max17040")
    for step in range(600):
        budget = harness.publish_reading(max(step / 100 - 1, 0), volts=3.3 + step / 5000)
    assert not harness.has_shut_down
    assert (budget.reason, budget.warning) == ("the battery is at 5% and charging", None)


def test_estimator_zero_percent_with_falling_voltage_shuts_down():
    harness = Harness(source="max17040")
    for step in range(60):
        budget = harness.publish_reading(0, volts=3.3 - step / 500)
    assert budget.is_critical


@pytest.mark.parametrize(
    "percents", [(100, 92, 84, 76, 68, 60, 52, 44, 36, 28, 20, 12, 4), (20, 12, 4)]
)
def test_estimator_slow_source_shuts_down_on_its_first_low_reading(percents):
    harness = Harness(**SOURCES[1])
    for percent in percents[:-1]:
        assert not harness.publish_reading(percent, 880).is_critical
    assert harness.publish_reading(percents[-1], 12).is_critical


@pytest.mark.parametrize("plugged", [None, False, True])
def test_estimator_lasting_collapse_shuts_down_within_a_minute(plugged):
    harness = Harness()
    harness.publish_readings(10, 40, plugged=plugged)
    assert harness.publish_readings(30, 2, plugged=plugged).is_critical


def test_estimator_silence_ends_the_critical_state():
    harness = Harness()
    assert harness.publish_readings(30, 3, plugged=False).is_critical
    assert not harness.advance_time(None, 2).is_critical


def test_estimator_rising_charge_overrides_a_discharging_flag():
    harness = Harness()
    for percent in range(10, 20):
        harness.publish_readings(5, percent, plugged=False)
    assert not harness.state.charge.evidence.is_discharging


def test_reason_follows_the_charge_and_its_direction():
    harness = Harness(**SOURCES[1])
    for percent, plugged, expected in [
        (15, False, "the battery is at 15%"),
        (6, False, "the battery is at 6%"),
        (4, False, "the battery is at 4%"),
        (12, True, "the battery is at 12% and charging"),
        (10.5, False, "the battery is at 10%"),
    ]:
        assert harness.publish_reading(percent, 20, plugged=plugged).reason == expected


def test_run_for_warning_has_current_values():
    harness = Harness(capacity_wh=10, run_for=Duration.parse("12h"))
    assert "of the 12.0 h to go" in harness.publish_reading(100, plugged=False).warning
    for percent in range(100, 40, -1):
        budget = harness.publish_reading(percent, 120, plugged=False)
    assert any(f"of the {hours} h to go" in budget.warning for hours in (10.0, 10.1))


def read_pack(harness, cell_volts, amps):
    """Return what the harness's INA219 source reads, at `amps` of discharge."""
    bus = FakeBus()
    bus.set_ina219(cell_volts * harness.settings.battery.cells, -amps, address=0x40)
    return read_battery(harness.settings, lambda _: nullcontext(bus))


@deterministic
@given(st.integers(1, 4), st.floats(0.005, 0.099), st.floats(0.005, 0.5), st.integers(1, 12))
def test_estimator_low_power_board_shuts_down(cells, idle_amps, camera_amps, period):
    harness = Harness(source="ina219", cells=cells)
    for step in range(150):
        amps = camera_amps if step % (2 * period) < period else idle_amps
        harness.advance_time(read_pack(harness, 3.5 - step * 0.002, amps), 2)
    assert (
        "critical_percent"
        in next(budget for budget in harness.budgets if budget.is_critical).warning
    )


def test_estimator_three_cell_pack_at_60_ma_shuts_down():
    harness = Harness(source="ina219", cells=3)
    for step in range(400):
        amps = 0.15 if step % 5 == 0 else 0.06
        budget = harness.advance_time(read_pack(harness, 3.6 - step * 0.001, amps), 2)
    assert budget.is_critical


def test_charge_count_corrects_a_curve_that_reads_high():
    harness = Harness(source="ina219", cells=1, capacity_wh=10)
    harness.advance_time(read_pack(harness, 4.1, 0.5), 2)
    # 2 W for 4 h leaves 20% at 3.66 V, where the built-in curve says 60%.
    for step in range(1, 241):
        volts = 4.1 - 0.44 * step / 240
        budget = harness.advance_time(read_pack(harness, volts, 2 / volts), 60)
    assert budget.reason in {f"the battery is at {percent}%" for percent in (20, 21, 22)}
    for _ in range(120):
        budget = harness.advance_time(read_pack(harness, 3.66, 0.55), 60)
    assert not harness.has_shut_down, "only the voltage can show an empty battery"
    for _ in range(3):
        budget = harness.advance_time(read_pack(harness, 4.15, -0.05), 60)
    assert budget.level == 0


def test_charge_count_with_an_overstated_capacity_still_shuts_down():
    harness = Harness(source="ina219", cells=1, capacity_wh=1000)
    for step in range(200):
        budget = harness.advance_time(read_pack(harness, 4.1 - step * 0.0045, 0.5), 10)
    assert budget.is_critical


def generate_glitches(rng):
    """Yield an arbitrary reading or None, with at most two readings in any five items."""
    while True:
        yield from [None] * rng.randint(4, 12)
        yield from (rng.choice([0, 100, rng.uniform(0, 100)]) for _ in range(rng.randint(1, 2)))


intervals = st.sampled_from([0.5, 2, 22, 60, 300])
flags = st.sampled_from([(None,), (False,), (True,), (False, True), (None, True)])


@deterministic
@given(st.sampled_from(SOURCES), st.floats(14, 100), intervals, flags, seeds)
def test_estimator_glitches_on_a_healthy_battery_never_shut_down(
    source, percent, seconds, flag_choices, seed
):
    harness, rng = Harness(**source), random.Random(seed)
    for _, glitch in zip(range(80), generate_glitches(rng), strict=False):
        reading = min(percent + rng.uniform(-1, 1), 100) if glitch is None else glitch
        # Timestamps only tell readings apart, so future and past ones are harmless.
        timestamp = rng.uniform(-1e9, 1e9)
        harness.publish_reading(
            reading, seconds, plugged=rng.choice(flag_choices), timestamp=timestamp
        )
        if rng.random() < 0.05:
            harness.advance_time(None, rng.choice([10, 600]))
    assert not harness.has_shut_down


@deterministic
@given(st.floats(0, 5), st.floats(0.002, 1), intervals, st.sampled_from([None, True]), seeds)
def test_estimator_charging_from_empty_never_shuts_down(start, step, seconds, plugged, seed):
    harness, rng = Harness(), random.Random(seed)
    noise = 0.0
    for index in range(80):
        harness.publish_reading(max(start + index * step + noise, 0), seconds, plugged=plugged)
        noise = rng.uniform(-0.5, 0.5)
    assert not harness.has_shut_down


@deterministic
@given(st.floats(0, 100), st.floats(2, 890), st.sampled_from([None, False]), st.booleans())
def test_estimator_one_reading_after_a_restart_never_shuts_down(
    percent, seconds, plugged, is_inherited
):
    harness = Harness(**SOURCES[1])
    harness.publish_reading(percent, seconds, plugged=plugged, is_inherited=is_inherited)
    harness.advance_time(None, 3600)
    assert not harness.has_shut_down


@deterministic
@given(st.sampled_from(SOURCES), st.floats(9, 30), st.floats(0.05, 0.2), intervals, flags, seeds)
def test_estimator_real_discharge_shuts_down_before_it_is_empty(
    source, percent, step, seconds, flag_choices, seed
):
    harness, rng = Harness(**source), random.Random(seed)
    glitches, quantize = generate_glitches(rng), rng.choice([round, float])
    while not harness.state.budget.is_critical:
        percent -= step * min(seconds / 2, 1)
        assert percent > 1
        glitch = next(glitches)
        reading = quantize(percent + rng.uniform(-0.5, 0.5)) if glitch is None else glitch
        harness.publish_reading(reading, seconds, plugged=rng.choice(flag_choices))
        if rng.random() < 0.03:
            harness.advance_time(None, 20)
    assert percent < 10


@deterministic
@given(st.floats(60, 100), st.floats(1, 9), st.sampled_from([None, False]), seeds)
def test_estimator_slow_noisy_discharge_shuts_down_at_a_low_reading(percent, step, plugged, seed):
    harness, rng = Harness(**SOURCES[1]), random.Random(seed)
    reading = 100
    while reading > 3:
        percent -= step
        reading = max(round(percent + rng.uniform(-0.3, 0.3)), 0)
        budget = harness.publish_reading(reading, 300, plugged=plugged)
        assert reading <= 5 or not budget.is_critical
    assert budget.is_critical


def test_run_with_a_late_first_reading_detects_another_battery():
    harness = Harness(capacity_wh=37, run_for=Duration.parse("12h"), **SOURCES[1])
    harness.publish_readings(10, 40, 600, plugged=False)
    harness.state = harness.governor.create_state(structs.replace(harness.state.run, new_boot=True))
    harness.publish_reading(40, 60, is_inherited=True)
    assert harness.state.run.elapsed_s > 5000
    harness.publish_reading(90, 60)
    assert harness.state.run.elapsed_s < 60
