"""Sampling the images that a backbone's layers are probed on, and assigning their folds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgeexit.cascade.split import FOLD_COUNT, assign_folds, create_thumbnail
from edgeexit.data.datasets import (
    Examples,
    LazyImages,
    read_labelled_images,
    sample_balanced_indices,
    scan_held_out_split,
)
from edgeexit.data.images import read_image
from edgeexit.errors import EdgeExitError

DEFAULT_IMAGE_COUNT = 2_000
_MAX_IMAGE_COUNT = 4_000
_MIN_IMAGES_PER_CLASS = 10
_MAX_CLASS_COUNT = 200
_THUMBNAIL_DECODE_SIDE = 40


@dataclass(frozen=True)
class ProbeSample:
    paths: list[Path]
    targets: NDArray[np.int32]
    """Consecutive indices of the sampled classes."""
    folds: NDArray[np.intp]
    total_class_count: int
    """The number of classes in the directory, sampled or not."""

    def create_examples(self, min_side: int) -> Examples:
        """Return the sample as images that are decoded on access, to `min_side` px or more."""
        images = LazyImages(lambda index: read_image(self.paths[index], min_side))
        return Examples(images, self.targets)


def sample_images(directory: Path, max_images: int) -> ProbeSample:
    """Return up to `max_images` readable images, of as many classes as a probe can fit to them."""
    if not 2 * _MIN_IMAGES_PER_CLASS <= max_images <= _MAX_IMAGE_COUNT:
        raise EdgeExitError(
            f"For a backbone, give --pictures from {2 * _MIN_IMAGES_PER_CLASS} to "
            f"{_MAX_IMAGE_COUNT}, not {max_images}."
        )
    paths_by_label = scan_held_out_split(directory, ("train", "val")).files
    classes = [paths for paths in paths_by_label.values() if len(paths) >= FOLD_COUNT]
    max_class_count = min(_MAX_CLASS_COUNT, max_images // _MIN_IMAGES_PER_CLASS)
    class_indices = np.sort(np.random.default_rng(0).permutation(len(classes))[:max_class_count])
    paths = [path for index in class_indices for path in classes[index]]
    targets = np.repeat(class_indices, [len(classes[index]) for index in class_indices])
    indexed_paths = [(paths[i], i) for i in sample_balanced_indices(targets, max_images)]
    thumbnails = {
        index: create_thumbnail(image)
        for image, index in read_labelled_images(indexed_paths, _THUMBNAIL_DECODE_SIDE)
    }
    # Skipping unreadable files may have left a class with fewer images than folds.
    counts = np.bincount(targets[list(thumbnails)])
    indices = [index for index in thumbnails if counts[targets[index]] >= FOLD_COUNT]
    usable_classes, targets = np.unique(targets[indices], return_inverse=True)
    if len(usable_classes) < 2:
        raise EdgeExitError(
            f"A probe needs two classes with {FOLD_COUNT} readable images each, and {directory} "
            f"has {len(usable_classes)}. Add images: 50 per class work well."
        )
    folds = assign_folds(np.array([thumbnails[index] for index in indices]), targets)
    return ProbeSample(
        [paths[index] for index in indices], targets.astype(np.int32), folds, len(paths_by_label)
    )
