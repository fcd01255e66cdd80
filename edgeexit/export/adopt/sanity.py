"""Checking on labelled images that the original network gets the right preprocessing and labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from edgeexit.cascade.networks.classifier import ReferenceClassifier
from edgeexit.cascade.networks.preprocessing import PRESETS, Preprocessing
from edgeexit.data.datasets import Examples
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, track_progress

_IMAGE_COUNT, _HINT_IMAGE_COUNT = 100, 40
_MIN_RECALL_DIFFERENCE = 0.15
"""A difference in mean recall that is significant on 100 images."""
_MIN_IMAGES_PER_CLASS = 5


def check_accuracy(
    classifier: ReferenceClassifier, labelled: Examples, labels: Sequence[str]
) -> None:
    """Raise if the network scores near chance, and name the likely cause."""
    sample, chance_level = labelled.sample_balanced(_IMAGE_COUNT), 1 / len(labels)
    predictions = _predict_classes(classifier, sample, classifier.preprocessing)
    recall = _compute_mean_recall(predictions, sample.targets)
    summary = f"The network gets {recall:.0%} of the labelled images right"
    _check_label_order(predictions, sample.targets, labels, summary)
    if recall > chance_level + _MIN_RECALL_DIFFERENCE * (1 - chance_level):
        if classifier.channels == 3 and recall < 1 - _MIN_RECALL_DIFFERENCE:
            swapped = _swap_channel_order(classifier.preprocessing)
            swapped_recall = _compute_mean_recall(
                _predict_classes(classifier, sample, swapped), sample.targets
            )
            if swapped_recall > recall + _MIN_RECALL_DIFFERENCE:
                order = swapped.channel_order
                logger.info(
                    f"{summary}, and {swapped_recall:.0%} with --channel-order {order}. Check that."
                )
        return
    hint_sample, hint = sample.sample_balanced(_HINT_IMAGE_COUNT), ""
    alternatives = {
        f"--preprocess {name}": preprocessing
        for name, preprocessing in PRESETS.items()
        if not preprocessing.keep_aspect
    }
    if classifier.channels == 3:
        for option, preprocessing in [("", classifier.preprocessing), *alternatives.items()]:
            swapped = _swap_channel_order(preprocessing)
            alternatives[f"{option} --channel-order {swapped.channel_order}".strip()] = swapped
    recalls = {
        option: _compute_mean_recall(
            _predict_classes(classifier, hint_sample, preprocessing), hint_sample.targets
        )
        for option, preprocessing in alternatives.items()
        if classifier.accepts_preprocessing(preprocessing)
    }
    best = max(recalls, key=recalls.__getitem__)
    if recalls[best] > chance_level + 2 * _MIN_RECALL_DIFFERENCE:
        hint = f" With {best} it gets {recalls[best]:.0%}."
    raise EdgeExitError(
        f"{summary}, where chance gets {chance_level:.1%}. The likely causes are the scaling "
        "(--preprocess), the channel order (--channel-order) and the label order (--labels); "
        f"or the directories are not its classes (--unlabelled).{hint}"
    )


def _predict_classes(
    classifier: ReferenceClassifier, sample: Examples, preprocessing: Preprocessing
) -> NDArray[Any]:
    images = track_progress(sample, "Checking the network", len(sample))
    return np.array(
        [classifier.compute_probabilities(image, preprocessing).argmax() for image, _ in images]
    )


def _compute_mean_recall(predictions: NDArray[Any], targets: NDArray[Any]) -> float:
    """Average over classes, so that always predicting the most common one scores at chance."""
    return float(np.mean([np.mean(predictions[targets == c] == c) for c in np.unique(targets)]))


def _swap_channel_order(preprocessing: Preprocessing) -> Preprocessing:
    return replace(
        preprocessing, channel_order="bgr" if preprocessing.channel_order == "rgb" else "rgb"
    )


def _check_label_order(
    predictions: NDArray[Any], targets: NDArray[Any], labels: Sequence[str], summary: str
) -> None:
    classes, rows, counts = np.unique(targets, return_inverse=True, return_counts=True)
    if counts.min() < _MIN_IMAGES_PER_CLASS or len(classes) < 2:
        return
    confusion = np.zeros((len(classes), len(labels)))
    np.add.at(confusion, (rows, predictions), 1 / counts[rows])
    matched = linear_sum_assignment(confusion, maximize=True)[1]
    matched_recalls = confusion[np.arange(len(classes)), matched]
    moved = np.flatnonzero(matched != classes)
    if len(moved) > 1 and matched_recalls[moved].mean() > 0.7:
        pairs = ", ".join(f"'{labels[classes[i]]}' as '{labels[matched[i]]}'" for i in moved[:4])
        raise EdgeExitError(
            f"{summary}, as it often reads {pairs}. The likely cause is the label order: give "
            "--labels in the order of its outputs. If colour tells the classes apart, it may be "
            "the channel order (--channel-order), and otherwise the scaling (--preprocess)."
        )
