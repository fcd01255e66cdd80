"""Distilling the trained last pass into an earlier one, on the same augmented and mixed images.

A mode's loss is disagreement with the last pass, which labels alone do not reduce.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.cascade.closed_form import create_linear
from edgeexit.data.datasets import sample_balanced_indices
from edgeexit.estimators import fit_ridge
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.network import PassNetwork
from edgeexit.training.recipe import Recipe
from edgeexit.training.trainer import LossFunction, Trainer

_TEACHER_SIZE = 128
_TEMPERATURE = 2.0
_PROJECTION_IMAGE_COUNT, _RELATIVE_PENALTY = 1_000, 0.3
_MIXED_FRACTION = 0.5


def distill_pass(
    student: PassNetwork, teacher: PassNetwork, recipe: Recipe, trainer: Trainer, identity: str
) -> None:
    """Train `student` in place. `identity` determines the initial weights of both networks."""
    pass_recipe, teacher_size = student.recipe, min(teacher.size, _TEACHER_SIZE)
    sizes = sorted({student.size, *(framing.size for framing in pass_recipe.framings)})
    seed = (recipe.seed, student.size, 2)
    projection = _fit_projection(
        student.eval(), teacher.eval(), teacher_size, recipe.channels, trainer
    )

    def create_loss() -> LossFunction:
        get_batch = trainer.create_batch_source(recipe, teacher_size, seed)

        def compute_loss(step: int) -> Tensor:
            images = _mix_images(get_batch(step)[1])
            with torch.no_grad():
                expected = teacher.compute_exits(teacher.compute_features(images))[-1]
            images = _resize_batch(images, sizes[step % len(sizes)])
            outputs = student.compute_exits(student.compute_features(images))
            targets = (expected.logits / _TEMPERATURE).softmax(1)
            losses = [functional.cross_entropy(o.logits / _TEMPERATURE, targets) for o in outputs]
            similarity = functional.cosine_similarity(
                projection(outputs[-1].features.mean((2, 3))), expected.features.mean((2, 3))
            )
            feature_loss = recipe.feature_loss * (1 - similarity.mean())
            return _TEMPERATURE**2 * torch.stack(losses).mean() + feature_loss

        return compute_loss

    epochs, title = pass_recipe.distillation_epochs, f"{student.backbone} on {teacher.backbone}"
    identity = repr((identity, epochs, sizes))
    trainer.fit_weights(
        nn.ModuleList([student, projection]), recipe, epochs, title, identity, create_loss
    )


@torch.no_grad()
def _fit_projection(
    student: PassNetwork, teacher: PassNetwork, teacher_size: int, channels: int, trainer: Trainer
) -> nn.Module:
    examples = trainer.data.training
    indices = sample_balanced_indices(examples.targets, _PROJECTION_IMAGE_COUNT)
    batcher = ImageBatcher(examples, teacher_size, channels, trainer.device)
    rows = [
        [
            network.compute_features(batch)[-1].mean((2, 3)).cpu().numpy()
            for network, batch in (
                (student, _resize_batch(images, student.size)),
                (teacher, images),
            )
        ]
        for images in batcher.iterate_batches(indices, "Matching the last pass")
    ]
    features, targets = map(np.concatenate, zip(*rows, strict=True))
    penalty = _RELATIVE_PENALTY * len(features) * float(features.var(0).mean()) + 1e-6
    return create_linear(fit_ridge(features, targets, penalty)).to(trainer.device)


def _mix_images(images: Tensor) -> Tensor:
    """Blend some images with their neighbours (mixup), which samples the decision boundaries."""
    count = len(images)
    weights = (torch.rand(count) / 2 * (torch.rand(count) < _MIXED_FRACTION)).to(images.device)
    return torch.lerp(images.float(), images.roll(1, 0).float(), weights.view(-1, 1, 1, 1))


def _resize_batch(images: Tensor, size: int) -> Tensor:
    planes = images.float().permute(0, 3, 1, 2)
    resized: Tensor = functional.interpolate(planes, (size, size), mode="bilinear")
    return resized.permute(0, 2, 3, 1)
