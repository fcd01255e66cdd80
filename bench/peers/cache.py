"""Caching converted models."""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from edgeexit.errors import EdgeExitError


def compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def create_once(directory: Path, fill: Callable[[Path], None]) -> Path:
    """Create `directory` atomically with `fill`, unless it exists, and return it."""
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as scratch:
            partial = Path(scratch, directory.name).resolve()
            partial.mkdir()
            fill(partial)
            partial.rename(directory)
    return directory


def run_tool(*command: str | Path, cwd: Path) -> None:
    """Run `command` silently. If it fails, raise with the end of its stderr."""
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        raise EdgeExitError(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")
