import os
import shutil
import signal
import subprocess
import tomllib
from itertools import count

import pytest

from edgeexit.config.editor import set_mode
from edgeexit.deploy import installer
from edgeexit.deploy.host import run_command
from edgeexit.deploy.installer import install, uninstall
from edgeexit.deploy.layout import (
    ASSETS_DIRECTORY,
    CONFIG,
    CURRENT_RELEASE,
    RELEASES_DIRECTORY,
    STATE_DIRECTORY,
    UNIT,
)
from edgeexit.errors import EdgeExitError
from tests.deploy.cards import read_tree, write_card
from tests.deploy.fakes import FakeHost


@pytest.fixture
def host(tmp_path, small_package, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    return FakeHost(tmp_path / "root")


@pytest.fixture
def installed(host, colour_path):
    install(host, model=str(colour_path))
    host.commands.clear()
    return host


@pytest.fixture
def new_config(tmp_path, colour_path):
    shutil.copy(colour_path, tmp_path / "newer.edgeexit")
    (tmp_path / "new.toml").write_text('model = "newer.edgeexit"\nmode = "eco"\n')
    return tmp_path / "new.toml"


def read_config(host):
    return tomllib.loads(host.resolve_path(CONFIG).read_text())


def get_active_installation(host):
    """Return the release, the config and the unit, after asserting that they are complete."""
    assert (host.resolve_path(CURRENT_RELEASE) / ".complete").exists()
    assert host.resolve_path(read_config(host)["model"]).stat().st_size
    return (
        host.resolve_path(CURRENT_RELEASE).resolve(),
        read_config(host),
        host.resolve_path(UNIT).read_text(),
    )


def test_install_writes_private_config_and_generates_password_once(host, colour_path):
    password = install(host, model=str(colour_path)).new_password
    assert read_config(host)["web"]["password"] == password
    assert host.resolve_path(CONFIG).stat().st_mode & 0o777 == 0o660
    assert host.resolve_path(CONFIG).parent.stat().st_mode & 0o7777 == 0o2770
    before = read_tree(host.root)
    assert install(host).new_password is None
    assert read_tree(host.root) == before
    assert (host.count_commands("pip install"), host.count_commands("systemctl restart")) == (1, 2)


def test_upgrade_keeps_config_and_state_and_removes_old_release(installed, small_package):
    config = installed.resolve_path(CONFIG)
    config.write_text(config.read_text().replace("/var/lib/edgeexit", "/mnt/disk") + "# mine\n")
    text, old = config.read_text(), installed.resolve_path(CURRENT_RELEASE).resolve()
    state = read_tree(installed.resolve_path("/var/lib/edgeexit"))
    small_package.write_text("# newer, though the version is the same")
    install(installed)
    assert (config.read_text(), read_tree(installed.resolve_path("/var/lib/edgeexit"))) == (
        text,
        state,
    )
    assert (
        list(installed.resolve_path(RELEASES_DIRECTORY).iterdir())
        == [installed.resolve_path(CURRENT_RELEASE).resolve()]
        != [old]
    )


def test_upgrade_keeps_config_edit_saved_during_build(installed, monkeypatch):
    def build_release(*arguments, build=installer.build_release):
        set_mode(installed.resolve_path(CONFIG), "survival")
        return build(*arguments)

    monkeypatch.setattr(installer, "build_release", build_release)
    install(installed)
    assert read_config(installed)["mode"] == "survival"


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\r\n"), ("utf-8-sig", "\n")])
def test_install_of_windows_script_makes_it_executable(host, new_config, encoding, end):
    script = "#!/bin/sh\nif true; then\necho rung\nfi\n"
    new_config.with_name("ring").write_text(script, encoding=encoding, newline=end)
    new_config.write_text(new_config.read_text() + 'on_event.command = "./ring"')
    install(host, new_config)
    assert (
        subprocess.check_output([host.resolve_path(read_config(host)["on_event"]["command"])])
        == b"rung\n"
    )


def test_install_with_new_config_keeps_password_and_backup(installed, new_config):
    old = installed.resolve_path(CONFIG).read_text()
    install(installed, new_config)
    assert read_config(installed)["mode"] == "eco"
    assert read_config(installed)["web"]["password"] == tomllib.loads(old)["web"]["password"]
    previous = installed.resolve_path(CONFIG).with_name("previous.toml")
    assert (previous.read_text(), previous.stat().st_mode & 0o007) == (old, 0)


@pytest.mark.parametrize(
    ("failing_command", "cause"),
    [
        ("-m venv", "apt install python3-venv"),
        ("pip install", "Check the network"),
        ("serve --check", "would not start"),
        ("restart edgeexit", "previous installation is back"),
    ],
)
def test_upgrade_on_failure_keeps_old_installation(
    installed, small_package, new_config, failing_command, cause
):
    before = get_active_installation(installed)
    small_package.write_text("# newer")
    installed.replies[failing_command] = OSError("no")
    with pytest.raises(EdgeExitError, match=cause):
        install(installed, new_config)
    assert get_active_installation(installed) == before


def test_upgrade_interrupted_at_any_rename_leaves_complete_installation(
    tmp_path, small_package, colour_path, new_config, run_with_power_loss
):
    for rename_count in count():
        host = FakeHost(tmp_path / str(rename_count))
        small_package.write_text("# older")
        install(host, model=str(colour_path))
        old = get_active_installation(host)
        small_package.write_text("# newer")
        was_interrupted = run_with_power_loss(
            lambda host=host: install(host, new_config), rename_count
        )
        release, config, _ = get_active_installation(host)
        assert config == old[1] or release != old[0], "an old release may not read a new config"
        if not was_interrupted:
            break
    assert rename_count >= 5
    assert config["mode"] == "eco"


def test_install_removes_only_unreferenced_assets(installed, tmp_path, colour_path):
    record = installed.resolve_path(STATE_DIRECTORY / "uploads/previous.json")
    record.parent.mkdir()
    record.write_text(f'{{"version":1,"old":"{read_config(installed)["model"]}","new":"upload"}}')
    installed.resolve_path(ASSETS_DIRECTORY / "mine").mkdir()
    installed.resolve_path(ASSETS_DIRECTORY / "mine/own.edgeexit").touch()
    for name in ("second", "third", "fourth", "fifth"):
        install(installed, model=str(shutil.copy(colour_path, tmp_path / f"{name}.edgeexit")))
    remaining = {path.stem for path in installed.resolve_path(ASSETS_DIRECTORY).glob("*/*")}
    assert remaining == {"colours", "own", "fourth", "fifth"}


def test_install_rebuilds_partly_removed_release(installed, small_package, monkeypatch):
    small_package.write_text("# newer")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        install(installed)
    small_package.write_text("")
    install(installed)
    assert installed.count_commands("pip install") == 2


def test_install_with_orphaned_subprocess_is_locked_out(installed, monkeypatch):
    orphan_pids = []

    def build_release(*arguments, build=installer.build_release):
        orphan_pids.append(int(run_command("sh", "-c", "sleep 60 >&- 2>&- & echo $!")))
        return build(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(installer, "build_release", build_release)
        install(installed)
    try:
        with pytest.raises(EdgeExitError, match="Another"):
            install(installed)
    finally:
        os.kill(orphan_pids[0], signal.SIGKILL)


def test_install_with_gauge_added_later_enables_i2c(installed):
    boot = write_card(installed.resolve_path("/boot/firmware"), "trixie")
    with installed.resolve_path(CONFIG).open("a") as config:
        config.write('[power.battery]\nsource = "max17040"\n')
    install(installed)
    assert (boot / "config.txt").read_text().endswith("\ndtparam=i2c_arm=on\n")
    assert installed.resolve_path("/etc/modules-load.d/edgeexit.conf").read_text() == "i2c-dev\n"
    assert (boot / "edgeexit/installed.txt").exists()


def test_uninstall_keeps_user_files_and_is_idempotent(host, colour_path):
    other_command = host.resolve_path("/usr/local/bin/edgeexit")
    other_command.parent.mkdir(parents=True)
    other_command.write_text("installed by pip")
    install(host, model=str(colour_path))
    uninstall(host)
    uninstall(host)
    files = {name.rpartition("/")[2] for name, content in read_tree(host.root).items() if content}
    assert files == {"edgeexit.toml", "colours.edgeexit", "edgeexit"}
    assert other_command.read_text() == "installed by pip"
    assert host.count_commands("disable --now") == 1


@pytest.mark.parametrize(
    ("python", "cause"),
    [("3 11 32", "32-bit"), ("3 9 64", "3.11 to 3.14"), ("3 15 64", "3.11 to 3.14")],
)
def test_install_on_unsupported_python_is_refused(host, colour_path, python, cause):
    host.replies["version_info"] = python
    with pytest.raises(EdgeExitError, match=cause):
        install(host, model=str(colour_path))
    assert not any(read_tree(host.root).values())


def test_install_without_lock_root_or_systemd_is_refused(installed, monkeypatch):
    def install_concurrently(*_):
        install(installed)

    with monkeypatch.context() as patch:
        patch.setattr(installer, "build_release", install_concurrently)
        with pytest.raises(EdgeExitError, match="Another"):
            install(installed)
    installed.is_root = False
    with pytest.raises(EdgeExitError, match="sudo"):
        install(installed)
    installed.resolve_path("/run/systemd/system").rmdir()
    with pytest.raises(EdgeExitError, match="not running systemd"):
        uninstall(installed)
    assert installed.commands == []
