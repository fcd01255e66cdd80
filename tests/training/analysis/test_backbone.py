import dataclasses
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from edgeexit.errors import EdgeExitError
from edgeexit.export.adopt import Preprocessing
from edgeexit.training.analysis import analyze
from edgeexit.training.analysis.backbone import render_backbone_report
from edgeexit.training.analysis.layers import Layer, load_backbone, record_layers
from edgeexit.training.analysis.sample import sample_images
from edgeexit.training.backbones import build_backbone
from edgeexit.training.network import Normalise
from tests.graph.tflite_models import build_color_classifier
from tests.models import write_colour_directory
from tests.training.analysis.pages import ParsedPage


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_colour_directory(tmp_path_factory.mktemp("colours"), 90)


@pytest.fixture(scope="module")
def sample(data_directory):
    return sample_images(data_directory, 100)


@pytest.fixture(scope="module")
def layers(sample):
    return record_layers(load_backbone("cnn-1", None, Preprocessing()), sample.create_examples(64))


def write_network(path):
    """Write a network whose first two layers preserve color, and whose third outputs grey."""
    identity, grey = np.eye(3, dtype="f4")[..., None, None], np.ones((3, 3, 1, 1), "f4")
    weights = {"w1": identity, "w2": identity, "w3": grey, "w4": np.eye(3, dtype="f4")}
    node, info = helper.make_node, helper.make_tensor_value_info
    nodes = [node("Conv", [f"x{n - 1}", f"w{n}"], [f"x{n}"]) for n in (1, 2, 3)]
    nodes += [node("GlobalAveragePool", ["x3"], ["pooled"]), node("Flatten", ["pooled"], ["flat"])]
    graph = helper.make_graph(
        [*nodes, node("MatMul", ["flat", "w4"], ["logits"])],
        "network",
        [info("x0", TensorProto.FLOAT, (1, 3, 32, 32))],
        [info("logits", TensorProto.FLOAT, (1, 3))],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def test_analyze_onnx_file_shows_layer_that_loses_class_information(tmp_path, data_directory):
    network, output = write_network(tmp_path / "net.onnx"), tmp_path / "report.html"
    with pytest.raises(EdgeExitError, match="--preprocess"):
        analyze(network, output, data_directory)
    analyze(
        network, output, data_directory, preprocessing=Preprocessing.from_preset("minus-one-to-one")
    )
    page = ParsedPage(output.read_text(encoding="utf-8"))
    early, last = (float(page.get_row(name)[1].rstrip("%")) for name in ("33% deep", "embedding"))
    assert early > 75 > 55 > last
    assert page.get_row("16 px")


def test_analyze_tflite_file_reports_its_layers(tmp_path, data_directory):
    network, output = tmp_path / "net.tflite", tmp_path / "report.html"
    network.write_bytes(build_color_classifier().to_bytes())
    analyze(
        network,
        output,
        data_directory,
        preprocessing=Preprocessing.from_preset("teachable-machine"),
    )
    assert (
        float(ParsedPage(output.read_text(encoding="utf-8")).get_row("embedding")[1].rstrip("%"))
        > 75
    )


def test_analyze_small_resnet_reports_each_block(tmp_path, data_directory):
    analyze(
        "small-resnet18", tmp_path / "report.html", data_directory, max_images=30, size=(16, 16)
    )
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = ParsedPage(html)
    assert all(page.get_row(f"block{number}") for number in range(1, 9))
    assert "no pretrained weights" in html


def test_record_layers_features_match_training_backbone(layers, sample):
    assert [layer.name for layer in layers] == ["pool1", "pool2", "fc"]
    torch.manual_seed(0)
    backbone = build_backbone("cnn-1", 32, 3, pretrained=False)
    feature_maps = Normalise(backbone)(torch.from_numpy(sample.create_examples(64).images[7])[None])
    for layer in layers:
        feature_maps = backbone.layers[layer.name].eval()(feature_maps)
        expected = feature_maps.mean((2, 3))[0].detach().numpy()
        assert layer.features[7] == pytest.approx(expected, rel=2e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("is_informative", "ms", "expected_text"),
    [
        ((False, True, True), (1, 2, 10), 'Exit("pool2"),'),
        ((True, True, True), (1, 2, 10), "An exit would save time at pool1"),
        ((False, False, True), (1, 2, 10), "No exit would save time"),
        ((False, False, False), (1, 2, 10), "no better than the majority class"),
        ((False, True, True), (1, 9.9, 10), "No exit would save time"),
    ],
)
def test_backbone_report_recommends_only_accurate_and_early_exits(
    layers, sample, data_directory, is_informative, ms, expected_text
):
    classes = torch.eye(3)[sample.targets.astype(int), :, None, None]
    noise = torch.rand(classes.shape, generator=torch.Generator().manual_seed(0))
    synthetic_layers = [
        Layer(
            layer.name,
            dataclasses.replace(
                layer.activations, ms=time, summaries=noise + 9 * has_signal * classes
            ),
        )
        for layer, has_signal, time in zip(layers, is_informative, ms, strict=True)
    ]
    page = ParsedPage(
        render_backbone_report("mobilenetv2", data_directory, sample, synthetic_layers)
    )
    assert expected_text in page.text
    assert ("majority class, so" in page.text) != any(is_informative)
    assert "too few for balanced" in page.text or "No exit" in page.text


def test_sample_images_too_few_readable_images_excludes_class(
    tmp_path, data_directory, log_messages
):
    data_directory = shutil.copytree(data_directory, tmp_path / "copy")
    assert np.bincount(sample_images(data_directory, 25).targets).tolist() in ([12, 13], [13, 12])
    for path in list((data_directory / "blue").iterdir())[2:]:
        path.write_bytes(b"")
    sample = sample_images(data_directory, 100)
    assert log_messages
    names = [path.parent.name for path in sample.paths]
    assert names == [("green", "red")[target] for target in sample.targets]
    shutil.rmtree(data_directory / "red")
    with pytest.raises(EdgeExitError, match="needs two classes"):
        sample_images(data_directory, 100)
