"""Downscaled images in a temporary file, so that each source is decoded once and memory is flat."""

import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from edgeexit.data.images import ImageArray, compress_image, decompress_image


class ImageCache:
    """Stores an image as JPEG if it has over `max_raw_bytes`, and otherwise exactly.

    It is thread-safe. The file has no name, and is freed with the last loader.
    """

    def __init__(self, directory: Path | None, max_raw_bytes: int = 0) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._max_raw_bytes, self._size, self._lock = max_raw_bytes, 0, threading.Lock()

    def store_image(self, image: ImageArray) -> Callable[[], ImageArray]:
        """Return a function that loads the stored `image`."""
        raw_shape = image.shape if image.nbytes <= self._max_raw_bytes else None
        content = image.tobytes() if raw_shape else compress_image(image)
        with self._lock:
            offset = self._file.seek(self._size)
            self._size += self._file.write(content)
        return partial(self._load_image, offset, len(content), raw_shape)

    def _load_image(self, offset: int, size: int, raw_shape: tuple[int, ...] | None) -> ImageArray:
        with self._lock:
            self._file.seek(offset)
            content = self._file.read(size)
        if raw_shape:
            return np.frombuffer(content, np.uint8).reshape(raw_shape).copy()
        return decompress_image(content)
