"""Fine-tune a static classifier, by default the MobileNetV2 at 224 px that people deploy.

python -m export.static flowers-train -o static.onnx
"""

from dataclasses import replace
from pathlib import Path

import click

from edgeexit.bundle.manifest import Input
from edgeexit.cascade.tracing import trace_network
from edgeexit.files import atomic_write
from edgeexit.graph.partition import partition_model
from edgeexit.training import Exit, Pass, Recipe, TrainingSet, checkpoints_in, default_recipe
from edgeexit.training.dataset import load_training_set
from edgeexit.training.pipeline import fit_network


def create_deployed_recipe(epochs: float = 4, size: int = 224) -> Recipe:
    passes = (Pass(size, epochs, (Exit(head="gap"),)),)
    return replace(default_recipe("mobilenetv2"), passes=passes, feature_loss=0, fewest_steps=1)


def train_static(data: TrainingSet, output: Path, recipe: Recipe, checkpoints: Path) -> None:
    """Write the recipe's one pass as a plain fp32 graph, with no OOD score."""
    (stage,) = recipe.passes
    plain = replace(recipe, passes=(replace(stage, framings=()),), familiar_directions=0)
    network = fit_network(data, plain, checkpoints).cpu()
    ((_, graph),) = partition_model(
        trace_network(network, [Input("picture", stage.size, stage.size, 3)])
    )
    with atomic_write(output) as file:
        file.write(graph.SerializeToString())


@click.command(help=__doc__)
@click.argument("directory", type=Path)
@click.option("-o", "--output", type=Path, required=True, help="The .onnx file to write.")
@click.option("--epochs", default=4.0)
@click.option("--size", default=224)
@click.option("--seed", default=0)
def main(directory: Path, output: Path, epochs: float, size: int, seed: int) -> None:
    data = load_training_set(directory, size, seed, output.parent)
    with checkpoints_in(None, output) as checkpoints:
        train_static(
            data, output, replace(create_deployed_recipe(epochs, size), seed=seed), checkpoints
        )


if __name__ == "__main__":
    main()
