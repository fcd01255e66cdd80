"""Augmentations that imitate a camera: framing, light, dusk and infrared."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgeexit.data.images import ImageArray
from edgeexit.runtime.preprocess import resize_into


@dataclass(frozen=True)
class Augmentation:
    mirror: bool = True
    """Turn it off where left and right mean different things."""
    smallest_crop: float = 0.5
    """As a fraction of the image's area."""
    degrees: float = 15.0
    shift: int = 0
    """The maximum translation, in whole pixels. Unlike a crop, it keeps a tiny image sharp."""
    light: float = 0.15
    """The maximum relative change of brightness."""
    dusk: float = 0.06
    """The fraction of images made dark, tinted and noisy."""
    infrared: float = 0.08
    """The fraction of images made grey."""


def augment_into(
    image: ImageArray, target: ImageArray, augmentation: Augmentation, rng: np.random.Generator
) -> None:
    """Write a random augmentation of `image` to `target`, of shape (size, size, channels)."""
    resize_into(_warp_randomly(image, augmentation, rng), target)
    _relight_randomly(target, augmentation, rng)


def augment_image(
    image: ImageArray, augmentation: Augmentation, rng: np.random.Generator
) -> ImageArray:
    """Return a random augmentation of `image`, at its resolution."""
    warped = _warp_randomly(image, augmentation, rng)
    _relight_randomly(warped.reshape(*warped.shape[:2], -1), augmentation, rng)
    return warped


def _relight_randomly(
    target: ImageArray, augmentation: Augmentation, rng: np.random.Generator
) -> None:
    channels = target.shape[2]
    # Each output channel is a mix of the input's, plus an offset.
    mix = np.eye(channels) * rng.uniform(1 - augmentation.light, 1 + augmentation.light)
    if channels == 3 and rng.random() < augmentation.infrared:
        # Vary the luma weights: an infrared camera's response differs from a grey filter's.
        mix = mix @ np.tile(rng.dirichlet((2, 8, 5)), (3, 1))
    is_dusk = rng.random() < augmentation.dusk
    if is_dusk:
        mix = mix * rng.uniform(0.25, 0.6) * rng.uniform(0.85, 1.15, (channels, 1))
    lit = cv2.transform(target, mix).reshape(target.shape)
    if is_dusk:
        noise = rng.uniform(1, 5) * rng.standard_normal(target.shape, np.float32)
        lit = (lit + noise).clip(0, 255)
    target[:] = lit


def _warp_randomly(
    image: ImageArray, augmentation: Augmentation, rng: np.random.Generator
) -> ImageArray:
    height, width = image.shape[:2]
    side, stretch = (
        math.sqrt(rng.uniform(augmentation.smallest_crop, 1)),
        math.exp(rng.uniform(-0.2, 0.2)),
    )
    if augmentation.smallest_crop == 1:
        stretch = 1
    crop_size = np.minimum([side * stretch, side / stretch], 1) * (width, height)
    angle = math.radians(rng.uniform(-augmentation.degrees, augmentation.degrees))
    flip = -1 if augmentation.mirror and rng.random() < 0.5 else 1
    cos, sin = math.cos(angle), math.sin(angle)
    rotation = np.array([[flip * cos, -sin], [flip * sin, cos]])
    size = np.maximum(crop_size.round(), 1)
    centre = (size - 1) / 2 + rng.random(2) * ((width, height) - size)
    if augmentation.shift:
        centre += rng.integers(-augmentation.shift, augmentation.shift + 1, 2)
    to_source = np.column_stack([rotation, centre - rotation @ ((size - 1) / 2)])
    warped = cv2.warpAffine(
        image,
        to_source,
        (int(size[0]), int(size[1])),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    )
    return np.asarray(warped, np.uint8)
