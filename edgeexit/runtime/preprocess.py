"""Converting a caller's image or vector to a model's input. Training and the device share this."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeexit.data.images import ImageArray, convert_from_pillow, read_image
from edgeexit.data.pixels import YuvImage
from edgeexit.errors import EdgeExitError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageLike: TypeAlias = "NDArray[Any] | YuvImage | Image | Sequence[float] | str | os.PathLike[str]"
_MIN_CHROMA_ROWS = 96


def to_image(source: ImageLike, min_side: int) -> ImageArray | YuvImage:
    """Return `source` as a BGR or grey array, or as YUV. `min_side` is as for `read_image`."""
    if isinstance(source, YuvImage):
        if 0 in source.shape:
            raise EdgeExitError(f"The image is empty: its shape is {source.shape}. Check the crop.")
        return source
    if isinstance(source, np.ndarray):
        return _validate_array(source)
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source), min_side)
    pillow = sys.modules.get("PIL.Image")  # A caller with a PIL image has already imported it.
    if pillow and isinstance(source, pillow.Image):
        if not source.width * source.height:
            raise EdgeExitError(f"The image is empty: its size is {source.size}. Check the crop.")
        return convert_from_pillow(source)
    raise EdgeExitError(
        f"Cannot classify {type(source).__name__}. Give a path, a PIL image or a uint8 array."
        + (" OpenCV gives None when it cannot read an image." if source is None else "")
    )


def to_vector(source: object, length: int) -> NDArray[Any]:
    """Return `source` as a float32 vector of `length` finite values."""
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        vector = np.asarray(source, np.float32)
        if vector.shape == (length,) and np.isfinite(vector).all():
            return vector
    raise EdgeExitError(
        f"The model takes a vector of {length} finite numbers, and no images. "
        "Give them to its predict method in Python, as a list or an array."
    )


def copy_into(vector: NDArray[Any], target: NDArray[Any]) -> None:
    target[:] = to_vector(vector, len(target))


def resize_into(image: ImageArray | YuvImage, target: ImageArray, is_exact: bool = True) -> None:
    """Resize all of `image` into `target`, of shape (height, width, 1 or 3).

    With `is_exact`, an array gives the same bytes on x86 and ARM. One grey level of difference
    would change the rounding in every layer of an int8 network.
    """
    height, width, channels = target.shape
    if isinstance(image, YuvImage):
        # Luma is resized as a BGR image is: with fewer samples, predictions differ by more than
        # sensor noise makes them. They are insensitive to the sampling of chroma.
        luma: Any = image.get_luma()
        if channels == 3:
            rows_per_pixel = -(-_MIN_CHROMA_ROWS // height)
            image.merge_chroma(resize_image(luma, width, height), target, rows_per_pixel)
        else:
            resize_into(luma, target, is_exact=False)
    elif (image.ndim == 3) != (channels == 3):
        conversion = cv2.COLOR_GRAY2BGR if channels == 3 else cv2.COLOR_BGR2GRAY
        cv2.cvtColor(resize_image(image, width, height, is_exact=is_exact), conversion, target)
    elif image.shape[:2] == (height, width):
        target[...] = image if channels == 3 else image[..., None]
    else:
        resize_image(image, width, height, target, is_exact)


def resize_image(
    image: ImageArray,
    width: int,
    height: int,
    target: ImageArray | None = None,
    is_exact: bool = False,
) -> ImageArray:
    """Return all of `image` at `width` by `height`, in a time nearly independent of its size."""
    resized: Any
    linear, max_ratio = (cv2.INTER_LINEAR_EXACT, 2) if is_exact else (cv2.INTER_LINEAR, 1.5)
    if image.shape[0] > max_ratio * height or image.shape[1] > max_ratio * width:
        # Sixteen samples per pixel alias little, at a tenth of the cost of averaging them all.
        resized = cv2.resize(image, (2 * width, 2 * height), interpolation=linear)
        resized = cv2.resize(resized, (width, height), target, interpolation=cv2.INTER_AREA)
    else:
        resized = cv2.resize(image, (width, height), target, interpolation=linear)
    return resized  # type: ignore[no-any-return]


def _validate_array(array: NDArray[Any]) -> ImageArray:
    if array.dtype.type is not np.uint8:
        raise EdgeExitError(
            f"The image is an array of {array.dtype}. Give uint8 from 0 to 255, in BGR order, "
            "and not normalised: the model does that itself."
        )
    if not array.size:
        raise EdgeExitError(f"The image is empty: its shape is {array.shape}. Check the crop.")
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3):
        return array
    if array.ndim == 3 and array.shape[2] == 1:
        return array[..., 0]
    raise EdgeExitError(
        f"The image has shape {array.shape}. Give one image, as (height, width, 3) in BGR "
        "order or (height, width) in grey."
    )
