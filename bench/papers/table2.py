"""Measure the BoF paper's Table 2: the frame rate of CNN-1's first exit, for each head.

python -m bench.papers.table2 MNIST_DIRECTORY work
"""

from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from bench.papers.evaluation import evaluate_recipe, work_argument
from bench.support.results import save_result
from bench.support.timing import time_classifiers
from edgeexit import Model
from edgeexit.benchmark.runner import force_exit
from export.bof_paper import BLOCKS, Block, create_row_recipe
from export.command import create_command
from export.datasets import Dataset

_FULL = "full network"


def measure_speeds(block: Block, data: Dataset, work: Path) -> dict[str, Any]:
    """Time each head. The full network is also a bundle, so all rows have the same overhead."""
    heads = ("gap", "spatial-small", "spatial-large", "ours")
    recipes = {_FULL: block.backbone} | {head: create_row_recipe(block, head) for head in heads}
    classifiers = {}
    for name, recipe in recipes.items():
        model = Model(
            evaluate_recipe(recipe, data._replace(test=data.test.sample_balanced(1)), work).bundle
        )
        plan = model.plan("full")
        classifiers[name] = partial(
            model.predict, mode=plan if name == _FULL else force_exit(plan, 0)
        )
    ms, predictions = time_classifiers(classifiers, [image for image, _ in data.test])
    rows, expected = {}, np.array(data.training_set.labels)[data.test.targets]
    for name in classifiers:
        accuracy = float(
            np.mean([prediction.top[0][0] for prediction in predictions[name]] == expected)
        )
        speed_up = ms[_FULL] / ms[name]
        rows[name] = {
            "fps": round(1000 / ms[name]),
            "accuracy": round(accuracy, 4),
            "speed-up": round(speed_up, 2),
            "efficiency": round(speed_up * accuracy, 2),
        }
    return rows


@create_command(__doc__)
@click.argument("data", type=Path)
@work_argument
def main(data: Path, work: Path) -> None:
    block = BLOCKS["mnist"]
    save_result("papers-table2", measure_speeds(block, block.read_dataset(data), work))


if __name__ == "__main__":
    main()
