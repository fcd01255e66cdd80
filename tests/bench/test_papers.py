from dataclasses import replace

import numpy as np
import pytest

from bench.papers import branches, rejecting, table1
from bench.papers.curves import compute_auc
from bench.papers.knn import measure_knn
from export import datasets
from export.bof_paper import BLOCKS
from export.knn import read_table
from export.thesis import Scale, create_resnet_recipe
from tests.export.downloads import write_cifar, write_idx


def test_compute_auc_returns_mean_accuracy_and_extends_last_value():
    assert compute_auc([3, 1], [1.0, 0.5], 1, 3) == pytest.approx(0.75)
    assert compute_auc([1, 2], [0.5, 1.0], 1, 3) == pytest.approx(0.875, abs=1e-3)


def test_measure_block_for_cnn1_matches_paper_macs_after_adding_biases(tmp_path):
    data = datasets.read_mnist(write_idx(tmp_path))
    metrics = table1.measure_block(BLOCKS["mnist"], data, tmp_path, epochs=4)
    rows, convolutions = metrics["rows"], np.array([26 * 26 * 32, 11 * 11 * 64]).cumsum()
    codebooks = np.array([13 * 13 * 64, 5 * 5 * 32]).cumsum()
    for head, biases, published in (
        ("gap", convolutions, [0.21, 2.45]),
        ("spatial-large", convolutions + codebooks, [0.58, 2.87]),
    ):
        counted = np.array(rows[head]["million MACs"][::2]) + biases / 1e6
        np.testing.assert_allclose(counted, published, atol=0.008)
    full = metrics["full"]["million MACs"] + (convolutions[-1] + 1024 + 10) / 1e6
    assert full == pytest.approx(4.10, abs=0.008)
    assert rows["ours"]["million MACs"][2] < 1.1 * 2.87
    assert rows["ours"]["error"][0] < rows["gap"]["error"][0]


def test_thesis_experiments_on_tiny_sample_beat_chance(tmp_path):
    data, scale = datasets.read_cifar10(write_cifar(tmp_path, 400)), Scale(8, 0.125, 8)
    recipe = replace(create_resnet_recipe(scale), familiar_directions=8)
    noise = list(255 * np.random.default_rng(0).integers(0, 2, (30, 8, 8, 3), np.uint8))
    metrics = rejecting.measure_rejecting(recipe, data, {"noise": noise}, tmp_path)
    assert metrics["auroc"]["noise"][0] > 0.8
    assert max(metrics["auroc by neighbours"]["noise"]) > 0.65  # 0.5 is chance
    assert metrics["fgsm"]["0.3"]["accuracy"] < metrics["fgsm"]["0.01"]["accuracy"]
    assert metrics["half ood"]["past the 99th percentile"]["saved"] > 0
    assert 0.5 < metrics["class reject"]["vehicles"]["auc"][1] <= 1

    rules = branches.compare_rules(branches.evaluate_recipe(recipe, data, tmp_path))
    assert min(rules["accuracy"]) - 0.05 < rules["rules"]["entropy"]["auc"] <= 1
    probed = branches.measure_probes(data, scale, tmp_path)
    assert len(probed["no branch"]["accuracy"]) == len(probed["cka between the first two"]) == 8
    assert probed["three plain branches"]["auc"] > 0.5


def test_measure_knn_auc_exceeds_first_shard_accuracy(tmp_path):
    auc, first, last = measure_knn(read_table("breast-cancer"), tmp_path / "knn.edgeexit")
    assert first < auc <= last + 0.02
