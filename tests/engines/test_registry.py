import dataclasses
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import edgeexit
from edgeexit.bundle.archive import read_bundle, write_bundle
from edgeexit.cli import main
from edgeexit.embedded import FASHION_SAMPLE, locate_bundle
from edgeexit.engines import registry


@pytest.fixture(scope="module")
def images():
    with np.load(FASHION_SAMPLE) as sample:
        return sample["pictures"]


def list_predictions(model, images):
    return [(answer.top[0][0], answer.exit) for answer in map(model.predict, images)]


def test_load_default_engine_is_litert_and_agrees_with_onnxruntime(images):
    default, other = edgeexit.load("fashion"), edgeexit.load("fashion", engine="ONNXRuntime")
    assert (default.engine, other.engine) == ("litert", "onnxruntime")
    assert other.with_threads(2).engine == "onnxruntime"
    pairs = zip(list_predictions(default, images), list_predictions(other, images), strict=True)
    assert np.mean([first == second for first, second in pairs]) >= 0.99


def test_load_segment_without_tflite_graph_runs_on_onnxruntime(images, colour_path, tmp_path):
    bundle = read_bundle(locate_bundle("fashion"))
    first, _, third = bundle.lowered_graphs
    write_bundle(dataclasses.replace(bundle, lowered_graphs=(first, None, third)), tmp_path / "m")
    mixed, lowered = edgeexit.load(tmp_path / "m", engine="litert"), edgeexit.load("fashion")
    assert mixed.engine == "litert+onnxruntime"
    for image in images[:20]:
        assert mixed.predict(image, "full").top[0][0] == lowered.predict(image, "full").top[0][0]
    assert edgeexit.load(colour_path, engine="litert").engine == "onnxruntime"


def test_load_without_litert_falls_back_unless_it_was_requested(monkeypatch):
    monkeypatch.setattr(registry, "is_installed", lambda name: name != "litert")
    assert edgeexit.load("fashion").engine == "onnxruntime"
    with pytest.raises(edgeexit.EdgeExitError, match="pip install ai-edge-litert"):
        edgeexit.load("fashion", engine="litert")


@pytest.mark.parametrize("engine", ["tflite", "", None, 3])
def test_load_unknown_engine_lists_choices(engine):
    with pytest.raises(edgeexit.EdgeExitError, match="auto, litert, onnxruntime"):
        edgeexit.load("fashion", engine=engine)


@pytest.mark.parametrize(
    ("engine", "expected"), [("auto", "ai_edge_litert"), ("onnxruntime", "onnxruntime")]
)
def test_load_imports_one_engine_and_prints_nothing(engine, expected):
    code = (
        f"import edgeexit, sys; edgeexit.load('fashion', engine='{engine}');"
        "print(*{'ai_edge_litert', 'onnxruntime'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == (expected, "")


def test_predict_concurrent_threads_on_litert_do_not_collide(images):
    model = edgeexit.load("fashion")
    expected = [model.predict(image, "full").top for image in images[:200]]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda image: model.predict(image, "full").top, images[:200])
        assert list(answers) == expected


def test_refine_interleaved_inferences_keep_their_own_cache(images):
    model = edgeexit.load("fashion")
    expected = [[answer.top for answer in model.refine(image)] for image in images[:2]]
    steps = zip(model.refine(images[0]), model.refine(images[1]), strict=True)
    assert [
        [answer.top for answer in per_image] for per_image in zip(*steps, strict=True)
    ] == expected


@pytest.mark.parametrize(
    ("options", "expected"), [([], "litert"), (["--engine=onnxruntime"], "onnxruntime")]
)
def test_commands_name_the_engine(options, expected):
    def run_command(*arguments):
        return CliRunner().invoke(main, [*arguments, "fashion", *options]).stdout

    assert run_command("info").count(f" {expected} ") == 3
    assert json.loads(run_command("info", "--json"))["engine"] == expected
    report = json.loads(run_command("bench", "--json", "--mode=eco", "--threads=1"))
    assert report["engine"] == expected


def test_predict_parallel_loading_prints_no_engine_notice(tmp_path):
    cv2.imwrite(tmp_path / "grey.png", np.full((32, 32, 3), 128, np.uint8))
    command = [sys.executable, "-m", "edgeexit", "predict", "general", tmp_path / "grey.png"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "XNNPACK" not in result.stderr


NEW_ENGINE_SOURCE = """
import sys
from edgeexit.engines.onnxruntime import OnnxRuntimeEngine

class NewEngine(OnnxRuntimeEngine):
    name = "new"

def load_graph(graph, threads):
    print("loaded on new", file=sys.stderr)
    return NewEngine(graph, threads)
"""


def test_registry_new_engine_is_usable_everywhere(colour_path, tmp_path):
    """A module and a row of `ENGINES` reach the option, the config key and the baseline."""
    engines = shutil.copytree(Path(edgeexit.__file__).parent, tmp_path / "edgeexit") / "engines"
    (engines / "new.py").write_text(NEW_ENGINE_SOURCE)
    source = (engines / "registry.py").read_text()
    row = '"new": EngineSpec("onnx", "onnxruntime"),'
    (engines / "registry.py").write_text(source.replace("ENGINES = {", "ENGINES = {" + row))
    (tmp_path / "config.toml").write_text('model = "general"\nengine = "new"\n')
    options = ["--engine=new", "--config=config.toml", "--mode=eco", "--threads=1", "--json"]
    command = [sys.executable, "-m", "edgeexit", "bench", colour_path, *options]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["engine"] == "new"
    assert result.stderr.count("loaded on new") == 3 + 1  # The segments and the baseline.
