import re
import shutil
import subprocess
import sys
import zipfile
from itertools import count
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from edgeexit.cli import main
from edgeexit.config.loader import load_config
from edgeexit.deploy.card import provision_card
from edgeexit.deploy.wheels import TARGETS, fetch_libraries
from edgeexit.errors import EdgeExitError
from tests.deploy.cards import (
    CARD_FILES,
    FIRSTRUN_ARGUMENTS,
    read_tree,
    simulate_initramfs,
    write_card,
    write_wheel,
)

pytestmark = pytest.mark.usefixtures("small_package")


@pytest.fixture
def boot(tmp_path):
    return write_card(tmp_path / "boot", "trixie")


@pytest.fixture
def provision(colour_path):
    """Provision without pip, which the last tests cover."""

    def provision_without_pip(boot, config=None, model=str(colour_path), **options):
        return provision_card(boot, config, model, targets=(), **options)

    return provision_without_pip


@pytest.mark.parametrize(
    ("kind", "edited"),
    [
        ("bookworm-stock", {"firstrun.sh", "cmdline.txt"}),
        ("bookworm", {"firstrun.sh"}),
        ("trixie-stock", {"user-data"}),
        ("trixie", {"user-data"}),
    ],
)
def test_provision_hooks_each_image_type_and_is_idempotent(
    tmp_path, provision, colour_path, kind, edited
):
    boot = write_card(tmp_path / "boot", kind)
    before = read_tree(boot)
    first = provision(boot)
    after = read_tree(boot)
    changed = {name for name in after if after[name] != before.get(name)}
    assert {name for name in changed if not name.startswith("edgeexit")} == edited
    assert after["cmdline.txt"].decode().startswith(CARD_FILES[kind]["cmdline.txt"].strip())
    assert (FIRSTRUN_ARGUMENTS in after["cmdline.txt"].decode()) == kind.startswith("bookworm")
    config = load_config(boot / "edgeexit/edgeexit.toml")
    assert config.web.password == first.payload.new_password
    assert read_tree(boot)[config.model.removeprefix(f"{boot}/")] == colour_path.read_bytes()

    for second in (provision(boot), provision(boot, model=None)):
        assert (second.written_sizes, second.payload.new_password) == ({}, None)
        assert read_tree(boot) == after
    simulate_initramfs(boot)
    assert b"edgeexit/first-boot.sh" in read_tree(boot)[max(edited)]


def test_provision_with_windows_text_files_writes_same_card(tmp_path, provision):
    cards = [write_card(tmp_path / name, "bookworm") for name in ("clean", "windows")]
    for card in cards:
        (card / "user-data").write_text(CARD_FILES["trixie"]["user-data"])
    for name in ("user-data", "firstrun.sh", "cmdline.txt"):
        path = cards[1] / name
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    provision(cards[0])
    provision(cards[1], cards[0] / "edgeexit/edgeexit.toml")
    assert read_tree(cards[0]) == read_tree(cards[1])


def test_provision_enables_i2c_only_for_i2c_gauge(boot, tmp_path, provision):
    config = tmp_path / "edgeexit.toml"
    for source, is_enabled in (("kernel", False), ("waveshare-hat", True)):
        config.write_text(f'power.battery.source = "{source}"')
        provision(boot, config)
        assert ("\ndtparam=i2c_arm=on\n" in (boot / "config.txt").read_text()) == is_enabled


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("cmdline.txt", None, "not a Raspberry Pi OS boot partition"),
        ("kernel7.img", b"", "32-bit"),
        ("issue.txt", b"Raspberry Pi reference 2023-05-03", "older than Bookworm"),
        ("user-data", b"#!/bin/sh", "not a #cloud-config"),
        ("user-data", "#cloud-config".encode("utf-16"), "not UTF-8"),
        ("edgeexit/edgeexit.toml", b"mode = 3", "`mode`"),
    ],
)
def test_provision_of_unusable_card_changes_nothing(boot, provision, name, text, cause):
    (boot / name).parent.mkdir(exist_ok=True)
    (boot / name).unlink() if text is None else (boot / name).write_bytes(text)
    before = read_tree(boot)
    with pytest.raises(EdgeExitError, match=cause):
        provision(boot)
    assert read_tree(boot) == before


def test_provision_of_full_card_changes_nothing(boot, provision, monkeypatch):
    before = read_tree(boot)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_050_000))
    with pytest.raises(EdgeExitError, match="has 2 MB free"):
        provision(boot)
    assert read_tree(boot) == before


def test_provision_of_installed_card_adds_hook_and_keeps_config(boot, tmp_path, provision):
    simulate_initramfs(boot)
    (boot / "edgeexit").mkdir()
    (boot / "edgeexit/installed.txt").touch()
    assert provision(boot).payload is None
    assert {"firstrun.sh", "edgeexit/model.edgeexit"} <= set(read_tree(boot))
    assert "edgeexit/edgeexit.toml" not in read_tree(boot)
    assert FIRSTRUN_ARGUMENTS in (boot / "cmdline.txt").read_text()

    (tmp_path / "new.toml").write_text('mode = "eco"')
    assert provision(boot, tmp_path / "new.toml").payload.new_password is None
    assert "password" not in (boot / "edgeexit/edgeexit.toml").read_text()
    assert "edgeexit/model.edgeexit" not in read_tree(boot)


def test_provision_interrupted_at_any_rename_leaves_installable_card(
    tmp_path, provision, run_with_power_loss, small_package, colour_path
):
    first = write_card(tmp_path / "first", "bookworm-stock")
    password = provision(first).payload.new_password
    project = small_package.parents[1] / "pyproject.toml"
    project.write_text(project.read_text().replace("1.0", "2.0"))
    newer = shutil.copy(colour_path, tmp_path / "newer.edgeexit")
    for rename_count in count():
        boot = shutil.copytree(first, tmp_path / str(rename_count))
        was_interrupted = run_with_power_loss(
            lambda boot=boot: provision(boot, model=str(newer)), rename_count
        )
        config = load_config(boot / "edgeexit/edgeexit.toml")
        wheel = re.search(r"wheels/.*whl", (boot / "edgeexit/first-boot.sh").read_text())[0]
        assert zipfile.is_zipfile(boot / "edgeexit" / wheel)
        assert zipfile.is_zipfile(config.model)
        assert config.web.password == password
        if not was_interrupted:
            break
    assert rename_count == 4

    (boot / ".edgeexit-0123abcd.partial").touch()
    provision(boot, model=str(newer))
    files = [name.rpartition("/")[2] for name in read_tree(boot) if "edgeexit" in name]
    assert {name for name in files if "." in name} == {
        *("edgeexit-2.0-py3-none-any.whl", "edgeexit.toml", "first-boot.sh", "newer.edgeexit")
    }
    assert not list(boot.glob(".*"))


def test_fetch_libraries_resolves_for_target_platform(tmp_path):
    index, scratch = tmp_path / "index", tmp_path / "scratch"
    wheel = write_wheel(tmp_path, "edgeexit", "lens[zoom]", 'tripod; sys_platform == "win32"')
    conditional_requirements = ('old; python_version < "3.13"', 'new; python_version >= "3.13"')
    write_wheel(
        index, "lens", *conditional_requirements, 'motor; extra == "zoom"', 'bag; extra == "travel"'
    )
    write_wheel(index, "motor", 'arm; platform_machine == "aarch64"')
    names = [write_wheel(index, name).name for name in ("old", "new")]
    for python, machine, glibc in [(11, "aarch64", 17), (13, "aarch64", 39), (11, "x86_64", 17)]:
        tag = f"cp3{python}-cp3{python}-manylinux_2_{glibc}_{machine}"
        names.append(write_wheel(index, "arm", tag=tag).name)
    write_wheel(index, "arm", version="100", tag="cp311-cp311-manylinux_2_39_aarch64")
    fetched = {path.name for path in fetch_libraries(wheel, TARGETS, index, scratch)}
    assert fetched == {*names[:-1], "lens-99-py3-none-any.whl", "motor-99-py3-none-any.whl"}


def test_provision_command_supports_dry_run_and_prints_password(boot, tmp_path, colour_path):
    def run_provision(*options):
        arguments = [boot, "--model", colour_path, "--wheels", tmp_path / "index", *options]
        return CliRunner().invoke(main, ["provision", *map(str, arguments)])

    before = read_tree(boot)
    write_wheel(tmp_path / "index", "other")
    failed = run_provision()
    assert (failed.exit_code, "pip cannot get" in failed.stderr) == (1, True)
    write_wheel(tmp_path / "index", "lens")
    dry = run_provision("--dry-run")
    assert "edgeexit/wheels/lens-99" in dry.stdout
    assert "Password" not in dry.output
    assert read_tree(boot) == before

    password = re.search(r"http://feeder.local:8080\nPassword: (\S+)", run_provision().stdout)[1]
    assert load_config(boot / "edgeexit/edgeexit.toml").web.password == password


def test_provision_without_posix_modules_succeeds(boot):
    script = (
        "import sys; sys.modules.update(fcntl=None, pwd=None, grp=None, termios=None)\n"
        "from pathlib import Path\n"
        "from edgeexit.deploy.card import provision_card\n"
        "provision_card(Path(sys.argv[1]), targets=())"
    )
    subprocess.run([sys.executable, "-c", script, boot], check=True)
    assert load_config(boot / "edgeexit/edgeexit.toml").model == "general"
