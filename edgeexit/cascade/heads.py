"""Exit heads: a pooling that turns a feature map into a histogram, and a linear classifier."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from edgeexit.errors import EdgeExitError, suggest_names


class Pooling(nn.Module):
    """Maps (batch, channels, rows, columns) to (batch, `width`)."""

    width: int
    min_side = 1
    """The smallest feature map that it accepts."""


class AveragePooling(Pooling):
    """Global average pooling, the baseline."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.width = channels

    def forward(self, features: Tensor) -> Tensor:
        return features.mean((2, 3))


class GridPooling(Pooling):
    """The mean of each channel in each of `regions` x `regions` areas."""

    def __init__(self, channels: int, regions: int) -> None:
        super().__init__()
        self.width, self.min_side, self._regions = channels * regions**2, regions, regions

    def forward(self, features: Tensor) -> Tensor:
        return _pool_grid(features, self._regions).flatten(1)


class BagOfFeatures(Pooling):
    """The mean membership of each learned codeword, in each of `regions` x `regions` areas."""

    def __init__(self, channels: int, codewords: int, regions: int, patch_side: int = 1) -> None:
        super().__init__()
        self.width, self._regions = codewords * regions**2, regions
        self.min_side = regions + patch_side - 1
        # (tanh(x) + 1) / 2 is sigmoid(2x). The batch norm learns the kernel's scale and offset, and
        # folds into the convolution on export.
        self.codebook = nn.Sequential(
            nn.Conv2d(channels, codewords, patch_side, bias=False), nn.BatchNorm2d(codewords)
        )
        self.standardise: nn.Module = nn.BatchNorm1d(self.width)

    def compute_membership(self, features: Tensor) -> Tensor:
        """Return each position's membership of each codeword. The values have a mean of 1."""
        similarity = torch.sigmoid(self.codebook(features))
        return similarity / (similarity.mean(1, keepdim=True) + 1e-6)

    def compute_histogram(self, features: Tensor) -> Tensor:
        """Return (batch, codewords, regions, regions)."""
        return _pool_grid(self.compute_membership(features), self._regions)

    def forward(self, features: Tensor) -> Tensor:
        standardised: Tensor = self.standardise(self.compute_histogram(features).flatten(1))
        return standardised


class SparseBagOfFeatures(BagOfFeatures):
    """Uses a ReLU, since a sigmoid starts nearly linear and takes many epochs to sharpen."""

    def compute_membership(self, features: Tensor) -> Tensor:
        return torch.relu(self.codebook(features))


POOLINGS: dict[str, Callable[[int, int, int], Pooling]] = {
    "bof": BagOfFeatures,
    "sparse": SparseBagOfFeatures,
    "sparse-patches": partial(SparseBagOfFeatures, patch_side=3),
    "grid": lambda channels, _codewords, regions: GridPooling(channels, regions),
    "gap": lambda channels, _codewords, _regions: AveragePooling(channels),
}
"""By the `head` of a recipe's exit, a constructor that takes (channels, codewords, regions)."""


def create_pooling(name: str, channels: int, side: int, codewords: int, regions: int) -> Pooling:
    """Return the pooling `name` for a feature map of `channels` x `side` x `side`."""
    if name not in POOLINGS:
        choices = suggest_names(name, POOLINGS, len(POOLINGS))
        raise EdgeExitError(f"There is no exit head '{name}'. {choices}")
    if regions < 1 or side < (pooling := POOLINGS[name](channels, codewords, regions)).min_side:
        raise EdgeExitError(
            f"A {side}x{side} feature map has no {regions}x{regions} regions for the head "
            f"'{name}'. Use fewer, an earlier layer or a larger image."
        )
    return pooling


def _pool_grid(features: Tensor, regions: int) -> Tensor:
    if regions == 1:
        return features.mean((2, 3), keepdim=True)
    # Equal windows, which overlap where the side does not divide, are one ONNX operator.
    strides = [side // regions for side in features.shape[2:]]
    windows = [side // regions + side % regions for side in features.shape[2:]]
    return features if windows == [1, 1] else functional.avg_pool2d(features, windows, strides)


class _GroupTiedWeights(nn.Module):
    """Gives a group's classes equal weights, and so equal fractions of its probability."""

    mean: Tensor

    def __init__(self, groups: Tensor) -> None:
        super().__init__()
        same_group = (groups[:, None] == groups).float()
        self.register_buffer("mean", same_group / same_group.sum(1, keepdim=True), persistent=False)

    def forward(self, weights: Tensor) -> Tensor:
        tied = self.mean @ weights
        return tied + self.mean.diagonal().log() if weights.ndim == 1 else tied


class ExitHead(nn.Module):
    """Classifies its histogram. Unless `cached_width` is None, it also reads earlier exits'."""

    def __init__(self, pooling: Pooling, cached_width: int | None, class_count: int) -> None:
        super().__init__()
        self.pooling = pooling
        self.is_hierarchical = cached_width is not None
        self.classifier = nn.Linear((cached_width or 0) + pooling.width, class_count)

    def tie_group_weights(self, groups: Tensor) -> None:
        """Distinguish only classes that have different indices in `groups`."""
        if not parametrize.is_parametrized(self.classifier):
            for name in ("weight", "bias"):
                parametrize.register_parametrization(
                    self.classifier, name, _GroupTiedWeights(groups)
                )

    def prepend_inputs(self, width: int) -> None:
        """If hierarchical, read `width` more values of earlier exits, with weights of zero."""
        if self.is_hierarchical:
            self.classifier.in_features += width
            self.classifier.weight = nn.Parameter(
                functional.pad(self.classifier.weight.detach(), (width, 0))
            )

    def compute_logits(self, histograms: Sequence[Tensor]) -> Tensor:
        """Return logits from the `histograms` of all exits up to this one."""
        features = torch.cat(list(histograms), 1) if self.is_hierarchical else histograms[-1]
        logits: Tensor = self.classifier(features)
        return logits
