"""Reading a directory to train on. The images stay on disk, so memory does not grow."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeexit.cascade.image_cache import ImageCache
from edgeexit.cascade.split import complete_validation, create_thumbnail
from edgeexit.data.capture_info import read_source_keys
from edgeexit.data.datasets import (
    Examples,
    LazyImages,
    TrainingSet,
    find_splits,
    scan_classes,
    scan_training_split,
)
from edgeexit.data.images import (
    ImageArray,
    find_images,
    list_visible_entries,
    read_image,
)
from edgeexit.data.media import IMAGE_SUFFIXES
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, track_progress
from edgeexit.runtime.preprocess import resize_image

_MIN_IMAGES_PER_CLASS = 3
_READER_COUNT = 4
"""Each may hold a decoded 60-megapixel image."""
_CachedImage = tuple[Callable[[], ImageArray], ImageArray]
"""Its loader and its thumbnail."""


def load_training_set(root: Path, size: int, seed: int, scratch: Path | None) -> TrainingSet:
    """Read a directory per class, for a network whose largest input is `size` pixels a side."""
    directory, classes = scan_training_split(root)
    _log_skipped_entries(directory)
    splits = find_splits(root)
    labels = tuple(classes.files)
    files = classes.list_with_targets(labels)
    training_file_count = len(files)
    if "val" in splits:
        files += scan_classes(splits["val"]).list_with_targets(labels)

    loaders, thumbnails, indices = [], [], []
    for index, result in enumerate(_cache_images([path for path, _ in files], size, scratch)):
        if isinstance(result, EdgeExitError):
            logger.info(f"Skipped: {result}")
            continue
        loaders.append(result[0])
        thumbnails.append(result[1])
        indices.append(index)

    targets = np.array([files[index][1] for index in indices], int)
    held_out = np.array(indices, int) >= training_file_count
    _check_counts(labels, targets[~held_out])
    # A class that the val directory lacks could not be calibrated, so it is split like the rest.
    keys = read_source_keys([files[index][0] for index in indices])
    held_out = complete_validation(held_out, np.array(thumbnails), targets, seed, source_keys=keys)
    cached = LazyImages(lambda index: loaders[index]())
    # Validation reads the originals, exactly as a device would.
    originals = LazyImages(lambda index: read_image(files[indices[index]][0], 2 * size))
    training = Examples(cached, targets).take(np.flatnonzero(~held_out))
    validation = Examples(originals, targets).take(np.flatnonzero(held_out))
    credit = f"{len(training)} images, and {len(validation)} more for validation"
    keys = keys and tuple(keys[index] for index in np.argsort(held_out, kind="stable"))
    training_originals = Examples(originals, targets).take(np.flatnonzero(~held_out)).images
    return TrainingSet(
        labels, training, validation, classes.groups, credit, keys, training_originals
    )


def _log_skipped_entries(directory: Path) -> None:
    for entry in list_visible_entries(directory):
        if entry.is_dir() and not find_images(Path(entry.path)):
            logger.info(f"Skipped: {entry.path} holds no images in a format that edgeexit reads.")
    if loose := [
        e for e in list_visible_entries(directory) if Path(e).suffix.lower() in IMAGE_SUFFIXES
    ]:
        logger.info(f"Skipped: {len(loose)} in no class's directory, such as {loose[0].path}.")


def _check_counts(labels: Sequence[str], targets: NDArray[Any]) -> None:
    for label, count in zip(labels, np.bincount(targets, minlength=len(labels)), strict=True):
        if count < _MIN_IMAGES_PER_CLASS:
            raise EdgeExitError(
                f"The class '{label}' has only {count} readable images. Add more (it takes "
                f"{_MIN_IMAGES_PER_CLASS}, and 20 to work well), or remove its directory."
            )


def _cache_images(
    paths: list[Path], size: int, scratch: Path | None
) -> Iterator[_CachedImage | EdgeExitError]:
    """Decoding a phone photo in each epoch would be too slow."""
    cache = ImageCache(scratch)
    side = round(1.7 * size)  # The smallest, narrowest crop is then still sharp.

    def cache_image(path: Path) -> _CachedImage | EdgeExitError:
        try:
            image = resize_image(read_image(path, 2 * size), side, side)
        except EdgeExitError as error:
            return error
        return cache.store_image(image), create_thumbnail(image)

    with ThreadPoolExecutor(_READER_COUNT) as pool:
        chunks = (pool.map(cache_image, paths[i : i + 64]) for i in range(0, len(paths), 64))
        yield from track_progress(chain.from_iterable(chunks), "Reading images", len(paths))
