"""The slow tests' downloads, which are kept between runs. Delete the directory to renew them."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from edgeexit.deploy.package import pack_wheel
from edgeexit.deploy.wheels import fetch_libraries

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "edgeexit-test-pi"
PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"


def _get_cached_directory(name, cache_key, populate):
    directory = CACHE / f"{name}-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:8]}"
    if not directory.exists():
        partial = directory.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        populate(partial)
        partial.rename(directory)
    return directory


@pytest.fixture(scope="session")
def get_debian_root():
    """Return a function that returns a Debian root directory. Do not change it."""
    tools = ("mmdebstrap", "systemd-nspawn", "qemu-aarch64-static")
    if os.geteuid() or not all(map(shutil.which, tools)):
        pytest.exit("Run as root, after: apt install mmdebstrap systemd-container qemu-user-static")

    def build_root(suite, *options):
        command = ["mmdebstrap", "--quiet", *options, suite]
        return _get_cached_directory(
            suite, command, lambda path: subprocess.run([*command, path], check=True)
        )

    return build_root


@pytest.fixture(scope="session")
def get_wheel_directory():
    """Return a function that returns a directory of the wheels for some targets."""

    def download_wheels(targets, directory):
        with tempfile.TemporaryDirectory() as scratch:
            edgeexit_wheel = pack_wheel(Path(scratch))
            for wheel in fetch_libraries(edgeexit_wheel, targets, None, Path(scratch)):
                shutil.move(wheel, directory)

    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    return lambda targets: _get_cached_directory(
        "wheels", (project["dependencies"], targets), lambda path: download_wheels(targets, path)
    )
