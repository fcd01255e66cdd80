"""The power controller in the running service, on a fake sysfs tree and I2C bus."""

import logging
import os
import random
import re
import sys
import time

import pytest

from edgeexit.files import atomic_write
from tests.waiting import wait_until

# Sensors are polled in real time; the governor runs on the virtual clock.
FAST_POLL = '[power]\npoll = "50ms"\n'
HAT = FAST_POLL + '[power.battery]\nsource = "waveshare-hat"\n'


def run_until_mode(harness, mode):
    harness.run_until(lambda: harness.status.active_mode == mode)
    return harness.status


def test_auto_i2c_discharge_and_recharge_lower_and_restore_the_mode(harness):
    harness.bus.set_ina219(8.2, -0.4)
    harness.start(HAT)
    assert run_until_mode(harness, "balanced").mode == "auto"
    harness.run_until(lambda: harness.status.energy_source == "sensor")
    assert harness.status.watts == pytest.approx(8.2 * 0.4, rel=0.02)

    harness.bus.set_ina219(7.04, -0.4)
    assert "battery" in run_until_mode(harness, "eco").reason
    harness.bus.set_ina219(6.7, -0.4)
    harness.run_until(lambda: harness.status.target_fps == 0.1)
    assert harness.status.active_mode == "survival"
    assert len(harness.run_for(30)) == pytest.approx(3, abs=1)

    harness.bus.set_ina219(8.2, 0.4)
    harness.run_until(lambda: harness.status.target_fps is None)
    assert len(harness.run_for(2)) == pytest.approx(30, abs=1)


def test_auto_overheating_or_under_voltage_lowers_the_mode(harness):
    harness.sysfs.set_temperature(62)
    harness.start(FAST_POLL).run_for(5)
    accuracy = run_until_mode(harness, "balanced").expected_accuracy
    harness.sysfs.set_temperature(80)
    harness.run_until(
        lambda: harness.status.expected_accuracy < accuracy and harness.status.target_fps == 0.1
    )
    assert "80 °C" in harness.status.reason
    harness.sysfs.set_temperature(55)
    harness.run_until(lambda: harness.status.target_fps is None)
    harness.sysfs.set_under_voltage(True)
    assert "voltage" in run_until_mode(harness, "eco").reason
    harness.stop()
    assert max(interval.temperature_c for interval in harness.intervals) == 80


@pytest.mark.parametrize("sensor", ["battery", "temperature"])
def test_auto_noise_at_a_threshold_does_not_oscillate(harness, sensor, caplog):
    set_reading, threshold = (
        getattr(harness.sysfs, f"set_{sensor}"),
        {"battery": 50, "temperature": 70}[sensor],
    )
    column = {"battery": "battery_percent", "temperature": "temperature_c"}[sensor]
    set_reading(threshold)
    harness.start(FAST_POLL + "[log]\ninterval_seconds = 0.05")
    logged_values, rates = [], []
    harness.on_interval = lambda interval: logged_values.append(getattr(interval, column))
    noise = random.Random(0)
    with caplog.at_level(logging.INFO):
        for index in range(12):
            set_reading(reading := threshold + (-1) ** index * noise.choice([1, 1, 0]))
            harness.run_until(
                lambda reading=reading: logged_values and logged_values[-1] == reading
            )
            harness.run_for(2)
            rates.append(harness.status.target_fps or 1000)
    assert rates == sorted(rates, reverse=True)
    assert caplog.text.count("auto is near") <= 3


def test_auto_frame_period_below_off_seconds_keeps_camera_on(harness):
    harness.sysfs.set_temperature(80)
    harness.start("[camera]\noff_seconds = 60\n" + FAST_POLL)
    harness.run_until(lambda: harness.status.target_fps == 0.1)
    assert not harness.service.operating_state.rate_limit.camera_off


def test_fixed_mode_overheating_keeps_its_frame_rate(harness):
    harness.sysfs.set_temperature(80)
    harness.start('mode = "balanced"\n' + FAST_POLL).run_for(10)
    assert len(harness.run_for(2)) == pytest.approx(30, abs=1)
    harness.edit_config('mode = "auto"\n' + FAST_POLL)
    run_until_mode(harness, "survival")


@pytest.mark.parametrize("mode", ["auto", "eco"])
def test_shutdown_critical_charge_flushes_log_then_runs_command_once(harness, mode):
    script, output_path = harness.directory / "off.py", harness.directory / "output.txt"
    script.write_text(
        "import sqlite3, sys\n"
        "log = sqlite3.connect(sys.argv[1])\n"
        "lowest, = log.execute('SELECT min(battery_percent) FROM intervals').fetchone()\n"
        "print(lowest, file=open(sys.argv[2], 'a'), flush=True)\n"
    )
    # The script path is relative to the config's directory, not to the working directory.
    command = [
        sys.executable,
        "-IS",
        script.name,
        str(harness.state_dir / "log.sqlite"),
        str(output_path),
    ]
    harness.sysfs.set_battery(3)
    harness.start(f'mode = "{mode}"\n{FAST_POLL}[power.battery]\nshutdown_command = {command}')
    harness.run_until(lambda: (harness.state_dir / "shutdown.json").exists())
    harness.run_for(45)
    wait_until(lambda: output_path.exists() and output_path.read_text())
    assert output_path.read_text() == "3.0\n"


def test_status_infeasible_run_and_missing_sensor_are_reported(harness, caplog):
    harness.start(HAT + 'capacity_wh = 10\nrun_for = "12h"')
    harness.run_until(lambda: "run_for cannot be met" in harness.status.problems.get("power", ""))
    assert "Cannot read the battery" in harness.status.problems["power"]
    assert harness.status.battery_percent is None
    assert "run_for cannot be met" in caplog.text


def start_with_battery_file(harness, top=""):
    return harness.start(
        f'{top}\n{FAST_POLL}[power.battery]\nsource = "file"\nfile = "charge"\n'
        'shutdown_command = "true"'
    )


def write_charge(harness, text, seconds):
    """Write the battery file, wait until the sensors have polled it, and run for `seconds`."""
    write_time = time.monotonic()
    with atomic_write(harness.directory / "charge") as file:
        file.write(text.encode())
    wait_until(
        lambda: (battery := harness.sensors.read().battery) and battery.timestamp >= write_time
    )
    harness.run_for(seconds)


def test_service_with_one_zero_in_the_file_stays_up_and_logs_no_outlier(harness, caplog):
    start_with_battery_file(harness, 'mode = "survival"')
    for text in ("80", "80", "80", "0", "80"):
        write_charge(harness, text, 22)
    harness.stop()
    assert "shutting down" not in caplog.text
    assert {interval.battery_percent for interval in harness.intervals} - {None} == {80}


@pytest.mark.parametrize("offset_s", [-60, 86_400])
def test_service_started_on_the_last_runs_file_warns_and_stays_up(harness, caplog, offset_s):
    (harness.directory / "charge").write_text("4 discharging")
    os.utime(harness.directory / "charge", (time.time() + offset_s,) * 2)
    start_with_battery_file(harness, 'mode = "survival"')
    harness.run_until(lambda: harness.status.battery_percent == 4)
    harness.run_for(120)
    assert "shutting down" not in caplog.text
    assert "critical_percent" in harness.status.problems["power"]


def test_service_after_a_battery_shutdown_reports_its_cause(harness, caplog):
    start_with_battery_file(harness)
    for percent in (8, 7, 6, 5, 4, 3):
        write_charge(harness, f"{percent} discharging", 4)
    harness.run_until(lambda: "shutting down" in caplog.text)
    harness.stop()
    with caplog.at_level(logging.INFO):
        start_with_battery_file(harness)
    assert re.search(r"last ran on 2\S+ \S+: the battery was at [3-5]% and falling", caplog.text)


def test_service_after_removing_the_source_forgets_its_charge(harness):
    harness.sysfs.set_battery(12)
    harness.start(FAST_POLL)
    run_until_mode(harness, "survival")
    harness.edit_config(FAST_POLL + '[power.battery]\nsource = "none"')
    run_until_mode(harness, "balanced")


def test_service_with_a_curve_in_the_config_reports_its_charge(harness):
    harness.bus.set_ina219(7.32, -0.4)
    harness.start(HAT + "curve = [[3, 0], [3.56, 10], [3.76, 30], [4.2, 100]]")
    harness.run_until(lambda: harness.status.battery_percent)
    assert harness.status.battery_percent == 20
