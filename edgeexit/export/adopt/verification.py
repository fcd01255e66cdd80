"""Comparing a bundle with the unmodified network that it was made from.

The comparison shares nothing with the conversion that could hide its errors. The original runs in
its own engine, its pixels are scaled in NumPy, and whether it gives probabilities is decided from
its outputs on all the images, where the conversion reads that from the graph.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.archive import Bundle
from edgeexit.cascade.networks.classifier import ReferenceClassifier
from edgeexit.cascade.networks.outputs import is_distribution, to_probabilities
from edgeexit.data.datasets import Examples
from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, track_progress
from edgeexit.runtime.executor import SegmentExecutor

MAX_IMAGE_COUNT = 300

_FLOAT_TOLERANCE = 1e-3
_IMAGE_TOLERANCE, _IMAGE_NOISE_FACTOR = 0.03, 3
_MEAN_TOLERANCE, _MEAN_NOISE_FACTOR = 0.01, 1.5
_MAX_DITHER_COUNT = 16


def verify_bundle(classifier: ReferenceClassifier, bundle: Bundle, examples: Examples) -> None:
    """Raise unless the last exit of `bundle` gives the original's probabilities on `examples`."""
    sample, cache = (
        examples.sample_balanced(MAX_IMAGE_COUNT),
        SegmentExecutor(bundle).acquire_cache(),
    )
    bundle_rows, original_rows = [], []
    for image, _ in track_progress(sample, "Comparing with the original", len(sample)):
        cache.run_all_segments(image)
        bundle_rows.append(cache.probabilities[-1].copy())
        original_rows.append(classifier.compute_scores(classifier.resize_image(image)))
    are_probabilities = is_distribution(np.array(original_rows), not classifier.is_exact)
    expected = to_probabilities(np.array(original_rows), are_probabilities)
    actual = np.array(bundle_rows)
    agreement_count = int(
        np.sum(expected[np.arange(len(sample)), actual.argmax(1)] == expected.max(1))
    )

    def measure_noise(index: int, seed: int) -> float:
        pixels = _dither_pixels(classifier.resize_image(sample.images[index]), index, seed)
        dithered = to_probabilities(classifier.compute_scores(pixels), are_probabilities)
        return float(np.abs(dithered - expected[index]).max())

    differences = np.abs(actual - expected).max(axis=1)
    if classifier.is_exact:
        is_equal = differences.max() <= _FLOAT_TOLERANCE
    else:
        is_equal = _is_rounding_noise(differences, measure_noise)
    summary = (
        f"the same class on {agreement_count} of {len(sample)} images, and probabilities that "
        f"differ by {differences.mean():.2g} on average and {differences.max():.2g} at most"
    )
    if not is_equal:
        raise EdgeExitError(
            f"The converted network differs from the original, with {summary}, so no model was "
            "written. Export the original again: for inference, in float32 and with a batch of 1."
        )
    logger.info(f"The converted network matches the original: {summary}.")


def _is_rounding_noise(
    differences: NDArray[Any], measure_noise: Callable[[int, int], float]
) -> bool:
    """Return whether `differences` are no more than the original's own rounding noise.

    Two correct engines round a few activations differently, and later layers amplify that by a
    factor that depends on the network and the image. Dithering the pixels has the same effect, so
    `measure_noise(image_index, seed)` sets the tolerance, for each image and for the mean.
    """
    if not np.isfinite(differences).all():
        return False
    if differences.mean() > _MEAN_TOLERANCE:
        mean_noise = np.mean([measure_noise(index, index % 2) for index in range(len(differences))])
        if differences.mean() > _MEAN_TOLERANCE + _MEAN_NOISE_FACTOR * mean_noise:
            return False
    return all(
        any(
            difference <= _IMAGE_TOLERANCE + _IMAGE_NOISE_FACTOR * measure_noise(index, seed)
            for seed in range(_MAX_DITHER_COUNT)
        )
        for index, difference in enumerate(differences)
        if difference > _IMAGE_TOLERANCE
    )


def _dither_pixels(pixels: ImageArray, image_index: int, seed: int) -> ImageArray:
    """Move each value by 0 to 2 levels. All move one way, so that pooling does not cancel it."""
    steps = np.random.default_rng([image_index, seed]).integers(0, 3, pixels.shape)
    return np.asarray((pixels + (-1) ** seed * steps).clip(0, 255), np.uint8)
