"""Saving a benchmark's metrics with the machine, engine versions and commit."""

import json
import subprocess
from pathlib import Path

from edgeexit.benchmark.machine import describe_machine
from edgeexit.engines.registry import ENGINES, get_version
from edgeexit.files import atomic_write

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"


def save_result(name: str, metrics: dict[str, object]) -> None:
    """Print `metrics`, and write them to `bench/results/NAME.json`."""
    commit = subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"],
        cwd=RESULTS_DIRECTORY.parent,
        capture_output=True,
        text=True,
    )
    record = {
        "machine": describe_machine(),
        **{name: get_version(name) for name in ENGINES},
        "commit": commit.stdout.strip(),
        **metrics,
    }
    text = json.dumps(record, indent=2) + "\n"
    print(text, end="")
    with atomic_write(RESULTS_DIRECTORY / f"{name}.json") as file:
        file.write(text.encode())
