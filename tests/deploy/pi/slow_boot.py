"""A provisioned card's lifecycle, from its first boot. The tests of each system run in order.

The containers have this machine's processor, so the card gets its wheels in place of ARM ones.
"""

import json
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from edgeexit.deploy.card import provision_card
from edgeexit.deploy.layout import read_template
from edgeexit.deploy.wheels import TARGETS
from tests.camera import fake_rpicam
from tests.camera.fakes import FakeCsiCamera
from tests.deploy.cards import write_card
from tests.deploy.pi.container import Container, wait_until
from tests.power.fakes import FakeSysfs

NATIVE = tuple(target._replace(machine=platform.machine()) for target in TARGETS)
PACKAGES = "systemd-sysv,dbus,libpam-systemd,polkitd,procps,python3-venv,sudo"
CONFIG = """\
model = "colours.edgeexit"
mode = "balanced"  # a comment to keep

[camera]
fps = 2

[power]
sysfs = "/opt/sys"

[power.battery]
source = "kernel"

[[on_event]]
command = "./note.sh"
"""
CLOUD_INIT = """\
datasource_list: [NoCloud, None]
datasource: {NoCloud: {seedfrom: "file:///boot/firmware/"}}
network: {config: disabled}
"""


class Pi(Container):
    def __init__(self, root, system, wheels):
        super().__init__(root)
        self.system, self.wheels = system, wheels
        self.config = root / "etc/edgeexit/edgeexit.toml"
        self.sysfs = FakeSysfs(root / "opt/sys")
        self.sysfs.set_temperature(52)
        self.sysfs.set_under_voltage(False)
        self.sysfs.set_battery(90)
        self.camera = FakeCsiCamera(root / "opt/camera")
        shutil.copy(fake_rpicam.__file__, self.camera.directory)
        (self.camera.directory / "calls.jsonl").unlink()
        (self.camera.directory / "calls.jsonl").symlink_to("/dev/null")
        program = root / "usr/local/bin/rpicam-vid"
        program.write_text(
            '#!/bin/sh\nexec python3 -IS /opt/camera/fake_rpicam.py /opt/camera "$@"\n'
        )
        program.chmod(0o755)
        if system == "trixie":
            (root / "etc/cloud/cloud.cfg.d/99_pi.cfg").write_text(CLOUD_INIT)

    def provision_card(self, config=None, model=None):
        targets = tuple(target for target in NATIVE if target.system.lower() == self.system)
        return provision_card(self.card, config, model, self.wheels, targets=targets)

    @property
    def log(self):
        path = self.card / "edgeexit/install.log"
        return path.read_text() if path.exists() else ""

    def get_unit_property(self, name):
        return self.run_shell(f"systemctl show --value --property={name} edgeexit").stdout.strip()

    def read_journal(self):
        return self.run_shell("journalctl --boot --unit=edgeexit --output=cat").stdout

    def get_status(self):
        return json.loads(self.run_shell("edgeexit status --json").stdout)

    def wait_until_classifying(self, old_pid=None):
        """Wait until a service classifies the camera's frames, and return its status."""
        wait_until(
            lambda: (
                self.get_unit_property("SubState") == "running"
                and self.get_unit_property("MainPID") != old_pid
            )
        )

        def get_status_with_frame():
            status = self.get_status()
            return (
                status["running"]
                and status["regions"]["frame"]["outcome"] != "unavailable"
                and status
            )

        return wait_until(get_status_with_frame)

    def drain_battery_and_reboot(self):
        """Empty the battery, assert that the machine powers off, and boot it again."""
        self.sysfs.set_battery(2)
        assert wait_until(lambda: self.outcome) == "poweroff"
        self.sysfs.set_battery(90)
        self.power_on()
        self.wait_until_classifying()

    def edit_config(self, old, new):
        text = self.config.read_text()
        assert old in text
        self.config.write_text(text.replace(old, new))

    def prepare_modified_install(self, file, line):
        """Return the command that installs a copy of edgeexit with `line` added to `file`."""
        self.run_shell(
            "rm -rf /root/copy; mkdir /root/copy;"
            "cp -r /opt/edgeexit/current/lib/python3*/site-packages/edgeexit /root/copy;"
            f"echo '{line}' >>/root/copy/edgeexit/{file}"
        )
        shutil.copytree(self.wheels, self.root / "root/wheels", dirs_exist_ok=True)
        python = "cd /root/copy; umask 077; exec /opt/edgeexit/current/bin/python"
        return f"{python} -m edgeexit install --wheels /root/wheels"

    def list_releases(self):
        return {path.name for path in (self.root / "opt/edgeexit/releases").iterdir()}


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def pi(request, get_debian_root, get_wheel_directory, colour_path, tmp_path_factory):
    system = request.param
    packages = PACKAGES + (",cloud-init" if system == "trixie" else "")
    image = get_debian_root(system, "--variant=minbase", f"--include={packages}")
    directory = tmp_path_factory.mktemp(system)
    subprocess.run(["cp", "-a", image, directory / system], check=True)
    pi = Pi(directory / system, system, get_wheel_directory(NATIVE))

    shutil.copy(colour_path, directory)
    (directory / "edgeexit.toml").write_text(CONFIG)
    (directory / "note.sh").write_text("#!/bin/sh\ncat >/var/lib/edgeexit/noted.json\n")
    write_card(pi.card, system)
    pi.password = pi.provision_card(directory / "edgeexit.toml").payload.new_password
    try:
        pi.power_on()
        # The power fails in the middle of the installation, and the next boot starts it again.
        wait_until(lambda: "and its libraries" in pi.log, timeout=900)
        pi.power_on()
        if system == "bookworm":
            assert wait_until(lambda: pi.outcome, timeout=900) == "reboot"
            pi.power_on()
        wait_until(lambda: re.search("== (Finished|FAILED)", pi.log), timeout=900)
        assert "== Finished" in pi.log, pi.log
        yield pi
    finally:
        pi.cut_power()
        shutil.rmtree(pi.root)


def test_first_boot_without_network_starts_service(pi):
    status = pi.wait_until_classifying()
    assert (status["mode"], status["problems"]) == ("balanced", {})
    assert Path(status["model"]).name == "colours.edgeexit"
    assert pi.run_shell(f"ps -o user= {status['pid']}").stdout.strip() == "edgeexit"
    assert re.findall(r"(\w+):", pi.run_shell("cat /proc/net/dev").stdout) == ["lo"]
    assert (pi.root / "etc/imager-ran").exists()
    assert (pi.root / "etc/systemd/system/edgeexit.service").read_text() == read_template(
        "edgeexit.service"
    )
    assert re.search(r"^ok +camera", pi.log, re.MULTILINE), pi.log
    assert not re.search(r"^(fail|warn) ", pi.log, re.MULTILINE), pi.log
    assert pi.log.count("== Installing") == 2
    assert not list((pi.root / "etc/systemd/system").rglob("edgeexit-first-boot.service"))
    assert "systemd." not in (pi.card / "cmdline.txt").read_text()


def test_password_is_private_and_port_is_open(pi):
    assert pi.password in pi.config.read_text()
    assert pi.run_shell(f"grep -rq {pi.password} /boot /var/log", check=False).returncode == 1
    denied = pi.run_shell("runuser -u nobody cat /etc/edgeexit/edgeexit.toml", check=False)
    assert "Permission denied" in denied.stderr
    sockets = pi.run_shell("cat /proc/net/tcp*").stdout
    assert re.search(r": 0+:1F90 ", sockets), "port 8080 is not open on every interface"


def test_web_server_can_bind_port_80(pi):
    pi.edit_config("[web]\n", "[web]\nport = 80\n")
    try:
        wait_until(
            lambda: re.search(r": 0+:0050 ", pi.run_shell("cat /proc/net/tcp*").stdout), timeout=30
        )
    finally:
        pi.edit_config("port = 80\n", "")
    wait_until(
        lambda: re.search(r": 0+:1F90 0+:0000 0A", pi.run_shell("cat /proc/net/tcp*").stdout)
    )


def test_unit_passes_verification_and_security_score(pi):
    verify = pi.run_shell("systemd-analyze verify /etc/systemd/system/edgeexit.service")
    assert verify.stdout + verify.stderr == ""
    report = pi.run_shell("systemd-analyze security edgeexit.service").stdout
    score = float(re.search(r"exposure level for edgeexit.service: ([\d.]+)", report)[1])
    print(f"systemd-analyze security on {pi.system}: {score}")
    assert score <= 3.0
    assert pi.get_unit_property("OOMPolicy") == "continue"


def test_mode_follows_config_edit_cli_and_http(pi):
    pid = pi.wait_until_classifying()["pid"]
    pi.edit_config('"balanced"', '"eco"')
    wait_until(lambda: pi.get_status()["active_mode"] == "eco")
    pi.run_shell("runuser -u owner -- edgeexit mode full")
    pi.run_shell("runuser -u owner -- edgeexit report")
    pi.run_shell("systemctl reload edgeexit")
    assert (pi.get_status()["mode"], pi.get_status()["pid"]) == ("full", pid)

    # Through the page it is the service, inside its sandbox, that saves the config.
    headers = {"Authorization": f"Bearer {pi.password}", "Content-Type": "application/json"}
    (pi.root / "root/ask.py").write_text(
        "from urllib.request import Request, urlopen\n"
        "address, body = 'http://127.0.0.1:8080/api/mode', b'{\"mode\": \"balanced\"}'\n"
        f"urlopen(Request(address, body, {headers}, method='PUT'))\n"
    )
    pi.run_shell("python3 /root/ask.py")
    assert 'mode = "balanced"  # a comment to keep' in pi.config.read_text()
    assert pi.config.stat().st_mode & 0o777 == 0o660


def test_event_runs_script_from_card(pi):
    event_file = pi.root / "var/lib/edgeexit/noted.json"
    pi.camera.configure(yuv=(76, 198, 117))
    wait_until(lambda: event_file.exists() and '"blue"' in event_file.read_text())


def test_doctor_with_loose_cable_fails_only_camera(pi):
    pi.wait_until_classifying()
    pi.run_shell("edgeexit doctor")
    pi.camera.configure(fault="cable")
    wait_until(lambda: pi.get_status()["problems"])
    rows = map(json.loads, pi.run_shell("edgeexit doctor --json", check=False).stdout.splitlines())
    pi.camera.configure(fault=None)
    assert [row["check"] for row in rows if row["verdict"] == "fail"] == ["camera"]


def test_service_restarts_after_sigkill(pi):
    pid = pi.get_unit_property("MainPID")
    pi.run_shell(f"kill -KILL {pid}")
    assert pi.wait_until_classifying(old_pid=pid)["pid"] != int(pid)


def test_service_restarts_after_hang(pi):
    pid = pi.get_unit_property("MainPID")
    pi.run_shell(f"kill -STOP {pid}")
    pi.wait_until_classifying(old_pid=pid)
    assert "Watchdog timeout" in pi.read_journal()


def test_service_starts_after_reboot(pi):
    log = pi.log
    pi.run_shell("systemctl restart edgeexit")
    assert "rpicam-vid stopped" not in pi.read_journal(), "a stop was reported as a fault"
    pi.run_shell("systemctl reboot", check=False)
    assert wait_until(lambda: pi.outcome) == "reboot"
    pi.power_on()
    assert pi.wait_until_classifying()["problems"] == {}
    assert pi.log == log


def test_critical_battery_powers_off_only_with_shutdown_command(pi):
    pi.sysfs.set_battery(2)
    wait_until(lambda: "nearly empty." in pi.read_journal())
    pi.sysfs.set_battery(90, "Charging")
    wait_until(lambda: "critical" not in pi.get_status()["reason"])
    assert pi.outcome is None

    pi.edit_config(
        'source = "kernel"', 'source = "kernel"\nshutdown_command = "systemctl poweroff"'
    )
    assert "may power the machine off" in pi.run_shell("edgeexit doctor").stdout
    pi.run_shell("systemd-run --uid=owner --property=PAMName=login sleep 900")
    wait_until(lambda: "owner" in pi.run_shell("loginctl").stdout)
    pi.drain_battery_and_reboot()


def test_template_shutdown_command_overrides_inhibitor(pi):
    suggested = re.search(r"shutdown_command = .*", read_template("edgeexit.toml"))[0]
    pi.edit_config('shutdown_command = "systemctl poweroff"', suggested)
    pi.run_shell("systemctl reload edgeexit")
    pi.run_shell("systemd-run systemd-inhibit --what=shutdown sleep 900")
    wait_until(lambda: "sleep 900" in pi.run_shell("systemd-inhibit --list").stdout)
    pi.drain_battery_and_reboot()


def test_provision_of_installed_card_replaces_only_model(pi):
    before = pi.config.read_text()
    pi.cut_power()
    assert pi.provision_card(model="fashion").payload is None
    pi.power_on()
    assert wait_until(lambda: pi.outcome, timeout=900) == "reboot"
    pi.power_on()
    assert pi.wait_until_classifying()["model"].endswith("/model.edgeexit"), pi.log
    assert pi.config.read_text().splitlines()[1:] == before.splitlines()[1:]


def test_upgrade_killed_or_broken_keeps_old_release_running(pi):
    if pi.system != "bookworm":
        pytest.skip("independent of the system")
    old, pid = pi.list_releases(), pi.get_unit_property("MainPID")
    broken = pi.prepare_modified_install(
        "service/daemon.py", "def serve(path): raise SystemExit(3)"
    )
    pi.run_shell(f"systemd-run --unit=upgrade sh -c '{broken}'")
    wait_until(lambda: len(pi.list_releases()) == 2)
    pi.run_shell("sleep 3; systemctl kill --signal=KILL upgrade")
    assert pi.wait_until_classifying()["pid"] == int(pid)

    result = pi.run_shell(broken, check=False)
    assert "The previous installation is back in place" in result.stderr
    pi.wait_until_classifying(old_pid=pid)
    assert {(pi.root / "opt/edgeexit/current").readlink().name} == old


def test_upgrade_keeps_config_model_and_log(pi):
    if pi.system != "bookworm":
        pytest.skip("independent of the system")
    old, config, model = (
        pi.list_releases(),
        pi.config.read_text(),
        pi.wait_until_classifying()["model"],
    )
    frames = json.loads(pi.run_shell("edgeexit report --json").stdout)["frames"]
    result = pi.run_shell(pi.prepare_modified_install("errors.py", "# newer"))
    assert pi.password not in result.stdout + result.stderr
    assert len(pi.list_releases()) == 1
    assert pi.list_releases().isdisjoint(old)
    assert (pi.config.read_text(), pi.wait_until_classifying()["model"]) == (config, model)
    assert json.loads(pi.run_shell("edgeexit report --json").stdout)["frames"] >= frames > 0


def test_uninstall_keeps_config_and_state(pi):
    pi.run_shell("edgeexit install --uninstall")
    assert pi.get_unit_property("LoadState") == "not-found"
    assert pi.run_shell("pgrep -u edgeexit", check=False).stdout == ""
    remaining = pi.run_shell("find /etc /opt /usr/local /var/lib -name '*edgeexit*' -prune").stdout
    assert set(remaining.split()) == {"/etc/edgeexit", "/var/lib/edgeexit"}
    assert pi.password in pi.config.read_text()


@pytest.mark.parametrize("kind", ["trixie-stock", "trixie"])
def test_user_data_passes_cloud_init_schema(pi, kind):
    if pi.system != "trixie":
        pytest.skip("only Trixie has cloud-init")
    card = write_card(pi.root / "root" / kind, kind)
    provision_card(card, targets=())
    assert "first-boot.sh" in (card / "user-data").read_text()
    assert (
        "Valid schema"
        in pi.run_shell(f"cloud-init schema --config-file /root/{kind}/user-data").stdout
    )
