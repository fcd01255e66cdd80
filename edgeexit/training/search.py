"""The first step of the default recipe: screening frozen stages on the user's images.

Where a cascade of them leaves fine-tuning little to gain, as on most fixed cameras, it becomes the
model and nothing is trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Precision
from edgeexit.cascade.build import CalibrationSample, export_network
from edgeexit.cascade.outliers import generate_outliers
from edgeexit.cascade.screening import Probe, Samples, fit_exits, is_mirror_safe, select_probes
from edgeexit.cascade.split import assign_folds, create_thumbnail
from edgeexit.data.datasets import Examples, LazyImages, TrainingSet, sample_balanced_indices
from edgeexit.policy.trace import get_trace_capacity
from edgeexit.progress import logger
from edgeexit.training.copies import MIN_CALIBRATION_COUNT, append_copies
from edgeexit.training.frozen import FrozenCascade, FrozenExit, compute_histograms, create_pool
from edgeexit.training.recipe import Recipe

MAX_CLASS_COUNT = 100
"""With more, the screened sample has too few images of each class."""
MAX_FITTED_COUNT = 5_000
_MAX_SCREENED_COUNT, _OUTLIER_COUNT = 1_200, 128
_MAX_OOD_DIRECTIONS = 64
_MAX_FROZEN_ERROR = 0.02
_MIN_FINE_TUNING_COUNT = 400
"""On fewer images, fine-tuning is no more accurate than a closed-form head that uses them all."""


@dataclass(frozen=True)
class SearchResult:
    exits: list[FrozenExit]
    is_sufficient: bool
    """Whether `exits` are accurate enough to make fine-tuning unnecessary."""
    recipe: Recipe
    """Without mirroring, if that changes a class."""


def search_frozen_stages(data: TrainingSet, recipe: Recipe) -> SearchResult:
    examples, samples = create_samples(data, recipe, _MAX_SCREENED_COUNT, 0)
    pool = create_pool(data.merge_splits())
    probes = _create_probes(pool, examples)
    indices, error, best_index = select_probes(probes, samples, _get_ood_directions(recipe))
    image_count = len(data.training) + len(data.validation)
    is_sufficient = (
        recipe.frozen or error <= _MAX_FROZEN_ERROR or image_count < _MIN_FINE_TUNING_COUNT
    )
    logger.info(
        f"Without training, the cross-validated accuracy is {1 - error:.1%}. "
        + ("The model uses these stages." if is_sufficient else "Fine-tuning should improve it.")
    )
    will_mirror = recipe.augmentation.mirror and not is_sufficient
    if will_mirror and not _test_mirroring(pool[best_index], probes[best_index], examples, samples):
        logger.info("Mirroring changes some class, so training does not mirror.")
        recipe = replace(recipe, augmentation=replace(recipe.augmentation, mirror=False))
    return SearchResult([pool[index] for index in indices], is_sufficient, recipe)


def build_frozen_bundle(
    data: TrainingSet, search: SearchResult, precision: Precision | None, target: str
) -> Bundle:
    """Fit the selected exits on all images, and calibrate them on cross-fitted outputs."""
    recipe, exits = search.recipe, search.exits
    max_count = min(MAX_FITTED_COUNT, get_trace_capacity(len(exits), len(data.labels)))
    # New copies, since the search has favoured the exits that happened to suit the first ones.
    examples, samples = create_samples(data, recipe, max_count, 1)
    histograms = compute_histograms(exits, examples, "Fitting exits")
    fits = fit_exits(histograms, samples, _get_ood_directions(recipe))
    for number, exit in enumerate(exits, 1):
        logger.info(f"Exit {number}: {exit}.")
    network = FrozenCascade(exits, fits, bool(recipe.familiar_directions)).cpu()
    inputs = [stage.create_input(f"image_{n}") for n, stage in enumerate(network.stages, 1)]
    calibration = examples.take(np.flatnonzero(samples.is_calibration))
    image_count = len(np.unique(samples.image_indices))
    copy_count = len(calibration) - image_count
    source = {
        "backbone": "; ".join(dict.fromkeys(stage.backbone.credit for stage in network.stages)),
        "exits": "; ".join(map(str, exits)),
        "training": f"closed-form heads on frozen stages, seed {recipe.seed}",
        "data": f"{image_count} images, cross-validated"
        + (f" with {copy_count} augmented copies" if copy_count else ""),
    }
    sample = CalibrationSample(
        calibration,
        copy_count / len(calibration),
        np.stack([fit.logit_offsets for fit in fits]),
        np.stack([fit.score_offsets for fit in fits]) * bool(recipe.familiar_directions),
    )
    data = replace(data, training=examples, validation=calibration)
    return export_network(network, inputs, data, source, precision, target, sample)


def create_samples(
    data: TrainingSet, recipe: Recipe, max_count: int, round_index: int
) -> tuple[Examples, Samples]:
    """Return up to `max_count` of all images, followed by augmented copies, and their folds."""
    all_examples = data.merge_splits()
    indices = sample_balanced_indices(all_examples.targets, max_count)
    originals = all_examples.take(indices)
    thumbnails = np.array([create_thumbnail(image) for image, _ in originals])
    source_keys = [data.source_keys[index] for index in indices] if data.source_keys else ()
    folds = assign_folds(thumbnails, originals.targets, source_keys)
    seed = (recipe.seed, round_index)
    examples, image_indices = append_copies(originals, recipe.augmentation, seed, with_night=True)
    is_calibration = np.arange(len(examples)) < max(len(originals), MIN_CALIBRATION_COUNT)
    targets = examples.targets.astype(np.int32)
    return examples, Samples(
        targets, len(data.labels), image_indices, folds[image_indices], is_calibration
    )


def _get_ood_directions(recipe: Recipe) -> int:
    return min(recipe.familiar_directions, _MAX_OOD_DIRECTIONS)


def _create_probes(pool: Sequence[FrozenExit], examples: Examples) -> list[Probe]:
    outliers = Examples(generate_outliers(_OUTLIER_COUNT), np.zeros(_OUTLIER_COUNT, int))
    histograms = compute_histograms(pool, examples, f"Screening {len(pool)} exits")
    outlier_histograms = compute_histograms(pool, outliers, "Screening their unknown checks")
    return [
        Probe(str(exit.stage), exit.ms, exit.head_ms, values, outlier_values, exit.is_general)
        for exit, values, outlier_values in zip(pool, histograms, outlier_histograms, strict=True)
    ]


def _test_mirroring(exit: FrozenExit, probe: Probe, examples: Examples, samples: Samples) -> bool:
    count = int(samples.image_indices.max()) + 1  # The originals come first.
    targets = samples.targets[:count]
    mirrored = Examples(LazyImages(lambda row: examples.images[row][:, ::-1].copy()), targets)
    (histograms,) = compute_histograms([exit], mirrored, "Testing mirroring")
    return is_mirror_safe(probe.histograms[:count], histograms, samples)
