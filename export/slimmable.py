"""Train a slimmable branched network on CIFAR-10: three widths by four depths.

python -m export.slimmable cifar-10-batches-py -o slimmable.edgeexit
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, product
from pathlib import Path

import click
import torch
from torch import Tensor, nn

from edgeexit.cascade.heads import BagOfFeatures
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

SLICES = (0.25, 0.25, 0.5)
"""The slices' widths. Concatenated in order, they give the widths 0.25, 0.5 and 1."""
DEPTH_WEIGHTS = (0.2, 0.2, 0.2, 0.4)
POINTS = tuple(product(range(len(SLICES)), range(len(DEPTH_WEIGHTS))))
"""Every operating point: the last slice that it uses, and its depth."""
PATH = ((0, 0), (0, 1), (1, 1), (2, 1), (2, 2), (2, 3))
"""The points that a bundle visits. Each is one step wider or deeper than the one before."""
_CODEWORDS, _REGIONS = 64, 2


class Slimmable(nn.Module):
    """Three thin ResNet18s. An exit reads the histograms of the first few, at one depth.

    No slice reads another, so widening repeats no work, and each has batch norms of its own.
    """

    def __init__(self, scale: Scale, class_count: int) -> None:
        super().__init__()
        self.points: Sequence[tuple[int, int]] = POINTS
        self.stages, self.poolings = nn.ModuleList(), nn.ModuleList()
        widths = []
        for width_fraction in SLICES:
            backbone = build_backbone(
                "small-resnet18", scale.size, 3, False, width_fraction * scale.width
            )
            blocks, channels = (
                list(backbone.layers.values()),
                backbone.output_channels(scale.size),
            )
            for first in range(0, len(blocks), 2):
                self.stages.append(nn.Sequential(*blocks[first : first + 2]))
                self.poolings.append(
                    BagOfFeatures(channels[first], int(width_fraction * _CODEWORDS), _REGIONS)
                )
            widths.append(int(width_fraction * _CODEWORDS) * _REGIONS**2)
        self.normalise = Normalise(backbone)
        joined = list(accumulate(widths))
        self.classifiers = nn.ModuleList(nn.Linear(joined[last], class_count) for last, _ in POINTS)

    def forward(self, images: Tensor) -> list[Tensor]:
        planes, histograms = self.normalise(images), {}
        for point, stage, pooling in zip(POINTS, self.stages, self.poolings, strict=True):
            if point[1] == 0:
                features = planes
            features = stage(features)
            histograms[point] = pooling(features)
        return [
            self.classifiers[POINTS.index((last, depth))](
                torch.cat([histograms[slice_index, depth] for slice_index in range(last + 1)], 1)
            )
            for last, depth in self.points
        ]


def export_slimmable(
    training_set: TrainingSet,
    scale: Scale,
    points: Sequence[tuple[int, int]],
    output: Path,
    checkpoints: Path | None,
) -> None:
    """Train every operating point, and write a bundle that visits `points` in turn."""
    build, (size, _, epochs) = partial(Slimmable, scale, len(training_set.labels)), scale
    weights = [DEPTH_WEIGHTS[depth] for _, depth in POINTS]
    with checkpoints_in(checkpoints, output) as directory:
        module = fit_module(
            build, training_set, create_resnet_recipe(scale), size, epochs, weights, directory
        )
        module.points = points
        export_module(module, Input("picture", size, size, 3), training_set, output)


@create_command(__doc__)
@click.argument("data", type=Path)
@output_option
@scale_option
@checkpoints_option
def main(data: Path, output: Path, scale: Scale, checkpoints: Path | None) -> None:
    export_slimmable(read_cifar10(data).training_set, scale, PATH, output, checkpoints)


if __name__ == "__main__":
    main()
