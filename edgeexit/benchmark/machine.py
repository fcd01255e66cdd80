"""Describing the hardware and software that a benchmark ran on."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from edgeexit.engines.registry import ENGINES


def describe_machine() -> str:
    """Return the board or processor, its architecture and its core count."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    # A Pi names its board last, as "Model"; x86 names its processor as "model name".
    names = re.findall(r"^(?:Model|model name)\s*: (.+)$", text, re.MULTILINE)
    name = names[-1] if names else platform.processor() or platform.system()
    return f"{name}, {platform.machine()}, {os.cpu_count()} cores"


def describe_system() -> str:
    system = platform.system()
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"{system} ({platform.release()})"


def describe_software() -> str:
    parts = [describe_system(), f"Python {platform.python_version()}"]
    for package in (*(spec.distribution for spec in ENGINES.values()), "edgeexit"):
        with suppress(PackageNotFoundError):  # A checkout can run without being installed.
            parts.append(f"{package} {version(package)}")
    return ", ".join(parts)
