from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from edgeexit import EdgeExitError
from edgeexit.cascade.heads import BagOfFeatures
from edgeexit.training import Exit, Pass, default_recipe
from edgeexit.training.backbones import TIMM_NAMES
from tests.training.tiny import untrained


def create_blank_batch(size, channels=3):
    return torch.zeros(1, size, size, channels, dtype=torch.uint8)


def test_compute_histogram_matches_the_published_formula():
    torch.manual_seed(0)
    pooling, features = BagOfFeatures(5, codewords=4, regions=2).eval(), torch.randn(1, 5, 6, 6)
    codewords = pooling.codebook[0].weight.detach()[:, :, 0, 0].numpy() / 2
    similarity = (np.tanh(np.einsum("kc,cyx->kyx", codewords, features[0])) + 1) / 2
    membership = similarity / similarity.sum(axis=0)
    expected = membership.reshape(4, 2, 3, 2, 3).mean(axis=(2, 4))
    np.testing.assert_allclose(
        pooling.compute_histogram(features)[0].detach() / 4, expected, atol=1e-4
    )


def test_bag_of_features_zero_similarity_is_finite():
    pooling = BagOfFeatures(1, codewords=3, regions=1).eval()
    torch.nn.init.ones_(pooling.codebook[0].weight)
    assert pooling(torch.full((1, 1, 2, 2), -1e4)).isfinite().all()


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize(
    ("head", "regions", "widths"), [("gap", 1, (32, 64)), ("bof", 1, (8, 8)), ("bof", 2, (32, 32))]
)
def test_exit_head_reads_earlier_histogram_only_if_hierarchical(
    head, regions, widths, hierarchical
):
    exits = tuple(Exit(after, head, 8, regions, hierarchical) for after in ("pool1", "pool2"))
    recipe = replace(default_recipe("cnn-1"), passes=(Pass(28, 1, exits),), channels=1)
    network = untrained(recipe, classes=10).eval()
    tensors = network(create_blank_batch(28, 1))
    assert (tensors["histogram_1"].shape[1], tensors["histogram_2"].shape[1]) == widths
    tensors["probabilities_2"][0, 0].backward(inputs=[tensors["histogram_1"]])
    assert (tensors["histogram_1"].grad is not None) == hierarchical


@pytest.mark.parametrize("name", ["cnn-1", "cnn-2", "cnn-3"])
def test_default_recipe_published_cnn_has_three_outputs(name):
    tensors = untrained(default_recipe(name), classes=4).eval()(create_blank_batch(32))
    assert [tensors[f"probabilities_{n}"].shape for n in (1, 2, 3)] == [(1, 4)] * 3


@pytest.mark.parametrize("name", TIMM_NAMES)
def test_timm_backbone_on_bgr_bytes_equals_timm_on_normalized_rgb(name):
    recipe = replace(default_recipe(name), passes=(Pass(64, 1),), pretrained=False)
    torch.manual_seed(0)
    stage = untrained(recipe, classes=2).passes[0].train()
    torch.manual_seed(0)
    original = timm.create_model(TIMM_NAMES[name], num_classes=0).train()
    bgr = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(original.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = original.forward_features(((bgr.flip(3) / 255 - mean) / std).permute(0, 3, 1, 2))
    torch.testing.assert_close(stage.compute_features(bgr)[-1], expected, atol=0.01, rtol=0.01)


def test_default_recipe_has_hierarchical_bof_heads_at_increasing_sizes():
    recipe = replace(default_recipe(), pretrained=False)
    network = untrained(recipe, classes=5)
    sizes = [stage.size for stage in network.passes]
    assert len(sizes) > 1
    assert sizes == sorted(sizes)
    widths = np.cumsum([branch.head.pooling.width for branch in network.branches])
    assert all(isinstance(branch.head.pooling, BagOfFeatures) for branch in network.branches)
    assert [branch.head.classifier.in_features for branch in network.branches] == widths.tolist()


@pytest.mark.parametrize(
    ("exits", "message"),
    [
        ((Exit("pool3"),), "no layer 'pool3'.*pool1, pool2, fc"),
        ((Exit("pool2"), Exit("pool1")), "out of order"),
        ((Exit("pool2", regions=9),), "no 9x9 regions"),
        ((Exit("pool2", "fisher"),), "no exit head 'fisher'.*bof"),
        ((), "each pass an exit"),
    ],
)
def test_pass_network_invalid_exits_are_refused(exits, message):
    with pytest.raises(EdgeExitError, match=message):
        untrained(replace(default_recipe("cnn-1"), passes=(Pass(28, 1, exits),)), classes=2)


@pytest.mark.parametrize("channels", [1, 3])
def test_prepare_export_batch_of_one_keeps_the_outputs(channels):
    network = untrained(replace(default_recipe("cnn-1"), channels=channels), classes=4).eval()
    network.branches[0].ood_score.directions.normal_(std=0.01)
    images = torch.randint(0, 256, (2, 32, 32, channels), dtype=torch.uint8)
    expected = {name: tensor[:1] for name, tensor in network(images).items()}
    torch.testing.assert_close(network.prepare_export()(images[:1]), expected, atol=1e-4, rtol=1e-4)
