"""Pixel rectangles, and the rotation, flip and crop of a frame."""

from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import cv2
from cv2.typing import MatLike

from edgeexit.config.camera import WHOLE_FRAME, Area, CameraSettings
from edgeexit.data.pixels import FrameImage, YuvImage

_Image = TypeVar("_Image", bound=FrameImage)
_ROTATION_CODES = {
    90: cv2.ROTATE_90_CLOCKWISE,
    180: cv2.ROTATE_180,
    270: cv2.ROTATE_90_COUNTERCLOCKWISE,
}
_FLIP_CODES = {"horizontal": 1, "vertical": 0, "both": -1}


class Box(NamedTuple):
    """A rectangle in pixels."""

    left: int
    top: int
    width: int
    height: int

    @staticmethod
    def from_area(area: Area, image: FrameImage) -> "Box":
        """Return the box that `area` covers, clipped to `image` and at least 1x1."""
        return _convert_area(area, image.shape)

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    def overlaps(self, other: "Box") -> bool:
        overlaps_in_x = self.left < other.right and other.left < self.right
        return overlaps_in_x and self.top < other.bottom and other.top < self.bottom

    def cut(self, picture: _Image) -> _Image:
        """Return the crop of `picture` at this box, as a view."""
        left, top, width, height = self
        if not (left or top) and (height, width) == picture.shape[:2]:
            return picture
        return picture[top : top + height, left : left + width]  # type: ignore[return-value]


@lru_cache(maxsize=256)  # It is called with the same arguments several times per frame.
def _convert_area(area: Area, shape: tuple[int, ...]) -> Box:
    rows, columns = shape[:2]
    left = min(round(area[0] * columns), columns - 1)
    top = min(round(area[1] * rows), rows - 1)
    right = min(round((area[0] + area[2]) * columns), columns)
    bottom = min(round((area[1] + area[3]) * rows), rows)
    return Box(left, top, max(right - left, 1), max(bottom - top, 1))


def orient_image(image: FrameImage, settings: CameraSettings) -> FrameImage:
    """Rotate, then flip, then crop, so that a crop refers to the upright image."""
    if settings.rotate or settings.flip != "none":
        transform = partial(_rotate_and_flip, settings=settings)
        if isinstance(image, YuvImage):
            image = image.transform_frame(transform)
        else:
            image = transform(image)
    return image if settings.crop == WHOLE_FRAME else Box.from_area(settings.crop, image).cut(image)


def _rotate_and_flip(array: MatLike, settings: CameraSettings) -> MatLike:
    if settings.rotate:
        array = cv2.rotate(array, _ROTATION_CODES[settings.rotate])
    return array if settings.flip == "none" else cv2.flip(array, _FLIP_CODES[settings.flip])
