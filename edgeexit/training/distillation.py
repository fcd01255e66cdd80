"""The feature loss: pulling a pass's embedding towards that of a pretrained network at full size.

It preserves out-of-distribution detection, which fine-tuning would destroy, and distils a large
network into a small pass.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.cascade.closed_form import create_linear
from edgeexit.estimators import LinearMap
from edgeexit.training.backbones import build_backbone, move_to_device
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.folding import fold_norms, remove_parametrizations
from edgeexit.training.network import Normalise

TEACHER_SIZE = 224
_RELATIVE_PENALTY = 0.3


@torch.no_grad()
def compute_teacher_embeddings(
    name: str, batcher: ImageBatcher, count: int, device: torch.device
) -> Iterator[NDArray[Any]]:
    """Yield the pretrained backbone's embeddings of the first `count` images, in chunks."""
    backbone = build_backbone(name, TEACHER_SIZE, 3, pretrained=True)
    teacher = nn.Sequential(Normalise(backbone), *backbone.layers.values())
    fold_norms(teacher)
    remove_parametrizations(teacher)
    move_to_device(teacher, device).eval()
    for images in batcher.iterate_batches(np.arange(count), "Embedding the images"):
        yield teacher(images).mean((2, 3)).cpu().numpy()


class FeatureLoss(nn.Module):
    """The cosine distance to the teacher's `embeddings`, which may stay on disk."""

    def __init__(self, embeddings: NDArray[np.float16]) -> None:
        super().__init__()
        self._embeddings = embeddings
        self.projection: nn.Module = nn.Identity()

    def fit_projection(self, features: Tensor, indices: NDArray[Any]) -> None:
        """Start from a ridge regression: a random map's gradients would damage the backbone."""
        targets = self._load_targets(indices, torch.device("cpu"))
        penalty = (
            _RELATIVE_PENALTY * len(features) * float(features.var(0, correction=0).mean()) + 1e-6
        )
        # Solved in torch, like the steps that follow: they amplify another library's rounding.
        device, features = features.device, features.cpu()
        mean, target_mean = features.mean(0), targets.mean(0)
        left_vectors, values, right_vectors = torch.linalg.svd(features - mean, full_matrices=False)
        gains = values / (values.square() + penalty)
        weight = (right_vectors.T @ (gains[:, None] * (left_vectors.T @ (targets - target_mean)))).T
        fit = LinearMap(weight.numpy(), (target_mean - weight @ mean).numpy())
        self.projection = create_linear(fit).to(device)

    def forward(self, features: Tensor, indices: NDArray[Any]) -> Tensor:
        targets = self._load_targets(indices, features.device)
        return 1 - functional.cosine_similarity(self.projection(features), targets).mean()

    def _load_targets(self, indices: NDArray[Any], device: torch.device) -> Tensor:
        return torch.from_numpy(np.array(self._embeddings[indices], np.float32)).to(device)
