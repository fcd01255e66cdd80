import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import edgeexit
from edgeexit.embedded import FASHION_SAMPLE
from export import bof_paper, datasets, ensemble, fashion, slimmable, thesis
from tests.export.downloads import (
    create_tinted_images,
    load_fashion_sample,
    write_cifar,
    write_fer,
    write_idx,
)


def run_recipe(recipe, *arguments):
    result = CliRunner().invoke(recipe.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_fashion_on_tiny_sample_writes_int8_model_and_sample(tmp_path):
    run_recipe(
        fashion, "--data", write_idx(tmp_path, packed=True), "--output", tmp_path, "--epochs", 2
    )
    model = edgeexit.load(tmp_path / "fashion.edgeexit")
    assert model.plan("full").expected.accuracy > 0.4
    assert {segment.precision for segment in model.manifest.segments} == {"int8"}
    with np.load(tmp_path / FASHION_SAMPLE.name) as written:
        np.testing.assert_array_equal(written["pictures"], load_fashion_sample(500)[0])


@pytest.mark.parametrize(
    ("block", "write", "head", "to_exit_2"),
    [
        ("mnist", write_idx, "spatial-large", 2.87),
        ("fashion", write_idx, "gap", 9.37),
        ("cifar-cnn3", write_cifar, "ours", 15.95),
        ("cifar-mobilenetv2", write_cifar, "spatial-small", 38.6),
        ("fer-mobilenetv2", write_fer, "ours", 43.0),
    ],
)
def test_bof_paper_for_each_block_has_expected_macs(tmp_path, block, write, head, to_exit_2):
    run_recipe(bof_paper, block, write(tmp_path), "-o", tmp_path / "m.edgeexit", "--head", head)
    model = edgeexit.load(tmp_path / "m.edgeexit")
    first, second, _ = model.manifest.segments
    assert (first.macs + second.macs) / 1e6 == pytest.approx(to_exit_2, rel=0.02)
    assert "histogram_1" in second.reads or head == "gap"
    assert [prediction.exit for prediction in model.refine(load_fashion_sample(1)[0][0])] == [
        1,
        2,
        3,
    ]
    assert not (tmp_path / "m.edgeexit.resume").exists()


def test_thesis_with_resnet_has_exit_at_each_quarter(tmp_path):
    run_recipe(
        thesis, write_cifar(tmp_path), "-o", tmp_path / "m.edgeexit", "--network", "small-resnet18"
    )
    macs = np.array([s.macs for s in edgeexit.load(tmp_path / "m.edgeexit").manifest.segments])
    np.testing.assert_allclose(macs / macs.sum(), 0.25, atol=0.06)


def test_ensemble_has_segment_per_member_that_reads_previous_logits(tmp_path):
    run_recipe(ensemble, write_cifar(tmp_path), "-o", tmp_path / "m.edgeexit")
    segments = edgeexit.load(tmp_path / "m.edgeexit").manifest.segments
    assert len(segments) == 4
    assert len({segment.macs for segment in segments}) == 1
    for previous, segment in pairwise(segments):
        carried = {t.name: t.shape for t in previous.writes if t.name != previous.probabilities}
        assert any(carried.get(name) == (1, 10) for name in segment.reads)


def test_slimmable_when_widening_repeats_no_macs(tmp_path):
    run_recipe(slimmable, write_cifar(tmp_path), "-o", tmp_path / "m.edgeexit")
    segments = edgeexit.load(tmp_path / "m.edgeexit").manifest.segments
    network = slimmable.Slimmable(thesis.SMALL, 10).eval()
    with FlopCounterMode(display=False) as counter:
        logits = network(torch.zeros(1, 16, 16, 3))
    assert (len(logits), len(segments)) == (12, len(slimmable.PATH))
    assert 0.9 < sum(s.macs for s in segments) / (counter.get_total_flops() / 2) <= 1


def test_recipes_with_published_schedule_use_published_epochs():
    long = bof_paper.create_row_recipe(bof_paper.BLOCKS["mnist"], "gap", epochs=50)
    assert (long.start.passes[0].epochs, long.passes[0].epochs) == (50, 50)
    arguments = ["data", "-o", "m.edgeexit", "--thesis-schedule"]
    recipe = thesis.create_resnet_recipe(
        thesis.main.make_context("thesis", arguments).params["scale"]
    )
    assert (recipe.width, recipe.passes[0].size, recipe.passes[0].epochs) == (1, 32, 100)


def test_read_cifar10_in_both_layouts_returns_same_bgr_images(tmp_path):
    (images, targets), sheets = create_tinted_images(150), tmp_path / "sheets"
    sheets.mkdir()
    batch_rows = [np.arange(150)[n::5] for n in range(5)]
    names = [*(f"data_batch_{n + 1}" for n in range(5)), "test_batch"]
    for name, rows in zip(names, [*batch_rows, np.arange(60)], strict=True):
        Image.fromarray(images[rows].reshape(-1, 1024, 3)).save(sheets / f"{name}.png")
    (sheets / "train_lables.json").write_text(
        json.dumps(targets[np.concatenate(batch_rows)].tolist())
    )
    (sheets / "test_lables.json").write_text(json.dumps(targets[:60].tolist()))
    for directory in (write_cifar(tmp_path), sheets):
        training_set, test = datasets.read_cifar10(directory)
        np.testing.assert_array_equal([image for image, _ in test], images[:60, ..., ::-1])
        np.testing.assert_array_equal(
            training_set.training.images[0], images[batch_rows[1][7], ..., ::-1]
        )
        assert training_set.training.targets[0] == targets[batch_rows[1][7]]
        assert (len(training_set.training), len(training_set.validation)) == (113, 37)


@pytest.mark.parametrize("block", ["mnist", "cifar-cnn3", "fer-mobilenetv2"])
def test_bof_paper_with_wrong_directory_prints_one_error(tmp_path, block):
    arguments = [block, str(tmp_path), "-o", str(tmp_path / "m.edgeexit")]
    result = CliRunner().invoke(bof_paper.main, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert len(result.output.splitlines()) == 1
    assert str(tmp_path) in result.output
