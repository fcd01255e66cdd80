"""Synthetic traces for the labels and timings of `tests.models`."""

from functools import cache
from typing import get_args

import numpy as np

from edgeexit.config.modes import StopRule
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.replay import Replay
from edgeexit.policy.trace import Trace
from tests.models import COLOURS, TIMINGS

STOP_RULE_NAMES = get_args(StopRule)
LABELS = tuple(COLOURS)


def create_replay(trace, goal):
    label_map = LabelMap(LABELS, {"cool": LABELS[:2]}, goal)
    return Replay(trace, TIMINGS, goal.stop_rule or "top", label_map)


@cache
def get_population(class_fractions=(1 / 3,) * 3, first_exit_misses_last_class=False):
    """Return a large trace of three exits that each add noisy evidence to the previous one."""
    rng, image_count = np.random.default_rng(0), 20_000
    targets = rng.choice(3, image_count, p=class_fractions).astype(np.int32)
    evidence = 1.3 * np.eye(3)[targets] + rng.normal(size=(3, image_count, 3))
    logits = 1.3 * evidence.cumsum(axis=0) + np.log(class_fractions) / 4
    if first_exit_misses_last_class:
        logits[0, :, 2] -= 4
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    ood_scores = rng.normal(size=image_count) + rng.normal(size=(3, image_count)) / 2
    return Trace(probabilities.astype("f4"), ood_scores.astype("f4"), targets)


def is_last_exit_correct(trace):
    return trace.probabilities[-1].argmax(axis=-1) == trace.targets
