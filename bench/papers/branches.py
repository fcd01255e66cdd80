"""Measure the thesis's branched CIFAR-10 networks: their stop rules, shapes and probes.

python -m bench.papers.branches rules cifar-10-batches-py work
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from bench.papers.evaluation import Curve, Evaluation, evaluate_recipe, round_values, work_argument
from bench.support.results import save_result
from edgeexit.policy.rule import STOP_RULES
from edgeexit.training import fit_network
from edgeexit.training.analysis.metrics import (
    compute_class_separation,
    compute_linear_cka,
    cross_validate_probe,
)
from edgeexit.training.batches import ImageBatcher
from export.command import create_command
from export.datasets import Dataset, read_cifar10
from export.thesis import Scale, create_mobilenet_recipe, create_resnet_recipe, scale_option

_PROBE_IMAGE_COUNT = 6_000


def measure_rules(data: Dataset, scale: Scale, work: Path) -> dict[str, Any]:
    recipes = {
        "mobilenetv2": create_mobilenet_recipe(scale),
        "resnet18": create_resnet_recipe(scale),
    }
    return {
        name: compare_rules(evaluate_recipe(recipe, data, work)) for name, recipe in recipes.items()
    }


def compare_rules(evaluation: Evaluation) -> dict[str, Any]:
    curves = {rule: evaluation.compute_curve(evaluation.test, rule) for rule in STOP_RULES}
    entropy, combined, agreement = (
        curves[r] for r in ("entropy", "entropic-agreement", "agreement")
    )
    middle = len(agreement.cost) // 2  # agreement has no threshold, so any inner point is equal
    gains = [
        _find_min_cost(entropy, accuracy) / cost
        for cost, accuracy in zip(combined.cost[1:], combined.accuracy[1:], strict=True)
        if accuracy <= entropy.accuracy[0]
    ]
    return evaluation.get_metrics() | {
        "rules": {rule: evaluation.summarize_curve(rule) for rule in STOP_RULES},
        "agreement alone: cost, accuracy": round_values([values[middle] for values in agreement]),
        "entropy's cost over entropic agreement's, at most": round_values(max(gains)),
    }


def _find_min_cost(curve: Curve, accuracy: float) -> float:
    return float(curve.cost[curve.accuracy >= accuracy].min())


def measure_shapes(data: Dataset, scale: Scale, work: Path) -> dict[str, Any]:
    recipes = {
        "resnet18": create_resnet_recipe(scale),
        "half the width": create_resnet_recipe(scale, width=scale.width / 2),
        "a quarter of the width": create_resnet_recipe(scale, width=scale.width / 4),
        "resnet10": create_resnet_recipe(scale, "small-resnet10"),
        "resnet34": create_resnet_recipe(scale, "small-resnet34"),
        "no branch": create_resnet_recipe(scale, exits=1),
        "one branch": create_resnet_recipe(scale, exits=2),
        "seven branches": create_resnet_recipe(scale, exits=8),
    }
    return {
        name: evaluate_recipe(recipe, data, work).get_metrics() for name, recipe in recipes.items()
    }


@torch.no_grad()
def measure_probes(data: Dataset, scale: Scale, work: Path) -> dict[str, Any]:
    """Fit a linear probe to each block's mean features, with two folds of the test images."""
    examples, rows, layers = data.test.sample_balanced(_PROBE_IMAGE_COUNT), dict[str, Any](), []
    indices, targets = np.arange(len(examples)), examples.targets
    branched = create_resnet_recipe(scale)
    plain = tuple(
        replace(exit, head="gap", hierarchical=False) for exit in branched.passes[0].exits
    )
    recipes = {
        "no branch": create_resnet_recipe(scale, exits=1),
        "three plain branches": replace(
            branched, passes=(replace(branched.passes[0], exits=plain),)
        ),
        "three hierarchical BoF branches": branched,
    }
    for name, recipe in recipes.items():
        with torch.enable_grad():
            (stage,) = fit_network(data.training_set, recipe, work).cpu().passes
        batches = []
        batcher = ImageBatcher(examples, stage.size, 3, torch.device("cpu"))
        for images in batcher.iterate_batches(indices, name):
            features, means = stage.normalise(images), []
            for layer in stage.body.layers.values():
                features = layer(features)
                means.append(features.mean((2, 3)))
            batches.append(means)
        blocks = [torch.cat(parts).numpy() for parts in zip(*batches, strict=True)]
        accuracies = [
            (cross_validate_probe(b, targets, indices % 2).argmax(1) == targets).mean()
            for b in blocks
        ]
        rows[name] = {
            "accuracy": round_values(accuracies),
            "auc": round_values(np.trapezoid(accuracies) / (len(accuracies) - 1)),
            "class separation": round_values(
                [compute_class_separation(block, targets) for block in blocks]
            ),
        }
        layers.append(blocks)
    similarities = compute_linear_cka([*layers[0], *layers[1]]).diagonal(len(blocks))
    return rows | {"cka between the first two": round_values(similarities)}


EXPERIMENTS = {"rules": measure_rules, "shapes": measure_shapes, "probes": measure_probes}


@create_command(__doc__)
@click.argument("experiment", type=click.Choice(EXPERIMENTS))
@click.argument("data", type=Path)
@work_argument
@scale_option
def main(experiment: str, data: Path, work: Path, scale: Scale) -> None:
    metrics = EXPERIMENTS[experiment](read_cifar10(data), scale, work)
    save_result(f"papers-{experiment}", {"resnets": scale._asdict(), **metrics})


if __name__ == "__main__":
    main()
