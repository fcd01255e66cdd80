"""Jobs that run on the simulated Pi, or on the host for comparison.

As a module it reads a JSON list of [job name, arguments], and prints the list of their results.
"""

import json
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import cv2

import edgeexit
from edgeexit.benchmark.baselines import NO_EXITS, create_no_exits_baseline
from edgeexit.bundle.archive import read_bundle
from edgeexit.data.images import ImageArray, read_image
from edgeexit.embedded import locate_bundle
from edgeexit.runtime.executor import create_noise_frame

Prediction = tuple[int, int]
"""The index of the top class, and the one-based exit number."""

_load_model = lru_cache(maxsize=1)(edgeexit.load)


def create_classifier(
    model: str, mode: str, engine: str = "auto"
) -> Callable[[ImageArray], Prediction]:
    """Return a classifier. For `NO_EXITS` it only resizes, runs the engine and takes the argmax."""
    if mode == NO_EXITS:
        bundle = read_bundle(locate_bundle(model))
        classify = create_no_exits_baseline(bundle, engine.replace("auto", "litert"), 1).classify
        return lambda image: (classify(image), 1)
    loaded = _load_model(model, 1, engine)
    indices = {label: index for index, label in enumerate(loaded.labels)}

    def predict_image(image: ImageArray) -> Prediction:
        prediction = loaded.predict(image, mode)
        return indices[prediction.top[0][0]], prediction.exit

    return predict_image


def classify_images(
    model: str, mode: str, paths: list[str], engine: str = "auto"
) -> list[Prediction]:
    classify = create_classifier(model, mode, engine)
    return [classify(read_image(Path(path))) for path in paths]


def time_images(model: str, mode: str, paths: list[str]) -> list[tuple[int, float]]:
    """Return each image's exit and its milliseconds from the decoded image to the prediction."""
    classify, results = create_classifier(model, mode), []
    images = [read_image(Path(path)) for path in paths]
    classify(images[-1])
    for image in images:
        started = perf_counter()
        _, exit_number = classify(image)
        results.append((exit_number, 1000 * (perf_counter() - started)))
    return results


def time_segments(model: str) -> list[float]:
    """Return each segment's milliseconds on a 640x480 frame. The simulator is deterministic."""
    loaded, frame = _load_model(model), create_noise_frame()
    loaded.predict(frame, "full")
    ends = [prediction.ms for prediction in loaded.refine(frame)]
    return [end - start for start, end in pairwise([0.0, *ends])]


_JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job for job in (classify_images, time_images, time_segments)
}

if __name__ == "__main__":
    cv2.setNumThreads(0)
    json.dump([_JOBS[name](*arguments) for name, arguments in json.load(sys.stdin)], sys.stdout)
