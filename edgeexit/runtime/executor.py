"""A bundle's loaded segments, and the caches of named tensors that they run over."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Manifest
from edgeexit.data.images import ImageArray
from edgeexit.data.pixels import YuvImage
from edgeexit.engines.base import Engine
from edgeexit.engines.registry import AUTO, create_engine_error, load_segment
from edgeexit.errors import EdgeExitError
from edgeexit.policy.rule import zero_negligible
from edgeexit.policy.trace import Trace
from edgeexit.runtime.preprocess import copy_into, resize_into

_MIN_RUN_COUNT, _MAX_RUN_COUNT, _MAX_TIMING_MS = 3, 25, 2000
_PREEMPTION_FACTOR = 1.5
"""A run that takes more than this multiple of the fastest run counts as preempted."""


class TensorCache:
    """The tensors of one inference, bound once to every segment."""

    def __init__(self, manifest: Manifest, engines: Iterable[Engine]) -> None:
        tensors: dict[str, NDArray[Any]] = {
            spec.name: np.zeros(spec.shape, spec.dtype) for spec in manifest.inputs
        }
        self.tensors = tensors
        self._prepare_input: Callable[[Any, NDArray[Any]], None] = resize_into
        if manifest.inputs[0].kind == "vector":
            self._prepare_input = copy_into
        elif manifest.format == 1:  # Its trace was recorded with OpenCV's default interpolation.
            self._prepare_input = partial(resize_into, is_exact=False)
        self._input_buffers = [
            [(spec, tensors[spec.name][0]) for spec in manifest.get_first_used_inputs(index)]
            for index in range(len(manifest.segments))
        ]
        self.segment_calls, self.probabilities, self.ood_scores = [], [], []
        ood_score: NDArray[Any] = np.zeros(1, np.float32)
        for segment, engine in zip(manifest.segments, engines, strict=True):
            reads = {name: tensors[name] for name in segment.reads}
            writes = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in segment.writes}
            self.segment_calls.append(engine.bind(reads, writes))
            self.probabilities.append(writes[segment.probabilities].reshape(-1))
            ood_score = writes.get(segment.unfamiliarity or "", ood_score)
            self.ood_scores.append(ood_score.reshape(-1))
            tensors |= writes

    def run_segment(self, segment_index: int, image: ImageArray | YuvImage) -> None:
        """Prepare the inputs that no earlier segment reads, and run the segment."""
        for spec, buffer in self._input_buffers[segment_index]:
            self._prepare_input(spec.select_region(image), buffer)
        self.segment_calls[segment_index]()

    def run_all_segments(self, image: ImageArray) -> None:
        for segment_index in range(len(self.segment_calls)):
            self.run_segment(segment_index, image)


class SegmentExecutor:
    """The loaded segments, and a pool of caches so that concurrent inferences share no tensor."""

    def __init__(
        self,
        bundle: Bundle,
        threads: int = 1,
        engine: str = AUTO,
        loaded_engines: Iterable[Engine] = (),
    ) -> None:
        """Load the segments, unless `loaded_engines` provides them, and test them with one run."""
        self.manifest = bundle.manifest
        self.engines = list(loaded_engines) or [
            load_segment(files, threads, engine) for files in bundle.graph_files
        ]
        self._idle_caches: list[TensorCache] = []
        cache = self.acquire_cache()
        for segment_engine, call_segment in zip(self.engines, cache.segment_calls, strict=True):
            try:
                call_segment()
            except Exception as error:  # The engines' errors share no other base class.
                raise create_engine_error(segment_engine.name, error) from None
        if not np.isfinite(np.concatenate(cache.probabilities + cache.ood_scores)).all():
            raise EdgeExitError(
                "The model outputs NaN or infinite values. Train or export it again."
            )
        self.release_cache(cache)

    def acquire_cache(self) -> TensorCache:
        try:
            return self._idle_caches.pop()  # Atomic, so it needs no lock.
        except IndexError:
            return TensorCache(self.manifest, self.engines)

    def release_cache(self, cache: TensorCache) -> None:
        self._idle_caches.append(cache)

    def record_trace(self, labelled_images: Iterable[tuple[ImageArray, int]]) -> Trace:
        """Run every segment on each (image, target) pair, and return the exits' outputs."""
        cache = self.acquire_cache()
        # One growing buffer: stacking a list of arrays would hold the trace in memory twice.
        buffer, ood_scores, targets = bytearray(), [], []
        for image, target in labelled_images:
            cache.run_all_segments(image)
            for probabilities in cache.probabilities:
                buffer += zero_negligible(probabilities).tobytes()
            ood_scores.append(np.concatenate(cache.ood_scores))
            targets.append(target)
        self.release_cache(cache)
        if not targets:
            raise EdgeExitError("None of the images could be read. Check the directory.")
        rows = np.frombuffer(buffer, np.float32).reshape(len(targets), len(self.engines), -1)
        return Trace(rows.swapaxes(0, 1), np.stack(ood_scores, axis=1), np.array(targets, np.int32))

    def time_segments(self) -> tuple[float, ...]:
        """Return each segment's median milliseconds on a camera-sized frame."""
        spec, cache = self.manifest.inputs[0], self.acquire_cache()
        frame = np.zeros(spec.width, np.uint8) if spec.kind == "vector" else create_noise_frame()

        def time_segment(segment_index: int) -> float:
            started = time.perf_counter()
            cache.run_segment(segment_index, frame)
            return 1000 * (time.perf_counter() - started)

        timings = measure_median_times(lambda: [*map(time_segment, range(len(self.engines)))])
        self.release_cache(cache)
        return timings


def create_noise_frame() -> ImageArray:
    """Return a random 640x480 frame. Importing numpy.random for it would cost 3 MB."""
    frame = np.empty((480, 640, 3), np.uint8)
    cv2.randu(frame, np.zeros(3), np.full(3, 256.0))
    return frame


def measure_median_times(time_run: Callable[[], list[float]]) -> tuple[float, ...]:
    """Repeat `time_run`, which returns each segment's milliseconds, and return their medians.

    Samples in which another process preempted a segment are excluded, as the result is stored.
    """
    runs = [time_run() for _ in range(_MIN_RUN_COUNT)]
    while len(runs) < _MAX_RUN_COUNT and sum(map(sum, runs)) < _MAX_TIMING_MS:
        runs.append(time_run())
    valid_samples = (
        sorted(ms for ms in samples if ms <= _PREEMPTION_FACTOR * min(samples))
        for samples in zip(*runs, strict=True)
    )
    return tuple(round(samples[len(samples) // 2], 4) for samples in valid_samples)
