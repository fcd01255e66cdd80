"""Running this checkout's code on the simulated Pi, from a benchmark on the host."""

import json
import os
import subprocess
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from edgeexit.errors import EdgeExitError

DESCRIPTION = "one core of a simulated Raspberry Pi 3B+ (estimates)"

_ROOT = Path(__file__).parents[2]
_LAUNCHER = Path(__file__).with_name("pi-python")


def run_module(module: str, request: object = None, is_timed: bool = True) -> Any:
    """Run `module` with `request` as JSON on its standard input, and return the JSON it prints."""
    _install_dependencies()
    result = _run_launcher(*["--timed"] * is_timed, "-m", module, stdin_text=json.dumps(request))
    if result.returncode:
        raise EdgeExitError(f"{module} failed on the simulated Pi:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout)


@cache
def _install_dependencies() -> None:
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    names = [Requirement(text).name for text in project["dependencies"]]
    probe = f"from importlib.metadata import version; [*map(version, {names})]"
    if _run_launcher("-c", probe).returncode:
        result = _run_launcher(
            "install", "--constraint", str(_ROOT / "requirements-dev.lock"), *names
        )
        if result.returncode:
            raise EdgeExitError(
                "Cannot set up the simulated Pi, which needs Debian 12, gcc and, once, root:\n"
                f"{result.stderr[-2000:]}"
            )


def _run_launcher(*arguments: str, stdin_text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [_LAUNCHER, *arguments],
        input=stdin_text,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(_ROOT)},
    )
