"""Train one of the thesis's branched CIFAR-10 networks.

python -m export.thesis cifar-10-batches-py -o branched.edgeexit
python -m export.thesis cifar-10-batches-py -o thin.edgeexit --network small-resnet18
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from edgeexit.training import Recipe, adjust, default_recipe, train
from edgeexit.training.backbones import RESNET_BLOCKS
from export.bof_paper import BLOCKS, override_epochs
from export.command import checkpoints_option, create_command, output_option
from export.datasets import MIRROR_AND_SHIFT, read_cifar10


class Scale(NamedTuple):
    """The ResNets' input size, width multiplier and epochs."""

    size: int
    width: float
    epochs: float


SMALL, THESIS = Scale(16, 0.25, 1), Scale(32, 1, 100)
scale_option = click.option(
    "--thesis-schedule",
    "scale",
    is_flag=True,
    callback=lambda _context, _option, is_set: THESIS if is_set else SMALL,
    help="100 epochs, and ResNets at 32 px and full width.",
)


def create_resnet_recipe(scale: Scale, name: str = "small-resnet18", **options: Any) -> Recipe:
    """Return the recipe of a ResNet with three branches. `options` are passed to `adjust`."""
    recipe = replace(
        default_recipe(name),
        learning_rate=5e-3,
        weight_decay=0.05,
        fewest_steps=1,
        augmentation=replace(MIRROR_AND_SHIFT, shift=0) if scale.epochs < 3 else MIRROR_AND_SHIFT,
        familiar_directions=0,
    )
    return adjust(recipe, **scale._asdict() | options)


def create_mobilenet_recipe(scale: Scale) -> Recipe:
    """Return the pretrained network, which also serves as a backbone of the BoF paper's table."""
    backbone = BLOCKS["cifar-mobilenetv2"].backbone
    return override_epochs(backbone, None if scale == SMALL else scale.epochs)


@create_command(__doc__)
@click.argument("data", type=Path)
@output_option
@click.option(
    "--network", type=click.Choice(["mobilenetv2", *RESNET_BLOCKS]), default="mobilenetv2"
)
@scale_option
@checkpoints_option
def main(data: Path, output: Path, network: str, scale: Scale, checkpoints: Path | None) -> None:
    recipe = (
        create_resnet_recipe(scale, network)
        if network in RESNET_BLOCKS
        else create_mobilenet_recipe(scale)
    )
    train(read_cifar10(data).training_set, output, recipe, "fp32", checkpoints=checkpoints)


if __name__ == "__main__":
    main()
