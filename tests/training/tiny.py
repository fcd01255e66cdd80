"""A data set and a recipe that train in a second or two."""

from dataclasses import replace

import cv2
import numpy as np

from edgeexit.training import Examples, Exit, Pass, TrainingSet, default_recipe
from edgeexit.training.network import BranchedNetwork, PassNetwork

SHAPES = ("disc", "bars", "ring")


def draw_shape(target, rng, size=40):
    image = np.full((size, size, 3), rng.integers(0, 70, 3), np.uint8)
    colour, (x, y) = rng.integers(170, 255, 3).tolist(), rng.integers(16, 24, 2).tolist()
    if target == 1:
        image[:, x % 8 :: 8] = image[:, x % 8 + 1 :: 8] = colour
    else:
        cv2.circle(image, (x, y), int(rng.integers(9, 14)), colour, 1 if target else -1)
    return image


def shapes(count, seed):
    rng, targets = np.random.default_rng(seed), np.arange(count) % 3
    return Examples([draw_shape(target, rng) for target in targets], targets)


def create_shapes_set():
    return TrainingSet(SHAPES, shapes(90, 0), shapes(60, 1))


def create_tiny_recipe(**changes):
    """Two passes of CNN-1, with three hierarchical BoF exits."""
    first = (Exit("pool1", codewords=8, regions=2), Exit("pool2", codewords=8))
    passes = (Pass(16, 1, first), Pass(24, 1, (Exit("pool2", codewords=12),)))
    settings = {"passes": passes, "fewest_steps": 60, "batch_size": 16, "familiar_directions": 8}
    return replace(default_recipe("cnn-1"), head_learning_rate=0.02, **settings | changes)


def untrained(recipe, classes):
    return BranchedNetwork(
        [PassNetwork(recipe, pass_recipe, classes) for pass_recipe in recipe.passes]
    )
