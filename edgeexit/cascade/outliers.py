"""Synthetic images of no class, on which to compare exits' out-of-distribution scores.

They follow the dead leaves model: opaque shapes of many sizes, which has the edge and scale
statistics of photographs.
"""

import cv2
import numpy as np

from edgeexit.data.images import ImageArray

_SIDE, _SHAPE_COUNT, _COLOUR_COUNT = 128, 80, 4


def generate_outliers(count: int) -> list[ImageArray]:
    rng = np.random.default_rng(0)
    return [_draw_outlier(rng) for _ in range(count)]


def _draw_outlier(rng: np.random.Generator) -> ImageArray:
    palette = rng.uniform(0, 255, (_COLOUR_COUNT, 3))
    greys = palette.mean(1, keepdims=True)
    palette = greys + (palette - greys) * rng.uniform(0.1, 1)
    image = np.full((_SIDE, _SIDE, 3), palette[0], np.uint8)
    radii = np.exp(rng.uniform(0.5, rng.uniform(2, 4.2), _SHAPE_COUNT))
    for radius in np.sort(radii)[::-1]:
        axes = 2 * radius * np.exp(rng.normal(0, 0.7, 2))
        box = (rng.uniform(0, _SIDE, 2).tolist(), axes.tolist(), rng.uniform(0, 180))
        colour = (rng.choice(palette) * rng.uniform(0.6, 1.3)).clip(0, 255)
        cv2.ellipse(image, box, colour.tolist(), cv2.FILLED, cv2.LINE_AA)
    return image
