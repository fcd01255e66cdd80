"""The service's image collection: it runs capture jobs, and stores uncertain predictions."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import cv2
from cv2.typing import MatLike

from edgeexit.config.settings import Config
from edgeexit.errors import EdgeExitError
from edgeexit.files import FileSignature, get_file_signature
from edgeexit.runtime.inference import Answer
from edgeexit.runtime.preprocess import resize_image
from edgeexit.service.loop import Dependencies
from edgeexit.service.observer import FrameResult, Observer
from edgeexit.service.regions import get_regions
from edgeexit.service.teaching.jobs import CaptureJob, JobStore, get_next_due_time
from edgeexit.storage.dataset import ImageStore

_WINDOW_S = 10.0
_HISTORY_LENGTH = 50
_THUMBNAIL_SIZE = 12
_MAX_DUPLICATE_DIFFERENCE = 16
"""Two thumbnails are duplicates if no pixel differs by more than this many levels."""


class UncertainSample(NamedTuple):
    image: MatLike
    prediction: Answer


class UncertaintySampler:
    """Selects the least confident image of each window, unless it duplicates a recent sample."""

    def __init__(self) -> None:
        self._candidate: UncertainSample | None = None
        self._window_end = 0.0
        self._recent_thumbnails: deque[MatLike] = deque(maxlen=_HISTORY_LENGTH)

    def add_frame(self, result: FrameResult, threshold: float, now: float) -> None:
        for _, box, prediction in result.fresh:
            is_uncertain = prediction.outcome == "unknown" or (
                prediction.label and prediction.confidence < threshold
            )
            current = self._candidate
            if is_uncertain and (
                current is None or prediction.confidence < current.prediction.confidence
            ):
                self._candidate = UncertainSample(box.cut(result.picture), prediction)
                self._window_end = self._window_end if current else now + _WINDOW_S

    def take_sample(self, now: float) -> UncertainSample | None:
        if self._candidate is None or now < self._window_end:
            return None
        sample, self._candidate = self._candidate, None
        thumbnail = resize_image(
            resize_image(sample.image, 4 * _THUMBNAIL_SIZE, 4 * _THUMBNAIL_SIZE),  # type: ignore[arg-type]
            _THUMBNAIL_SIZE,
            _THUMBNAIL_SIZE,
        )
        if any(
            cv2.norm(thumbnail, other, cv2.NORM_INF) <= _MAX_DUPLICATE_DIFFERENCE
            for other in self._recent_thumbnails
        ):
            return None
        self._recent_thumbnails.append(thumbnail)
        return sample


class ImageCollector(Observer):
    """Writes one image at a time in a worker thread, so a slow SD card does not block the loop."""

    def __init__(self, config: Config, dependencies: Dependencies) -> None:
        self._config, self._dependencies = config, dependencies
        self._image_store = ImageStore(config.state_dir)
        self._job_store = JobStore(config.state_dir)
        self._sampler = UncertaintySampler()
        self._writer = ThreadPoolExecutor(1, "teaching")
        self._pending_write: Future[None] | None = None
        self._job_signature: FileSignature = ()
        self._job: CaptureJob | None = None
        self._due_time = -math.inf
        self._error: str | None = None

    def on_config(self, config: Config) -> None:
        self._config, self._error = config, None

    def on_tick(self) -> None:
        if self._pending_write and not self._pending_write.done():
            return
        if self._pending_write:
            error, self._pending_write = self._pending_write.exception(), None
            self._error = str(error) if error else None
        if (signature := get_file_signature(self._job_store.path)) != self._job_signature:
            self._job_signature, self._job = signature, self._job_store.get_active_job()
            self._due_time, self._error = -math.inf, None
        message = self._error
        if self._job and self._job.region not in get_regions(self._config):
            message = f"The capture job's region '{self._job.region}' is no longer in the config."
        self.component_errors = {"teaching": message} if message else {}
        max_count = self._config.teaching.keep_unsure
        if max_count and (sample := self._sampler.take_sample(self._dependencies.clock())):
            time = self._dependencies.wall_clock()
            predicted_class, confidence = sample.prediction.top[0]
            self._submit_write(
                lambda: self._image_store.add_uncertain_image(
                    sample.image, time, predicted_class, confidence, max_count
                )
            )

    def on_frame(self, result: FrameResult) -> None:
        settings, job = self._config.teaching, self._job
        if settings.keep_unsure:
            self._sampler.add_frame(result, settings.unsure_below, self._dependencies.clock())
        if job and not self._pending_write and self._dependencies.clock() >= self._due_time:
            # The first subject is the largest, which is most likely the intended one.
            box = next((item.box for item in result.predictions if item.region == job.region), None)
            if box:
                self._due_time = get_next_due_time(self._due_time, self._dependencies.clock(), job)
                time = self._dependencies.wall_clock()
                self._submit_write(lambda: self._save_image(job, box.cut(result.picture), time))

    def on_stop(self, restarting: bool) -> None:
        self._writer.shutdown()

    def _submit_write(self, write: Callable[[], None]) -> None:
        self._pending_write = self._writer.submit(write)

    def _save_image(self, job: CaptureJob, image: MatLike, time: float) -> None:
        captured_count = self._job_store.get_captured_count(job) + 1
        self._image_store.add_image(image, time, job.label)
        try:
            self._job_store.save_progress(job, captured_count)
        except EdgeExitError:
            self._job = None  # Without a saved count, the job would never finish.
            raise
        if captured_count >= job.count:
            self._job = None
