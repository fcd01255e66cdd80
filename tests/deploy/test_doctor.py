import json
import os
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from edgeexit.cli import main
from edgeexit.config.loader import load_config
from edgeexit.deploy import checks
from edgeexit.deploy.checks import DiagnosticContext, ok
from edgeexit.deploy.doctor import run_checks
from edgeexit.errors import EdgeExitError
from edgeexit.power.shutdown_record import save_shutdown
from tests.camera.fakes import FakeCsiCamera
from tests.deploy.fakes import FakeHost
from tests.power.fakes import FakeSysfs, FakeVcgencmd


@pytest.fixture(autouse=True)
def _restore_camera_log_level(caplog):
    """`doctor` disables this logger for the rest of the process, where other tests read it."""
    caplog.set_level("WARNING", "edgeexit.camera")


@pytest.fixture
def camera(tmp_path, monkeypatch):
    camera = FakeCsiCamera(tmp_path / "camera")
    monkeypatch.setenv("PATH", camera.path)
    return camera


@pytest.fixture
def sysfs(tmp_path):
    return FakeSysfs(tmp_path / "sys")


@pytest.fixture
def vcgencmd(tmp_path, monkeypatch, camera):
    return FakeVcgencmd(tmp_path / "bin", monkeypatch)


@pytest.fixture
def create_context(tmp_path, colour_path):
    host = FakeHost(tmp_path / "root")

    def create_test_context(lines="", is_installed=False):
        path = tmp_path / "edgeexit.toml"
        head = f'model = "{colour_path}"\npower.sysfs = "sys"\ncamera.settle_seconds = 0\n'
        path.write_text(head + lines)
        return DiagnosticContext(host, load_config(path), path, is_installed, None)

    return create_test_context


def matches_result(result, verdict, phrase):
    return result.verdict == verdict and phrase in result.message


def test_doctor_on_healthy_board_passes_and_writes_nothing(create_context, camera, sysfs, vcgencmd):
    sysfs.set_temperature(61)
    vcgencmd.set_flags(0x80008)  # warm, which is normal
    sysfs.set_battery(80)
    path = create_context().config_path
    result = CliRunner().invoke(main, ["doctor", "--json", "--config", str(path)])
    rows = {row["check"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert result.exit_code == 0, result.output
    assert {
        name: row["verdict"] for name, row in rows.items() if row["verdict"] != "ok"
    }.keys() == {
        "shutdown",
        "service",
    }
    assert "640x480" in rows["camera"]["message"]
    assert not path.with_name("state").exists()


def test_doctor_with_invalid_config_still_checks_default_camera(
    create_context, camera, monkeypatch
):
    monkeypatch.setattr(checks, "check_engine", lambda _: ok(""))
    path = create_context().config_path
    path.write_text('modle = "general"')
    result = CliRunner().invoke(main, ["doctor", "--config", str(path)])
    assert result.exit_code == 1
    assert "fail  config" in result.stdout
    assert "ok    camera" in result.stdout


@pytest.mark.parametrize(
    ("text", "config_verdict", "camera_verdict"),
    [('modle = "general"\ncamera.source = "clip.mp4"', "fail", "skip"), (None, "ok", "fail")],
    ids=["invalid config", "valid config"],
)
def test_run_checks_without_default_camera_fails_camera_only_if_config_is_valid(
    create_context, camera, monkeypatch, text, config_verdict, camera_verdict
):
    monkeypatch.setattr(checks, "check_engine", lambda _: ok(""))
    camera.configure(fault="cable")
    context = create_context()
    if text is not None:
        context.config_path.write_text(text)
    results = dict(run_checks(context.host, context.config_path))
    assert results["config"].verdict == config_verdict
    assert matches_result(results["camera"], camera_verdict, "Check its cable")


def test_run_checks_with_engine_sigill_reports_failure(create_context, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(
        "import resource, signal\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "signal.raise_signal(signal.SIGILL)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    results = dict(run_checks(create_context().host, create_context().config_path))
    assert matches_result(results["onnxruntime"], "fail", "instructions that this processor lacks")
    assert results["camera"].verdict == "skip"


@pytest.mark.parametrize(
    ("control", "verdict", "phrase"),
    [
        ({"fault": "busy"}, "fail", "Stop the other program"),
        ({"fault": "cable"}, "fail", "Check its cable"),
        ({"yuv": (0, 128, 128)}, "warn", "lens cap"),
    ],
)
def test_check_camera_with_fault_names_remedy(create_context, camera, control, verdict, phrase):
    camera.configure(**control)
    assert matches_result(checks.check_camera(create_context()), verdict, phrase)


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [("throttled=0x50005", "fail"), ("throttled=0x50000", "warn"), ("throttled=0x80008", "ok")],
)
def test_check_power_supply_distinguishes_under_voltage_from_heat(
    create_context, vcgencmd, reply, verdict
):
    vcgencmd.set_reply("get_throttled", reply)
    assert checks.check_power_supply(create_context()).verdict == verdict


def test_check_power_supply_on_zero_is_skipped(create_context, sysfs, vcgencmd):
    sysfs.set_board("Raspberry Pi Zero 2 W Rev 1.0")
    sysfs.set_under_voltage(False)
    vcgencmd.set_flags(0)
    assert matches_result(checks.check_power_supply(create_context()), "skip", "does not report")


def test_check_power_supply_with_vcgencmd_denied_names_remedy(create_context, vcgencmd):
    vcgencmd.deny_access()
    assert matches_result(checks.check_power_supply(create_context()), "warn", "group video")


def test_check_battery_after_shutdown_shows_cause(create_context, sysfs):
    sysfs.set_battery(80)
    create_context().config.state_dir.mkdir()
    save_shutdown(create_context().config.state_dir, "the battery was at 4% and falling")
    assert matches_result(checks.check_battery(create_context()), "ok", "at 4% and falling")


@pytest.mark.parametrize(("celsius", "verdict"), [(65, "ok"), (72, "warn"), (83, "fail")])
def test_check_temperature_verdict_follows_thresholds(create_context, sysfs, celsius, verdict):
    sysfs.set_temperature(celsius)
    assert matches_result(checks.check_temperature(create_context()), verdict, f"{celsius} °C")


def test_check_battery_with_i2c_disabled_names_remedy(create_context):
    gauge = 'power.battery = {source = "max17040", i2c_bus = 250}'
    with pytest.raises(EdgeExitError, match="sudo edgeexit install"):
        checks.check_battery(create_context(gauge, is_installed=True))


def test_check_permissions_with_access_denied_names_remedy(create_context, monkeypatch):
    context = create_context('power.battery.source = "pijuice"', is_installed=True)
    (context.host.root / "dev").mkdir()
    for name in ("video0", "i2c-1"):
        (context.host.root / "dev" / name).touch()
    assert checks.check_permissions(context).verdict == "ok"
    monkeypatch.setattr(os, "access", lambda *_: False)  # Tests may run as root.
    for remedy in ("-aG video edgeexit", "-aG i2c edgeexit", "Cannot write the log"):
        assert matches_result(checks.check_permissions(context), "fail", remedy)
    assert "read-only" not in checks.check_permissions(context).message
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))
    assert matches_result(checks.check_permissions(context), "fail", "mounted read-only")


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("sudo poweroff", "starts with sudo"),
        ("/home/me/off", "cannot see"),
        ("sh /home/me/off.sh", "cannot see /home/me/off.sh"),
        ("./off", "no program"),
    ],
)
def test_check_permissions_with_unusable_command_fails(create_context, command, phrase):
    context = create_context(f'power.battery.shutdown_command = "{command}"', is_installed=True)
    assert matches_result(checks.check_permissions(context), "fail", phrase)


def test_check_shutdown_queries_logind_without_running_command(create_context):
    context = create_context('power.battery.shutdown_command = "made-up-off"', is_installed=True)
    context.host.replies["CanPowerOff"] = 's "challenge"'
    assert matches_result(checks.check_shutdown(context), "fail", "polkitd")
    context.host.replies["CanPowerOff"] = 's "yes"'
    assert checks.check_shutdown(context).verdict == "ok"
    assert not context.host.count_commands("made-up-off")


@pytest.mark.parametrize(
    ("active", "enabled", "phrase"),
    [
        ("inactive", "enabled", "is stopped"),
        ("active", "disabled", "not start at boot"),
        ("activating", "enabled", "journalctl"),
    ],
)
def test_check_service_when_down_names_cause(create_context, active, enabled, phrase):
    context = create_context(is_installed=True)
    context.host.replies["show"] = f"ActiveState={active}\nUnitFileState={enabled}\nNRestarts=4\n"
    assert matches_result(checks.check_service(context), "fail", phrase)
