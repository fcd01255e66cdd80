import time
from pathlib import Path

import pytest

import edgeexit
from edgeexit.benchmark.conditions import ConditionMonitor
from edgeexit.config.power import PowerSettings
from edgeexit.config.values import Duration
from edgeexit.power import Governor, Sensors, Workload, find_board
from tests.waiting import wait_until


@pytest.fixture
def settings(fake_sysfs, long_sensor_timeouts):
    fake_sysfs.set_board()
    return PowerSettings(sysfs=fake_sysfs.root, poll=Duration(0.05))


def wait_for_flags(sensors):
    wait_until(lambda: None not in (sensors.read().throttled, sensors.read().under_voltage))
    return sensors.read()


@pytest.mark.parametrize(
    ("bits", "expected", "mode"),
    [
        (0x50005, (True, True, False), "eco"),
        (0x20002, (True, False, False), "eco"),
        (0x80008, (False, False, True), "balanced"),
        (0x50000, (False, False, False), "balanced"),
    ],
)
def test_sensors_with_vcgencmd_report_current_flags(settings, vcgencmd, bits, expected, mode):
    vcgencmd.set_flags(bits)
    with Sensors(settings) as sensors:
        flags = wait_for_flags(sensors)
    assert (flags.throttled, flags.under_voltage, flags.soft_temperature_limit) == expected
    governor = Governor(settings, find_board(settings), [(0.9, 40)])
    assert (
        governor.update_state(
            governor.create_state(), flags, Workload(seconds=2)
        ).budget.nearest_mode
        == mode
    )


def test_sensors_with_a_short_poll_start_vcgencmd_once(settings, vcgencmd):
    vcgencmd.set_flags(0)
    with Sensors(settings) as sensors:
        wait_for_flags(sensors)
        time.sleep(6 * settings.poll)
        assert sensors.read().throttled is False
    assert vcgencmd.count_calls("get_throttled") == 1


def test_sensors_on_an_old_kernel_read_the_flags_from_sysfs(settings, fake_sysfs, vcgencmd):
    fake_sysfs.write("devices/platform/soc/soc:firmware", get_throttled="50005")
    with Sensors(settings) as sensors:
        assert wait_for_flags(sensors).throttled
    assert vcgencmd.count_calls("get_throttled") == 0


def test_sensors_denied_vcgencmd_name_the_remedy_and_keep_the_alarm(settings, fake_sysfs, vcgencmd):
    vcgencmd.deny_access()
    fake_sysfs.set_under_voltage(True)
    with Sensors(settings) as sensors:
        wait_until(lambda: "group video" in "".join(sensors.read().errors))
        wait_until(lambda: sensors.read().under_voltage)
        assert sensors.read().throttled is None


def test_sensors_on_a_zero_leave_under_voltage_unknown(settings, fake_sysfs, vcgencmd):
    fake_sysfs.set_board("Raspberry Pi Zero 2 W Rev 1.0")
    fake_sysfs.set_under_voltage(False)
    fake_sysfs.set_temperature(50)
    vcgencmd.set_flags(0)
    with Sensors(settings) as sensors:
        wait_until(lambda: sensors.read().celsius and sensors.read().throttled is False)
        assert sensors.read().under_voltage is None


@pytest.mark.parametrize(
    ("start_bits", "end_bits", "expected"),
    [
        (0, 0x80008, (False, False, True)),
        (0, 0x50000, (True, True, False)),
        (0xD0000, 0xD0000, (False, False, False)),
    ],
)
def test_benchmark_reports_only_flags_set_during_the_run(
    settings, vcgencmd, start_bits, end_bits, expected
):
    vcgencmd.set_flags(start_bits)
    with Sensors(settings) as sensors:
        monitor = ConditionMonitor(settings, sensors)
        vcgencmd.set_flags(end_bits)
        result = monitor.get_conditions()
    assert (result.throttled, result.under_voltage, result.soft_temperature_limit) == expected


def test_unit_leaves_the_firmware_device_accessible():
    """`vcgencmd` opens a device of the group video, and makes one ioctl on it."""
    directory = Path(edgeexit.__file__).parent / "deploy/system"
    lines = (directory / "edgeexit.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))
    assert not {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock"} & unit.keys()
    assert not {"PrivateUsers", "NoExecPaths"} & unit.keys()
    assert unit["SystemCallFilter"] == "@system-service"
    assert f"m {unit['User']} video" in (directory / "edgeexit.sysusers").read_text()
