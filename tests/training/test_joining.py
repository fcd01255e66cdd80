from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from edgeexit.training import Exit, Pass, default_recipe, fit
from edgeexit.training.backbones import TIMM_NAMES
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.distillation import FeatureLoss
from edgeexit.training.folding import fold_norms, remove_parametrizations
from edgeexit.training.pipeline import fit_network
from edgeexit.training.trainer import Trainer
from tests.training.tiny import create_shapes_set, create_tiny_recipe

EXITS = (Exit("pool2", codewords=8),)
CPU = torch.device("cpu")


@pytest.mark.parametrize(("optional", "sizes"), [(True, [16, 40]), (False, [16, 38, 40])])
def test_fit_network_optional_pass_without_saving_is_dropped(
    tmp_path, optional, sizes, log_messages
):
    passes = [Pass(size, 1, EXITS, optional=optional) for size in (16, 38, 40)]
    recipe = create_tiny_recipe(passes=tuple(passes), fewest_steps=30)
    network = fit_network(create_shapes_set(), recipe, tmp_path)
    assert [stage.size for stage in network.passes] == sizes
    assert sum("left out" in message for message in log_messages) == 3 - len(sizes)
    assert network.branches[-1].head.classifier.in_features == 8 * len(sizes)


def test_fit_network_other_passes_do_not_change_a_pass(tmp_path):
    def train_last_codebook(*sizes):
        recipe = create_tiny_recipe(passes=tuple(Pass(s, 1, EXITS) for s in sizes), fewest_steps=6)
        network = fit_network(create_shapes_set(), recipe, tmp_path / str(len(sizes)))
        return network.branches[-1].head.pooling.codebook[0].weight

    assert torch.equal(train_last_codebook(16), train_last_codebook(12, 16))


def test_fit_network_without_ood_score_reuses_the_checkpoint(tmp_path, log_messages):
    recipe = create_tiny_recipe(passes=(Pass(16, 1, EXITS),), fewest_steps=3)
    for directions in (8, 0):
        changed = replace(recipe, familiar_directions=directions)
        fit_network(create_shapes_set(), changed, tmp_path)
    assert log_messages.count("Resuming cnn-1 at 16 px.") == 1


def test_fit_network_teacher_of_another_backbone_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "TEACHER_SIZE", 32)
    passes = (Pass(32, 1, backbone="mobilenetv3-small"),)
    recipe = replace(default_recipe(), passes=passes, fewest_steps=6, batch_size=16)
    first, again = (
        fit_network(create_shapes_set(), recipe, tmp_path).state_dict() for _ in range(2)
    )
    assert all(torch.equal(first[name], again[name]) for name in first)


def test_fit_projection_linear_teacher_gives_low_loss():
    rng = np.random.default_rng(0)
    features = rng.normal(3, 1, (300, 8)).astype(np.float32)
    loss = FeatureLoss(((features - 3) @ rng.normal(size=(8, 20))).astype(np.float16))
    loss.fit_projection(torch.from_numpy(features[:200]), np.arange(200))
    assert loss(torch.from_numpy(features[200:]), np.arange(200, 300)) < 0.02


@pytest.mark.parametrize("name", ["mobilenetv3-small", "mobilenetv2", "resnet18"])
def test_fold_norms_keeps_the_output(name):
    torch.manual_seed(0)
    network, images = timm.create_model(TIMM_NAMES[name]), torch.randn(8, 3, 64, 64)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            torch.nn.init.normal_(module.bias, std=0.1)
    network(images)
    expected = network.eval()(images)
    for step in (fold_norms, remove_parametrizations):
        step(network)
        torch.testing.assert_close(network(images), expected, atol=2e-3, rtol=2e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())


def test_fit_passes_distillation_raises_agreement_with_the_last_pass(tmp_path):
    data = create_shapes_set()

    def predict_classes(network):
        batch = ImageBatcher(data.validation, network.size, 3, CPU).create_batch(np.arange(60))
        return network.predict_logits([batch])[-1].argmax(1)

    def measure_agreement(distillation_epochs):
        first = Pass(16, 0.1, EXITS, distillation_epochs=distillation_epochs)
        recipe = create_tiny_recipe(passes=(first, Pass(24, 12, EXITS)), fewest_steps=1)
        student, teacher = map(predict_classes, fit.fit_passes(recipe, Trainer(data, tmp_path)))
        return np.mean(student == teacher)

    assert measure_agreement(12) > 0.9 > 0.7 > measure_agreement(0)
