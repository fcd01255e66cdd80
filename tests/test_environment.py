"""The development environment: finding a Python, the lock file and the dependency floors."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from edgeexit.deploy.release import PYTHON_VERSIONS
from edgeexit.deploy.wheels import TARGETS

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
BASE_PYTHON = Path(sys.base_prefix) / "bin" / f"python{CURRENT_VERSION}"
FAILING_SHIM = "#!/bin/sh\necho 'pyenv: command not found' >&2\nexit 127\n"


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_patched_python(path, statement):
    """Write an interpreter that runs `statement` before the code of `-I -c CODE`."""
    command = f'exec "{BASE_PYTHON}" -I -c "import sys; {statement}; exec(sys.argv.pop(1))" "$@"'
    write_program(path, f"#!/bin/sh\nshift 2\n{command}\n")


def link_python(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(BASE_PYTHON)


@pytest.fixture
def checkout(tmp_path):
    """A Makefile on a machine whose only Python is a 3.15 behind failing pyenv shims."""
    directory = tmp_path / "my checkout"
    shutil.copytree(ROOT / "tools", directory / "tools")
    shutil.copy(ROOT / "Makefile", directory)
    shutil.copy(ROOT / "pyproject.toml", directory)
    for name in (*(f"python{version}" for version in PYTHON_VERSIONS), "python"):
        write_program(tmp_path / "shims" / name, FAILING_SHIM)
    write_patched_python(tmp_path / "bin" / "python3", "sys.version_info = (3, 15)")
    for name in ("make", "sed", "sh", "tr"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name) or pytest.skip(f"needs {name}"))
    return directory


def run_make(checkout, *arguments):
    home = checkout.parent
    environment = {"HOME": str(home), "PATH": f"{home}/shims:{home}/bin"}
    command = ["make", *(arguments or [".venv/pyvenv.cfg"])]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def assert_working_environment(checkout):
    output = subprocess.check_output([checkout / ".venv/bin/pip", "--version"], text=True)
    assert str(checkout.resolve()) in output
    assert f"(python {CURRENT_VERSION})" in output


@pytest.mark.parametrize("target", ["demo", ".venv/pyvenv.cfg"])
def test_make_without_supported_python_names_version_to_install(checkout, target):
    result = run_make(checkout, target)
    message, _make_error = result.stderr.splitlines()
    assert result.returncode
    assert " ".join(reversed(PYTHON_VERSIONS)) in message
    assert f"Install Python {(ROOT / '.python-version').read_text().strip()} " in message
    assert not (checkout / ".venv").exists()


def test_make_with_python_only_inside_pyenv_finds_it(checkout):
    # Debian's Python lacks ensurepip until python3-venv is installed.
    name = f"python{CURRENT_VERSION}"
    write_patched_python(checkout.parent / "bin" / name, "sys.modules['ensurepip'] = None")
    link_python(checkout.parent / ".pyenv/versions/any/bin" / name)
    assert run_make(checkout).returncode == 0
    assert_working_environment(checkout)


def test_make_with_unusable_python_variable_tries_no_other(checkout):
    link_python(checkout.parent / "bin" / f"python{CURRENT_VERSION}")
    result = run_make(checkout, "demo", "PYTHON=python3")
    assert result.returncode
    assert "PYTHON=python3" in result.stderr


def test_make_with_working_environment_keeps_it_until_moved(checkout):
    link_python(checkout.parent / "bin" / f"python{CURRENT_VERSION}")
    assert run_make(checkout).returncode == 0
    (checkout / ".venv/.device").touch()
    assert run_make(checkout, ".venv/.device").stdout == ""
    assert (checkout / ".venv/.device").exists()

    checkout = checkout.rename(checkout.with_name("moved"))
    assert "Replacing .venv" in run_make(checkout).stdout
    assert_working_environment(checkout)


@pytest.mark.parametrize("defect", ["unsupported version", "uninstalled interpreter"])
def test_make_with_stale_environment_replaces_it_and_reinstalls(checkout, defect):
    link_python(checkout.parent / "bin" / f"python{CURRENT_VERSION}")
    python = checkout / ".venv/bin/python"
    write_patched_python(python, "sys.version_info = (3, 15)")
    if defect == "uninstalled interpreter":
        python.unlink()
        python.symlink_to("absent")
    (checkout / ".venv/pyvenv.cfg").touch()
    (checkout / ".venv/.device").touch()
    # With no index, the installation starts and then fails.
    result = run_make(checkout, ".venv/.device", "PIP_NO_INDEX=1", f"PIP_CONFIG_FILE={os.devnull}")
    assert "Installing into .venv" in result.stdout
    assert_working_environment(checkout)


def test_requires_python_matches_supported_versions():
    versions = [f"3.{minor}" for minor in range(8, 20)]
    assert tuple(SpecifierSet(PROJECT["requires-python"]).filter(versions)) == PYTHON_VERSIONS


@pytest.mark.parametrize("version", PYTHON_VERSIONS)
def test_lock_file_pins_a_matching_version_of_each_requirement(version):
    markers = TARGETS[0]._replace(python=f"{version}.0").build_marker_environment()
    lines = (ROOT / "requirements-dev.lock").read_text("utf-8").splitlines()
    pins = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in (Requirement(line) for line in lines if not line.startswith("#"))
        if not pin.marker or pin.marker.evaluate(markers)
    }
    assert all(re.fullmatch(r"[\w.]+", pinned_version) for pinned_version in pins.values())
    extras = PROJECT["optional-dependencies"]
    for text in (*PROJECT["dependencies"], *extras["train"], *extras["dev"]):
        requirement = Requirement(text)
        pinned_version = pins.get(canonicalize_name(requirement.name))
        assert pinned_version, f"{text} is not locked: run `make lock`"
        assert pinned_version in requirement.specifier, f"{text}: run `make lock`"


def test_print_floors_pins_every_device_dependency():
    output = subprocess.check_output([sys.executable, ROOT / "tools/print_floors.py"], text=True)
    for line, text in zip(output.splitlines(), PROJECT["dependencies"], strict=True):
        pin, declared = Requirement(line), Requirement(text)
        [floor] = (spec.version for spec in declared.specifier if spec.operator == ">=")
        assert f"=={floor}" in map(str, pin.specifier)
        assert (pin.name, pin.marker) == (declared.name, declared.marker)


@pytest.mark.parametrize(
    ("platform", "machine", "has_wheel"),
    [
        ("linux", "aarch64", True),
        ("linux", "x86_64", True),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", True),
    ],
)
def test_litert_requirement_applies_only_where_it_has_a_wheel(platform, machine, has_wheel):
    [litert] = (Requirement(text) for text in PROJECT["dependencies"] if "litert" in text)
    markers = {"sys_platform": platform, "platform_machine": machine}
    assert litert.marker.evaluate(markers) == has_wheel
