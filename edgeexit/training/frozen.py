"""Exits on pretrained backbones whose weights stay frozen: the pool, and the exported cascade."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from edgeexit.bundle.costs import estimate_ms_from_macs
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.closed_form import MahalanobisScore, create_codebook, create_linear
from edgeexit.cascade.costs import estimate_input_ms
from edgeexit.cascade.heads import GridPooling, Pooling
from edgeexit.cascade.screening import FittedExit
from edgeexit.data.datasets import Examples
from edgeexit.data.images import ImageArray
from edgeexit.estimators import Array, fit_codebook
from edgeexit.progress import track_progress
from edgeexit.runtime.preprocess import resize_into
from edgeexit.training.backbones import build_backbone, move_to_device
from edgeexit.training.folding import fold_norms, remove_parametrizations
from edgeexit.training.network import Normalise
from edgeexit.training.recipe import Framing
from edgeexit.training.trainer import get_device

POOL = {
    "mobilenetv3-tiny": (Framing(48), Framing(64)),
    "mobilenetv3-small": (
        *(Framing(size) for size in (32, 48, 64, 96, 128)),
        *(Framing(size, 0.7) for size in (32, 64, 96)),
    ),
    "mobilenetv3": (Framing(96), Framing(160)),
}
"""The stages that the search screens, each with an exit after most of its blocks."""
_MAX_HISTOGRAM_WIDTH, _MAX_REGIONS = 640, 4
_MAX_MAP_SIDE = 8
"""A larger feature map would be pooled to the same grid as a smaller input's, at a higher cost."""
_CODEBOOK_IMAGE_COUNT, _BATCH_SIZE = 64, 32
_MIN_CODEWORDS, _MAX_BOF_STRIDE = 32, 8
_HEAD_MS_PER_VALUE = 1.2e-4
"""For each value of a histogram, in the classifier and the out-of-distribution score."""


class FrozenBackbone(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        backbone = build_backbone(name, 0, 3, pretrained=True)
        self.name, self.credit, self.layer_names = name, backbone.credit, list(backbone.layers)
        self.layers = nn.Sequential(*backbone.layers.values())
        self.normalise = Normalise(backbone)
        fold_norms(self.layers)
        remove_parametrizations(self.layers)
        move_to_device(self.eval().requires_grad_(False), get_device())


@dataclass(frozen=True, eq=False)
class FrozenStage:
    backbone: FrozenBackbone
    framing: Framing

    def create_input(self, name: str) -> Input:
        return Input(name, self.framing.size, self.framing.size, 3, crop=self.framing.crop)

    def compute_features(self, images: Sequence[ImageArray], depth: int) -> list[Tensor]:
        """Return the outputs of the first `depth` layers, preprocessing as a device does."""
        model_input = self.create_input("")
        batch = np.empty((len(images), *model_input.shape[1:]), np.uint8)
        for image, row in zip(images, batch, strict=True):
            resize_into(model_input.select_region(image), row)
        normalise = self.backbone.normalise
        maps = [normalise(torch.from_numpy(batch).to(normalise.scale.device))]
        for layer in list(self.backbone.layers)[:depth]:
            maps.append(layer(maps[-1]))
        return maps[1:]

    def __str__(self) -> str:
        return f"{self.backbone.name} at {self.framing}"


@dataclass(frozen=True, eq=False)
class FrozenExit:
    stage: FrozenStage
    depth: int
    """The number of layers before it."""
    pooling: Pooling
    ms: float
    head_ms: float
    """Both are as in `Candidate`."""

    @property
    def is_general(self) -> bool:
        size, crop = self.stage.framing
        return self.depth == len(self.stage.backbone.layers) and size >= 96 and crop == 1

    def __str__(self) -> str:
        head = "a grid" if isinstance(self.pooling, GridPooling) else "a Spatial BoF"
        return f"{self.stage}, {head} after {self.stage.backbone.layer_names[self.depth - 1]}"


@torch.no_grad()
def create_pool(examples: Examples) -> list[FrozenExit]:
    """Return every candidate exit. The codebooks are fitted to a sample of `examples`."""
    images, exits = [image for image, _ in examples.sample_balanced(_CODEBOOK_IMAGE_COUNT)], []
    for name, framings in POOL.items():
        backbone = FrozenBackbone(name)
        for framing in framings:
            exits += _create_exits(FrozenStage(backbone, framing), images)
    return exits


@torch.no_grad()
def compute_histograms(exits: Sequence[FrozenExit], examples: Examples, title: str) -> list[Array]:
    """Return each exit's histograms of `examples`, as float16. Each image is read once."""
    depths = {exit.stage: exit.depth for exit in sorted(exits, key=lambda exit: exit.depth)}
    tables = [np.empty((len(examples), exit.pooling.width), np.float16) for exit in exits]
    starts = range(0, len(examples), _BATCH_SIZE)
    for start in track_progress(starts, title, len(starts)):
        rows = slice(start, start + _BATCH_SIZE)
        images = [examples.images[row] for row in range(len(examples))[rows]]
        for stage, depth in depths.items():
            maps = stage.compute_features(images, depth)
            for exit, table in zip(exits, tables, strict=True):
                if exit.stage is stage:
                    table[rows] = exit.pooling(maps[exit.depth - 1]).cpu().numpy()
    return tables


class FrozenCascade(nn.Module):
    """Takes each stage's input, and returns the named tensors for `export_network`.

    An exit continues from the activations of its stage's previous exit, and its classifier reads
    the histograms of all earlier exits.
    """

    def __init__(
        self, exits: Sequence[FrozenExit], fits: Sequence[FittedExit], has_ood_score: bool
    ) -> None:
        super().__init__()
        self._exits, self._has_ood_score = exits, has_ood_score
        self.stages = list(dict.fromkeys(exit.stage for exit in exits))
        self.backbones = nn.ModuleList(dict.fromkeys(stage.backbone for stage in self.stages))
        self.poolings = nn.ModuleList(exit.pooling for exit in exits)
        self.classifiers = nn.ModuleList(create_linear(fit.classifier) for fit in fits)
        self.ood_scores = nn.ModuleList(MahalanobisScore.from_fit(fit.ood_model) for fit in fits)

    def forward(self, *images: Tensor) -> dict[str, Tensor]:
        maps_by_stage = [
            [stage.backbone.normalise(image)]
            for stage, image in zip(self.stages, images, strict=True)
        ]
        tensors, histograms = {}, []
        for index, exit in enumerate(self._exits):
            maps = maps_by_stage[self.stages.index(exit.stage)]
            for layer in list(exit.stage.backbone.layers)[len(maps) - 1 : exit.depth]:
                maps.append(layer(maps[-1]))
            features = maps[exit.depth]
            histograms.append(exit.pooling(features))
            logits = self.classifiers[index](torch.cat(histograms, 1))
            tensors[f"features_{index + 1}"] = features
            tensors[f"histogram_{index + 1}"] = histograms[-1]
            tensors[f"probabilities_{index + 1}"] = logits.softmax(1)
            if self._has_ood_score:
                tensors[f"unfamiliarity_{index + 1}"] = self.ood_scores[index](histograms[-1])
        return tensors


def _create_exits(stage: FrozenStage, images: Sequence[ImageArray]) -> list[FrozenExit]:
    backbone, exits = stage.backbone, []
    maps = stage.compute_features(images, len(backbone.layers))
    input_ms = estimate_input_ms([stage.create_input("")]) - estimate_input_ms([])
    macs = 0.0
    for index, (name, features) in enumerate(zip(backbone.layer_names, maps, strict=True)):
        if index:
            with FlopCounterMode(display=False) as counter:
                backbone.layers[index](maps[index - 1][:1])
            macs += counter.get_total_flops() / 2
        else:  # The stem has 3x3 kernels over 3 channels.
            macs += 27 * features[0].numel()
        _, channels, side, _ = features.shape
        if not name.startswith("blocks") or side > _MAX_MAP_SIDE:
            continue
        regions = max(1, min(side, _MAX_REGIONS, math.isqrt(_MAX_HISTOGRAM_WIDTH // channels)))
        poolings: list[tuple[Pooling, int]] = [(GridPooling(channels, regions), 0)]
        if stage.framing.size <= side * _MAX_BOF_STRIDE:
            vectors = features.permute(0, 2, 3, 1).reshape(-1, channels).cpu().numpy()
            codebook = fit_codebook(vectors, max(_MIN_CODEWORDS, channels))
            bag = create_codebook(codebook, regions).to(features.device)
            poolings.append((bag, codebook.weight.size * side**2))
        for pooling, pooling_macs in poolings:
            ms = input_ms + estimate_ms_from_macs(macs + pooling_macs, "litert", "int8")
            head_ms = estimate_input_ms([]) + _HEAD_MS_PER_VALUE * pooling.width
            exits.append(FrozenExit(stage, index + 1, pooling, ms, head_ms))
    return exits
