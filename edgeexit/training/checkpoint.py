"""Checkpoints, from which an interrupted training run resumes."""

import pickle
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgeexit.files import atomic_write

SAVE_INTERVAL_S = 30


class Checkpoints:
    """Named states of runs on the images that `fingerprint` identifies."""

    def __init__(self, directory: Path, fingerprint: str) -> None:
        self._directory = directory / f"run-{fingerprint[:16]}"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._saved_at = time.monotonic()

    def is_save_due(self) -> bool:
        return time.monotonic() - self._saved_at > SAVE_INTERVAL_S

    def save(self, name: str, state: dict[str, Any]) -> None:
        with atomic_write(self._directory / f"{name}.pt") as file:
            torch.save(state, file)
        self._saved_at = time.monotonic()

    def load(self, name: str) -> dict[str, Any] | None:
        """Return a saved state, or None if there is none that can be read."""
        with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return dict(torch.load(self._directory / f"{name}.pt", "cpu", weights_only=True))
        return None

    def cache_table(
        self, name: str, row_count: int, chunks: Iterable[NDArray[Any]]
    ) -> NDArray[np.float16]:
        """Return a table that stays on disk, consuming `chunks` only if it does not exist yet."""
        path = self._directory / f"{name}.f16"
        if not path.exists():
            with atomic_write(path) as file:
                for chunk in chunks:
                    file.write(chunk.astype(np.float16).tobytes())
        return np.memmap(path, np.float16, "r").reshape(row_count, -1)


@contextmanager
def checkpoints_in(kept: Path | None, output: Path) -> Iterator[Path]:
    """Yield the directory `kept`, or else `OUTPUT.resume`, which is removed on success."""
    resume_directory = output.with_name(f"{output.name}.resume")
    yield kept or resume_directory
    clear_checkpoints(resume_directory)


def clear_checkpoints(directory: Path) -> None:
    """Remove every run's checkpoints, and the directory unless it holds anything else."""
    for run in directory.glob(f"run-{'[0-9a-f]' * 16}"):
        shutil.rmtree(run, ignore_errors=True)
    with suppress(OSError):
        directory.rmdir()
