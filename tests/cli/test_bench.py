import json
import sys
from xml.etree import ElementTree

import cv2
import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from onnx import numpy_helper, parser
from PIL import Image

from edgeexit.benchmark import conditions
from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.engines.tflite import pack_model
from tests.cli.runner import run_cli
from tests.models import get_colour_bundle, write_colour_directory
from tests.power.fakes import FakeSysfs, FakeVcgencmd

QUICK_OPTIONS = ("--mode", "balanced", "--threads", "1")


def run_bench(*arguments):
    return json.loads(run_cli("bench", *arguments, "--json").stdout)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colour_directory(tmp_path_factory.mktemp("data"), 90)


@pytest.fixture
def pi(tmp_path):
    """A Pi's sysfs, and the options that make bench read it."""
    sysfs = FakeSysfs(tmp_path / "sys")
    sysfs.set_board()
    (tmp_path / "pi.toml").write_text('model = "general"\n[power]\nsysfs = "sys"\n')
    return sysfs, ("--config", tmp_path / "pi.toml", *QUICK_OPTIONS)


def test_bench_with_data_measures_every_mode(colour_path, data):
    report = run_bench(colour_path, "--data", data)
    (full, *_, survival), [baseline] = report["modes"], report["baselines"]
    assert (full["mode"], full["pictures"], full["exit_shares"]) == ("full", 90, [0, 0, 1])
    assert full["accuracy"] > 0.97 > survival["accuracy"] > 0.8
    assert full["macs"] == 3 * (2**2 + 6**2 + 16**2) > survival["macs"]
    assert 0 < full["p50_ms"] <= full["p99_ms"]
    assert full["fps"] == pytest.approx(1000 / full["mean_ms"])
    assert full["peak_memory_mb"] > 20
    speed_up = baseline["mean_ms"] / survival["mean_ms"]
    assert survival["speed_up"] == pytest.approx(speed_up)
    assert survival["efficiency"] == pytest.approx(speed_up * survival["accuracy"])
    assert "expected_accuracy" not in full
    # This model's last exit adds up the earlier ones.
    assert (baseline["mode"], baseline["speed_up"], "accuracy" in baseline) == (
        "no exits",
        1,
        False,
    )


def test_bench_group_containing_target_counts_as_correct(colour_path, tmp_path):
    for label in ("blue", "red"):
        (tmp_path / label).mkdir()
        cv2.imwrite(str(tmp_path / label / "teal.png"), np.full((8, 8, 3), (130, 130, 61), "u1"))
    [mode] = run_bench(colour_path, "--data", tmp_path, "--answer-groups", *QUICK_OPTIONS)["modes"]
    assert (mode["accuracy"], mode["exit_shares"]) == (0.5, [1, 0, 0])


@pytest.mark.parametrize("measure", ["accuracy", "agreement"])
def test_bench_without_data_reports_no_measured_accuracy(measure, tmp_path):
    bundle, path = get_colour_bundle(), tmp_path / "m.edgeexit"
    manifest = replace(bundle.manifest, measure=measure)
    write_bundle(Bundle(manifest, bundle.graphs, bundle.trace), path)
    report, expected = run_bench(path, *QUICK_OPTIONS), manifest.modes["balanced"].expected
    [mode] = report["modes"]
    assert report["data"] is None
    assert not {"accuracy", "efficiency", "unknown_share"} & set(mode)
    assert mode[f"expected_{measure}"] == expected.accuracy
    assert mode["exit_shares"] == pytest.approx(expected.exit_fractions, abs=1 / mode["pictures"])
    text = run_cli("bench", path, *QUICK_OPTIONS, "--plot", tmp_path / "p.svg").stdout
    assert all(phrase in text for phrase in (f"stored {measure}", "NOT measured", "synthetic"))
    svg = (tmp_path / "p.svg").read_text()
    assert "not measured" in svg
    assert ("accuracy" in (text + svg + json.dumps(report)).lower()) == (measure == "accuracy")


def test_bench_without_model_uses_general_on_listed_thread_counts(colour_path, monkeypatch):
    monkeypatch.setattr("edgeexit.embedded.list_embedded_models", lambda: {"general": colour_path})
    rows = run_bench("--mode", "Eco", "--threads", "2, 1", "--threads", "2")["modes"]
    assert [(row["mode"], row["threads"]) for row in rows] == [("eco", 1), ("eco", 2)]
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    assert [row["threads"] for row in run_bench("--mode", "eco")["baselines"]] == [1, 2, 4]


def test_bench_on_pi_without_sensor_reports_conditions_and_estimated_energy(
    colour_path, pi, tmp_path, monkeypatch
):
    sysfs, options = pi
    sysfs.set_temperature(81.2)
    FakeVcgencmd(tmp_path / "bin", monkeypatch).set_flags(0xC)
    text = run_cli("bench", colour_path, *options).stdout
    for phrase in ("81 C at most", "Throttled: YES", "3B+): YES", "Under-voltage: no", " est. "):
        assert phrase in text
    assert "another machine" not in text
    [mode] = run_bench(colour_path, *options)["modes"]
    assert mode["energy_source"] == "estimate"
    assert 1.9 < mode["watts"] <= 5.1
    assert mode["joules_per_frame"] == pytest.approx(mode["watts"] / mode["fps"])


def test_bench_with_power_sensor_reports_measured_energy(colour_path, pi, monkeypatch):
    sysfs, options = pi
    sysfs.set_monitor(5, 1.5)
    monkeypatch.setattr(conditions, "ENERGY_WINDOW_S", 0)
    monkeypatch.setattr("edgeexit.power.sensors.FIRST_READ_TIMEOUT_S", 20)
    monkeypatch.setattr("edgeexit.power.sensors.MAX_AGE_POLLS", 100)
    [mode] = run_bench(colour_path, *options)["modes"]
    assert (mode["energy_source"], mode["watts"]) == ("sensor", 7.5)
    assert mode["joules_per_frame"] == pytest.approx(7.5 / mode["fps"])
    assert "est." not in run_cli("bench", colour_path, *options).stdout


def write_onnx(path, shape):
    """Write a network with its weights in an external file, as torch exports them."""
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        user_model (float[{shape}] x) => (float[n,8,h2,w2] y) {{ y = Conv (x, weights) }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((8, 3, 5, 5), "f4"), "weights"))
    onnx.save(model, path, format="protobuf", save_as_external_data=True)
    return path


def write_tflite(path):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")

    def create_table(table_type, **fields):
        table = table_type()
        vars(table).update(fields)
        return table

    tensors = [create_table(schema.TensorT, shape=[1, 8, 8, 3], name=name) for name in "xy"]
    connections = {"inputs": [0], "outputs": [1]}
    graph = create_table(
        schema.SubGraphT,
        tensors=tensors,
        operators=[create_table(schema.OperatorT, **connections)],
        **connections,
    )
    relu = create_table(schema.OperatorCodeT, builtinCode=schema.BuiltinOperator.RELU)
    model = create_table(
        schema.ModelT,
        version=3,
        operatorCodes=[relu],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
    )
    path.write_bytes(pack_model(model))
    return path


@pytest.mark.parametrize("name", ["Mine.ONNX", "open.onnx", "mine.tflite"])
def test_bench_against_user_model_times_it_without_accuracy(colour_path, data, tmp_path, name):
    path = tmp_path / name
    if name.endswith("tflite"):
        write_tflite(path)
    else:
        write_onnx(path, "n,3,h,w" if name == "open.onnx" else "n,3,12,16")
    options = ["--against", path, *(["--against-size", 24] if name == "open.onnx" else [])]
    _, user_model = run_bench(colour_path, "--data", data, *options, *QUICK_OPTIONS)["baselines"]
    assert (user_model["mode"], user_model["pictures"], "accuracy" in user_model) == (
        name,
        90,
        False,
    )


def test_bench_against_model_with_only_string_and_map_outputs_is_timed(colour_path, tmp_path):
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 1]>
        user_model (float[1,3,8,8] x) => (string[1,1] label, seq(map(string, float)) scores)
        <string[3] names = {"a", "b", "c"}> {
            means = ReduceMean <axes = [2, 3], keepdims = 0> (x)
            index = ArgMax <axis = 1> (means)
            label = Gather (names, index)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b", "c"]> (means)
        }""")
    onnx.save(model, tmp_path / "own.onnx")
    _, user_model = run_bench(colour_path, "--against", tmp_path / "own.onnx", *QUICK_OPTIONS)[
        "baselines"
    ]
    assert user_model["mean_ms"] > 0


def test_bench_plot_without_matplotlib_writes_svg_and_png(colour_path, data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    user_model = write_onnx(tmp_path / "a<b>&.onnx", "1,3,8,8")
    report = run_bench(
        colour_path, "--data", data, "--against", user_model, "--plot", tmp_path / "p.svg"
    )
    root = ElementTree.parse(tmp_path / "p.svg").getroot()
    assert {"survival", "a<b>&.onnx (time only)"} <= set(root.itertext())
    markers = [
        (float(marker.get("cx")), float(marker.get("cy"))) for marker in root.findall("{*}circle")
    ]
    metrics = [(mode["mean_ms"], mode["accuracy"]) for mode in report["modes"]]
    (x, y), (ms, accuracy) = np.array(markers).T, np.array(metrics).T
    assert np.corrcoef(x, ms)[0, 1] > 0.99
    assert np.corrcoef(y, accuracy)[0, 1] < -0.99
    run_cli("bench", colour_path, *QUICK_OPTIONS, "--plot", tmp_path / "new" / "p.PNG")
    with Image.open(tmp_path / "new" / "p.PNG") as image:
        assert (0, 0x72, 0xB2) in {colour for _, colour in image.getcolors(10**5)}


def test_bench_bad_input_prints_one_line(colour_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    for name in ("junk.onnx", "junk.tflite", "model.h5"):
        (tmp_path / name).write_text("junk")
    for options, message in [
        (["--against", tmp_path / "junk.onnx"], "Cannot time"),
        (["--against", tmp_path / "junk.tflite"], "pip install ai-edge-litert"),
        (["--against", tmp_path / "model.h5"], "Give an .onnx or a .tflite"),
        (["--against", write_onnx(tmp_path / "a.onnx", "n,3,h,w")], "--against-size"),
        (["--against", write_onnx(tmp_path / "b.onnx", "8,3,9,9")], "8 images at once"),
        (["--against", write_onnx(tmp_path / "c.onnx", "1,3,99999,99999")], "smaller"),
        (["--plot", tmp_path / "plot.gif"], ".png or .svg"),
    ]:
        [line] = run_cli("bench", colour_path, *options, exit_code=1).stderr.splitlines()
        assert message in line
    assert "'many'" in run_cli("bench", "--threads", "1,many", exit_code=2).stderr
