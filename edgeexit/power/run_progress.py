"""The progress of `run_for`, and the file that keeps it across restarts."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from edgeexit.config.modes import Percent
from edgeexit.files import atomic_write
from edgeexit.power.battery.estimator import ChargeEstimate
from edgeexit.power.readings import FULL_PERCENT

_RECHARGED_POINTS = 20.0
_SAVE_INTERVAL_S = 300


class RunProgress(Struct, frozen=True, kw_only=True):
    """The elapsed part of `run_for`. The fields are the keys of `run.json`."""

    length_s: float
    elapsed_s: Annotated[float, Meta(ge=0)] = 0.0
    percent: Percent = 100.0
    lowest_percent: Percent = 100.0
    new_boot: bool = False
    """Whether the board has rebooted since this was saved."""


def advance_run(
    run: RunProgress | None, length_s: float | None, charge: ChargeEstimate, seconds: float
) -> RunProgress | None:
    """Return `run` after `seconds`. A full or replaced battery starts a new run."""
    if length_s is None or charge.percent is None:
        return None
    new_run = RunProgress(
        length_s=float(length_s), percent=charge.percent, lowest_percent=charge.percent
    )
    if run is None or run.length_s != length_s:
        return new_run
    if charge.is_measured:
        is_full = charge.percent >= FULL_PERCENT and charge.plugged is not False
        is_replaced = charge.percent >= run.percent + _RECHARGED_POINTS
        is_recharged = charge.percent >= run.lowest_percent + _RECHARGED_POINTS
        if is_full or is_replaced or (is_recharged and run.elapsed_s >= length_s):
            return new_run
    # Before the first reading, an assumed full charge must not hide a replaced battery.
    percent = charge.percent if charge.is_measured else min(charge.percent, run.percent)
    return RunProgress(
        length_s=run.length_s,
        elapsed_s=run.elapsed_s + seconds,
        percent=percent,
        lowest_percent=min(run.lowest_percent, charge.percent),
    )


class _FileContent(Struct):
    version: Literal[1]
    boot: str
    run: RunProgress


class RunProgressFile:
    """A missing or damaged file starts a new run, which can only err towards saving power."""

    def __init__(self, path: Path, boot_id: Path = Path("/proc/sys/kernel/random/boot_id")) -> None:
        self._path = path
        self._boot_id = boot_id.read_text() if boot_id.exists() else ""
        self._saved_run: RunProgress | None = None

    def load(self) -> RunProgress | None:
        try:
            content = msgspec.json.decode(self._path.read_bytes(), type=_FileContent)
        except (OSError, msgspec.DecodeError, UnicodeError):
            return None
        self._saved_run = content.run
        return structs.replace(content.run, new_boot=content.boot != self._boot_id)

    def save(self, run: RunProgress | None, force: bool = False) -> None:
        """Write `run` if it has changed: every few minutes to limit SD card wear, or on `force`."""
        saved = self._saved_run
        is_recent = run and saved and 0 <= run.elapsed_s - saved.elapsed_s < _SAVE_INTERVAL_S
        if run == saved or (is_recent and not force):
            return
        self._saved_run = run
        with suppress(OSError):
            if run is None:
                self._path.unlink()
                return
            with atomic_write(self._path) as file:
                file.write(msgspec.json.encode(_FileContent(1, self._boot_id, run)))
