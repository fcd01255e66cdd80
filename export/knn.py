"""Export a progressive kNN: each segment searches one more shard of the reference set.

python -m export.knn iris -o iris.edgeexit
"""

from pathlib import Path

import click
import numpy as np
import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.bundle.archive import Bundle
from edgeexit.errors import EdgeExitError
from edgeexit.training import Examples, Input, TrainingSet, export_module
from export.command import create_command, output_option
from export.datasets import Dataset

TABLES = {
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
    "breast-cancer": datasets.load_breast_cancer,
}
_PRIOR_VOTES = 0.01
"""Added to every class, to keep the logarithm finite."""


class ProgressiveKnn(nn.Module):
    """Each exit gives the votes of the `k` nearest so far, and their mean distance."""

    mean: Tensor
    scale: Tensor
    references: Tensor
    votes: Tensor

    def __init__(self, training_set: TrainingSet, k: int, shard_count: int) -> None:
        super().__init__()
        targets = training_set.training.targets
        if not 0 < k * shard_count <= len(targets):
            raise EdgeExitError(
                f"{len(targets)} references do not make {shard_count} shards of {k}. "
                "Lower --shares or -k."
            )
        self.k, self.shard_count = k, shard_count
        vectors = torch.tensor(np.array([vector for vector, _ in training_set.training])).float()
        self.register_buffer("mean", vectors.mean(0))
        self.register_buffer("scale", 1 / vectors.std(0).clamp(min=1e-12))
        # Each class is spread evenly, so that even the first shard holds all of them.
        positions = np.empty(len(targets))
        for target in np.unique(targets):
            members = targets == target
            positions[members] = (np.arange(members.sum()) + 0.5) / members.sum()
        indices = np.argsort(positions, kind="stable")
        self.register_buffer("references", ((vectors - self.mean) * self.scale)[indices.tolist()])
        classes = torch.from_numpy(targets[indices]).long()
        self.register_buffer("votes", functional.one_hot(classes, len(training_set.labels)).float())

    def forward(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Take one vector, of shape (1, length)."""
        query, outputs = (vector - self.mean) * self.scale, []
        nearest: list[Tensor] = []
        nearest_votes: list[Tensor] = []
        for references, votes in zip(
            self.references.tensor_split(self.shard_count),
            self.votes.tensor_split(self.shard_count),
            strict=True,
        ):
            distances = (references - query).square().sum(1).sqrt()
            best, rows = torch.cat([*nearest, distances]).topk(self.k, largest=False)
            nearest, nearest_votes = [best], [torch.cat([*nearest_votes, votes])[rows]]
            logits = (nearest_votes[0].sum(0, keepdim=True) + _PRIOR_VOTES).log()
            outputs.append((logits, best.mean().reshape(1, 1)))
        return outputs


def read_table(name: str, seed: int = 0) -> Dataset:
    """Split one of scikit-learn's sets: half as references, a quarter each to validate and test."""
    table = TABLES[name]()
    examples = Examples(table.data.astype(np.float32), table.target)

    def split_in_half(rows: np.ndarray) -> list[np.ndarray]:
        options = {"test_size": 0.5, "random_state": seed, "stratify": table.target[rows]}
        return list(train_test_split(rows, **options))

    references, rest = split_in_half(np.arange(len(examples)))
    validation, test = map(examples.take, split_in_half(rest))
    labels = tuple(map(str, table.target_names))
    credit = f"scikit-learn's {name} data, from the UCI repository (CC BY 4.0)"
    return Dataset(TrainingSet(labels, examples.take(references), validation, {}, credit), test)


def export_knn(
    training_set: TrainingSet, output: Path, k: int = 5, shard_count: int = 10
) -> Bundle:
    module = ProgressiveKnn(training_set, k, shard_count)
    return export_module(module, Input.vector("vector", len(module.mean)), training_set, output)


@create_command(__doc__)
@click.argument("table", type=click.Choice(TABLES))
@output_option
@click.option("-k", default=5, show_default=True, help="How many neighbours vote.")
@click.option(
    "--shares", "shard_count", default=10, show_default=True, help="Shards, one per segment."
)
def main(table: str, output: Path, k: int, shard_count: int) -> None:
    export_knn(read_table(table).training_set, output, k, shard_count)


if __name__ == "__main__":
    main()
