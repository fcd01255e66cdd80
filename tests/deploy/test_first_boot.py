"""first-boot.sh under a real shell, with stubs for the programs that it starts."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgeexit.deploy.card import provision_card
from edgeexit.deploy.layout import read_template
from tests.deploy.cards import write_card


@pytest.fixture
def pi(tmp_path, small_package, colour_path):
    boot = write_card(tmp_path / "boot", "trixie")
    provision_card(boot, model=str(colour_path), targets=())
    units, programs, script = tmp_path / "units", tmp_path / "bin", boot / "edgeexit/first-boot.sh"
    text = script.read_text().replace("/etc/systemd/system", str(units))
    script.write_text(text.replace("/usr/bin/python3", "python3"))
    units.mkdir()
    programs.mkdir()

    def run_script(install_command, command=f"/bin/sh {script}"):
        """Run `command`, with `install_command` in place of `edgeexit`, and return the log."""
        lines = {
            "python3": f"echo {tmp_path}",
            "edgeexit": install_command,
            "sync": "",
            "systemctl": "",
        }
        for name, line in lines.items():
            (programs / name).write_text(f"#!/bin/sh\n{line}\n")
            (programs / name).chmod(0o755)
        subprocess.run(command.split(), env={"PATH": f"{programs}:/usr/bin:/bin"})
        return (script.parent / "install.log").read_text()

    return SimpleNamespace(run_script=run_script, units=units, directory=script.parent)


def list_units(pi):
    return list(pi.units.rglob("*.service"))


def test_first_boot_after_power_loss_finishes_at_next_boot(pi):
    assert "== Finished" not in pi.run_script("kill -KILL $PPID")
    assert (pi.directory / "edgeexit.toml").exists()
    (unit,) = pi.units.glob("multi-user.target.wants/*.service")
    command = unit.read_text().partition("ExecStart=")[2]
    assert pi.run_script("true", command).endswith("== Finished\n")
    assert {path.name for path in pi.directory.iterdir()} == {"first-boot.sh", "install.log"}
    assert list_units(pi) == []


def test_first_boot_after_failure_is_not_retried(pi):
    assert "== FAILED" in pi.run_script("false")
    assert (pi.directory / "edgeexit.toml").exists()
    assert list_units(pi) == []


def test_first_boot_module_imports_with_standard_library_only():
    [module] = re.findall(r"python3 -m (\S+)", read_template("first-boot.sh"))
    # -S leaves site-packages off the path, as on a Pi before the installation.
    command = [sys.executable, "-S", "-c", f"import {module}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
