"""Train a row of the BoF paper's Table 1: a frozen backbone, with two early exits.

python -m export.bof_paper mnist MNIST_DIRECTORY -o mnist.edgeexit --head spatial-large
"""

from dataclasses import dataclass, replace
from pathlib import Path

import click

from edgeexit.training import Augmentation, Exit, Pass, Recipe, default_recipe, train
from export import datasets
from export.command import checkpoints_option, create_command, output_option
from export.datasets import MIRROR_AND_SHIFT, NO_AUGMENTATION

FINAL_EXIT = Exit(head="gap", hierarchical=False, weight=2)
HEADS = ("gap", "bof", "spatial-small", "spatial-large", "ours")
_PAPER_REGIONS = {"bof": 1, "spatial-small": 2, "spatial-large": 2}


@dataclass(frozen=True)
class Block:
    """A block of Table 1: one data set and backbone, with a row for each of `HEADS`."""

    read_dataset: datasets.Reader
    backbone: Recipe
    """Trains the network that every row then freezes."""
    codewords: dict[str, tuple[int, int]]
    """The codebook sizes at both exits, for each of the paper's BoF rows."""
    edgeexit_exits: tuple[Exit, Exit]
    head_epochs: float
    paper_epochs: int
    cached_views: int = 1

    @property
    def layers(self) -> list[str | None]:
        return [exit.after for exit in self.edgeexit_exits]


def _create_cnn_recipe(name: str, size: int, epochs: float, augmentation: Augmentation) -> Recipe:
    return replace(
        default_recipe(name),
        passes=(Pass(size, epochs, (FINAL_EXIT,)),),
        channels=1 if size == 28 else 3,
        learning_rate=2e-3,
        head_learning_rate=2e-3,
        weight_decay=0.1,
        batch_size=128,
        fewest_steps=1,
        class_size_power=1,
        augmentation=augmentation,
        familiar_directions=0,
    )


def _add_branches(plain: Recipe, epochs: float) -> Recipe:
    """Continue training `plain` with small branches, which improves its features for any head."""
    branches = (Exit("pool1", regions=4, weight=0.5), Exit("pool2", codewords=128, regions=3))
    stage = Pass(plain.passes[0].size, epochs, (*branches, replace(FINAL_EXIT, weight=0.5)))
    return replace(plain, start=plain, passes=(stage,), learning_rate=1e-3, head_learning_rate=5e-3)


def create_branched_mobilenet_recipe(size: int, epochs: float) -> Recipe:
    """Return MobileNetV2 with three branches, fine-tuned from ImageNet on enlarged images.

    On such a short schedule, the middle layers adapt only if exits add a loss to them.
    """
    branches = (Exit(f"blocks.{stage}", regions=2) for stage in (2, 3, 4))
    return replace(
        default_recipe("mobilenetv2"),
        passes=(Pass(size, epochs, (*branches, FINAL_EXIT)),),
        feature_loss=0,
        learning_rate=8e-4,
        label_smoothing=0,
        fewest_steps=1,
        class_size_power=1,
        augmentation=MIRROR_AND_SHIFT,
        familiar_directions=32,
    )


_GREY_CODEWORDS = {"bof": (16, 16), "spatial-small": (8, 8), "spatial-large": (64, 32)}
_CNN3_CODEWORDS = {"bof": (64, 64), "spatial-small": (32, 32), "spatial-large": (64, 64)}
_MOBILENET_CODEWORDS = {"bof": (128, 128), "spatial-small": (64, 64), "spatial-large": (256, 256)}
_GREY_EXITS = (Exit("pool1", "bof", 64, 4), Exit("pool2", "bof", 96, 3))
_CNN3_EXITS = (Exit("pool1", "sparse", 128, 4), Exit("pool2", "sparse-patches", 104, 3))
_MOBILENET_EXITS = (
    Exit("blocks.3", "sparse-patches", 192, 2),
    Exit("blocks.4", "sparse-patches", 192, 2),
)
_CNN3_BACKBONE = _add_branches(_create_cnn_recipe("cnn-3", 32, 9, MIRROR_AND_SHIFT), 1.5)
BLOCKS = {
    "mnist": Block(
        datasets.read_mnist,
        _create_cnn_recipe("cnn-1", 28, 2, NO_AUGMENTATION),
        _GREY_CODEWORDS,
        _GREY_EXITS,
        3,
        50,
    ),
    "fashion": Block(
        datasets.read_fashion,
        _create_cnn_recipe("cnn-2", 28, 2, NO_AUGMENTATION),
        _GREY_CODEWORDS,
        _GREY_EXITS,
        3,
        50,
    ),
    "cifar-cnn3": Block(
        datasets.read_cifar10, _CNN3_BACKBONE, _CNN3_CODEWORDS, _CNN3_EXITS, 4, 100, 2
    ),
    "cifar-mobilenetv2": Block(
        datasets.read_cifar10,
        create_branched_mobilenet_recipe(96, 1),
        _MOBILENET_CODEWORDS,
        _MOBILENET_EXITS,
        3,
        100,
    ),
    "fer-mobilenetv2": Block(
        datasets.read_fer2013,
        create_branched_mobilenet_recipe(96, 1.5),
        _MOBILENET_CODEWORDS,
        _MOBILENET_EXITS,
        3,
        100,
    ),
}


def override_epochs(recipe: Recipe, epochs: float | None) -> Recipe:
    """Return the first stage of `recipe` with `epochs`, or `recipe` if that is None."""
    if epochs is None:
        return recipe
    recipe = recipe.start or recipe
    return replace(recipe, passes=tuple(replace(stage, epochs=epochs) for stage in recipe.passes))


def create_row_recipe(
    block: Block, head: str, hierarchical: bool = True, epochs: float | None = None
) -> Recipe:
    """Return a row's recipe. `epochs` applies to both the backbone and the heads."""
    first, second = (Exit(layer, "gap") for layer in block.layers)
    if head == "ours":
        first, second = block.edgeexit_exits
    elif head != "gap":
        first, second = (
            Exit(layer, "bof", codewords, _PAPER_REGIONS[head])
            for layer, codewords in zip(block.layers, block.codewords[head], strict=True)
        )
    if not hierarchical:
        # On a frozen backbone, a non-hierarchical second exit is independent of the first.
        first = Exit(first.after, "gap", hierarchical=False)
        second = replace(second, hierarchical=False)
    start = override_epochs(block.backbone, epochs)
    return replace(
        start,
        start=start,
        passes=(
            Pass(start.passes[0].size, epochs or block.head_epochs, (first, second, FINAL_EXIT)),
        ),
        frozen=True,
        cached_views=block.cached_views,
        cached_gb=4,
        head_learning_rate=1e-2,
        weight_decay=0.05,
        batch_size=128,
        familiar_directions=0,
    )


@create_command(__doc__)
@click.argument("block", type=click.Choice(BLOCKS))
@click.argument("data", type=Path)
@output_option
@click.option("--head", type=click.Choice(HEADS), default="ours", show_default=True)
@click.option("--paper-schedule", is_flag=True, help="The paper's 50 or 100 epochs.")
@checkpoints_option
def main(
    block: str, data: Path, output: Path, head: str, paper_schedule: bool, checkpoints: Path | None
) -> None:
    selected = BLOCKS[block]
    recipe = create_row_recipe(
        selected, head, epochs=selected.paper_epochs if paper_schedule else None
    )
    train(selected.read_dataset(data).training_set, output, recipe, "fp32", checkpoints=checkpoints)


if __name__ == "__main__":
    main()
