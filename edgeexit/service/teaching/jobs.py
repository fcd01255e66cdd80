"""Capture jobs: their files in the state directory, and their execution by `edgeexit capture`.

As a file, a job survives a restart, and submitting one needs write access to that directory. The
submitter writes only the job file, and the collector only the progress file.
"""

import math
import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from edgeexit.camera import FrameSource, open_source
from edgeexit.config.settings import PAUSE, Config
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.progress import logger
from edgeexit.service.control import get_live_status
from edgeexit.service.regions import RegionCropper, get_regions, resolve_region
from edgeexit.storage.dataset import ImageStore, make_owned_directory, validate_label

MAX_IMAGE_COUNT = 10_000
_MAX_DURATION_S = 31 * 86_400
_DEFAULT_INTERVAL_S = 0.5
_S = TypeVar("_S", bound=Struct)
_MIN_POLL_INTERVAL_S = 0.25


class CaptureJob(Struct, kw_only=True, frozen=True):
    version: Literal[1] = 1
    id: str
    label: str | None
    region: str
    count: int
    every_s: float


class CaptureProgress(Struct, frozen=True):
    id: str
    taken: int = 0
    version: Literal[1] = 1


def create_job(
    config: Config, label: str | None, region: str | None, count: int, seconds: float | None
) -> CaptureJob:
    """Return a job for `count` images, evenly spaced over `seconds` or else in one burst."""
    regions = list(get_regions(config))
    if region is None and len(regions) > 1:
        raise EdgeExitError(f"Specify the region to capture: {', '.join(regions)}.")
    if not 1 <= count <= MAX_IMAGE_COUNT:
        raise EdgeExitError(f"The count must be 1 to {MAX_IMAGE_COUNT:,} images, not {count}.")
    if not 0 <= (seconds or 0) <= _MAX_DURATION_S:
        raise EdgeExitError(f"The duration must be 0 to {_MAX_DURATION_S // 86_400} days.")
    return CaptureJob(
        id=secrets.token_hex(8),
        label=None if label is None else validate_label(label),
        region=resolve_region(regions[0] if region is None else region, config),
        count=count,
        every_s=seconds / count if seconds else _DEFAULT_INTERVAL_S,
    )


def get_next_due_time(due_time: float, now: float, job: CaptureJob) -> float:
    """Return `due_time` plus one interval, or `now` plus one if a whole interval was missed."""
    return (due_time if now - due_time < job.every_s else now) + job.every_s


class JobStore:
    """The files of the current job and its progress. At most one job is active."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "capture.json"
        self._progress_path = state_dir / "capture-progress.json"

    def submit_job(self, job: CaptureJob) -> None:
        if self.get_active_job():
            raise EdgeExitError(
                "Images are already being collected. Wait, or stop that first: "
                "on the page, or with `edgeexit capture --stop`."
            )
        _write_record(self.path, job)

    def cancel_job(self) -> None:
        self.path.unlink(missing_ok=True)

    def get_active_job(self) -> CaptureJob | None:
        job = _read_record(self.path, CaptureJob)
        return job if job and self.get_captured_count(job) < job.count else None

    def get_captured_count(self, job: CaptureJob) -> int:
        progress = _read_record(self._progress_path, CaptureProgress)
        return progress.taken if progress and progress.id == job.id else 0

    def save_progress(self, job: CaptureJob, captured_count: int) -> None:
        _write_record(self._progress_path, CaptureProgress(job.id, captured_count))


def _read_record(path: Path, struct_type: type[_S]) -> _S | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=struct_type)
    return None


def _write_record(path: Path, record: Struct) -> None:
    try:
        make_owned_directory(path.parent)
        with atomic_write(path) as file:
            with suppress(OSError):  # The service must be able to read a job submitted with sudo.
                Path(file.name).chmod(0o644)
            file.write(msgspec.json.encode(record))
    except OSError as error:
        raise EdgeExitError(
            f"Cannot write in {path.parent}: {error.strerror}. "
            "Check the free space, or try with sudo."
        ) from None


def run_job(config: Config, job: CaptureJob) -> Generator[None]:
    """Run `job` through the service if it is running, and otherwise directly on the camera.

    Yields once for each captured image. Closing the generator cancels the job.
    """
    settings = get_regions(config)[job.region]
    cropper = RegionCropper(settings, config.motion)
    if cropper.crops_subjects:
        logger.info(
            "This region classifies what moves, so each image waits for a subject to enter it."
        )
    if get_live_status(config.state_dir):
        yield from _capture_through_service(config, job)
    else:
        with open_source(config.camera) as source:
            yield from _capture_from_source(source, cropper, ImageStore(config.state_dir), job)


def _capture_through_service(config: Config, job: CaptureJob) -> Iterator[None]:
    job_store, yielded_count, last_reason = JobStore(config.state_dir), 0, None
    job_store.submit_job(job)
    try:
        while True:
            is_active, captured_count = (
                job_store.get_active_job() == job,
                job_store.get_captured_count(job),
            )
            yield from [None] * (captured_count - yielded_count)
            yielded_count = max(captured_count, yielded_count)
            if not is_active:
                return
            if (reason := _get_blocking_reason(config)) != last_reason and reason:
                logger.info(f"{reason} Waiting; Ctrl-C cancels.")
            last_reason = reason
            time.sleep(max(_MIN_POLL_INTERVAL_S, min(job.every_s / 2, 5)))
    except (KeyboardInterrupt, GeneratorExit):
        if job_store.get_active_job() == job:
            job_store.cancel_job()
        raise


def _get_blocking_reason(config: Config) -> str | None:
    status = get_live_status(config.state_dir)
    if status is None:
        return "The service has stopped, and will resume the job when it restarts."
    if status.active_mode == PAUSE:
        return "The service is paused, so the camera is off."
    return status.problems.get("teaching") or status.problems.get("camera")


def _capture_from_source(
    source: FrameSource, cropper: RegionCropper, image_store: ImageStore, job: CaptureJob
) -> Iterator[None]:
    captured_count, due_time = 0, -math.inf
    while captured_count < job.count and source.state != "ended":
        # Motion cropping needs every frame, so only other regions sleep between captures.
        if (
            source.is_live
            and not cropper.crops_subjects
            and (delay_s := due_time - time.monotonic()) > 0
        ):
            source.set_idle_period(delay_s)
            time.sleep(delay_s)
        frame = source.read()
        if frame is None:
            if source.state == "failed" and not captured_count:
                raise EdgeExitError(source.error)
        elif cropper.crops_subjects or frame.time >= due_time - 1e-6:
            boxes = cropper.find_boxes(frame.picture, frame.time)
            if boxes and frame.time >= due_time - 1e-6:
                image_store.add_image(boxes[0].cut(frame.picture), time.time(), job.label)
                captured_count, due_time = (
                    captured_count + 1,
                    get_next_due_time(due_time, frame.time, job),
                )
                yield
