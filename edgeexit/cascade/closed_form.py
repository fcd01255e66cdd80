"""Torch modules that hold the fits of `edgeexit.estimators`, so that they can be exported."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.cascade.heads import SparseBagOfFeatures
from edgeexit.estimators import (
    KERNEL_SHARPNESS,
    NORM_EPSILON,
    KernelRidge,
    LinearMap,
    Mahalanobis,
    fit_mahalanobis,
)


class MahalanobisScore(nn.Module):
    """The out-of-distribution score of an embedding: its distance from the training data."""

    mean: Tensor
    directions: Tensor

    def __init__(self, width: int, max_directions: int, unit_length: bool) -> None:
        super().__init__()
        self.unit_length, self._max_directions = unit_length, max_directions
        # The buffers are fitted after training, so no checkpoint stores them.
        self.register_buffer("mean", torch.zeros(1, width), persistent=False)
        self.register_buffer("directions", torch.zeros(1, width), persistent=False)

    @classmethod
    def from_fit(cls, fit: Mahalanobis) -> "MahalanobisScore":
        """`fit` is of unit-length embeddings."""
        score = cls(fit.mean.shape[1], len(fit.directions), unit_length=True)
        score.mean, score.directions = (torch.from_numpy(array).float() for array in fit)
        return score

    def fit_embeddings(self, embeddings: Tensor) -> None:
        fit = fit_mahalanobis(self._scale_rows(embeddings).cpu().numpy(), self._max_directions)
        self.mean, self.directions = (torch.from_numpy(array).to(self.mean) for array in fit)

    def forward(self, embedding: Tensor) -> Tensor:
        offset = self._scale_rows(embedding) - self.mean
        projected = functional.linear(offset, self.directions)
        if len(offset) == 1:  # The exported case: two operators instead of five.
            return torch.addmm(functional.linear(offset, offset), projected, projected.T, alpha=-1)
        return (offset * offset).sum(1, keepdim=True) - (projected * projected).sum(1, keepdim=True)

    def _scale_rows(self, embeddings: Tensor) -> Tensor:
        return _normalize_rows(embeddings) if self.unit_length else embeddings


class KernelHead(nn.Module):
    anchors: Tensor

    def __init__(self, fit: KernelRidge) -> None:
        super().__init__()
        self.projection, self.output = create_linear(fit.projection), create_linear(fit.output)
        self.register_buffer("anchors", torch.from_numpy(fit.anchors).float())

    def forward(self, features: Tensor) -> Tensor:
        cosines = functional.linear(_normalize_rows(self.projection(features)), self.anchors)
        logits: Tensor = self.output((KERNEL_SHARPNESS * (cosines - 1)).exp())
        return logits


def create_linear(fit: LinearMap) -> nn.Linear:
    layer = nn.Linear(fit.weight.shape[1], fit.weight.shape[0])
    layer.weight.data, layer.bias.data = (torch.from_numpy(a).float().contiguous() for a in fit)
    return layer


def create_codebook(fit: LinearMap, regions: int) -> SparseBagOfFeatures:
    """Return a Spatial BoF whose memberships are the positive outputs of `fit`."""
    codeword_count, channels = fit.weight.shape
    pooling = SparseBagOfFeatures(channels, codeword_count, regions)
    convolution, linear = nn.Conv2d(channels, codeword_count, 1), create_linear(fit)
    convolution.weight.data, convolution.bias = linear.weight.data[..., None, None], linear.bias
    pooling.codebook, pooling.standardise = nn.Sequential(convolution), nn.Identity()
    return pooling.eval()


def _normalize_rows(features: Tensor) -> Tensor:
    return features / ((features * features).sum(1, keepdim=True) + NORM_EPSILON).sqrt()
