"""Loading a backbone, and recording its layers' activations and times in onnxruntime."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch import nn

from edgeexit.cascade.activations import Activations, create_probe_bundle, record_activations
from edgeexit.cascade.branches import BranchPoint, find_branch_points
from edgeexit.cascade.errors import wrap_errors
from edgeexit.cascade.networks.classifier import ReferenceClassifier, Size
from edgeexit.cascade.networks.hub import create_timm_model
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.networks.sources import get_timm_input, load_network
from edgeexit.cascade.stages import Stage, create_stage, format_size, list_smaller_sizes
from edgeexit.data.datasets import Examples
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import copy_model
from edgeexit.policy.trace import Floats
from edgeexit.runtime.executor import SegmentExecutor, create_noise_frame
from edgeexit.training.backbones import CNN_FILTERS, RESNET_BLOCKS, TIMM_NAMES, build_backbone
from edgeexit.training.recipe import default_recipe

TRAINABLE_BACKBONES = (*TIMM_NAMES, *CNN_FILTERS, *RESNET_BLOCKS)
_BRANCH_DEPTHS = tuple(tenth / 10 for tenth in range(1, 10))
_TIMING_ROUNDS = 30


@dataclass(frozen=True)
class LoadedBackbone:
    classifier: ReferenceClassifier
    layer_names: tuple[str, ...] = ()
    """The names of its branch points, then of its output. Empty for a model file."""


@dataclass(frozen=True)
class Layer:
    name: str
    activations: Activations
    """Averaged over all spatial positions."""

    @property
    def features(self) -> Floats:
        return self.activations.summaries.flatten(1).float().numpy()

    @property
    def stage(self) -> Stage:
        return self.activations.branch_point.stage


class _FeatureExtractor(NamedTuple):
    """A torch backbone without a classifier."""

    module: nn.Module
    size: Size
    preprocessing: Preprocessing
    layer_names: dict[str, str]
    """Display names by submodule name."""
    output_name: str


def is_backbone_name(name: str) -> bool:
    return name in TRAINABLE_BACKBONES or timm.is_model_pretrained(name)


def load_backbone(
    source: str | Path, size: Size | None, preprocessing: Preprocessing
) -> LoadedBackbone:
    """Load a model file with `preprocessing`, or a named backbone with its own.

    For a name, `size` defaults to that of `train`, or else to that of the pretrained weights.
    """
    if isinstance(source, Path):
        network = load_network(source, size, with_labels=False)
        return LoadedBackbone(ReferenceClassifier(network, preprocessing, size))
    build = _build_trainable_extractor if source in TRAINABLE_BACKBONES else _build_timm_extractor
    extractor = build(source, size)
    network = load_network(extractor.module, extractor.size, list(extractor.layer_names))
    classifier = ReferenceClassifier(network, extractor.preprocessing, extractor.size)
    return LoadedBackbone(classifier, (*extractor.layer_names.values(), extractor.output_name))


def record_layers(backbone: LoadedBackbone, examples: Examples) -> list[Layer]:
    """Return the last layer at each smaller input size, then every layer at the full size."""

    def find_points(size: Size) -> list[tuple[str, BranchPoint]]:
        stage = create_stage(backbone.classifier, size, str(size[0]), format_size(size))
        return _find_named_branch_points(backbone, stage)

    full_size_layers = _record_stage(find_points(backbone.classifier.size), examples)
    layers_by_stage = []
    for size in list_smaller_sizes(backbone.classifier.size):
        with suppress(EdgeExitError):  # Transformers and dense layers accept only one size.
            _, output = find_points(size)[-1]
            layers_by_stage.append(_record_stage([(output.stage.title, output)], examples))
    layers_by_stage.append(full_size_layers)
    stage_ms = _time_stages([layers[-1].stage for layers in layers_by_stage])
    # Scale to the unpartitioned time: each cut adds overhead that a model with few exits lacks.
    return [
        Layer(
            layer.name,
            replace(layer.activations, ms=ms * layer.activations.ms / layers[-1].activations.ms),
        )
        for layers, ms in zip(layers_by_stage, stage_ms, strict=True)
        for layer in layers
    ]


def _record_stage(points: Sequence[tuple[str, BranchPoint]], examples: Examples) -> list[Layer]:
    pooled_points = [replace(point, is_pooled=True, logits=None) for _, point in points]
    recorded = record_activations(pooled_points, examples.images, np.arange(len(examples)))
    return [
        Layer(name, activations) for (name, _), activations in zip(points, recorded, strict=True)
    ]


def _find_named_branch_points(
    backbone: LoadedBackbone, stage: Stage
) -> list[tuple[str, BranchPoint]]:
    *inner_points, output = find_branch_points(stage, _BRANCH_DEPTHS)
    output_name = "embedding"
    if backbone.layer_names:  # It has no classifier, so its output is its last layer.
        shape, output_name = (1, backbone.classifier.class_count), backbone.layer_names[-1]
        output = replace(output, tensor=stage.logits[-1], shape=shape)
    names = dict(zip(stage.layers, backbone.layer_names, strict=False))
    points = [(names.get(point.tensor, f"{point.depth:.0%} deep"), point) for point in inner_points]
    return [*points, (output_name, output)]


def _time_stages(stages: Sequence[Stage]) -> list[float]:
    """Return each stage's time in ms, from a camera-sized frame to its last output.

    Runs are interleaved and the minimum is used, so that transient load does not bias the result.
    """
    frame, runs = create_noise_frame(), []
    for stage in stages:
        bundle = create_probe_bundle(copy_model(stage.model), stage.input, stage.logits[-1:])
        runs.append(partial(SegmentExecutor(bundle).acquire_cache().run_all_segments, frame))
    rounds = [[1000 * timeit(run, number=1) for run in runs] for _ in range(_TIMING_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _build_trainable_extractor(name: str, size: Size | None) -> _FeatureExtractor:
    size = size or (default_recipe(name).passes[-1].size,) * 2
    torch.manual_seed(0)  # For the backbones that have no pretrained weights.
    backbone = build_backbone(name, min(size), 3, pretrained=True)
    names, layers = list(backbone.layers), list(backbone.layers.values())
    # A normalization or an activation belongs to the preceding weights, so branch only after it.
    layer_names = {
        str(index): names[index]
        for index, next_layer in enumerate(layers[1:])
        if _has_weights(next_layer)
    }
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    preprocessing = Preprocessing(channel_order="bgr", mean=backbone.mean, std=backbone.std)
    return _FeatureExtractor(module, size, preprocessing, layer_names, names[-1])


def _build_timm_extractor(name: str, size: Size | None) -> _FeatureExtractor:
    with wrap_errors(f"Cannot get the weights of {name}", "Check the connection."):
        module = create_timm_model(name, pretrained=True, num_classes=0, exportable=True)
    (default_size, preprocessing), submodules = get_timm_input(module), dict(module.named_modules())
    listed_names = [info["module"] for info in getattr(module, "feature_info", ())]
    layer_names = {layer: layer for layer in listed_names if layer and layer in submodules}
    return _FeatureExtractor(module, size or default_size, preprocessing, layer_names, "embedding")


def _has_weights(layer: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d | nn.Linear) for module in layer.modules())
