"""End to end, from a network to a bundle that predicts."""

import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from scipy.special import softmax
from torch import nn

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.cascade.networks.sources import load_network
from edgeexit.cascade.stages import create_stage
from edgeexit.cli import main
from edgeexit.export.adopt import Preprocessing, adopt, early_stages, pipeline
from edgeexit.export.adopt.dataset import load_images, split_images
from tests.export.adopt.networks import LABELS, SIZE, colour_network, compute_original_output, save
from tests.export.adopt.test_networks import load_classifier
from tests.models import create_colour_image, generate_labelled_images, write_colour_directory
from tests.runtime.test_unlabelled_calibration import generate_background_frames, write_video

SIGNED = "minus-one-to-one"
NEW = [image for image, _ in generate_labelled_images(300, seed=7)]


def predict_full_probabilities(model, image):
    top = dict(model.predict(image, "full").top)
    return [top[label] for label in model.labels]


def test_adopt_unlabelled_images_modes_agree_with_the_original(tmp_path, unlabelled):
    network, output = colour_network(nhwc=True, batch="n"), tmp_path / "m.edgeexit"
    source = save(network, tmp_path / "m.onnx", names=str(dict(enumerate(LABELS))))
    arguments = [source, "-o", output, "--data", unlabelled, "--mean", "0.5", "--std", "0.5"]
    arguments += ["--channel-order", "RGB", "--precision", "fp32"]
    result = CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "agreement" in result.stdout
    assert "Dropping the exit at" in result.stderr
    model = edgeexit.load(output)
    expected = softmax([compute_original_output(network, image) for image in NEW], axis=1)
    np.testing.assert_allclose(
        [predict_full_probabilities(model, p) for p in NEW], expected, atol=1e-4
    )
    predictions = [model.predict(image, "eco") for image in NEW]
    assert (
        np.mean([LABELS.index(a.top[0][0]) for a in predictions] == expected.argmax(axis=1)) > 0.94
    )
    assert np.mean([prediction.exit == 1 for prediction in predictions]) > 0.7
    assert model.plan("eco").expected.ms < sum(model.timings) / 2
    assert model.predict(np.full((32, 32, 3), (255, 0, 255), np.uint8)).outcome == "unknown"


@pytest.fixture
def small_network(monkeypatch, tmp_path):
    """Replaces the download by a network of other classes, and counts every network as slow."""
    path = save(colour_network(side="any", binary=True), tmp_path / "small.onnx")
    asked = []

    def load_small_network(name, size):
        asked.append(name)
        return replace(
            load_network(path, size), size=size, preprocessing=Preprocessing.from_preset(SIGNED)
        )

    monkeypatch.setattr(early_stages, "load_network", load_small_network)
    monkeypatch.setattr(early_stages, "PRETRAINED_STAGE_SIDES", (16,))
    monkeypatch.setattr(early_stages, "PRETRAINED_STAGE_MIN_MACS", 1e6)
    return SimpleNamespace(path=path, asked=asked)


def test_adopt_slow_network_gets_a_pretrained_first_stage(
    tmp_path, unlabelled, small_network, monkeypatch
):
    monkeypatch.setattr(pipeline, "BRANCH_DEPTHS", ())  # so that no inner exit competes with it
    network_file = save(colour_network(flatten=True), tmp_path / "m.onnx")
    options = {"preprocessing": SIGNED, "labels": LABELS, "precision": "fp32"}
    bundle = adopt(network_file, tmp_path / "m", unlabelled, **options)
    assert bundle.manifest.source["exits"] == "16 px by small.onnx; 32 px"
    model, original = edgeexit.Model(bundle), load_classifier(network_file)
    predictions = [model.predict(image, "eco") for image in NEW]
    expected = [LABELS[original.compute_probabilities(image).argmax()] for image in NEW]
    assert (
        np.mean([a.top[0][0] == label for a, label in zip(predictions, expected, strict=True)])
        > 0.93
    )
    assert np.mean([prediction.exit == 1 for prediction in predictions]) > 0.5


def test_find_pretrained_stages_downloads_only_if_useful(network_file, small_network, log_messages):
    classifier = load_classifier(network_file)
    base, light = (create_stage(classifier, (n, n), "base", "base") for n in (SIZE, 8))
    default, named = (early_stages.EarlyStages(classifier, LABELS, w) for w in (None, [16]))
    assert (
        default.find_pretrained_stages(light, True)
        == default.find_pretrained_stages(base, False)
        == []
    )
    assert named.find_pretrained_stages(base, True) == small_network.asked == []
    assert [str(end) for end in default.find_pretrained_stages(base, True)] == [
        "16 px by small.onnx"
    ]
    small_network.path.unlink()
    assert default.find_pretrained_stages(base, True) == []
    assert "Continuing without that stage" in log_messages[-1]


def test_add_candidates_stage_slower_than_cascade_is_skipped(network_file, log_messages):
    fitted = []
    default = early_stages.EarlyStages(load_classifier(network_file), LABELS, None)
    candidates = SimpleNamespace(can_fit=False, add_stage=fitted.extend)
    candidates.estimate_mean_ms = lambda: fitted[0].ms if fitted else np.inf
    default.add_candidates(candidates, NEW, np.arange(3))
    assert [str(activations.branch_point) for activations in fitted] == ["16 px"]
    assert log_messages[0].startswith("Not trying 24 px")


def test_adopt_fixed_size_network_gets_int8_exits_across_skip_connections(
    tmp_path, labelled, log_messages
):
    source = save(colour_network(flatten=True), tmp_path / "m.onnx")
    bundle = adopt(
        source,
        tmp_path / "m.edgeexit",
        labelled,
        preprocessing=SIGNED,
        keep_all=True,
        precision="int8",
    )
    manifest = bundle.manifest
    assert (manifest.labels, manifest.measure) == (LABELS, "accuracy")
    assert any("no low-resolution pass" in message for message in log_messages)
    assert len(manifest.segments) >= 4
    assert max(len(segment.reads) for segment in manifest.segments) > 2
    assert all(b"QuantizeLinear" in graph for graph in bundle.graphs)
    assert (bundle.trace.probabilities.argmax(axis=-1) == bundle.trace.targets).mean() > 0.85


@pytest.mark.parametrize("static", [True, False])
def test_adopt_quantized_network_keeps_its_probabilities(tmp_path, network_file, labelled, static):
    source = tmp_path / "int8.onnx"
    if static:
        feeds = (
            {"input": (p[None, ..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1).astype("f4")}
            for p in NEW[:20]
        )
        reader = SimpleNamespace(get_next=partial(next, feeds, None))
        quantize_static(network_file, source, reader, activation_type=QuantType.QUInt8)
    else:
        quantize_dynamic(network_file, source, weight_type=QuantType.QUInt8)
    options = {"preprocessing": SIGNED, "passes": [16], "keep_all": True}
    bundle = adopt(source, tmp_path / "m", labelled, **options)
    assert {segment.precision for segment in bundle.manifest.segments} == {"int8"}
    assert ("32 px, " in bundle.manifest.source["exits"]) >= static
    model, original = edgeexit.Model(bundle), load_classifier(source)
    expected = [original.compute_probabilities(image) for image in NEW[:40]]
    np.testing.assert_allclose(
        [predict_full_probabilities(model, p) for p in NEW[:40]], expected, atol=1e-4
    )


@pytest.mark.parametrize("labels", [LABELS, None])
def test_load_images_reads_each_file_once(tmp_path, labels):
    directory = tmp_path / "data"
    (directory / "red").mkdir(parents=True)
    for name, size in (("large", (300, 400)), ("small", (20, 30))):
        cv2.imwrite(str(directory / "red" / f"{name}.png"), create_colour_image("red", size))
    for label in ("blue", "green"):
        shutil.copytree(directory / "red", directory / label)
    images = load_images([directory], labels, 256).images
    shutil.rmtree(directory)
    np.testing.assert_allclose(images[0], create_colour_image("red", (256, 256)), atol=2)
    np.testing.assert_array_equal(images[1], create_colour_image("red", (20, 30)))


def test_adopt_class_without_images_is_still_predicted(tmp_path, network_file):
    directory = write_colour_directory(tmp_path / "data", 120, class_fractions=(0.5, 0.5, 0))
    options = {"preprocessing": SIGNED, "labels": LABELS, "precision": "fp32"}
    bundle = adopt(network_file, tmp_path / "m", directory, unlabelled=True, **options)
    prediction = edgeexit.Model(bundle).predict(create_colour_image("red"), "survival")
    assert (prediction.label, prediction.exit) == ("red", 1)
    assert len(bundle.graphs) > 1


class Branched(nn.Module):
    def __init__(self, has_heads):
        super().__init__()
        self.has_heads = has_heads
        self.stem, self.block = nn.Conv2d(3, 4, 3, stride=2), nn.Conv2d(4, 4, 3, padding=1)
        self.early, self.late = nn.Linear(4, 3), nn.Linear(4, 3)
        for layer, weights in ((self.stem, torch.eye(4, 3)[..., None, None] / 9), (self.block, 0)):
            layer.weight.data = 0.05 * layer.weight.data + weights
            layer.bias.data *= 0
        self.early.weight.data, self.late.weight.data = (
            n * torch.eye(3, 4).flip(0) for n in (9, 30)
        )

    def forward(self, x):
        first = self.stem(x)
        late = self.late((first + self.block(first)).mean((2, 3)))
        return [self.early(first.mean((2, 3))), late] if self.has_heads else late


@pytest.mark.parametrize("has_heads", [False, True])
def test_adopt_torch_module_branches_at_named_layers_or_built_in_heads(
    tmp_path, labelled, has_heads
):
    torch.manual_seed(0)
    module = Branched(has_heads)
    options = {"preprocessing": SIGNED, "size": SIZE, "passes": (), "keep_all": True}
    layers = () if has_heads else ("stem",)
    bundle = adopt(module, tmp_path / "m", labelled, branch_at=layers, precision="fp32", **options)
    assert module.training
    model = edgeexit.Model(bundle)
    assert len(model.timings) == 2
    for image in NEW[:20]:
        x = torch.tensor(image[..., ::-1] / 127.5 - 1).permute(2, 0, 1)[None].float()
        with torch.no_grad():
            early, late = module(x) if has_heads else (None, module(x))
        np.testing.assert_allclose(
            predict_full_probabilities(model, image), late.softmax(1)[0], atol=1e-4
        )
        if has_heads:
            assert next(model.refine(image)).top[0][0] == LABELS[early.argmax()]
    assert next(model.refine(create_colour_image("red"))).top[0][0] == "red"


@pytest.mark.parametrize(
    ("option", "message"),
    [({"precision": "int4"}, "precision is 'int4'"), ({"passes": ["96"]}, "A pass is '96'")],
)
def test_adopt_invalid_option_is_refused(tmp_path, network_file, labelled, option, message):
    with pytest.raises(EdgeExitError, match=message):
        adopt(network_file, tmp_path / "m.edgeexit", labelled, preprocessing="imagenet", **option)


def test_adopt_missing_layer_suggests_the_nearest(tmp_path, labelled):
    with pytest.raises(EdgeExitError, match="Did you mean 'block'"):
        adopt(Branched(False), tmp_path / "m", labelled, size=SIZE, branch_at=["blok"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ("green", "red", "blue")}, "reads 'green' as 'red'.*label order"),
        ({"preprocessing": Preprocessing.from_preset("caffe")}, "channel order"),
        (
            {"preprocessing": Preprocessing(channel_order="rgb", mean=(0, 0.5, 1), std=(0.5,))},
            "chance gets 33.3%.*scaling.*channel order.*label order.*With --preprocess",
        ),
    ],
)
def test_adopt_wrong_preprocessing_or_labels_is_refused(
    tmp_path, network_file, labelled, options, message
):
    with pytest.raises(EdgeExitError, match=message):
        adopt(network_file, tmp_path / "m", labelled, **{"preprocessing": SIGNED, **options})
    assert not (tmp_path / "m").exists()


def test_split_images_dominant_class_is_subsampled(tmp_path, log_messages):
    directory = write_colour_directory(tmp_path, 400, class_fractions=(0.88, 0.06, 0.06))
    image_set = load_images([directory], LABELS, 64)
    parts = split_images(image_set, image_set.targets, LABELS)
    counts = np.bincount(image_set.targets[np.concatenate([parts.fitting, parts.validation])])
    assert counts[0] == counts[1:].max()
    assert counts[1:].tolist() == np.bincount(image_set.targets)[1:].tolist()
    assert "show 'blue'" in log_messages[0]


def test_adopt_video_of_one_class_gets_no_early_exit(tmp_path, network_file, log_messages):
    video = write_video(tmp_path / "feeder.avi", generate_background_frames(60))
    options = {"preprocessing": SIGNED, "labels": LABELS, "precision": "fp32", "passes": [16]}
    bundle = adopt(network_file, tmp_path / "m", video, **options)
    assert len(bundle.graphs) == 1
    assert any("No early exit" in message for message in log_messages)
    assert edgeexit.Model(bundle).predict(create_colour_image("red"), "survival").label == "red"


def test_split_images_val_directory_is_the_validation_set(tmp_path, labelled, log_messages):
    shutil.copytree(labelled, tmp_path / "train")
    write_colour_directory(tmp_path / "val", 30, seed=5)
    (tmp_path / "val" / "red" / "broken.jpg").write_bytes(b"")
    image_set = load_images([tmp_path], LABELS, 64)
    parts = split_images(image_set, image_set.targets, LABELS)
    assert (len(parts.fitting), len(parts.validation)) == (90, 30)
    assert "broken.jpg" in log_messages[0]
