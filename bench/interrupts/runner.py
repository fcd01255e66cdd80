"""Interrupting a job, checking its files, and running it again."""

import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import click

import edgeexit
from bench.interrupts.jobs import JOBS, Job
from bench.interrupts.signalling import JobResult, SignalTrigger, run_in_fork
from edgeexit.files import TEMPORARY_PREFIX
from edgeexit.progress import logger

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
FAULTS = (
    "half_written",
    "previous_lost",
    "traceback",
    "signal_ignored",
    "rerun_failed",
    "leftovers",
)
_TEMPORARY_DIRECTORY = "tmp"
Files = dict[str, bytes]


def interrupt_job(name: str, directory: Path, signal_count: int, seed: int) -> dict[str, int]:
    """Interrupt the job `name` `signal_count` times, and return the count of each fault."""
    rng, counts = random.Random(seed), Counter[str]()

    def record_faults(faults: Iterator[tuple[str, object]]) -> None:
        for kind, detail in dict(faults).items():
            counts[kind] += 1
            logger.info(f"{name}, after {signal_number.name} at {trigger}: {kind}: {detail}")

    previous_root, warm_up_root, root = (
        directory / "previous",
        directory / "warm",
        directory / "world",
    )
    (previous_root / _TEMPORARY_DIRECTORY).mkdir(parents=True)
    (directory / "inputs").mkdir()
    with JOBS[name](directory / "inputs") as job:
        with _capture_output():
            job.prepare(previous_root)
        _copy_tree(previous_root, warm_up_root)
        with _capture_output():  # In this process, so that forks inherit the job's imports.
            _run_job(warm_up_root, job)
        _copy_tree(previous_root, root)
        started, run = time.monotonic(), partial(_run_job, root, job)
        reference = run_in_fork(run)
        seconds, old, new = (
            time.monotonic() - started,
            _read_files(previous_root),
            _read_files(root),
        )
        if reference.status:
            raise click.ClickException(f"{name} fails even without a signal:\n{reference.output}")
        while counts["interrupted"] < signal_count:
            _copy_tree(previous_root, root)
            for _ in range(job.consecutive_interrupts):
                signal_number = SIGNALS[counts["interrupted"] % len(SIGNALS)]
                trigger = _choose_trigger(rng, reference.change_count, seconds)
                if (result := run_in_fork(run, signal_number, trigger)).was_signalled:
                    counts["interrupted"] += 1
                    record_faults(_find_interrupt_faults(job, root, old, new, result))
            record_faults(_find_rerun_faults(run_in_fork(run), root, new))
    return {key: counts[key] for key in ("interrupted", *FAULTS)}


def _choose_trigger(rng: random.Random, change_count: int, seconds: float) -> SignalTrigger:
    """Choose when to signal. Writes are brief, so two thirds of the triggers follow a write."""
    if rng.random() < 1 / 3:
        return SignalTrigger(seconds=rng.uniform(0, seconds))
    return SignalTrigger(rng.randrange(change_count), int(2 ** rng.uniform(0, 8)))


def _find_interrupt_faults(
    job: Job, root: Path, old: Files, new: Files, result: JobResult
) -> Iterator[tuple[str, object]]:
    current = _read_files(root)
    for name, content in current.items():
        # A transient file, such as a config being validated, must equal one of the final files.
        valid_contents = {old.get(name), new.get(name)} - {None} or set(new.values()) - {b""}
        if (
            content not in valid_contents
            and not _is_temporary(name, current)
            and not _can_load(root / name)
        ):
            yield "half_written", name
    lost = [*(old.keys() & new.keys()) - current.keys()]
    if lost := lost or [str(path) for path in job.list_required_files(root) if not path.exists()]:
        yield "previous_lost", lost
    if "Traceback" in result.output:
        yield "traceback", result.output
    if result.status == 0:
        yield "signal_ignored", result.output


def _find_rerun_faults(rerun: JobResult, root: Path, new: Files) -> Iterator[tuple[str, object]]:
    current = _read_files(root)
    if rerun.status or not all(
        name in current and (current[name] == content or _can_load(root / name))
        for name, content in new.items()
    ):
        yield "rerun_failed", rerun.output
    # A rerun after the model was replaced keeps that one too, as a numbered backup.
    if extra := {name for name in current.keys() - new.keys() if not _is_backup(root / name)}:
        yield "leftovers", extra


def _is_backup(path: Path) -> bool:
    return path.match("*-previous-[0-9].edgeexit") and _can_load(path)


def _is_temporary(name: str, files: Files) -> bool:
    """Return whether readers ignore the file `name`, because it is marked as incomplete."""
    if "/releases/" in name:
        return f"{'/'.join(name.split('/')[:4])}/.complete" not in files
    return TEMPORARY_PREFIX in name or name.startswith(f"{_TEMPORARY_DIRECTORY}/")


def _can_load(path: Path) -> bool:
    """Return whether a model or checkpoint loads. They hold timings, so their bytes vary."""
    with suppress(Exception):
        if path.suffix == ".edgeexit":
            return bool(edgeexit.load(path))
        if path.suffix == ".pt":
            return bool(import_module("torch").load(path))
    return False


def _run_job(root: Path, job: Job) -> None:
    directory = str(root / _TEMPORARY_DIRECTORY)
    with patch.object(tempfile, "tempdir", directory), patch.dict(os.environ, TMPDIR=directory):
        job.run(root)


def _read_files(root: Path) -> Files:
    paths = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def _copy_tree(previous_root: Path, root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(previous_root, root, symlinks=True)
    for link in [path for path in root.rglob("*") if path.is_symlink()]:
        target = root / link.readlink().relative_to(previous_root)
        link.unlink()
        link.symlink_to(target)


@contextmanager
def _capture_output() -> Iterator[None]:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as stderr:
        try:
            yield
        except SystemExit as exit_error:
            if exit_error.code:
                raise click.ClickException(stderr.getvalue()) from None
