"""From labelled images to a calibrated bundle."""

import os
from pathlib import Path

from edgeexit.bundle.archive import Bundle, check_output_path, write_bundle_with_backup
from edgeexit.bundle.costs import DEFAULT_TARGET, normalize_target
from edgeexit.bundle.manifest import Input, Precision
from edgeexit.cascade.build import CalibrationSample, export_network
from edgeexit.data.datasets import TrainingSet, open_as_directory
from edgeexit.errors import EdgeExitError
from edgeexit.training.checkpoint import checkpoints_in
from edgeexit.training.copies import append_copies
from edgeexit.training.dataset import load_training_set
from edgeexit.training.fit import fit_passes
from edgeexit.training.joining import join_passes
from edgeexit.training.network import BranchedNetwork, PassNetwork
from edgeexit.training.objectives import create_objective
from edgeexit.training.ood import fit_ood_scores
from edgeexit.training.recipe import Recipe, default_recipe
from edgeexit.training.search import MAX_CLASS_COUNT, build_frozen_bundle, search_frozen_stages
from edgeexit.training.trainer import Trainer

_MIN_VALIDATION_COUNT = 400
"""With fewer images, `balanced` could not lose even one."""


def train(
    data: TrainingSet | str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: Recipe | None = None,
    precision: Precision | None = None,
    checkpoints: Path | None = None,
    target: str = DEFAULT_TARGET,
) -> Bundle:
    """Train on `data`, a directory per class, its zip or a `TrainingSet`, and write the bundle.

    Without a `precision`, each segment is int8 unless that harms it. After an interruption, the
    same call resumes from the checkpoints in `OUTPUT.resume`. A directory given as `checkpoints`
    replaces it and is kept, so that a later call trains only the passes that differ.
    Precisions and thresholds follow the segments' estimated times on the board `target`.
    """
    recipe, output = recipe or default_recipe(), check_output_path(Path(output))
    target = normalize_target(target)
    if not isinstance(data, TrainingSet):
        max_size = max((stage.size for stage in recipe.passes), default=1)
        with open_as_directory(Path(data), output.parent) as directory:
            data = load_training_set(directory, max_size, recipe.seed, output.parent)
            return train(data, output, recipe, precision, checkpoints, target)
    with checkpoints_in(checkpoints, output) as directory:
        search = search_frozen_stages(data, recipe) if _is_searchable(recipe, data) else None
        if search and search.is_sufficient:
            bundle = build_frozen_bundle(data, search, precision, target)
        else:
            recipe = search.recipe if search else recipe
            bundle = _build_trained_bundle(data, recipe, directory, precision, target)
        write_bundle_with_backup(bundle, output)
    return bundle


def _is_searchable(recipe: Recipe, data: TrainingSet) -> bool:
    is_replaceable = bool(recipe.passes) and all(stage.replaceable for stage in recipe.passes)
    is_supported = (
        recipe.pretrained and recipe.channels == 3 and len(data.labels) <= MAX_CLASS_COUNT
    )
    return is_replaceable and is_supported


def _build_trained_bundle(
    data: TrainingSet, recipe: Recipe, directory: Path, precision: Precision | None, target: str
) -> Bundle:
    network = fit_network(data, recipe, directory)
    inputs = [
        Input(f"image_{number}", stage.size, stage.size, recipe.channels, crop=stage.crop)
        for number, stage in enumerate(network.passes, 1)
    ]
    source = {
        "backbone": "; ".join(dict.fromkeys(stage.credit for stage in network.passes)),
        "training": f"{_describe_stages(recipe)}, seed {recipe.seed}",
        "data": data.credit,
    }
    sample = None
    if recipe.passes[-1].replaceable and len(data.validation) < _MIN_VALIDATION_COUNT:
        examples, _ = append_copies(data.validation, recipe.augmentation, (recipe.seed,), False)
        sample = CalibrationSample(examples, 1 - len(data.validation) / len(examples))
        source["data"] += f" with {len(examples) - len(data.validation)} augmented copies"
    return export_network(network.prepare_export(), inputs, data, source, precision, target, sample)


def _describe_stages(recipe: Recipe) -> str:
    stage = "exit heads only" if recipe.frozen else "joint"
    return f"{_describe_stages(recipe.start)}, then {stage}" if recipe.start else stage


def fit_network(data: TrainingSet, recipe: Recipe, checkpoint_directory: Path) -> BranchedNetwork:
    """Return the trained network, with checkpoints in `checkpoint_directory`."""
    if not recipe.passes:
        raise EdgeExitError("The recipe has no pass. Give it at least one.")
    if recipe.start and len(recipe.start.passes) != len(recipe.passes):
        raise EdgeExitError("The recipe's start has other passes. Give both the same ones.")
    # Validate every pass before any is trained.
    for pass_recipe in recipe.passes:
        PassNetwork(recipe, pass_recipe, len(data.labels))
        for exit in pass_recipe.exits:
            create_objective(exit, data)
    trainer = Trainer(data, checkpoint_directory)
    passes = fit_passes(recipe, trainer)
    network = join_passes(passes, data.validation, recipe.channels, trainer.device)
    fit_ood_scores(network, data.training, recipe, trainer.device)
    return network.eval()
