import errno
import os
import socket
import time
from contextlib import closing
from typing import get_args

import pytest
from pytest import approx  # noqa: PT013

from edgeexit.config.power import BatterySettings, BatterySource, PowerSettings
from edgeexit.errors import EdgeExitError
from edgeexit.power import BatteryReading, sysfs
from edgeexit.power.battery.gauges import CURVES, estimate_percent
from edgeexit.power.battery.reader import BatteryReader, read_battery
from tests.power.fakes import serve_pisugar


@pytest.fixture
def read_source(fake_sysfs, bus):
    def read_source(source="auto", **fields):
        battery = BatterySettings(source=source, **fields)
        return read_battery(PowerSettings(sysfs=fake_sysfs.root, battery=battery), bus.open)

    return read_source


def test_read_battery_absent_is_an_error_only_for_an_explicit_source(read_source):
    assert read_source() is None
    with pytest.raises(EdgeExitError, match="reports none"):
        read_source("kernel")


def test_kernel_supply_skips_device_batteries(read_source, fake_sysfs):
    fake_sysfs.write("class/power_supply/AAA-mouse", type="Battery", scope="Device", capacity=3)
    fake_sysfs.set_battery(64, voltage_now=7_500_000, current_now=-400_000)
    assert read_source() == BatteryReading(percent=64, plugged=False, volts=7.5, watts=approx(3.0))
    assert read_source("none") is None


def test_kernel_supply_missing_files_fall_back_to_others(read_source, fake_sysfs):
    fake_sysfs.write("class/power_supply/ups", type="UPS", charge_now=1_000, charge_full=4_000)
    assert read_source() == BatteryReading(percent=25)
    fake_sysfs.write("class/power_supply/ac", type="Mains", online=1)
    assert read_source().plugged is True


@pytest.mark.parametrize("capacity", ["", "junk", -1, 255])
def test_kernel_supply_invalid_capacity_is_unknown(read_source, fake_sysfs, capacity):
    fake_sysfs.set_battery(capacity)
    assert read_source() is None


def test_ina219_register_bytes_are_decoded(read_source, bus):
    bus.registers = {(0x42, 1): b"\xec\x78", (0x42, 2): b"\x3b\x62"}
    expected = BatteryReading(
        percent=approx(77), plugged=False, volts=approx(7.6), watts=approx(3.8)
    )
    assert read_source("waveshare-hat") == expected


@pytest.mark.parametrize(
    ("source", "address", "ohms", "cells", "sign"),
    [
        ("waveshare-hat-b", 0x42, 0.1, 2, -1),
        ("waveshare-hat-c", 0x43, 0.01, 1, -1),
        ("waveshare-hat-d", 0x43, 0.01, 1, 1),
        ("waveshare-3s", 0x41, 0.1, 3, -1),
    ],
)
def test_ina219_preset_selects_its_wiring(read_source, bus, source, address, ohms, cells, sign):
    bus.set_ina219(3.7 * cells, 0.5 * sign, address, ohms)
    battery = read_source(source)
    assert (battery.percent, battery.watts) == approx((65, 1.85 * cells))
    assert battery.plugged is False
    bus.set_ina219(4.15 * cells, 0.05 * sign, address, ohms)
    assert read_source(source).plugged is True


def test_ina219_settings_override_every_preset_field(read_source, bus):
    bus.set_ina219(12.2, 0.25, 0x45, 0.05)
    wiring = {"address": 0x45, "shunt_ohms": 0.05, "cells": 6, "discharge_sign": "positive"}
    battery = read_source("waveshare-hat", chemistry="lead-acid", **wiring)
    assert (battery.percent, battery.watts) == approx((50, 3.05))


@pytest.mark.parametrize("volts", [0, 3.9, 12.4])
def test_ina219_wrong_cell_count_is_an_error(read_source, bus, volts):
    bus.set_ina219(volts, -0.5)
    with pytest.raises(EdgeExitError, match="cells"):
        read_source("waveshare-hat")


@pytest.mark.parametrize("chemistry", CURVES)
def test_estimate_percent_every_curve_rises_from_0_to_100(chemistry):
    volts = CURVES[chemistry][0]
    percents = [estimate_percent(4 * cell, 4, chemistry) for cell in volts]
    assert percents == sorted(set(percents))
    assert (percents[0], estimate_percent(volts[-1] * 1.15, 1, chemistry)) == (0, 100)


def test_hwmon_monitor_gives_percent_and_watts(read_source, fake_sysfs):
    fake_sysfs.set_monitor(13.2, -0.2)
    battery = read_source("hwmon", cells=4, chemistry="lifepo4")
    assert (battery.percent, battery.watts) == approx((70, 2.64))


def test_max17040_registers_are_decoded_and_clamped(read_source, bus):
    bus.registers = {(0x36, 2): b"\xc3\x00", (0x36, 4): b"\x4b\x80"}
    assert read_source("max17040") == BatteryReading(percent=75.5, volts=approx(3.9))
    bus.registers[0x36, 4] = b"\x68\x00"
    assert read_source("max17040").percent == 100


def test_pijuice_reply_is_checksummed_and_repaired(read_source, bus):
    bus.set_pijuice(0x40, 0b1011_0000)
    bus.set_pijuice(0x49, 3900, 2)
    bus.registers[0x14, 0x41] = b"\x50\xaf"
    status, checksum = bus.registers[0x14, 0x40]
    bus.registers[0x14, 0x40] = bytes([status & 0x7F, checksum])
    assert read_source("pijuice") == BatteryReading(percent=80, plugged=True, volts=3.9)
    bus.registers[0x14, 0x41] = b"\x00\xaf"
    with pytest.raises(EdgeExitError, match="wrong checksum"):
        read_source("pijuice")


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(errno.ENOENT, "dtparam"), (errno.EACCES, "group"), (errno.EBUSY, "hwmon"), (121, "address")],
)
def test_i2c_error_names_the_remedy(read_source, bus, code, remedy):
    bus.error = code
    with pytest.raises(EdgeExitError, match=remedy):
        read_source("waveshare-hat")


def test_pisugar_old_and_new_protocols_are_read(read_source):
    replies = {
        "get battery": "single\nbattery: 84.52",
        "get battery_charging": "battery_charging: true",
    }
    with serve_pisugar(replies) as port:
        assert read_source("pisugar", port=port) == BatteryReading(percent=84.52, plugged=True)
        replies["get battery_power_plugged"] = "long\nbattery_power_plugged: false"
        assert read_source("pisugar", port=port).plugged is False
        replies["get battery"] = "battery: I2C not connected"
        with pytest.raises(EdgeExitError, match="I2C not connected"):
            read_source("pisugar", port=port)


def test_pisugar_refused_connection_names_the_daemon(read_source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(EdgeExitError, match="pisugar-server"):
            read_source("pisugar", port=closed.getsockname()[1])


@pytest.mark.parametrize(
    ("text", "percent", "plugged"),
    [
        ("73", 73, None),
        ("\ufeff 73.5 %\r\n\r\n", 73.5, None),
        ("73,5", 73.5, None),
        ("73%, Charging\n", 73, True),
        ("0\nDISCHARGING", 0, False),
    ],
)
def test_file_valid_formats_are_read(read_source, tmp_path, text, percent, plugged):
    (tmp_path / "charge").write_bytes(text.encode())
    assert read_source("file", file=tmp_path / "charge") == BatteryReading(
        percent=percent, plugged=plugged
    )


@pytest.mark.parametrize("text", ["", "nan", "-5", "3900", "3.9V", "error 5"])
def test_file_without_a_percentage_is_an_error(read_source, tmp_path, text):
    (tmp_path / "charge").write_text(text)
    with pytest.raises(EdgeExitError, match="percentage"):
        read_source("file", file=tmp_path / "charge")


def test_file_stale_is_an_error(read_source, tmp_path):
    (tmp_path / "charge").write_text("90")
    os.utime(tmp_path / "charge", (time.time() - 3600,) * 2)
    with pytest.raises(EdgeExitError, match="old"):
        read_source("file", file=tmp_path / "charge")


def test_file_missing_is_named(read_source, tmp_path):
    with pytest.raises(EdgeExitError, match="charge: No such file"):
        read_source("file", file=tmp_path / "charge")


@pytest.mark.parametrize("raw_value", [2**32 - 1, -(2**31), 10**400], ids=["ones", "sign", "long"])
def test_sysfs_out_of_range_volts_and_watts_are_unknown(read_source, fake_sysfs, raw_value):
    fake_sysfs.set_battery(64, voltage_now=raw_value, power_now=raw_value)
    assert read_source() == BatteryReading(percent=64, plugged=False)
    fake_sysfs.set_monitor(7.6, -0.5)
    fake_sysfs.write("class/hwmon/hwmon2", curr1_input=raw_value, power1_input=raw_value)
    assert read_source("hwmon", cells=2).watts is None
    assert sysfs.read_hwmon_watts(fake_sysfs.root) is None


@pytest.mark.parametrize(
    ("cell_volts", "amps", "plugged"), [(3.7, 0.06, False), (3.7, 0.02, None), (3.7, 0.002, True)]
)
def test_ina219_small_current_is_judged_by_its_power(read_source, bus, cell_volts, amps, plugged):
    bus.set_ina219(3 * cell_volts, -amps, 0x41)
    assert read_source("waveshare-3s").plugged is plugged


def test_ina219_with_a_user_curve_interpolates_it(read_source, bus):
    curve = ((4.2, 100), (3.76, 30), (3.56, 10), (3.0, 0))
    bus.set_ina219(7.32, -0.5)
    assert read_source("waveshare-hat", curve=curve).percent == approx(20)
    bus.set_ina219(3.7, -0.5)
    with pytest.raises(EdgeExitError, match="`cells` and `curve`"):
        read_source("waveshare-hat", curve=curve)


def test_max17040_zero_percent_at_a_high_voltage_is_a_fault(read_source, bus):
    bus.registers = {(0x36, 2): b"\xcd\x00", (0x36, 4): b"\x00\x00"}
    with pytest.raises(EdgeExitError, match="reports 0%"):
        read_source("max17040")


def open_reader(**battery):
    return closing(BatteryReader(PowerSettings(battery=BatterySettings(**battery)), None))


@pytest.mark.parametrize("source", get_args(BatterySource))
def test_reader_every_source_has_a_driver(source, tmp_path):
    with open_reader(source=source, cells=1, file=tmp_path if source == "file" else None) as reader:
        assert isinstance(reader, BatteryReader)


def test_pisugar_reader_reconnects_only_after_the_daemon_disconnects():
    replies = {
        "get battery": "battery: 50",
        "get battery_power_plugged": "error: unrecognized subcommand\n\nHint: use 'help'",
        "get battery_charging": "battery_charging: true",
    }
    connections = []
    with (
        serve_pisugar(replies, connections) as port,
        open_reader(source="pisugar", port=port) as reader,
    ):
        readings = [reader.read() for _ in range(5)]
        assert {(reading.percent, reading.plugged) for reading in readings} == {(50, True)}
        [connection] = connections
        connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(EdgeExitError, match="pisugar-server"):
            reader.read()
        assert reader.read().percent == 50
        assert len(connections) == 2


@pytest.mark.parametrize("offset_s", [-600, 0, 86_400])
def test_file_present_at_startup_is_inherited_until_it_is_rewritten(tmp_path, offset_s):
    path = tmp_path / "charge"
    path.write_text("4")
    os.utime(path, (time.time() + offset_s,) * 2)
    with open_reader(source="file", file=path) as reader:
        first = reader.read()
        assert first.is_inherited
        assert reader.read() == first
        # The writer's clock does not matter once a change has been seen.
        path.write_text("4")
        os.utime(path, (0, 0))
        second = reader.read()
    assert not second.is_inherited
    assert second.timestamp != first.timestamp


def test_file_stamped_in_the_future_still_expires(tmp_path, monkeypatch):
    path = tmp_path / "charge"
    path.write_text("90")
    os.utime(path, (time.time() + 86_400,) * 2)
    with open_reader(source="file", file=path) as reader:
        later = reader.read().timestamp + 901
        monkeypatch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(EdgeExitError, match="old"):
            reader.read()


def test_file_fraction_is_refused_until_the_scale_is_known(tmp_path):
    path = tmp_path / "charge"
    with open_reader(source="file", file=path) as reader:
        path.write_text("0.73 discharging")
        with pytest.raises(EdgeExitError, match=r'Write "73%" or "0\.73%"'):
            reader.read()
        for percent in (1.5, 0.73):
            path.write_text(str(percent))
            assert reader.read().percent == percent


def test_file_in_utf_16_is_read(read_source, tmp_path):
    (tmp_path / "charge").write_text("73 full\r\n", encoding="utf-16")
    assert read_source("file", file=tmp_path / "charge") == BatteryReading(percent=73, plugged=True)
