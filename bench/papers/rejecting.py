"""Measure the thesis's reject rules on a branched CIFAR-10 network: OOD, class and nested.

python -m bench.papers.rejecting cifar-10-batches-py cifar-100-python dtd/images work
"""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from torch.nn import functional

from bench.papers.curves import compute_auc
from bench.papers.evaluation import (
    ALPHAS,
    MAX_ACCURACY_LOSS,
    Evaluation,
    create_uniform_thresholds,
    evaluate_recipe,
    round_values,
    to_column,
    work_argument,
)
from bench.support.results import save_result
from bench.support.timing import load_images
from edgeexit import Goal
from edgeexit.data.datasets import Examples
from edgeexit.data.images import ImageArray
from edgeexit.policy.ood import create_full_thresholds, estimate_tail_threshold
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import solve_goal
from edgeexit.policy.thresholds import Thresholds
from edgeexit.policy.trace import Trace
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.runtime.preprocess import resize_image
from edgeexit.training import Recipe, fit_network
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.network import PassNetwork
from export.command import create_command
from export.datasets import Dataset, read_cifar10, read_cifar100_test
from export.thesis import Scale, create_mobilenet_recipe, scale_option

_SELECTED_GROUP = "vehicles"
_EPSILONS = (0.01, 0.03, 0.1, 0.3)
_FGSM_IMAGE_COUNT, _TEST_IMAGE_COUNT, _REFERENCE_COUNT, _MAX_OOD_COUNT = 300, 1_000, 3_000, 1_000
_NEIGHBOUR_RANK = 50
"""The thesis's k for the whole training set. It is scaled down with the reference set."""
_GAMMAS = np.array([-1, *np.geomspace(1e-3, 0.5, 15)])
_RANDOM_SET_COUNT = 5


def compute_auroc(test_scores: NDArray[Any], ood_scores: NDArray[Any]) -> Any:
    """Return each exit's AUROC, from scores of shape (exits, images)."""
    is_ood = np.arange(test_scores.shape[1] + ood_scores.shape[1]) >= test_scores.shape[1]
    return round_values(
        [roc_auc_score(is_ood, row) for row in np.hstack([test_scores, ood_scores])]
    )


def compute_gradient_signs(stage: PassNetwork, examples: Examples) -> NDArray[Any]:
    """Return the sign of the gradient of the last exit's loss for each pixel, for FGSM."""
    signs = []
    for image, target in examples:
        pixels = torch.tensor(image[None], dtype=torch.float32, requires_grad=True)
        enlarged = functional.interpolate(pixels.permute(0, 3, 1, 2), stage.size, mode="bilinear")
        logits = stage.compute_exits(stage.compute_features(enlarged.permute(0, 2, 3, 1)))[
            -1
        ].logits
        loss = functional.cross_entropy(logits, torch.tensor([target]))
        signs.append(torch.autograd.grad(loss, pixels)[0][0].sign().numpy())
    return np.array(signs)


@torch.no_grad()
def compute_embeddings(stage: PassNetwork, examples: Examples) -> list[torch.Tensor]:
    batcher = ImageBatcher(examples, stage.size, 3, torch.device("cpu"))
    batches = [
        [functional.normalize(features.mean((2, 3))) for features in stage.compute_features(images)]
        for images in batcher.iterate_batches(np.arange(len(examples)), "Embedding")
    ]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def measure_knn_auroc(stage: PassNetwork, data: Dataset, ood_data: Mapping[str, Examples]) -> Any:
    """Return the AUROCs of the thesis's kNN distance, which bundles replace with Mahalanobis."""
    references = compute_embeddings(
        stage, data.training_set.training.sample_balanced(_REFERENCE_COUNT)
    )
    k = max(1, round(_NEIGHBOUR_RANK * len(references[0]) / len(data.training_set.training)))

    def compute_distances(examples: Examples) -> NDArray[Any]:
        pairs = zip(compute_embeddings(stage, examples), references, strict=True)
        return np.array([torch.cdist(*pair).kthvalue(min(k, len(pair[1])))[0] for pair in pairs])

    test_scores = compute_distances(data.test.sample_balanced(_TEST_IMAGE_COUNT))
    return {
        name: compute_auroc(test_scores, compute_distances(examples))
        for name, examples in ood_data.items()
    }


def compute_recall(replay: Replay, thresholds: Thresholds) -> Any:
    """Return the fraction of the selected classes' images that are correct and not rejected."""
    result, selected_mask = replay.compute_outcomes(thresholds), replay.label_map.selected_mask
    counted = slice(None) if selected_mask is None else selected_mask[replay.trace.targets]
    return (result.is_correct & ~result.is_unknown & ~result.is_ignored)[..., counted].mean(-1)


def add_ood_thresholds(
    evaluation: Evaluation, thresholds: Thresholds, fraction: float
) -> Thresholds:
    """Return `thresholds` with each exit rejecting that `fraction` of the validation images."""
    ood_thresholds = tuple(
        estimate_tail_threshold(scores, fraction) for scores in evaluation.validation.ood_scores
    )
    return replace(thresholds, rejection=ood_thresholds)


def measure_detection_rates(
    evaluation: Evaluation, ood_data: Mapping[str, Trace]
) -> dict[str, Any]:
    """Return the OOD detection rates at thresholds that cost 1% of the validation accuracy."""
    validation = evaluation.create_replay(evaluation.validation)
    full = create_full_thresholds(validation, 0)
    candidates = (
        add_ood_thresholds(evaluation, full, fraction) for fraction in np.geomspace(0.1, 1e-4, 60)
    )
    thresholds = next(
        (
            c
            for c in candidates
            if compute_recall(validation, c) >= 0.99 * compute_recall(validation, full)
        ),
        full,
    )
    test = evaluation.create_replay(evaluation.test)
    return {
        "accuracy kept": round_values(
            compute_recall(test, thresholds) / compute_recall(test, full)
        ),
        **{
            n: round_values(
                evaluation.create_replay(t).compute_outcomes(thresholds).is_unknown.mean()
            )
            for n, t in ood_data.items()
        },
    }


def measure_class_rejection(evaluation: Evaluation, only: tuple[str, ...]) -> list[float]:
    """Return the AUC on the classes `only`, without the rule, and with it.

    The curve uses the pairs of thresholds that are Pareto-optimal on the validation images.
    """
    validation, test = (
        evaluation.create_replay(t, only=only) for t in (evaluation.validation, evaluation.test)
    )

    def create_thresholds(alphas: NDArray[Any], gammas: NDArray[Any]) -> Thresholds:
        return replace(
            create_uniform_thresholds(validation, alphas),
            ruled_out=(*[to_column(gammas)] * validation.last_exit_index, -1.0),
        )

    areas = []
    for allowed in (_GAMMAS[:1], _GAMMAS):
        alphas, gammas = (grid.ravel() for grid in np.meshgrid(ALPHAS[::-3], allowed))
        candidates = create_thresholds(alphas, gammas)
        accuracy = compute_recall(validation, candidates)
        ranking = np.lexsort(
            (-accuracy, validation.compute_mean_ms(validation.compute_exit_indices(candidates)))
        )
        best = ranking[np.unique(np.maximum.accumulate(accuracy[ranking]), return_index=True)[1]]
        chosen = create_thresholds(alphas[best], gammas[best])
        cost = test.compute_mean_ms(test.compute_exit_indices(chosen))
        areas.append(compute_auc(cost, compute_recall(test, chosen), test.ms_at_exit[0], 1))
    return areas


def measure_class_sets(evaluation: Evaluation, data: Dataset) -> dict[str, Any]:
    labels, rng = data.training_set.labels, np.random.default_rng(0)
    sets = {name: [members] for name, members in data.training_set.groups.items()}
    for size in (1, *map(len, data.training_set.groups.values())):
        draws = (rng.choice(labels, size, replace=False) for _ in range(_RANDOM_SET_COUNT))
        sets[f"{size} at random"] = [tuple(drawn.tolist()) for drawn in draws]
    rows = {}
    for name, draws_of_set in sets.items():
        without_rule, with_rule = np.mean(
            [measure_class_rejection(evaluation, only) for only in draws_of_set], axis=0
        )
        rows[name] = {
            "auc": round_values([without_rule, with_rule]),
            "gain": round_values(with_rule / without_rule - 1),
        }
    return rows


def measure_streams(evaluation: Evaluation, ood_data: Trace) -> dict[str, Any]:
    """Compare the cost of mixed streams with and without rejection, at one point of loss."""

    def measure_stream(only: tuple[str, ...]) -> dict[str, Any]:
        goal = Goal(max_loss=100 * MAX_ACCURACY_LOSS, unknown_percent=0)
        validation, test = (
            evaluation.create_replay(t, only=only) for t in (evaluation.validation, evaluation.test)
        )
        confidence_only = solve_goal(
            evaluation.create_replay(evaluation.validation), goal
        ).thresholds
        rules = {
            "confidence alone": confidence_only,
            "past the 99th percentile": add_ood_thresholds(
                evaluation, solve_goal(validation, goal).thresholds, 0.01
            ),
            "edgeexit's thresholds": solve_goal(
                validation, Goal(max_loss=100 * MAX_ACCURACY_LOSS)
            ).thresholds,
        }
        selected_mask = test.label_map.selected_mask
        is_selected = (
            np.ones(len(evaluation.test), bool)
            if selected_mask is None
            else selected_mask[test.trace.targets]
        )
        parts = [evaluation.test.take(rows) for rows in (is_selected, ~is_selected) if rows.any()]
        replays = [evaluation.create_replay(part, only=only) for part in (*parts, ood_data)]
        costs = {
            n: np.mean([r.compute_mean_ms(r.compute_exit_indices(t)) for r in replays])
            for n, t in rules.items()
        }
        return {
            name: {
                "cost": round_values(costs[name]),
                "saved": round_values(1 - costs[name] / costs["confidence alone"]),
                "found": round_values(compute_recall(test, thresholds)),
                "ood detected": round_values(
                    replays[-1].compute_outcomes(thresholds).is_unknown.mean()
                ),
            }
            for name, thresholds in rules.items()
        }

    return {
        "half ood": measure_stream(()),
        "a third each: selected, other, ood": measure_stream((_SELECTED_GROUP,)),
    }


def measure_rejecting(
    recipe: Recipe, data: Dataset, ood_images: Mapping[str, list[ImageArray]], work: Path
) -> dict[str, Any]:
    evaluation = evaluate_recipe(recipe, data, work)
    (stage,), executor = (
        fit_network(data.training_set, recipe, work).cpu().passes,
        SegmentExecutor(evaluation.bundle),
    )
    # At their original size, sharpness alone would identify the textures.
    ood_data = {
        name: Examples([resize_image(p, 32, 32) for p in images], np.zeros(len(images), int))
        for name, images in ood_images.items()
    }
    ood_data = {
        name: examples.sample_balanced(_MAX_OOD_COUNT) for name, examples in ood_data.items()
    }
    traces = {name: executor.record_trace(examples) for name, examples in ood_data.items()}

    clean, test_scores, perturbed = (
        data.test.sample_balanced(_FGSM_IMAGE_COUNT),
        evaluation.test.ood_scores,
        {},
    )
    pixels, signs = np.array([image for image, _ in clean]), compute_gradient_signs(stage, clean)
    for epsilon in _EPSILONS:
        adversarial = (pixels + 255 * epsilon * signs).round().clip(0, 255).astype(np.uint8)
        trace = executor.record_trace(Examples(adversarial, clean.targets))
        perturbed[str(epsilon)] = {
            "accuracy": round_values((trace.probabilities[-1].argmax(1) == clean.targets).mean()),
            "auroc": compute_auroc(test_scores, trace.ood_scores),
        }

    return {
        "auroc": {
            name: compute_auroc(test_scores, trace.ood_scores) for name, trace in traces.items()
        },
        "auroc by neighbours": measure_knn_auroc(stage, data, ood_data),
        "fgsm": perturbed,
        "caught for 1% of the accuracy": measure_detection_rates(evaluation, traces),
        "class reject": measure_class_sets(evaluation, data),
        **measure_streams(evaluation, reduce(Trace.concatenate, traces.values())),
    }


@create_command(__doc__)
@click.argument("data", type=Path)
@click.argument("cifar100", type=Path)
@click.argument("dtd", type=click.Path(exists=True, file_okay=False, path_type=Path))
@work_argument
@scale_option
def main(data: Path, cifar100: Path, dtd: Path, work: Path, scale: Scale) -> None:
    ood_images = {"cifar-100": list(read_cifar100_test(cifar100)), "dtd": load_images(dtd)}
    metrics = measure_rejecting(
        create_mobilenet_recipe(scale), read_cifar10(data), ood_images, work
    )
    save_result("papers-rejecting", metrics)


if __name__ == "__main__":
    main()
