"""Loading test images, and timing classifiers on them."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeexit.benchmark import runner
from edgeexit.data.datasets import scan_classes
from edgeexit.data.images import ImageArray, find_images, read_image


@dataclass
class _RecordingCase(runner.BenchmarkCase):
    predictions: list[Any] = field(default_factory=list)

    def record_prediction(self, answer: Any, target: int) -> None:
        self.predictions.append(answer)


def load_labelled_images(
    directory: Path, labels: Sequence[str]
) -> tuple[list[ImageArray], NDArray[Any]]:
    """Return a directory's decoded images, and their class indices in `labels`."""
    files = scan_classes(directory).list_with_targets(labels)
    return [read_image(path) for path, _ in files], np.array([target for _, target in files])


def load_images(directory: Path) -> list[ImageArray]:
    return [read_image(path) for path in find_images(directory)]


def time_classifiers(
    classifiers: Mapping[str, Callable[[ImageArray], Any]], images: Sequence[ImageArray]
) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Run `classifiers` interleaved on one thread, and return their mean ms and predictions."""
    cv2.setNumThreads(1)
    cases = [_RecordingCase(name, classify) for name, classify in classifiers.items()]
    # With torch loaded, one full collection adds a third of a second to the running case.
    gc.disable()
    try:
        runner.run_interleaved(cases, ((image, 0) for image in images))
    finally:
        gc.enable()
    mean_ms = {case.name: fmean(case.ms) for case in cases}
    return mean_ms, {case.name: case.predictions for case in cases}
