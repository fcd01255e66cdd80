"""The model that serves frames: predicting with it, tuning it, swapping it and rolling it back."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TypeVar

from edgeexit.config.settings import Config
from edgeexit.data.pixels import FrameImage
from edgeexit.errors import EdgeExitError
from edgeexit.runtime.inference import Answer
from edgeexit.runtime.planner import Plan
from edgeexit.service.models.loading import LoadedModel, load_last_good_model, tune_model

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_S = 0.25
_T = TypeVar("_T")


class WorkerPool(ThreadPoolExecutor):
    """The threads that load and tune models. `send_heartbeat` keeps a watchdog from expiring."""

    def __init__(self, send_heartbeat: Callable[[], None]) -> None:
        # Two threads, so that a change of mode never queues behind the timing of a model.
        super().__init__(2, "update")
        self._send_heartbeat = send_heartbeat

    def run_task(self, task: Callable[[], _T]) -> _T:
        """Return the result of `task`, sending heartbeats while it runs."""
        future = self.submit(task)
        while not wait([future], _HEARTBEAT_INTERVAL_S).done:
            self._send_heartbeat()
        return future.result()

    def close(self) -> None:
        self.shutdown(cancel_futures=True)


class ModelManager:
    """Holds `current`, the model that serves frames. Call it from the loop's thread."""

    def __init__(self, loaded_model: LoadedModel, workers: WorkerPool) -> None:
        self.current = loaded_model
        self._workers = workers
        self._has_predicted = False
        self._tuning: tuple[LoadedModel, Future[LoadedModel]] | None = None
        self._untunable_model: LoadedModel | None = None

    def predict_batch(
        self, images: list[FrameImage], plan: Plan, deadline_ms: float | None
    ) -> list[Answer]:
        with self.current.lock:
            predictions = self.current.model.predict_many(images, plan, deadline_ms=deadline_ms)
        self._has_predicted = True
        return predictions

    def swap_model(self, loaded_model: LoadedModel) -> None:
        if not loaded_model.has_same_bundle(self.current):
            self._has_predicted = False
        self.current = loaded_model
        self._untunable_model = None  # The reference would keep a replaced model in memory.

    def roll_back(self, config: Config, error: Exception) -> None:
        """Swap in the last good model, after `current` raised `error` on a frame.

        Raise `EdgeExitError` if there is none, or if it is the model that failed.
        """
        failed_name = self.current.name
        message = f"The model {failed_name} failed: {' '.join(str(error).split()).rstrip('.')}."
        try:
            fallback = self._workers.run_task(lambda: load_last_good_model(config))
        except EdgeExitError:
            fallback = None
        if fallback is None or fallback.name == failed_name:
            raise EdgeExitError(f"{message} Train or export it again.") from error
        self.swap_model(replace(fallback, error=f"{message} The last good model runs instead."))

    def start_tuning(self, config: Config, threads: int) -> None:
        """Tune `current` in the background, if it is untuned or has other than `threads` threads.

        It waits for a prediction on a real frame, so that tuning never delays the first one.
        """
        current = self.current
        is_needed = not current.is_tuned or threads != current.model.threads
        is_possible = self._has_predicted and current is not self._untunable_model
        if is_needed and is_possible and not self._tuning:
            self._tuning = current, self._workers.submit(tune_model, current, config, threads)

    def finish_tuning(self) -> bool:
        """Swap in the result of a completed tuning, and return whether `current` changed."""
        if not (self._tuning and self._tuning[1].done()):
            return False
        (original, future), self._tuning = self._tuning, None
        try:
            tuned_model = future.result()
        except Exception as error:  # The untuned model still works.
            log.warning("Cannot tune the model to this device: %s", error)
            self._untunable_model = original
            return False
        if self.current is not original:
            return False
        self.current = tuned_model
        return True
