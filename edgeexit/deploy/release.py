"""A release: one build of edgeexit in a separate virtual environment.

An upgrade is built next to the running release, so a failure or a power loss cannot damage that.
first-boot.sh runs this module directly from the wheel, so it may import only the standard library.
"""

import hashlib
import os
import shutil
import sys
import zipfile
from pathlib import Path

from edgeexit.deploy.host import CommandError, Host
from edgeexit.deploy.layout import RELEASES_DIRECTORY
from edgeexit.errors import EdgeExitError
from edgeexit.files import create_scratch_directory
from edgeexit.progress import logger, show_spinner

PYTHON_VERSIONS = ("3.11", "3.12", "3.13", "3.14")
# Not `sys.executable`, which may be in a home directory that the service cannot access.
_SYSTEM_PYTHON = "/usr/bin/python3"
_VERSION_SCRIPT = "import sys; print(*sys.version_info[:2], sys.maxsize.bit_length() + 1)"
_COMPLETE_MARKER = ".complete"
_REQUIRED_MB = 600


def build_release(host: Host, wheel: Path, wheels: Path | None) -> Path:
    """Return the release of `wheel`, building it if needed, with libraries from `wheels` if set."""
    version = wheel.name.split("-")[1]
    release = (
        host.resolve_path(RELEASES_DIRECTORY)
        / f"{version}-{_hash_wheel(wheel)}-python{_read_python_version(host)}"
    )
    if (release / _COMPLETE_MARKER).exists():
        return release
    shutil.rmtree(release, ignore_errors=True)
    release.mkdir(parents=True)
    try:
        _create_environment(host, release, wheel, wheels)
    except BaseException:
        shutil.rmtree(release, ignore_errors=True)
        raise
    # pip does not sync, and the marker must not reach the disk before the files do.
    host.run_command("sync", "--file-system", release)
    (release / _COMPLETE_MARKER).touch()
    return release


def remove_releases(host: Host, keep: Path | None = None) -> None:
    for release in set(host.resolve_path(RELEASES_DIRECTORY).glob("*/")) - {keep}:
        # The marker is removed first, so that a partly deleted release never counts as complete.
        (release / _COMPLETE_MARKER).unlink(missing_ok=True)
        shutil.rmtree(release, ignore_errors=True)


def _create_environment(host: Host, release: Path, wheel: Path, wheels: Path | None) -> None:
    if (free_mb := shutil.disk_usage(release).free // 10**6) < _REQUIRED_MB:
        raise EdgeExitError(
            f"{release.parent} has {free_mb} MB free, and edgeexit needs {_REQUIRED_MB}. "
            "Free some space."
        )
    logger.info("Installing edgeexit and its libraries. On a Pi this takes a few minutes.")
    try:
        host.run_command(_SYSTEM_PYTHON, "-m", "venv", release)
    except CommandError as error:
        raise EdgeExitError(f"{error}\nRun: sudo apt install python3-venv") from None
    pip = [release / "bin/python", "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    try:
        with create_scratch_directory() as scratch, show_spinner("Installing"):
            host.run_command(
                *pip,
                "--only-binary=:all:",
                *build_pip_source_options(wheels),
                wheel,
                scratch=scratch,
            )
    except CommandError as error:
        raise create_pip_error(error, wheels) from None


def build_pip_source_options(wheels: Path | None) -> list[str]:
    """Return pip's options to use only the directory `wheels` or, if that is None, the index."""
    source = ["--no-index", "--find-links", wheels.absolute().as_uri()] if wheels else []
    return ["--disable-pip-version-check", *source]


def create_pip_error(error: CommandError, wheels: Path | None) -> EdgeExitError:
    remedy = (
        f"Check that {wheels} has every wheel, undamaged."
        if wheels
        else "Check the network, or give a directory of wheels with --wheels."
    )
    return EdgeExitError(f"pip cannot get edgeexit's libraries:\n{error.output}\n{remedy}")


def _read_python_version(host: Host) -> str:
    major, minor, bits = map(int, host.run_command(_SYSTEM_PYTHON, "-c", _VERSION_SCRIPT).split())
    if bits < 64:
        raise EdgeExitError(
            "This system is 32-bit, for which there is no onnxruntime. Install a 64-bit one."
        )
    if (version := f"{major}.{minor}") not in PYTHON_VERSIONS:
        raise EdgeExitError(
            f"{_SYSTEM_PYTHON} is Python {version}, and edgeexit needs {PYTHON_VERSIONS[0]} to "
            f"{PYTHON_VERSIONS[-1]}. Install a system such as Raspberry Pi OS Bookworm or Trixie."
        )
    return version


def _hash_wheel(wheel: Path) -> str:
    """Return a digest of the content of `wheel`, from its RECORD, which has every file's hash."""
    with zipfile.ZipFile(wheel) as archive:
        record = next(name for name in archive.namelist() if name.endswith(".dist-info/RECORD"))
        return hashlib.sha256(archive.read(record)).hexdigest()[:10]


if __name__ == "__main__":
    os.umask(0o022)
    try:
        print(build_release(Host(), Path(sys.argv[1]), Path(sys.argv[1]).parent))
    except (EdgeExitError, OSError) as error:
        sys.exit(f"Error: {error}")
