"""A loaded model: the public API of the runtime."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from types import UnionType

import numpy as np
from msgspec.structs import replace

from edgeexit.bundle.archive import Bundle, read_bundle
from edgeexit.config.modes import Goal
from edgeexit.data.images import ImageArray
from edgeexit.data.pixels import YuvImage
from edgeexit.embedded import locate_bundle
from edgeexit.engines.base import Engine
from edgeexit.engines.registry import AUTO, join_engine_names
from edgeexit.errors import EdgeExitError
from edgeexit.policy.trace import SparseTrace
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.runtime.inference import Answer, Inference, predict_by_deadline
from edgeexit.runtime.planner import Plan, Planner
from edgeexit.runtime.preprocess import ImageLike, to_image, to_vector

ModeLike = str | Goal | Plan
LabelFilter = str | Iterable[str] | None
MAX_THREADS = 64
_NUMBER_TYPES = (int, float, np.integer, np.floating)


def load(model: str | os.PathLike[str], threads: int = 1, engine: str = AUTO) -> "Model":
    """Load a bundle from its path, or an embedded model by its name.

    `engine` is a key of `edgeexit.engines.registry.ENGINES`, or "auto" for the fastest installed
    one. A segment that has no graph in that engine's format runs as with "auto".
    """
    _check_type("model", model, str | os.PathLike, "a path, or an embedded model's name")
    path = locate_bundle(model).absolute()
    return Model(read_bundle(path), threads, path, engine)


class Model:
    """Classifies images. One model is safe to share between threads."""

    def __init__(
        self,
        bundle: Bundle,
        threads: int = 1,
        path: Path | None = None,
        engine: str = AUTO,
        loaded_engines: Iterable[Engine] = (),
    ) -> None:
        """With the bundle's `path`, the model keeps no second copy of the graphs in memory."""
        _check_type("bundle", bundle, Bundle, "a Bundle, or call edgeexit.load with a path")
        if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
            raise EdgeExitError(f"threads is {threads!r}. Give a number from 1 to {MAX_THREADS}.")
        if bundle.trace is None:
            raise ValueError("A bundle must be calibrated before it is run.")
        self.path, self._bundle = path, None if path else bundle
        self._trace = SparseTrace(bundle.trace)
        self.manifest, self.labels = bundle.manifest, bundle.manifest.labels
        self.threads, first_input = int(threads), self.manifest.inputs[0]
        self._convert_input = (
            partial(to_vector, length=first_input.width)
            if first_input.kind == "vector"
            else partial(to_image, min_side=self.manifest.min_decode_side)
        )
        self._executor = SegmentExecutor(bundle, self.threads, engine, loaded_engines)
        self.requested_engine = engine
        self.engine = join_engine_names(loaded.name for loaded in self._executor.engines)
        """The engines that run the segments, such as "litert" or "litert+onnxruntime"."""
        self.set_timings(self.manifest.timings)

    def predict(
        self,
        picture: ImageLike,
        mode: ModeLike = "balanced",
        *,
        only: LabelFilter = None,
        deadline_ms: float | None = None,
    ) -> Answer:
        """Classify a path, a PIL image or a uint8 array in BGR order, or a vector model's input.

        `only` selects labels or groups by name. With `deadline_ms`, inference stops at the last
        exit that fits in that time. The first exit always runs.
        """
        if deadline_ms is not None:
            return self.predict_many([picture], mode, only=only, deadline_ms=deadline_ms)[0]
        return self._run_plan(picture, self.plan(mode, only))

    def predict_many(
        self,
        pictures: Iterable[ImageLike],
        mode: ModeLike = "balanced",
        *,
        only: LabelFilter = None,
        deadline_ms: float | None = None,
    ) -> list[Answer]:
        """Classify several images, such as the crops of a frame, under one deadline.

        The first exit runs on every image. The remaining time goes to the least confident.
        """
        started = perf_counter()
        if not isinstance(pictures, list):
            is_iterable = isinstance(pictures, Iterable) and not isinstance(pictures, str)
            batch_ndim = len(self.manifest.inputs[0].shape)
            if not is_iterable or getattr(pictures, "ndim", batch_ndim) != batch_ndim:
                raise EdgeExitError("predict_many takes a list of images. For one, call predict.")
        plan = self.plan(mode, only)
        if deadline_ms is None:
            return [self._run_plan(source, plan) for source in pictures]
        if not (isinstance(deadline_ms, _NUMBER_TYPES) and deadline_ms >= 0):
            raise EdgeExitError(f"deadline_ms is {deadline_ms!r}. Give a number of 0 or more.")
        images = [self._convert_input(source) for source in pictures]
        deadline, executor = started + float(deadline_ms) / 1000, self._executor
        return predict_by_deadline(deadline, images, executor, plan, self.timings, perf_counter)

    def refine(self, picture: ImageLike, *, only: LabelFilter = None) -> Iterator[Answer]:
        """Yield one `Answer` per exit. Each segment runs only when its item is requested."""
        # A camera may reuse its buffer while the caller pauses.
        return self._iterate_exits(self._convert_input(picture).copy(), self.plan("full", only))

    def plan(self, mode: ModeLike = "balanced", only: LabelFilter = None) -> Plan:
        """Return the thresholds for a mode's name or a `Goal`, and their expected metrics."""
        if only is not None:
            only = _parse_label_filter(only)
        if isinstance(mode, str):
            return self._planner.get_plan_for_name(mode, only)
        if isinstance(mode, Plan):
            if mode.label_map.labels is not self.labels:
                raise EdgeExitError("The plan is another model's. Pass its goal as the mode.")
            if only is None:
                return mode
            mode = mode.goal
        _check_type("mode", mode, Goal, "a mode's name, a Goal or a Plan")
        return self._planner.get_plan(mode if only is None else replace(mode, only=only))

    def ladder(self, best: str | Goal, cheapest: str | Goal) -> list[Plan]:
        """Return up to 24 plans from `best` to `cheapest`, each faster than the previous one."""
        return self._planner.solve_operating_points(self.plan(best).goal, self.plan(cheapest).goal)

    @property
    def timings(self) -> tuple[float, ...]:
        """The milliseconds per segment that plans assume."""
        return self._planner.timings

    def set_timings(self, timings: Sequence[float]) -> None:
        """Solve later plans for `timings`, in milliseconds per segment."""
        values = list(timings) if isinstance(timings, Iterable) else []
        if len(values) != len(self.manifest.segments) or not all(
            isinstance(ms, _NUMBER_TYPES) and 0 < ms < math.inf for ms in values
        ):
            raise EdgeExitError("Give one time above 0 for each segment, or call retime().")
        self._planner = Planner(self.manifest, self._trace, values)

    def retime(self) -> None:
        """Time the segments on this machine, and solve later plans for those timings."""
        self.set_timings(self._executor.time_segments())

    def with_threads(self, threads: int) -> "Model":
        """Return the same model on another number of threads. A plan is valid for both."""
        bundle = read_bundle(self.path) if self.path else self._bundle
        if bundle is None or bundle.manifest.sha256 != self.manifest.sha256:
            raise EdgeExitError(f"{self.path} has changed since it was loaded. Load it again.")
        bundle = dataclasses.replace(bundle, manifest=self.manifest)
        model = Model(bundle, threads, self.path, self.requested_engine)
        model.set_timings(self.timings)
        return model

    def _run_plan(self, source: ImageLike, plan: Plan) -> Answer:
        started, executor = perf_counter(), self._executor
        image = self._convert_input(source)
        inference = Inference(executor.acquire_cache(), image, plan)
        while not inference.is_finished:
            inference.run_next_segment()
        answer = inference.create_answer(1000 * (perf_counter() - started))
        executor.release_cache(inference.cache)
        return answer

    def _iterate_exits(self, image: ImageArray | YuvImage, plan: Plan) -> Iterator[Answer]:
        inference, ms = Inference(self._executor.acquire_cache(), image, plan), 0.0
        try:
            while not inference.is_finished:
                started = perf_counter()
                inference.run_next_segment()
                ms += 1000 * (perf_counter() - started)
                yield inference.create_answer(ms)
        finally:
            self._executor.release_cache(inference.cache)


def _check_type(name: str, value: object, expected_type: type | UnionType, remedy: str) -> None:
    if not isinstance(value, expected_type):
        raise EdgeExitError(f"{name} is of type {type(value).__name__}. Give {remedy}.")


def _parse_label_filter(only: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    for name in names:
        _check_type("A name in only", name, str, "labels or groups by their names")
    return tuple(map(str, names))
