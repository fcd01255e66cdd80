"""The branched network: passes of a backbone, with exit heads at named layers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgeexit.cascade.closed_form import MahalanobisScore
from edgeexit.cascade.heads import ExitHead, create_pooling
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.policy.trace import Floats
from edgeexit.training.backbones import Backbone, build_backbone
from edgeexit.training.folding import fold_norms, remove_parametrizations
from edgeexit.training.recipe import Exit, Pass, Recipe


class Normalise(nn.Module):
    """From uint8 (batch, height, width, BGR or grey) to what a backbone was trained on."""

    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        mean, std = (torch.tensor(v).view(1, -1, 1, 1) for v in (backbone.mean, backbone.std))
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)
        self._is_folded = False

    @torch.no_grad()
    def fold_into(self, layers: nn.Module) -> None:
        """Fold the arithmetic into the first convolution, unless that changes its padding."""
        stem = next(module for module in layers.modules() if isinstance(module, nn.Conv2d))
        if stem.padding == (0, 0) and not self._is_folded:
            shifted = (stem.weight * self.shift).sum((1, 2, 3))
            stem.bias = nn.Parameter(shifted if stem.bias is None else shifted + stem.bias)
            stem.weight.mul_(self.scale)
            self._is_folded = True

    def forward(self, images: Tensor) -> Tensor:
        # Channels first, before the arithmetic: broadcasting over a last axis of 3 is slow.
        planes = images.permute(0, 3, 1, 2)
        if self._is_folded:
            return (images.reshape(planes.shape) if planes.shape[1] == 1 else planes).float()
        return planes.float() * self.scale + self.shift


class Branch(nn.Module):
    """Consecutive layers of the backbone, and the exit after them."""

    def __init__(
        self, layers: nn.Sequential, head: ExitHead, ood_score: MahalanobisScore | None
    ) -> None:
        super().__init__()
        self.layers, self.head, self.ood_score = layers, head, ood_score

    def compute_embedding(self, features: Tensor, histogram: Tensor) -> Tensor:
        """Return the input of `ood_score`. Pretrained features generalize best."""
        return features.mean((2, 3)) if self.ood_score and self.ood_score.unit_length else histogram


class ExitOutput(NamedTuple):
    features: Tensor
    histogram: Tensor
    logits: Tensor


class PassNetwork(nn.Module):
    """One backbone at one input size, with its exits. It is trained without other passes."""

    def __init__(
        self,
        recipe: Recipe,
        pass_recipe: Pass,
        class_count: int,
        start: "PassNetwork | None" = None,
    ) -> None:
        """Reuse the backbone of `start`, and the heads of the exits that both have."""
        super().__init__()
        if not pass_recipe.exits:
            raise EdgeExitError(
                f"The {pass_recipe.size} px pass has no exit. Give each pass an exit."
            )
        if (
            min(weights := [exit.weight for exit in pass_recipe.exits]) < 0
            or not 0 < sum(weights) < inf
        ):
            raise EdgeExitError(
                f"The exits' weights are {weights}. Give numbers of 0 or more, and not all 0."
            )
        self.recipe, self.backbone = pass_recipe, pass_recipe.backbone or recipe.backbone
        self.built_from = (
            self.backbone,
            pass_recipe.size,
            recipe.channels,
            recipe.pretrained,
            recipe.width,
        )
        if start and start.built_from != self.built_from:
            raise EdgeExitError(
                f"The {pass_recipe.size} px pass differs from that of the recipe's start. "
                "Give both the same backbone, size, channels, width and pretraining."
            )
        backbone = start.cpu().body if start else _prepare_backbone(*self.built_from)
        self.body: Backbone = backbone
        self.size, self.crop, self.credit = pass_recipe.size, 1.0, backbone.credit
        self.normalise = Normalise(backbone)
        self.branches: list[Branch] = []
        features = torch.zeros(1, recipe.channels, pass_recipe.size, pass_recipe.size)
        *_, last_layer = backbone.layers.values()
        cached_width = 0
        for exit, layers in _split_layers(backbone, pass_recipe.exits):
            for layer in layers:
                with torch.no_grad():
                    features = layer.eval()(features)
                is_early = features.shape[-1] * recipe.frozen_stride >= pass_recipe.size
                if start:
                    layer.requires_grad_(True)
                if recipe.frozen or (recipe.pretrained and is_early):
                    layer.requires_grad_(False)
                elif recipe.pretrained:
                    _freeze_wide_depthwise(layer)
            _, channels, _, side = features.shape
            pooling = create_pooling(exit.head, channels, side, exit.codewords, exit.regions)
            head = ExitHead(pooling, cached_width if exit.hierarchical else None, class_count)
            cached_width += pooling.width
            self.has_pretrained_output = recipe.pretrained and layers[-1] is last_layer
            width = channels if recipe.pretrained else pooling.width
            ood_score = MahalanobisScore(
                width, recipe.familiar_directions, unit_length=recipe.pretrained
            )
            # Without pretraining, deeper layers keep too little but the class to detect outliers.
            has_ood_score = recipe.familiar_directions and (recipe.pretrained or not self.branches)
            self.branches.append(Branch(layers, head, ood_score if has_ood_score else None))
        self._registered = nn.ModuleList(self.branches)
        self.untrained_exit_count = self._reuse_heads(start) if start else len(self.branches)
        """The number of exits up to the last one that has a new head."""

    def _reuse_heads(self, start: "PassNetwork") -> int:
        start_exits, exits = (
            [replace(exit, weight=1) for exit in network.recipe.exits] for network in (start, self)
        )
        untrained_count = 0
        for index, (exit, branch) in enumerate(zip(exits, self.branches, strict=True)):
            start_index = start_exits.index(exit) if exit in start_exits else None
            # A hierarchical head's weights are invalid if the exits before it differ.
            if start_index is None or (
                exit.hierarchical and start_exits[:start_index] not in ([], exits[:index])
            ):
                untrained_count = index + 1
                continue
            head = start.branches[start_index].head
            if missing := branch.head.classifier.in_features - head.classifier.in_features:
                remove_parametrizations(head)
                head.prepend_inputs(missing)
            branch.head = head
        return untrained_count

    def compute_features(self, images: Tensor, exit_count: int | None = None) -> list[Tensor]:
        """Return the feature map that each exit reads, or each of the first `exits`."""
        maps = [self.normalise(images)]
        for branch in self.branches[:exit_count]:
            maps.append(branch.layers(maps[-1]))
        return maps[1:]

    @torch.no_grad()
    def predict_logits(self, batches: Iterable[Tensor]) -> list[Floats]:
        """Return each exit's logits for all images of `batches`."""
        rows = [
            [output.logits.cpu() for output in self.compute_exits(self.compute_features(images))]
            for images in batches
        ]
        return [torch.cat(parts).numpy() for parts in zip(*rows, strict=True)]

    def compute_exits(
        self, maps: Sequence[Tensor], cached_histograms: Sequence[Tensor] = ()
    ) -> list[ExitOutput]:
        """Return the outputs of the first exits, from their feature `maps`."""
        histograms, outputs = list(cached_histograms), []
        for exit, branch, features in zip(self.recipe.exits, self.branches, maps, strict=False):
            is_detached = self.training and not exit.weight
            cached = [histogram.detach() if is_detached else histogram for histogram in histograms]
            histogram = branch.head.pooling(features.detach() if is_detached else features)
            outputs.append(
                ExitOutput(features, histogram, branch.head.compute_logits([*cached, histogram]))
            )
            histograms.append(histogram)
        return outputs


class BranchedNetwork(nn.Module):
    """Takes the image at each pass's size, and returns the named tensors for `export_network`."""

    def __init__(self, passes: Sequence[PassNetwork]) -> None:
        super().__init__()
        self.passes: list[PassNetwork] = []
        for network in passes:
            cached_width = sum(branch.head.pooling.width for branch in self.branches)
            for branch in network.branches:
                branch.head.prepend_inputs(cached_width)
            self.passes.append(network)
        self._registered = nn.ModuleList(self.passes)

    @property
    def branches(self) -> list[Branch]:
        return [branch for network in self.passes for branch in network.branches]

    def prepare_export(self) -> "BranchedNetwork":
        """Return the trained network on the CPU, with its normalization folded."""
        for network in self.passes:
            network.normalise.fold_into(network.branches[0].layers)
        return self.cpu()

    def forward(self, *images: Tensor) -> dict[str, Tensor]:
        outputs: list[ExitOutput] = []
        for network, image in zip(self.passes, images, strict=True):
            outputs += network.compute_exits(
                network.compute_features(image), [output.histogram for output in outputs]
            )
        tensors = {}
        for number, (branch, output) in enumerate(zip(self.branches, outputs, strict=True), 1):
            tensors[f"features_{number}"] = output.features
            tensors[f"histogram_{number}"] = output.histogram
            tensors[f"probabilities_{number}"] = output.logits.softmax(1)
            if branch.ood_score:
                embedding = branch.compute_embedding(output.features, output.histogram)
                tensors[f"unfamiliarity_{number}"] = branch.ood_score(embedding)
        return tensors


def _prepare_backbone(
    name: str, size: int, channels: int, pretrained: bool, width: float
) -> Backbone:
    backbone = build_backbone(name, size, channels, pretrained, width)
    if pretrained:
        # Batch statistics of one task would cost accuracy and out-of-distribution detection.
        body = nn.Sequential(*backbone.layers.values())
        fold_norms(body)
        backbone.layers = dict(zip(backbone.layers, body, strict=True))
    return backbone


def _split_layers(
    backbone: Backbone, exits: Sequence[Exit]
) -> Iterator[tuple[Exit, nn.Sequential]]:
    names, start = list(backbone.layers), 0
    for exit in exits:
        after = exit.after or names[-1]
        if after not in names:
            choices = suggest_names(after, names, len(names))
            raise EdgeExitError(f"The backbone has no layer '{after}'. {choices}")
        end = names.index(after) + 1
        if end <= start:
            raise EdgeExitError(f"The exit after '{after}' is out of order. List exits by depth.")
        yield exit, nn.Sequential(*(backbone.layers[name] for name in names[start:end]))
        start = end


def _freeze_wide_depthwise(layer: nn.Module) -> None:
    """Such layers have few weights, whose gradients would take half of a CPU's training time."""
    for module in layer.modules():
        if isinstance(module, nn.Conv2d) and module.groups > 1 and module.kernel_size[0] > 3:
            module.requires_grad_(False)
