"""Downloading the wheels for a Pi, on a machine of any platform."""

import sys
import zipfile
from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from edgeexit.deploy.host import CommandError, run_command
from edgeexit.deploy.release import build_pip_source_options, create_pip_error
from edgeexit.progress import show_spinner


class Target(NamedTuple):
    system: str
    python: str
    glibc: int
    """The minor version of glibc 2."""
    machine: str = "aarch64"

    def build_pip_options(self) -> list[str]:
        # With --platform, pip does not imply the older manylinux tags.
        tags = [f"manylinux_2_{minor}" for minor in range(self.glibc, 16, -1)] + ["manylinux2014"]
        platforms = [f"--platform={tag}_{self.machine}" for tag in tags]
        return [f"--python-version={self.python}", "--implementation=cp", *platforms]

    def build_marker_environment(self) -> dict[str, str]:
        return {
            "python_version": self.python.rpartition(".")[0],
            "python_full_version": self.python,
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": self.machine,
        }


# A boot partition does not identify its OS release, so a card gets both. Most wheels are shared.
TARGETS = (Target("Bookworm", "3.11.2", 36), Target("Trixie", "3.13.5", 41))


def fetch_libraries(
    wheel: Path, targets: tuple[Target, ...], source: Path | None, scratch: Path
) -> list[Path]:
    """Download the dependencies of `wheel` into `scratch`, from `source` or else the index."""
    pip = [
        _find_python_with_pip(scratch),
        "-m",
        "pip",
        "download",
        "--quiet",
        "--only-binary=:all:",
    ]
    libraries: dict[str, Path] = {}
    for target in targets:
        directory = scratch / target.system
        command = [
            *pip,
            *build_pip_source_options(source),
            *target.build_pip_options(),
            "--dest",
            directory,
        ]
        requested = set(_list_requirements(_read_metadata(wheel), target, set()))
        # pip evaluates markers such as `python_version < "3.13"` for this machine, not the target.
        while True:
            try:
                with show_spinner(f"Fetching the libraries for {target.system}"):
                    run_command(*command, *sorted(map(str, requested)), scratch=scratch)
            except CommandError as error:
                raise create_pip_error(error, source) from None
            if not (missing := _find_missing_requirements(requested, directory, target)):
                break
            requested |= missing
        libraries |= {path.name: path for path in directory.glob("*.whl")}
    return sorted(libraries.values(), key=lambda path: path.name)


def _find_missing_requirements(
    requested: set[Requirement], directory: Path, target: Target
) -> set[Requirement]:
    """Return the transitive dependencies of `requested` on `target` that `directory` lacks."""
    wheels = [_read_metadata(path) for path in directory.glob("*.whl")]
    missing, visited, pending = set(), set(requested), list(requested)
    while pending:
        requirement = pending.pop()
        matches = [
            wheel
            for wheel in wheels
            if canonicalize_name(wheel["Name"]) == canonicalize_name(requirement.name)
            and requirement.specifier.contains(wheel["Version"], prereleases=True)
        ]
        if not matches:
            missing.add(requirement)
        for wheel in matches:
            dependencies = set(_list_requirements(wheel, target, requirement.extras)) - visited
            visited |= dependencies
            pending += dependencies
    return missing - requested


def _list_requirements(wheel: Message, target: Target, extras: set[str]) -> Iterator[Requirement]:
    """Yield the requirements of `wheel` that apply on `target`, with their markers removed."""
    for requirement in map(Requirement, wheel.get_all("Requires-Dist", [])):
        marker, requirement.marker = requirement.marker, None
        environments = (
            target.build_marker_environment() | {"extra": extra} for extra in {"", *extras}
        )
        if marker is None or any(map(marker.evaluate, environments)):
            yield requirement


def _read_metadata(wheel: Path) -> Message:
    with zipfile.ZipFile(wheel) as archive:
        [directory] = (
            path for path in zipfile.Path(archive).iterdir() if path.suffix == ".dist-info"
        )
        return BytesHeaderParser().parsebytes((directory / "METADATA").read_bytes())


def _find_python_with_pip(scratch: Path) -> Path:
    if find_spec("pip"):
        return Path(sys.executable)
    # uv and pipx install edgeexit without pip.
    run_command(sys.executable, "-m", "venv", scratch / "pip")
    return scratch / "pip" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
