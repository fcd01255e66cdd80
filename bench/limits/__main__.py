"""Exceed each limit, and measure the rejection's time and memory, including Python's start-up."""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from PIL import Image

from bench.limits.capped import CAP_MB
from bench.limits.files import FILE_CASES
from bench.limits.requests import PASSWORD, REQUEST_CASES, RequestCase
from bench.support.results import save_result

_CAPPED_COMMAND = [sys.executable, "-m", "bench.limits.capped"]
_CONFIG = f"""model = "fashion"
camera = {{source = "scene.png", loop = true}}
web = {{port = 0, password = "{PASSWORD}"}}
"""


def run_capped(*arguments: str) -> tuple[dict[str, Any], str]:
    result = subprocess.run(
        [*_CAPPED_COMMAND, *arguments], capture_output=True, text=True, check=True
    )
    return json.loads(result.stdout), result.stderr


def measure_files(directory: Path) -> dict[str, dict[str, Any]]:
    rows = {}
    for name, case in FILE_CASES.items():
        case.write(directory / case.name)
        metrics, stderr = run_capped(*case.command.split(), str(directory / case.name))
        is_clear = case.expected_message in stderr and "Traceback" not in stderr
        rows[name] = {"refused": metrics.pop("exit_status") == 1 and is_clear, **metrics}
    return rows


def measure_requests(directory: Path) -> dict[str, dict[str, Any]]:
    Image.new("RGB", (640, 480)).save(directory / "scene.png")
    (directory / "edgeexit.toml").write_text(_CONFIG)
    command, rows = [*_CAPPED_COMMAND, "serve", "--config", str(directory / "edgeexit.toml")], {}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as service:
        try:
            matches = (re.search(r"page is at .*:(\d+)/", line) for line in service.stderr or ())
            port = int(next(filter(None, matches))[1])
            # The first request loads the web server, which must not be timed.
            RequestCase("GET", "/health", 200).time_rejection(port)
            for name, request in REQUEST_CASES.items():
                seconds = request.time_rejection(port)
                rows[name] = {"refused": seconds is not None, "seconds": round(seconds or 0, 4)}
        finally:
            service.terminate()
        peak_mb = json.loads(service.communicate()[0])["peak_mb"]
    return {name: row | {"peak_mb": peak_mb} for name, row in rows.items()}


@click.command(help=__doc__)
def main() -> None:
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        rows = measure_files(directory) | measure_requests(directory)
        Image.new("RGB", (10_000, 6_000)).save(directory / "largest.png", compress_level=1)
        largest, _ = run_capped("predict", "fashion", str(directory / "largest.png"))
    misses = [name for name, row in rows.items() if not row["refused"] or row["seconds"] >= 1]
    save_result(
        "limits", {"cap_mb": CAP_MB, "past": rows, "largest_image": largest, "missed": misses}
    )
    raise SystemExit(bool(misses or largest["exit_status"]))


if __name__ == "__main__":
    main()
