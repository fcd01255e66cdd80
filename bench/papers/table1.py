"""Measure a block of the BoF paper's Table 1: each head's test errors and MACs, on one backbone.

python -m bench.papers.table1 mnist MNIST_DIRECTORY work
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from bench.papers.evaluation import evaluate_recipe, to_millions, work_argument
from bench.support.results import save_result
from edgeexit.data.datasets import Examples
from edgeexit.errors import EdgeExitError
from edgeexit.training import fit_network
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.network import PassNetwork
from export.bof_paper import BLOCKS, HEADS, Block, create_row_recipe
from export.command import create_command
from export.datasets import Dataset

_ERROR_TOLERANCE = 0.1
"""Points by which onnxruntime's rounding may move an error from torch's."""


@torch.no_grad()
def measure_errors(networks: list[PassNetwork], examples: Examples, channels: int) -> Any:
    """Return each network's error at both exits, in percent. The backbone runs once for all."""
    first, predicted_classes = networks[0], []
    batcher = ImageBatcher(examples, first.size, channels, torch.device("cpu"))
    for images in batcher.iterate_batches(np.arange(len(examples)), "Testing the heads"):
        feature_maps = first.compute_features(images, 2)
        predicted_classes.append(
            [
                [out.logits.argmax(1).numpy() for out in n.compute_exits(feature_maps)]
                for n in networks
            ]
        )
    return (100 * (np.concatenate(predicted_classes, axis=-1) != examples.targets).mean(-1)).round(
        2
    )


@torch.no_grad()
def count_macs_to_exits(network: PassNetwork, channels: int, alone: bool) -> list[int]:
    """Return the MACs to each of both exits. A second exit that is `alone` skips the first head."""
    features = network.normalise(torch.zeros(1, network.size, network.size, channels))
    histograms: list[Tensor] = []
    with FlopCounterMode(display=False) as counter:
        cumulative_macs = []
        for index, branch in enumerate(network.branches[:2]):
            features = branch.layers(features)
            if index or not alone:
                histograms.append(branch.head.pooling(features))
                branch.head.compute_logits(histograms)
            cumulative_macs.append(counter.get_total_flops() // 2)
    return cumulative_macs


def measure_block(block: Block, data: Dataset, work: Path, epochs: float | None) -> dict[str, Any]:
    """Score every row in torch. Also export the row "ours", and check that its bundle agrees."""
    channels, variants = block.backbone.channels, [(h, j) for h in HEADS for j in (True, False)]
    networks = [
        fit_network(data.training_set, create_row_recipe(block, *variant, epochs), work)
        .cpu()
        .passes[0]
        for variant in variants
    ]
    errors = dict(zip(variants, measure_errors(networks, data.test, channels), strict=True))
    costs = {
        variant: count_macs_to_exits(network, channels, alone=not variant[1])
        for variant, network in zip(variants, networks, strict=True)
    }
    rows = {}
    for head in HEADS:
        columns = [((head, True), 0), ((head, False), 1), ((head, True), 1)]
        rows[head] = {
            "error": [float(errors[variant][exit_index]) for variant, exit_index in columns],
            "million MACs": to_millions(
                [costs[variant][exit_index] for variant, exit_index in columns]
            ),
        }

    evaluation = evaluate_recipe(create_row_recipe(block, "ours", True, epochs), data, work)
    bundle_errors = [round(100 * (1 - accuracy), 2) for accuracy in evaluation.accuracies]
    cumulative_macs = np.cumsum(evaluation.macs).tolist()
    has_mismatch = np.abs(
        bundle_errors[:2] - errors["ours", True]
    ).max() > _ERROR_TOLERANCE + 100 / len(data.test)
    if has_mismatch or cumulative_macs[:2] != costs["ours", True]:
        raise EdgeExitError(
            f"As a bundle, our row has errors of {bundle_errors} at {cumulative_macs} MACs."
        )
    (stage,) = create_row_recipe(block, "ours", True, epochs).start.passes  # type: ignore[union-attr]
    head_macs = (
        costs["ours", True][1]
        - count_macs_to_exits(networks[variants.index(("gap", False))], channels, True)[1]
    )
    return {
        "size": stage.size,
        "epochs": {"backbone": stage.epochs, "heads": epochs or block.head_epochs},
        "columns": ["exit 1", "exit 2 alone", "exit 2 hierarchical"],
        "rows": rows,
        "full": {
            "error": bundle_errors[2],
            "million MACs": to_millions(cumulative_macs[2] - head_macs),
        },
        "our bundle": {"error": bundle_errors, **evaluation.summarize_curve()},
    }


@create_command(__doc__)
@click.argument("block", type=click.Choice(BLOCKS))
@click.argument("data", type=Path)
@work_argument
@click.option("--paper-schedule", is_flag=True, help="The paper's 50 or 100 epochs.")
def main(block: str, data: Path, work: Path, paper_schedule: bool) -> None:
    selected = BLOCKS[block]
    epochs = selected.paper_epochs if paper_schedule else None
    save_result(
        f"papers-table1-{block}", measure_block(selected, selected.read_dataset(data), work, epochs)
    )


if __name__ == "__main__":
    main()
