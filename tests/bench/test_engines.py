from importlib.util import find_spec

import numpy as np
import pytest

from bench.peers import with_onnxruntime
from bench.peers.engines import load_baselines
from edgeexit.errors import EdgeExitError
from tests.bench.graphs import create_images, write_graph

CALIBRATION_IMAGES, _ = create_images(6)
IMAGES, TARGETS = create_images(9, seed=1)


def skip_without(*modules):
    """Return a skip mark without importing: `bench.peers` must turn their telemetry off first."""
    missing = [module for module in modules if not find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}, from the `peers` extra")


def load_onnxruntime(graph, images):
    return load_baselines(graph, images, engines=["onnxruntime"])


@pytest.fixture
def graph(tmp_path):
    return write_graph(tmp_path / "static.onnx")


@pytest.mark.parametrize(
    "engine",
    [
        "onnxruntime",
        "LiteRT",
        pytest.param("OpenVINO", marks=skip_without("openvino", "nncf")),
        pytest.param("ncnn", marks=skip_without("ncnn", "pnnx")),
    ],
)
def test_load_baselines_on_each_engine_classifies_in_both_precisions(graph, engine):
    baselines = load_baselines(graph, CALIBRATION_IMAGES, engines=[engine])
    predictions = {name: [classify(p) for p in IMAGES] for name, classify in baselines.items()}
    assert predictions == {f"{engine} fp32": TARGETS, f"{engine} int8": TARGETS}


def test_load_baselines_reuses_conversions_until_graph_changes(graph, monkeypatch):
    load_onnxruntime(graph, CALIBRATION_IMAGES)
    with monkeypatch.context() as patch:
        patch.setattr(with_onnxruntime, "convert_model", lambda *_: pytest.fail("converted again"))
        load_onnxruntime(graph, CALIBRATION_IMAGES)
    write_graph(graph, class_indices=(2, 0, 1))
    for classify in load_onnxruntime(graph, CALIBRATION_IMAGES).values():
        assert [classify(image) for image in IMAGES[:3]] == [2, 0, 1]


def test_load_baselines_when_interrupted_leaves_no_files(graph, monkeypatch):
    def interrupt_conversion(source, samples, directory):
        (directory / "model.onnx").write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(with_onnxruntime, "convert_model", interrupt_conversion)
    with pytest.raises(KeyboardInterrupt):
        load_onnxruntime(graph, CALIBRATION_IMAGES)
    assert not list((graph.parent / "converted").iterdir())


@pytest.mark.parametrize("baseline", ["onnxruntime fp32", "onnxruntime int8"])
def test_load_baselines_with_wrong_conversion_raises(graph, monkeypatch, baseline):
    load = with_onnxruntime.load_model

    def load_shifted(*arguments):
        run = load(*arguments)
        return lambda: np.roll(run(), 1)

    monkeypatch.setattr(with_onnxruntime, "load_model", load_shifted)
    with pytest.raises(EdgeExitError, match=f"{baseline} disagrees with"):
        load_baselines(graph, CALIBRATION_IMAGES, engines=[baseline])


def test_load_baselines_with_misspelt_engine_suggests_name(graph):
    with pytest.raises(EdgeExitError, match="OpenVINO"):
        load_baselines(graph, CALIBRATION_IMAGES, engines=["OpenVino"])
