import dataclasses
import json
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.bundle import reader
from edgeexit.bundle.archive import check_output_path, read_bundle, write_bundle
from tests.models import create_colour_image, get_colour_bundle


def rewrite_bundle(source, target, change):
    with zipfile.ZipFile(source) as original:
        members = {name: original.read(name) for name in original.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    members["manifest.json"] = json.dumps(manifest)
    with zipfile.ZipFile(target, "w") as rewritten:
        for name, data in members.items():
            rewritten.writestr(name, data)
    return target


def test_read_bundle_round_trip_gives_same_bytes(colour_path, tmp_path):
    original, bundle = get_colour_bundle(), read_bundle(colour_path)
    assert (bundle.graphs, bundle.manifest.modes) == (original.graphs, original.manifest.modes)
    np.testing.assert_array_equal(bundle.trace.probabilities, original.trace.probabilities)
    write_bundle(bundle, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == colour_path.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(format=3, segments="new"), "format 3.*Upgrade edgeexit"),
        (lambda _, files: files.update({"segment-2.onnx": b"x"}), "segment-2.onnx fails its check"),
        (lambda _, files: files.pop("trace/targets"), "trace/targets"),
        (lambda m, _: m["labels"].append("pink"), "one probability for each label"),
        (lambda m, _: m["labels"].__setitem__(2, "Blue"), "two labels are the same"),
        (lambda m, _: m["segments"].reverse(), "which nothing writes"),
        (lambda m, _: m["groups"].update(warm=["pink"]), "a label that the model lacks"),
        (lambda m, _: m["modes"]["eco"]["thresholds"]["sure"].pop(), "one value for each exit"),
        (lambda m, _: m["segments"][0]["writes"][0].update(shape=[10**9]), "tensors hold over"),
        (lambda m, _: m["segments"][0]["writes"][0].update(shape=[1] * 99), "length <= 8"),
        (lambda m, _: m["labels"].__setitem__(2, " "), "blank or invisible name"),
        (lambda m, _: m["labels"].__setitem__(2, "\x1b[2J"), "blank or invisible name"),
        (lambda m, _: m["inputs"].append(m["inputs"][0]), "two inputs have the same name"),
        (lambda m, _: m["modes"].pop("eco"), "lacks the mode 'eco'"),
        (lambda m, _: m["modes"].update(Mine=m["modes"]["eco"]), "plain lower case"),
        (lambda m, _: m["modes"]["eco"]["goal"].update(only=["pink"]), "some labels only"),
        (lambda m, _: m["modes"]["eco"]["expected"].update(accuracy=2), "expected.accuracy"),
        (lambda m, _: m["modes"]["eco"]["expected"].update(ms=0), "expected.ms"),
        (lambda m, _: m["modes"]["eco"]["thresholds"].update(sure=[1e39] * 3), "sure"),
        (lambda _, files: files.update({f"{n}.txt": b"" for n in range(2500)}), "is damaged"),
        (lambda m, _: m["inputs"][0].update(width=5), "cannot run the model"),
        (lambda m, _: m["segments"][2]["writes"][0].update(shape=[1, 4]), "cannot run the model"),
    ],
)
def test_load_inconsistent_bundle_raises_with_cause(colour_path, tmp_path, change, message):
    with pytest.raises(EdgeExitError, match=message):
        edgeexit.load(rewrite_bundle(colour_path, tmp_path / "bad.edgeexit", change))


@given(
    position=st.floats(0, 1, exclude_max=True),
    bit_mask=st.integers(1, 255),
    is_truncated=st.booleans(),
)
def test_load_corrupted_byte_raises_or_has_no_effect(
    colour_path, tmp_path_factory, position, bit_mask, is_truncated
):
    data = bytearray(colour_path.read_bytes())
    # Squaring favours the end, where the zip keeps its directory.
    index = min(int((1 - position**2) * len(data)), len(data) - 1)
    data[index] ^= bit_mask
    path = tmp_path_factory.mktemp("damaged") / "m.edgeexit"
    path.write_bytes(data[:index] if is_truncated else data)
    try:
        model = edgeexit.load(path)
    except EdgeExitError:
        return
    assert model.manifest == read_bundle(colour_path).manifest
    assert model.predict(create_colour_image("red")).label == "red"


def test_read_bundle_oversized_when_decompressed_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "bomb", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("manifest.json", bytes(2**21))
    with pytest.raises(EdgeExitError, match="over 1 MB"):
        read_bundle(tmp_path / "bomb")


@pytest.mark.parametrize("field", ["probabilities", "ood_scores"])
@pytest.mark.parametrize("value", [np.nan, -1e38])
def test_read_bundle_trace_out_of_range_raises(tmp_path, field, value):
    bundle = get_colour_bundle()
    values = np.full_like(getattr(bundle.trace, field), value)
    trace = dataclasses.replace(bundle.trace, **{field: values})
    write_bundle(dataclasses.replace(bundle, trace=trace), tmp_path / "m")
    with pytest.raises(EdgeExitError, match="its trace holds"):
        read_bundle(tmp_path / "m")


def test_refine_graph_overflows_on_image_raises(tmp_path):
    bundle = get_colour_bundle()
    graph = onnx.load_from_string(bundle.graphs[0])
    scale = next(tensor for tensor in graph.graph.initializer if tensor.name == "to_logits")
    scale.raw_data = np.float32(3e38).tobytes()
    graphs = (graph.SerializeToString(), *bundle.graphs[1:])
    write_bundle(dataclasses.replace(bundle, graphs=graphs), tmp_path / "m")
    model = edgeexit.load(tmp_path / "m")
    with pytest.raises(EdgeExitError, match="no valid numbers"):
        next(model.refine(create_colour_image("red")))


def test_load_graph_with_external_weights_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = get_colour_bundle()
    graph = onnx.load_from_string(bundle.graphs[0])
    offset = next(tensor for tensor in graph.graph.initializer if tensor.name == "mean_brightness")
    (tmp_path / "outside").write_bytes(offset.raw_data)
    onnx.external_data_helper.set_external_data(offset, "outside")
    offset.ClearField("raw_data")
    graphs = (graph.SerializeToString(), *bundle.graphs[1:])
    write_bundle(dataclasses.replace(bundle, graphs=graphs), tmp_path / "m")
    with pytest.raises(EdgeExitError, match="cannot run the model"):
        edgeexit.load(tmp_path / "m")


def test_write_bundle_invalid_manifest_writes_nothing(tmp_path):
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, labels=("blue", "green", "two\nlines"))
    with pytest.raises(EdgeExitError, match="blank or invisible name"):
        write_bundle(dataclasses.replace(bundle, manifest=manifest), tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_check_output_path_existing_file_must_be_a_bundle(colour_path, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"precious")
    (tmp_path / "model.zip").write_bytes(colour_path.read_bytes())
    with pytest.raises(EdgeExitError, match="exists and is no model"):
        check_output_path(tmp_path / "photo.jpg")
    with pytest.raises(EdgeExitError, match="is a directory"):
        check_output_path(tmp_path)
    assert check_output_path(tmp_path / "model.zip").exists()
    assert check_output_path(tmp_path / "new" / "m.edgeexit").parent.is_dir()
