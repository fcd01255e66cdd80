"""Fitting one pass's weights: jointly with its backbone, or its heads alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.data.datasets import sample_balanced_indices
from edgeexit.training.backbones import move_to_device
from edgeexit.training.batches import BalancedSampler, ImageBatcher
from edgeexit.training.distillation import TEACHER_SIZE, FeatureLoss, compute_teacher_embeddings
from edgeexit.training.folding import remove_parametrizations
from edgeexit.training.imitation import distill_pass
from edgeexit.training.network import PassNetwork
from edgeexit.training.objectives import create_objective
from edgeexit.training.recipe import Recipe
from edgeexit.training.trainer import LossFunction, Trainer, hash_text

_PROJECTION_IMAGE_COUNT = 2_000
MIN_CACHED_AUGMENTATIONS = 800

FeatureSource = Callable[[int], tuple[NDArray[Any], Sequence[Tensor]]]
"""Returns a step's example indices, and the feature map that each trained exit reads."""


def fit_passes(recipe: Recipe, trainer: Trainer) -> list[PassNetwork]:
    """Return the recipe's passes. Each is trained alone, and then perhaps distilled."""
    recipes = [_isolate_pass(recipe, index) for index in range(len(recipe.passes))]
    networks = [_train_pass(isolated, trainer, recipe.familiar_directions) for isolated in recipes]
    remove_parametrizations(teacher := networks[-1])
    for isolated, network in zip(recipes[:-1], networks, strict=False):
        if network.recipe.distillation_epochs and not recipe.frozen:
            identity = _get_identity(isolated) + _get_identity(recipes[-1])
            distill_pass(network, teacher, recipe, trainer, identity)
        remove_parametrizations(network)
    return [network.eval() for network in networks]


def _isolate_pass(recipe: Recipe, index: int) -> Recipe:
    start = recipe.start and _isolate_pass(recipe.start, index)
    return replace(recipe, passes=(recipe.passes[index],), start=start)


def _get_identity(recipe: Recipe | None) -> str:
    """Return a text that determines the weights of a recipe's one pass."""
    if recipe is None:
        return ""
    (pass_recipe,) = recipe.passes
    pass_recipe = replace(
        pass_recipe, backbone=pass_recipe.backbone or recipe.backbone, optional=False
    )
    canonical = replace(recipe, passes=(pass_recipe,), familiar_directions=0, start=None)
    return _get_identity(recipe.start) + repr(canonical)


def _train_pass(recipe: Recipe, trainer: Trainer, ood_direction_count: int) -> PassNetwork:
    (pass_recipe,), device = recipe.passes, trainer.device
    start = _train_pass(recipe.start, trainer, 0) if recipe.start else None
    # A second training stage must not repeat the same batches.
    seed = (recipe.seed, pass_recipe.size, *([1] if start else []))
    torch.manual_seed(hash(seed))
    class_count = len(trainer.data.labels)
    network = PassNetwork(
        replace(recipe, familiar_directions=ood_direction_count), pass_recipe, class_count, start
    )
    objectives = [create_objective(exit, trainer.data) for exit in pass_recipe.exits]
    for branch, objective in zip(network.branches, objectives, strict=True):
        if objective.groups is not None:
            branch.head.tie_group_weights(objective.groups)
    move_to_device(network, device)
    feature_loss = _create_feature_loss(recipe, network, trainer)
    total_weight = sum(exit.weight for exit in pass_recipe.exits)

    def create_loss() -> LossFunction:
        get_features = (_create_cached_source if recipe.frozen else _create_live_source)(
            recipe, network, trainer, seed
        )

        def compute_loss(step: int) -> Tensor:
            indices, maps = get_features(step)
            targets, losses = trainer.get_targets(indices), []
            for exit, objective, output in zip(
                pass_recipe.exits, objectives, network.compute_exits(maps), strict=False
            ):
                weights = (
                    None if objective.class_weights is None else objective.class_weights.to(device)
                )
                loss = functional.cross_entropy(
                    output.logits, targets, weights, label_smoothing=recipe.label_smoothing
                )
                losses.append((exit.weight / total_weight or 1) * loss)
            if feature_loss is not None:
                losses.append(recipe.feature_loss * feature_loss(maps[-1].mean((2, 3)), indices))
            return torch.stack(losses).sum()

        return compute_loss

    if network.untrained_exit_count or not recipe.frozen:
        modules = nn.ModuleList([network, *filter(None, [feature_loss])])
        title = f"{network.backbone} at {pass_recipe.size} px{', next stage' if start else ''}"
        trainer.fit_weights(
            modules, recipe, pass_recipe.epochs, title, _get_identity(recipe), create_loss
        )
    return network


def _create_live_source(
    recipe: Recipe, network: PassNetwork, trainer: Trainer, seed: Sequence[int]
) -> FeatureSource:
    get_batch = trainer.create_batch_source(recipe, network.size, seed)

    def get_features(step: int) -> tuple[NDArray[Any], Sequence[Tensor]]:
        indices, images = get_batch(step)
        return indices, network.compute_features(images)

    return get_features


@torch.no_grad()
def _create_cached_source(
    recipe: Recipe, network: PassNetwork, trainer: Trainer, seed: Sequence[int]
) -> FeatureSource:
    examples, exit_count = trainer.data.training, network.untrained_exit_count
    batcher = ImageBatcher(examples, network.size, recipe.channels, trainer.device)

    def compute_channels_last(images: Tensor) -> list[Tensor]:
        return [
            features.permute(0, 2, 3, 1)
            for features in network.compute_features(images, exit_count)
        ]

    network.eval()
    shapes = [
        features.shape[1:]
        for features in compute_channels_last(batcher.create_batch(np.zeros(1, int)))
    ]
    widths = [shape.numel() for shape in shapes]
    capacity = max(1, int(recipe.cached_gb * 2**30) // (2 * sum(widths)))
    indices = sample_balanced_indices(examples.targets, capacity)
    view_count = max(recipe.cached_views * len(indices), MIN_CACHED_AUGMENTATIONS)
    indices = np.resize(indices, min(capacity, view_count))

    def generate_chunks() -> Iterator[NDArray[Any]]:
        title = f"Computing {network.size} px features"
        for images in batcher.iterate_batches(indices, title, recipe.augmentation, recipe.seed):
            yield (
                torch.cat([m.flatten(1) for m in compute_channels_last(images)], 1)
                .half()
                .cpu()
                .numpy()
            )

    # Recipes that differ only in their heads share the table.
    layers = [exit.after for exit in network.recipe.exits[:exit_count]]
    source = (network.built_from, layers, recipe.augmentation, recipe.seed, len(indices))
    name = f"features-{hash_text(_get_identity(recipe.start) + repr(source))}"
    table = trainer.checkpoints.cache_table(name, len(indices), generate_chunks())
    sampler = BalancedSampler(examples.targets[indices], recipe, seed)

    def get_features(step: int) -> tuple[NDArray[Any], Sequence[Tensor]]:
        rows = sampler.get_batch_indices(step)
        stored = torch.split(torch.from_numpy(table[rows]).to(trainer.device), widths, 1)
        maps = [part.float().view(-1, *s) for part, s in zip(stored, shapes, strict=True)]
        return indices[rows], [features.permute(0, 3, 1, 2) for features in maps]

    return get_features


def _create_feature_loss(
    recipe: Recipe, network: PassNetwork, trainer: Trainer
) -> FeatureLoss | None:
    if recipe.frozen or not (recipe.feature_loss and network.has_pretrained_output):
        return None
    examples, device = trainer.data.training, trainer.device
    batcher = ImageBatcher(examples, TEACHER_SIZE, 3, device)
    embeddings = compute_teacher_embeddings(recipe.backbone, batcher, len(examples), device)
    loss = FeatureLoss(trainer.checkpoints.cache_table(recipe.backbone, len(examples), embeddings))
    if network.backbone != recipe.backbone:
        indices = sample_balanced_indices(examples.targets, _PROJECTION_IMAGE_COUNT)
        batcher = ImageBatcher(examples, network.size, 3, device)
        with torch.no_grad():
            features = [
                network.compute_features(images)[-1].mean((2, 3))
                for images in batcher.iterate_batches(indices, "Matching the teacher")
            ]
        loss.fit_projection(torch.cat(features), indices)
    return loss
