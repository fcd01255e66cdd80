import errno
import subprocess
import sys
import time

import pytest

from edgeexit.config.power import BatterySettings, PowerSettings
from edgeexit.config.values import Duration
from edgeexit.power import (
    BatteryReading,
    SensorReadings,
    Sensors,
    Workload,
    find_board,
    measure_energy,
    sysfs,
)
from edgeexit.power.firmware import read_pmic_watts
from edgeexit.power.sensors import CpuLoad
from tests.waiting import TIMEOUT_S, wait_until


def create_sensors(fake_sysfs, bus, source="auto", **fields):
    battery = BatterySettings(source=source, **fields)
    return Sensors(
        PowerSettings(sysfs=fake_sysfs.root, poll=Duration(0.1), battery=battery), bus.open
    )


@pytest.mark.usefixtures("long_sensor_timeouts")
def test_sensors_without_hardware_give_no_values_or_errors(fake_sysfs, bus):
    with create_sensors(fake_sysfs, bus) as sensors:
        readings = sensors.read()
    assert {
        readings.celsius,
        readings.throttled,
        readings.under_voltage,
        readings.battery,
        readings.watts,
    } == {None}
    assert not readings.errors


def test_read_cpu_celsius_out_of_range_is_unknown(fake_sysfs):
    fake_sysfs.set_temperature(58.534)
    assert sysfs.read_cpu_celsius(fake_sysfs.root) == pytest.approx(58.534)
    fake_sysfs.set_temperature(-274)
    assert sysfs.read_cpu_celsius(fake_sysfs.root) is None


def test_sensors_blocked_bus_expires_only_the_battery_and_recovers(fake_sysfs, bus):
    bus.set_ina219(7.6, -0.5)
    with create_sensors(fake_sysfs, bus, "waveshare-hat") as sensors:
        wait_until(lambda: sensors.read().battery)
        bus.responsive.clear()
        wait_until(lambda: "battery: it has stopped answering" in "".join(sensors.read().errors))
        fake_sysfs.set_temperature(61)
        wait_until(lambda: sensors.read().celsius == 61)
        assert sensors.read().battery is None
        bus.responsive.set()
        wait_until(lambda: sensors.read().battery and not sensors.read().errors)


def test_sensors_battery_error_is_reported(fake_sysfs, bus):
    bus.error = errno.EACCES
    with create_sensors(fake_sysfs, bus, "max17040") as sensors:
        wait_until(lambda: "group i2c" in "".join(sensors.read().errors))


@pytest.mark.usefixtures("long_sensor_timeouts")
def test_sensors_monitor_gives_board_watts_unless_it_is_the_battery_source(fake_sysfs, bus):
    fake_sysfs.set_monitor(7.6, 0.5)
    with create_sensors(fake_sysfs, bus) as sensors:
        assert wait_until(lambda: sensors.read().watts) == pytest.approx(3.8)
    with create_sensors(fake_sysfs, bus, "hwmon", cells=2) as sensors:
        wait_until(lambda: sensors.read().battery)
        assert sensors.read().watts is None


@pytest.mark.parametrize("model", ["5 Model B", "Compute Module 5", "Compute Module 5 Lite", "500"])
def test_sensors_on_a_pi_5_family_board_sum_the_rails(fake_sysfs, bus, vcgencmd, model):
    vcgencmd.set_reply(
        "pmic_read_adc",
        "  VDD_CORE_A current(7)=2.50000000A\n"
        "  VDD_CORE_V volt(15)=0.80000000V\n     EXT5V_V volt(24)=5.10000000V",
    )
    fake_sysfs.set_board(f"Raspberry Pi {model} Rev 1.0")
    with create_sensors(fake_sysfs, bus) as sensors:
        assert wait_until(lambda: sensors.read().watts) == pytest.approx(1.145 * 2 + 0.59)
    vcgencmd.set_reply("pmic_read_adc", "\xff X_A current(7)=99999999A X_V volt(15)=0.8V")
    assert read_pmic_watts() is None


def test_cpu_load_running_child_counts_as_this_process():
    started = time.monotonic()
    load = CpuLoad()
    busy_script = "import time\nwhile time.process_time() < 0.4: pass\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", busy_script], **pipes) as child:
        child.stdout.readline()
        process_cores, _ = load.read()
        elapsed = time.monotonic() - started
        child.communicate(b"\n", TIMEOUT_S)
    assert process_cores * elapsed > 0.3


WORKLOAD = Workload(seconds=10, camera_on_s=5)
BUSY = {"process_cores": 0.5, "other_cores": 1.0}


def test_measure_energy_counts_other_processes_only_on_the_board(fake_sysfs):
    settings = PowerSettings(sysfs=fake_sysfs.root)
    energy = measure_energy(find_board(settings), SensorReadings(**BUSY), WORKLOAD)
    assert (energy.joules, energy.source) == (pytest.approx(27.5), "estimate")
    fake_sysfs.set_board("Raspberry Pi Compute Module 4 Rev 1.0")
    assert measure_energy(
        find_board(settings), SensorReadings(**BUSY), WORKLOAD
    ).watts == pytest.approx(4.575)


def test_measure_energy_user_measurements_calibrate_the_model(fake_sysfs):
    settings = PowerSettings(sysfs=fake_sysfs.root, idle_watts=2, busy_watts=6, camera_watts=0)
    energy = measure_energy(find_board(settings), SensorReadings(**BUSY), WORKLOAD)
    assert (energy.watts, energy.source) == (3.5, "calibrated")


@pytest.mark.parametrize(
    ("readings", "watts", "source"),
    [
        (SensorReadings(watts=3.3), 3.3, "sensor"),
        (
            SensorReadings(battery=BatteryReading(percent=50, plugged=False, watts=3.1)),
            3.1,
            "sensor",
        ),
        (
            SensorReadings(battery=BatteryReading(percent=50, plugged=False, watts=0.8)),
            2.35,
            "estimate",
        ),
        (
            SensorReadings(battery=BatteryReading(percent=50, plugged=True, watts=-4)),
            2.35,
            "estimate",
        ),
    ],
)
def test_measure_energy_uses_a_sensor_only_if_it_measures_the_whole_load(
    fake_sysfs, readings, watts, source
):
    energy = measure_energy(find_board(PowerSettings(sysfs=fake_sysfs.root)), readings, WORKLOAD)
    assert (energy.watts, energy.source) == (pytest.approx(watts), source)
