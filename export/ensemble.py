"""Train a progressive ensemble on CIFAR-10: each exit is the mean of the members so far.

python -m export.ensemble cifar-10-batches-py -o ensemble.edgeexit
"""

from functools import partial
from itertools import accumulate
from pathlib import Path

import click
from torch import Tensor, nn

from edgeexit.training import (
    Input,
    Normalise,
    TrainingSet,
    build_backbone,
    checkpoints_in,
    export_module,
    fit_module,
)
from export.command import checkpoints_option, create_command, output_option
from export.datasets import read_cifar10
from export.thesis import Scale, create_resnet_recipe, scale_option

LOSSES = {"vote": (0, 0, 0, 1), "weighted": (0.2, 0.2, 0.2, 0.4)}
"""The loss weight of the mean prediction after each member."""


class Ensemble(nn.Module):
    """Four ResNet18s of half the width, which together cost as much as one of full width."""

    def __init__(self, scale: Scale, class_count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList()
        for _ in LOSSES["vote"]:
            backbone = build_backbone("small-resnet18", scale.size, 3, False, scale.width / 2)
            pooled = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
            classifier = nn.Linear(backbone.output_channels(scale.size)[-1], class_count)
            self.members.append(nn.Sequential(*backbone.layers.values(), *pooled, classifier))
        self.normalise = Normalise(backbone)

    def forward(self, images: Tensor) -> list[Tensor]:
        planes = self.normalise(images)
        sums = accumulate(member(planes) for member in self.members)
        return [logits / count for count, logits in enumerate(sums, 1)]


def export_ensemble(
    training_set: TrainingSet, scale: Scale, loss: str, output: Path, checkpoints: Path | None
) -> None:
    build, (size, _, epochs) = partial(Ensemble, scale, len(training_set.labels)), scale
    with checkpoints_in(checkpoints, output) as directory:
        module = fit_module(
            build, training_set, create_resnet_recipe(scale), size, epochs, LOSSES[loss], directory
        )
        export_module(module, Input("picture", size, size, 3), training_set, output)


@create_command(__doc__)
@click.argument("data", type=Path)
@output_option
@click.option("--loss", type=click.Choice(LOSSES), default="weighted", show_default=True)
@scale_option
@checkpoints_option
def main(data: Path, output: Path, loss: str, scale: Scale, checkpoints: Path | None) -> None:
    export_ensemble(read_cifar10(data).training_set, scale, loss, output, checkpoints)


if __name__ == "__main__":
    main()
