"""Synthetic scenes for the motion tests."""

import cv2
import numpy as np


def create_background(size=(640, 480), seed=0):
    """Return an image of smooth colour gradients, with some sharp lines."""
    rng = np.random.default_rng(seed)
    image = cv2.resize(rng.integers(60, 190, (6, 8, 3), np.uint8), size)
    for _ in range(12):
        endpoints = (rng.random((2, 2)) * size).astype(int).tolist()
        cv2.line(image, *endpoints, rng.integers(20, 230, 3).tolist(), 9)
    return image


def add_subject(image, box, seed=1):
    """Return a copy of `image` with a 5x5 pattern of random colours in `box`."""
    image = image.copy()
    pattern = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    box.cut(image)[:] = cv2.resize(pattern, box[2:], interpolation=cv2.INTER_NEAREST)
    return image


def add_cloud_shadow(image, edge):
    """Return `image` a third darker left of `edge`, a fraction of the width, with a soft border."""
    x = np.linspace(0, 1, image.shape[1], dtype=np.float32)
    gain = 1 - 0.33 / (1 + np.exp((x - edge) * 10))
    return (image * gain[None, :, None]).astype(np.uint8)
