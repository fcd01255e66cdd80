"""Measure the progressive kNN's AUC on scikit-learn's iris, wine and breast cancer data.

python -m bench.papers.knn
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
from msgspec.structs import replace

from bench.papers.curves import compute_auc
from bench.papers.evaluation import (
    create_uniform_thresholds,
    evaluate_bundle,
    round_values,
    to_column,
)
from bench.support.results import save_result
from edgeexit.policy.replay import Replay
from edgeexit.policy.rule import NEVER
from export.command import create_command
from export.datasets import Dataset
from export.knn import TABLES, export_knn, read_table


def measure_knn(data: Dataset, path: Path) -> list[float]:
    """Return the AUC over the fraction searched, and the accuracies of the first and all shards.

    Stopping at a mean distance is the exit rule's OOD threshold, with no confidence threshold.
    """
    knn = evaluate_bundle(path, data.test, partial(export_knn, data.training_set))
    shard_count = len(knn.macs)
    replay = Replay(knn.test, [1 / shard_count] * shard_count, "top")
    deltas = np.array([-1, *np.unique(knn.validation.ood_scores), NEVER])
    thresholds = create_uniform_thresholds(replay, np.array([-NEVER]))
    result = replay.compute_outcomes(
        replace(thresholds, deferral=(*[to_column(deltas)] * replay.last_exit_index, NEVER))
    )
    auc = compute_auc(
        replay.compute_mean_ms(result.exit_index), result.is_correct.mean(-1), 1 / shard_count, 1
    )
    return [auc, knn.accuracies[0], knn.accuracies[-1]]


@create_command(__doc__)
@click.option("--splits", default=5, show_default=True, help="Random splits to average over.")
def main(splits: int) -> None:
    rows: dict[str, object] = {"splits": splits}
    with tempfile.TemporaryDirectory() as directory:
        for name in TABLES:
            runs = [
                measure_knn(read_table(name, seed), Path(directory, f"{name}-{seed}.edgeexit"))
                for seed in range(splits)
            ]
            keys = ("auc", "accuracy of the first shard", "accuracy of all")
            rows[name] = dict(zip(keys, round_values(np.mean(runs, axis=0)), strict=True)) | {
                "auc's standard deviation": round_values(np.std(runs, axis=0)[0])
            }
    save_result("papers-knn", rows)


if __name__ == "__main__":
    main()
