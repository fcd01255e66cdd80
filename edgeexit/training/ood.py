"""Fitting a trained network's out-of-distribution scores."""

import numpy as np
import torch

from edgeexit.data.datasets import Examples, sample_balanced_indices
from edgeexit.training.augment import Augmentation
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.network import BranchedNetwork
from edgeexit.training.recipe import Recipe

_MIN_IMAGE_COUNT = 2_000


@torch.no_grad()
def fit_ood_scores(
    network: BranchedNetwork, training: Examples, recipe: Recipe, device: torch.device
) -> None:
    """Fit each exit's out-of-distribution score to the training images."""
    if not recipe.familiar_directions:
        return
    count = max(_MIN_IMAGE_COUNT, 4 * len(np.unique(training.targets)))
    indices = sample_balanced_indices(training.targets, count)
    # Night images are in distribution too, but the framing is not augmented.
    augmentation = Augmentation(
        mirror=recipe.augmentation.mirror,
        smallest_crop=1,
        degrees=0,
        light=recipe.augmentation.light,
        dusk=recipe.augmentation.dusk,
        infrared=recipe.augmentation.infrared,
    )
    indices = np.resize(indices, min(count, 4 * len(indices)))
    for pass_network in network.eval().passes:
        batcher = ImageBatcher(
            training, pass_network.size, recipe.channels, device, pass_network.crop
        )
        batches = [
            [
                branch.compute_embedding(features, branch.head.pooling(features))
                for branch, features in zip(
                    pass_network.branches, pass_network.compute_features(images), strict=True
                )
            ]
            for images in batcher.iterate_batches(
                indices, "Fitting the unknown check", augmentation, recipe.seed
            )
        ]
        for branch, embeddings in zip(
            pass_network.branches, zip(*batches, strict=True), strict=True
        ):
            if branch.ood_score:
                branch.ood_score.fit_embeddings(torch.cat(embeddings))
