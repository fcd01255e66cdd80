from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

import edgeexit
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.training import Exit, Pass, checkpoint, default_recipe, fit, train, trainer
from edgeexit.training.folding import remove_parametrizations
from edgeexit.training.pipeline import fit_network
from tests.training.tiny import SHAPES, create_shapes_set, create_tiny_recipe, shapes, untrained


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "shapes.edgeexit"
    return path, train(create_shapes_set(), path, create_tiny_recipe(), "fp32")


def test_train_classifies_new_images_and_removes_temporary_files(trained):
    path, _ = trained
    model = edgeexit.load(path)
    is_correct = [model.predict(p).top[0][0] == SHAPES[target] for p, target in shapes(90, 2)]
    assert np.mean(is_correct) > 0.9
    assert list(path.parent.iterdir()) == [path]
    assert b"site-packages" not in path.read_bytes()


def test_train_computes_each_histogram_once_for_all_later_exits(trained):
    _, bundle = trained
    segments = bundle.manifest.segments
    for index, (segment, graph) in enumerate(zip(segments, bundle.graphs, strict=True)):
        nodes = onnx.load_from_string(graph).graph.node
        assert [node.op_type for node in nodes].count("Sigmoid") == 1  # one codebook
        histograms = {name for name in segment.reads if name.startswith("histogram")}
        assert histograms == {f"histogram_{n + 1}" for n in range(index)}

    image, cache = shapes(1, 3).images[0], SegmentExecutor(bundle).acquire_cache()
    for segment in range(3):
        cache.run_segment(segment, image)
    for name in ("histogram_1", "histogram_2"):
        before = np.log(cache.probabilities[2])
        cache.tensors[name] += 1
        cache.run_segment(2, image)
        assert not np.allclose(np.log(cache.probabilities[2]), before, atol=1e-3)


def flatten_weights(network):
    return torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])


def test_fit_network_interrupted_resumes_to_the_same_weights(tmp_path, monkeypatch, log_messages):
    dropout = (
        Pass(16, 1, (Exit("pool1", codewords=4), Exit("fc", "gap"))),
        Pass(12, 1, (Exit("pool2", "gap"),)),
    )
    recipe, data = (
        create_tiny_recipe(passes=dropout, fewest_steps=6, familiar_directions=0),
        create_shapes_set(),
    )
    whole = fit_network(data, recipe, tmp_path / "whole")
    other_seed = fit_network(data, replace(recipe, seed=1), tmp_path / "whole")

    steps, track = [], trainer.track_progress

    def track_with_interrupts(items, title, total):
        for step in track(items, title, total):
            steps.append(step)
            if len(steps) in (4, 10):
                raise KeyboardInterrupt
            yield step

    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_S", 0)
    monkeypatch.setattr(trainer, "track_progress", track_with_interrupts)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_network(data, recipe, tmp_path / "cut")
    resumed = fit_network(data, recipe, tmp_path / "cut")
    assert steps == [0, 1, 2, 3, 3, 4, 5, 0, 1, 2, 2, 3, 4, 5]
    assert any("Resuming" in message for message in log_messages)
    assert torch.equal(flatten_weights(resumed), flatten_weights(whole))
    assert not torch.equal(flatten_weights(other_seed), flatten_weights(whole))


@pytest.mark.parametrize("quick", [True, False])
def test_fit_network_pretrained_backbone_keeps_frozen_layers(tmp_path, monkeypatch, quick):
    monkeypatch.setattr(fit, "TEACHER_SIZE", 32)
    monkeypatch.setattr(fit, "MIN_CACHED_AUGMENTATIONS", 100)
    settings = {
        "passes": (Pass(32, 1),),
        "fewest_steps": 12,
        "batch_size": 16,
        "familiar_directions": 0,
    }
    recipe = replace(default_recipe("mobilenetv2", quick), **settings)
    before, after = untrained(recipe, 3), fit_network(create_shapes_set(), recipe, tmp_path)
    remove_parametrizations(before)
    layers = zip(before.branches[0].layers, after.branches[0].layers, strict=True)
    changed = [
        not torch.equal(flatten_weights(old), flatten_weights(new))
        for old, new in layers
        if old.state_dict()
    ]
    assert changed == [False] * 4 + [not quick] * 5


def test_fit_network_feature_loss_keeps_embedding_near_the_teacher(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "TEACHER_SIZE", 48)
    data = create_shapes_set()
    recipe = replace(
        default_recipe("mobilenetv3-small"),
        passes=(Pass(48, 1),),
        fewest_steps=15,
        batch_size=16,
        familiar_directions=0,
    )
    images = torch.from_numpy(
        np.pad(data.validation.images, ((0, 0), (4, 4), (4, 4), (0, 0)), "edge")
    )

    @torch.no_grad()
    def compute_embeddings(network):
        return network.eval().passes[0].compute_features(images)[-1].mean((2, 3))

    original = compute_embeddings(untrained(recipe, 3))
    with_loss, without_loss = (
        torch.cosine_similarity(compute_embeddings(fit_network(data, r, tmp_path)), original).mean()
        for r in (recipe, replace(recipe, feature_loss=0))
    )
    assert with_loss > without_loss + 0.05
