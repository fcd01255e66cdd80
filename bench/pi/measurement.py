"""A model's accuracy on a test set, and its mean time there on the simulated Pi."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from bench.pi import simulator
from bench.pi.jobs import classify_images
from edgeexit.benchmark.baselines import NO_EXITS

_TIMED_IMAGES_PER_EXIT, _TIMED_IMAGES_WITHOUT_EXITS = 8, 4


class Measurement(NamedTuple):
    is_correct: np.ndarray
    """For each image, whether the top class is its target."""
    exit_fractions: list[float]
    ms: float


def measure_models(
    cases: Sequence[tuple[Path, str]], files: Sequence[tuple[Path, int]]
) -> list[Measurement]:
    """Return the measurement of each (bundle, mode) on labelled `files`.

    All images run on the host, which gives each exit's fraction. A few from each exit are timed on
    the simulated Pi, from the decoded image to the prediction.
    """
    paths, targets = np.array([str(path) for path, _ in files]), [target for _, target in files]
    predictions = [np.array(classify_images(str(m), mode, paths.tolist())) for m, mode in cases]
    jobs = [
        ("time_images", [str(model), mode, paths[_select_timed(rows[:, 1], mode)].tolist()])
        for (model, mode), rows in zip(cases, predictions, strict=True)
    ]
    measurements = []
    for rows, timed in zip(predictions, simulator.run_module("bench.pi.jobs", jobs), strict=True):
        fractions = np.bincount(rows[:, 1])[1:] / len(rows)
        ms = sum(
            fraction * fmean(ms for timed_exit, ms in timed if timed_exit == exit_number)
            for exit_number, fraction in enumerate(fractions.tolist(), 1)
            if fraction
        )
        measurements.append(Measurement(rows[:, 0] == targets, fractions.tolist(), ms))
    return measurements


def _select_timed(exits: np.ndarray, mode: str) -> list[int]:
    """Return the indices of a seeded sample of each exit's images."""
    count = _TIMED_IMAGES_WITHOUT_EXITS if mode == NO_EXITS else _TIMED_IMAGES_PER_EXIT
    permutation = np.random.default_rng(0).permutation(len(exits))
    samples = {
        i for number in np.unique(exits) for i in permutation[exits[permutation] == number][:count]
    }
    return [int(index) for index in permutation if index in samples]
