"""The pixel formats of camera frames, BGR and YUV 4:2:0, and fast downscaling of both."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

import cv2
import numpy as np
from cv2.typing import MatLike

_Planes = tuple[MatLike, MatLike, MatLike]
"""Y, V and U, which is the order of OpenCV's YCrCb."""

_MAX_WIDTH_RATIO = 3.4
"""A bilinear step reads two columns, so this bounds the fraction that it skips."""
_MAX_OVERSAMPLING = 4


def scale_image(image: MatLike, width: int, height: int, rows_per_pixel: int = 2) -> MatLike:
    """Return an antialiased resize of `image`, in bilinear steps, which OpenCV vectorizes on ARM.

    At least `rows_per_pixel` rows are read for each output row, and up to 8 columns for each
    output column. Skipping whole rows saves memory traffic, which dominates the cost.
    """
    rows, sizes = _plan_steps(image.shape, width, height, rows_per_pixel)
    image = image[rows]
    for size in sizes:
        image = cv2.resize(image, size)
    return image


@lru_cache(maxsize=64)
def _plan_steps(
    shape: tuple[int, ...], width: int, height: int, rows_per_pixel: int
) -> tuple[slice, tuple[tuple[int, int], ...]]:
    """Return the rows to read, and the output size of each bilinear step."""
    row_step = max(1, shape[0] // (rows_per_pixel * height))
    widths = [width]
    while shape[1] > _MAX_WIDTH_RATIO * widths[0] and widths[0] < _MAX_OVERSAMPLING * width:
        widths.insert(0, 2 * widths[0])
    # An even first row, so that the reads for different sizes share cache lines.
    return slice(row_step // 4 * 2, None, row_step), tuple((columns, height) for columns in widths)


class YuvImage:
    """A read-only image in full-range BT.601. It has the `shape` of its BGR equivalent.

    `image[top:bottom, left:right]` is a zero-copy crop, and only its pixels are converted to BGR.
    """

    __slots__ = ("_bgr", "_frame", "_left", "_planes", "_top", "shape")
    ndim = 3

    def __init__(self, frame: _Planes, window: tuple[int, int, int, int] | None = None) -> None:
        """`window` is the top, bottom, left and right of a crop of the whole `frame`."""
        self._frame = self._planes = frame
        self._top = self._left = 0
        if window:
            self._top, bottom, self._left, right = window
            luma, v, u = frame
            chroma = np.s_[self._top // 2 : (bottom + 1) // 2, self._left // 2 : (right + 1) // 2]
            self._planes = luma[self._top : bottom, self._left : right], v[chroma], u[chroma]
        self.shape = (*self._planes[0].shape, 3)
        self._bgr: MatLike | None = None

    @staticmethod
    def from_i420(data: bytes, width: int, height: int) -> "YuvImage":
        """Wrap an unpadded I420 frame of even `width` and `height`, without copying it."""
        luma = np.ndarray((height, width), np.uint8, data)
        chroma = np.ndarray((2, height // 2, width // 2), np.uint8, data, width * height)
        return YuvImage((luma, chroma[1], chroma[0]))

    def __getitem__(self, slices: tuple[slice, slice]) -> "YuvImage":
        top, bottom, row_step = slices[0].indices(self.shape[0])
        left, right, column_step = slices[1].indices(self.shape[1])
        if row_step != 1 or column_step != 1:
            raise IndexError(f"A YuvImage takes slices with a step of 1, got {slices}.")
        window = self._top + top, self._top + bottom, self._left + left, self._left + right
        return YuvImage(self._frame, window)

    def copy(self) -> "YuvImage":
        """Return the same pixels, independent of the buffer that this image wraps."""
        top, left, (height, width, _) = self._top, self._left, self.shape
        return self.transform_frame(np.copy)[top : top + height, left : left + width]

    def transform_frame(self, transform: Callable[[MatLike], MatLike]) -> "YuvImage":
        """Return the whole frame with `transform`, such as a rotation, applied to each plane."""
        luma, v, u = map(transform, self._frame)
        return YuvImage((luma, v, u))

    def get_luma(self) -> MatLike:
        """Return the greyscale image, as a view."""
        return self._planes[0]

    def to_bgr(self) -> MatLike:
        """Return the BGR image at full size. The result is cached."""
        if self._bgr is None:
            height, width = self.shape[:2]
            # With a margin of one chroma sample, a crop is interpolated as the whole frame is.
            top, left = max(0, self._top // 2 - 1), max(0, self._left // 2 - 1)
            bottom, right = (self._top + height + 3) // 2, (self._left + width + 3) // 2
            row, column = self._top - 2 * top, self._left - 2 * left
            planes = [self.get_luma()]
            for plane in self._frame[1:]:
                enlarged = cv2.resize(plane[top:bottom, left:right], None, fx=2, fy=2)
                planes.append(enlarged[row : row + height, column : column + width])
            # OpenCV's own I420 conversion assumes limited range.
            self._bgr = cv2.cvtColor(cv2.merge(planes), cv2.COLOR_YCrCb2BGR)
        return self._bgr

    def merge_chroma(
        self, luma: MatLike, output: MatLike | None = None, rows_per_pixel: int = 2
    ) -> MatLike:
        """Return the BGR image at the size of `luma`, which is `get_luma()` resized.

        It is written to `output`, if provided. `rows_per_pixel` is as for `scale_image`.
        """
        height, width = luma.shape
        v = scale_image(self._planes[1], width, height, rows_per_pixel)
        u = scale_image(self._planes[2], width, height, rows_per_pixel)
        return cv2.cvtColor(cv2.merge((luma, v, u)), cv2.COLOR_YCrCb2BGR, output)


FrameImage: TypeAlias = MatLike | YuvImage
"""A frame in its source's pixel format: a BGR array, or YUV planes."""


def convert_to_bgr(image: FrameImage) -> MatLike:
    """Return `image` as a BGR array."""
    return image.to_bgr() if isinstance(image, YuvImage) else image


def scale_to_bgr(image: FrameImage, width: int, height: int) -> MatLike:
    """Return `image` resized to `width` by `height`, as a new BGR array."""
    if isinstance(image, YuvImage):
        return image.merge_chroma(scale_image(image.get_luma(), width, height))
    return scale_image(image, width, height)


def extract_luma(image: FrameImage, row_step: int) -> MatLike:
    """Return every `row_step`-th row of `image` in greyscale."""
    if isinstance(image, YuvImage):
        return image.get_luma()[::row_step]
    return cv2.cvtColor(image[::row_step], cv2.COLOR_BGR2GRAY)
