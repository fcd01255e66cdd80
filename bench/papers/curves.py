"""The area under a progressive system's curve of accuracy against cost."""

import numpy as np
from numpy.typing import ArrayLike


def compute_auc(cost: ArrayLike, accuracy: ArrayLike, min_cost: float, max_cost: float) -> float:
    """Return the mean accuracy between two costs: the AUC, with that span scaled to 1."""
    indices = np.lexsort((np.asarray(accuracy), np.asarray(cost)))
    costs, accuracies = (np.asarray(values, float)[indices] for values in (cost, accuracy))
    return round(
        float(np.interp(np.linspace(min_cost, max_cost, 500), costs, accuracies).mean()), 4
    )
