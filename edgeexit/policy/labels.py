"""A model's labels and groups, and the classes that a goal selects."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edgeexit.config.modes import Goal
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key, normalize_name


class LabelMap:
    """Resolves the names in `goal` against a model's `labels` and its `groups` of labels."""

    def __init__(
        self, labels: tuple[str, ...], groups: Mapping[str, Sequence[str]], goal: Goal
    ) -> None:
        self.labels = labels
        self._display_names = {get_name_key(label): label for label in labels}
        self._class_indices = {get_name_key(label): [index] for index, label in enumerate(labels)}
        group_masks = {}
        for name, members in (*groups.items(), *goal.groups.items()):
            if not members:
                raise EdgeExitError(f"The group '{name}' is empty. List its labels, or remove it.")
            key, mask = get_name_key(name), self._create_mask(members)
            # A label of the same name joins the group, or it could no longer be selected.
            shadowed = self._class_indices.get(key, ())
            mask[[index for index in shadowed if get_name_key(labels[index]) == key]] = True
            self._display_names[key], group_masks[key] = normalize_name(name), mask
            self._class_indices[key] = np.flatnonzero(mask).tolist()

        self.selected_mask = self._create_mask(goal.only) if goal.only else None
        """The classes that `goal.only` selects; None for all."""
        # A group of all classes is uninformative, and a partly selected one decides no outcome.
        output_masks = {
            self._display_names[key]: mask
            for key, mask in group_masks.items()
            if goal.answer_groups
            and not mask.all()
            and (self.selected_mask is None or self.selected_mask[mask].all())
        }
        self.group_names = tuple(sorted(output_masks, key=lambda name: output_masks[name].sum()))
        """The groups that an exit may predict, smallest first."""
        self.group_members = np.array([output_masks[name] for name in self.group_names], np.float32)
        """Shape (groups, classes): 1 where the class is in the group."""

    def _create_mask(self, names: Iterable[str]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self.labels), bool)
        for name in names:
            if get_name_key(name) not in self._class_indices:
                raise EdgeExitError(
                    f"The model has no label or group '{name}'. "
                    f"{suggest_names(name, self._display_names.values())}"
                )
            mask[self._class_indices[get_name_key(name)]] = True
        return mask


ALL_CLASSES = LabelMap((), {}, Goal())
"""Selects every class of any model, and has no groups. A replay needs no names for that."""
