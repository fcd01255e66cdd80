"""Measure the thesis's other progressive networks on CIFAR-10, and its branched one.

python -m bench.papers.systems cifar-10-batches-py work
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from bench.papers.evaluation import (
    Evaluation,
    evaluate_bundle,
    evaluate_recipe,
    get_cache_path,
    to_millions,
    work_argument,
)
from bench.support.results import save_result
from export import ensemble, slimmable
from export.command import create_command
from export.datasets import Dataset, read_cifar10
from export.thesis import Scale, create_resnet_recipe, scale_option


def measure_systems(data: Dataset, scale: Scale, work: Path) -> dict[str, Any]:
    settings = (create_resnet_recipe(scale), data.training_set.compute_fingerprint())

    def evaluate_slimmable(points: Sequence[tuple[int, int]]) -> Evaluation:
        build = partial(
            slimmable.export_slimmable, data.training_set, scale, points, checkpoints=work
        )
        return evaluate_bundle(get_cache_path(work, (points, settings)), data.test, build)

    rows = {"branched": evaluate_recipe(create_resnet_recipe(scale), data, work).get_metrics()}
    for loss in ensemble.LOSSES:
        build = partial(ensemble.export_ensemble, data.training_set, scale, loss, checkpoints=work)
        rows[f"ensemble, {loss} loss"] = evaluate_bundle(
            get_cache_path(work, (loss, settings)), data.test, build
        ).get_metrics()
    rows["slimmable"] = {"path": slimmable.PATH, **evaluate_slimmable(slimmable.PATH).get_metrics()}
    all_points, by_width = evaluate_slimmable(slimmable.POINTS), (len(slimmable.SLICES), -1)
    rows["slimmable's points, by width and depth"] = {
        "accuracy": np.reshape(all_points.accuracies, by_width).tolist(),
        "million MACs": to_millions(np.reshape(all_points.macs, by_width).cumsum(0).cumsum(1)),
    }
    return rows


@create_command(__doc__)
@click.argument("data", type=Path)
@work_argument
@scale_option
def main(data: Path, work: Path, scale: Scale) -> None:
    metrics = measure_systems(read_cifar10(data), scale, work)
    save_result("papers-systems", {"resnets": scale._asdict(), **metrics})


if __name__ == "__main__":
    main()
