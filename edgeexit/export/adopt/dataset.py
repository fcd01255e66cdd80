"""The images that exits learn from and are calibrated on, with or without labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeexit.cascade.image_cache import ImageCache
from edgeexit.cascade.split import complete_validation, create_thumbnail
from edgeexit.data.datasets import (
    ImageSequence,
    LazyImages,
    find_splits,
    read_labelled_images,
    sample_balanced_files,
    scan_classes,
)
from edgeexit.data.images import ImageArray
from edgeexit.data.inputs import (
    has_class_directories,
    read_unlabelled_images,
    suggest_unlabelled_option,
)
from edgeexit.errors import EdgeExitError
from edgeexit.policy.merging import MIN_IMAGES_PER_CLASS, has_dominant_class, subsample_classes
from edgeexit.progress import logger
from edgeexit.runtime.preprocess import resize_image

MAX_IMAGE_COUNT = 4_000
_VALIDATION_FRACTION = 0.45
"""A linear head learns from few images, and a promise of 0.5 points takes many."""
_MAX_RAW_BYTES = 50_000


@dataclass(frozen=True)
class ImageSet:
    images: ImageSequence
    thumbnails: ImageArray
    targets: NDArray[Any] | None
    held_out: NDArray[np.bool_]
    """Which images the user put in a `val` directory."""


@dataclass(frozen=True)
class Split:
    fitting: NDArray[np.intp]
    """Empty where the images do not show every class."""
    validation: NDArray[np.intp]


class _File(NamedTuple):
    path: Path
    target: int
    held_out: bool


def read_directory_labels(paths: Sequence[Path], classes: int) -> tuple[str, ...] | None:
    """Return the class directory names, as Keras and torchvision number them, if they fit."""
    if len(paths) > 1 or not paths[0].is_dir():
        return None
    try:
        names = scan_classes(find_splits(paths[0]).get("train", paths[0])).files
    except EdgeExitError:
        return None
    return tuple(sorted(names)) if len(names) == classes else None


def load_images(
    paths: Sequence[Path],
    labels: Sequence[str] | None,
    side: int,
    keep_aspect: bool = False,
    scratch_directory: Path | None = None,
) -> ImageSet:
    """Read a directory per class of `labels` or else, as with None, any images and videos.

    Each side is reduced to `side` pixels or, with `keep_aspect`, both until the shorter has that.
    """
    files = (
        _list_labelled_files(paths[0], labels)
        if labels and has_class_directories(paths, labels)
        else []
    )
    if files:
        indexed_images = read_labelled_images(
            [(file.path, index) for index, file in enumerate(files)], side
        )
    else:
        indexed_images = zip(read_unlabelled_images(paths, MAX_IMAGE_COUNT, side), count())
    cache = ImageCache(scratch_directory, _MAX_RAW_BYTES)
    entries = {
        index: (
            cache.store_image(_downscale_image(image, side, keep_aspect)),
            create_thumbnail(image),
        )
        for image, index in indexed_images
    }
    if not entries:
        raise EdgeExitError("None of the images could be read. Check the directory.")
    loaders, thumbnails = zip(*entries.values(), strict=True)
    return ImageSet(
        LazyImages(lambda index: loaders[index]()),
        np.array(thumbnails),
        np.array([files[index].target for index in entries]) if files else None,
        np.array([bool(files) and files[index].held_out for index in entries]),
    )


def split_images(image_set: ImageSet, targets: NDArray[Any], labels: Sequence[str]) -> Split:
    """Split the images into fitting and validation, after subsampling a dominant class."""
    counts = np.bincount(targets, minlength=len(labels))
    used = np.arange(len(targets))
    if has_dominant_class(counts, labels):
        used = subsample_classes(targets, counts.clip(max=max(int(np.sort(counts)[-2]), 1)))
    # A head that never saw some class would confidently predict one of the others.
    if len(rare_classes := np.flatnonzero(counts < MIN_IMAGES_PER_CLASS)):
        logger.info(
            f"There are under {MIN_IMAGES_PER_CLASS} images of '{labels[int(rare_classes[0])]}'"
            + (f" and of {len(rare_classes) - 1} more classes" if len(rare_classes) > 1 else "")
            + ", so only the network's built-in classifier can serve as an exit."
        )
        provided = used[image_set.held_out[used]]
        return Split(used[:0], provided if len(provided) else used)
    held_out = complete_validation(
        image_set.held_out[used], image_set.thumbnails[used], targets[used], 0, _VALIDATION_FRACTION
    )
    has_every_class = len(np.unique(targets[used[~held_out]])) == len(labels)
    return Split(used[~held_out & has_every_class], used[held_out])


def _list_labelled_files(root: Path, labels: Sequence[str]) -> list[_File]:
    splits = find_splits(root)
    directories = {name: directory for name, directory in splits.items() if name != "test"} or {
        "": root
    }
    files = []
    for name, directory in directories.items():
        with suggest_unlabelled_option():
            numbered = scan_classes(directory).list_with_targets(labels)
        held_out = name == "val" and len(directories) > 1
        files += [
            _File(*file, held_out)
            for file in sample_balanced_files(numbered, MAX_IMAGE_COUNT // len(directories))
        ]
    return files


def _downscale_image(image: ImageArray, side: int, keep_aspect: bool) -> ImageArray:
    height, width = (min(length, side) for length in image.shape[:2])
    if keep_aspect:
        scale = min(1, side / min(image.shape[:2]))
        height, width = (round(length * scale) for length in image.shape[:2])
    return resize_image(image, width, height)
