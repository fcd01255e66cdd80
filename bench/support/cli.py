"""Running `edgeexit` commands from a benchmark."""

import sys
from pathlib import Path

from edgeexit.cli import main

EDGEEXIT_COMMAND = [sys.executable, "-m", "edgeexit"]


def run_export(source: Path, *options: object) -> Path:
    """Run `edgeexit export` on `source` in this process, and return the bundle's path."""
    output = source.with_suffix(".edgeexit")
    main(["export", *map(str, (source, "-o", output, *options))], standalone_mode=False)
    return output
