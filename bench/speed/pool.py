"""The best static models among the candidates of `train`'s search.

They are selected by their accuracy on the test images, which favours them over the cascade.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.costs import DEFAULT_TARGET
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.build import export_network
from edgeexit.cascade.screening import cross_fit_head
from edgeexit.data.datasets import Examples, TrainingSet
from edgeexit.training import Recipe
from edgeexit.training.fit import fit_passes
from edgeexit.training.frozen import compute_histograms, create_pool
from edgeexit.training.joining import Variant, validate_pass
from edgeexit.training.network import BranchedNetwork
from edgeexit.training.search import (
    MAX_FITTED_COUNT,
    SearchResult,
    build_frozen_bundle,
    create_samples,
)
from edgeexit.training.trainer import Trainer

_EXPORTED_COUNT = 2
"""Quantization may take the fastest one below the accuracy."""


class StaticModel(NamedTuple):
    name: str
    ms: float
    accuracy: float
    build: Callable[[], Bundle]


def select_static_models(models: list[StaticModel], min_accuracy: float) -> list[StaticModel]:
    """Return the fastest `models` that reach `min_accuracy`, or else the most accurate."""
    min_accuracy = min(min_accuracy, max(model.accuracy for model in models))
    accurate = [model for model in models if model.accuracy >= min_accuracy]
    return sorted(accurate, key=lambda model: model.ms)[:_EXPORTED_COUNT]


def list_frozen_models(data: TrainingSet, test: Examples, recipe: Recipe) -> Iterator[StaticModel]:
    recipe, pool = replace(recipe, familiar_directions=0), create_pool(data.merge_splits())
    examples, samples = create_samples(data, recipe, MAX_FITTED_COUNT, 1)
    tables = (compute_histograms(pool, images, "Running the pool") for images in (examples, test))
    for exit, histograms, test_histograms in zip(pool, *tables, strict=True):
        head, _ = cross_fit_head(histograms, samples)
        accuracy = float(np.mean(head(test_histograms).argmax(1) == test.targets))
        search = SearchResult([exit], True, recipe)
        build = partial(build_frozen_bundle, data, search, None, DEFAULT_TARGET)
        yield StaticModel(str(exit), exit.ms, accuracy, build)


def list_trained_models(
    data: TrainingSet, test: Examples, recipe: Recipe, checkpoints: Path
) -> Iterator[StaticModel]:
    trainer = Trainer(data, checkpoints)
    for network in fit_passes(replace(recipe, familiar_directions=0), trainer):
        for variant in validate_pass(network, test, recipe.channels, trainer.device):
            accuracy = float(np.mean(variant.logits[-1].argmax(1) == test.targets))
            build = partial(_build_variant, variant, data)
            yield StaticModel(str(variant), variant.times_ms[-1], accuracy, build)


def _build_variant(variant: Variant, data: TrainingSet) -> Bundle:
    network = BranchedNetwork([copy.deepcopy(variant.network)]).prepare_export()
    size, crop = variant.framing
    inputs = [Input("image", size, size, 3, crop=crop)]
    return export_network(network, inputs, data, {}, None, DEFAULT_TARGET)
