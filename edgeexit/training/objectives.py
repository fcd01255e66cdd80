"""An exit's training objective: its classes or their groups, and their weights in the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgeexit.config.modes import Goal
from edgeexit.data.datasets import TrainingSet
from edgeexit.errors import EdgeExitError
from edgeexit.policy.labels import LabelMap
from edgeexit.training.recipe import Exit

_SELECTED_WEIGHT = 2.0


class Objective(NamedTuple):
    class_weights: Tensor | None
    groups: Tensor | None
    """For a coarse exit, each class's index, which is shared within its largest group."""


def create_objective(exit: Exit, data: TrainingSet) -> Objective:
    weights = groups = None
    selected_mask = LabelMap(data.labels, data.groups, Goal(only=exit.wanted)).selected_mask
    if selected_mask is not None:
        weights = torch.where(torch.from_numpy(selected_mask), _SELECTED_WEIGHT, 1.0)
    if exit.coarse:
        narrowest_first = LabelMap(data.labels, data.groups, Goal(answer_groups=True)).group_members
        if not len(narrowest_first):
            raise EdgeExitError(
                "A coarse exit needs groups of classes, and these images have none. "
                "Nest class directories in one per group, such as bird/robin and bird/wren."
            )
        groups = torch.arange(len(data.labels))
        for group_index, members in enumerate(narrowest_first, len(data.labels)):
            groups[members > 0] = group_index
    return Objective(weights, groups)
