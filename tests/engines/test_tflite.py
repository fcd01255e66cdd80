import dataclasses

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given
from hypothesis import strategies as st

import edgeexit
from edgeexit.bundle.archive import read_bundle, write_bundle
from edgeexit.embedded import locate_bundle
from edgeexit.engines.tflite import OPERATOR_CODES, pack_model, validate_tflite

FASHION = read_bundle(locate_bundle("fashion"))


def edit_first_graph(edit):
    model = schema.ModelT.InitFromPackedBuf(FASHION.lowered_graphs[0])
    edit(model)
    return pack_model(model)


def set_operator(name):
    def edit_model(model):
        code = model.operatorCodes[0]
        code.builtinCode = getattr(schema.BuiltinOperator, name)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)

    return edit_model


def set_output(field, value):
    return lambda m: setattr(m.subgraphs[0].tensors[m.subgraphs[0].outputs[0]], field, value)


def load_with_first_graph(tflite_file, path):
    lowered_graphs = (tflite_file, *FASHION.lowered_graphs[1:])
    write_bundle(dataclasses.replace(FASHION, lowered_graphs=lowered_graphs), path)
    return edgeexit.load(path)


def test_operator_codes_match_schema():
    assert {
        name: getattr(schema.BuiltinOperator, name) for name in OPERATOR_CODES
    } == OPERATOR_CODES


def test_load_repacked_graph_is_accepted(tmp_path):
    assert (
        load_with_first_graph(edit_first_graph(lambda _: None), tmp_path / "m").engine == "litert"
    )


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (set_operator("WHILE"), "operator 119"),
        (set_operator("CUSTOM"), "operator 32"),
        (lambda m: m.subgraphs.append(m.subgraphs[0]), "2 subgraphs"),
        (lambda m: setattr(m.buffers[1], "offset", 64), "external data"),
        (lambda m: setattr(m, "externalBufferGroups", [schema.ExternalBufferGroupT()]), "external"),
        (set_output("externalBuffer", 1), "external tensor"),
        (set_output("isVariable", True), "variable"),
        (set_output("shapeSignature", [-1, 10]), "dynamic"),
        (set_output("type", schema.TensorType.INT32), "another type"),
        (set_output("shape", [2**20, 2**20]), "shape"),
        (set_output("name", "other"), "has the tensors"),
        (lambda m: setattr(m.subgraphs[0].operators[0], "inputs", [9999]), "invalid inputs"),
        (lambda m: setattr(m.subgraphs[0].operators[0], "inputs", []), "invalid inputs"),
        (lambda m: setattr(m.subgraphs[0].operators[0], "outputs", [-1]), "invalid inputs"),
        (lambda m: m.subgraphs[0].operators.reverse(), "invalid inputs"),
        (lambda m: m.subgraphs[0].operators.pop(), "nothing computes"),
        (lambda m: setattr(m.subgraphs[0], "inputs", [-1]), "invalid input"),
        (lambda m: setattr(m.buffers[1], "data", np.zeros(1, np.uint8)), "1 bytes for"),
    ],
)
def test_load_unsafe_graph_raises_with_cause(edit, cause, tmp_path):
    with pytest.raises(edgeexit.EdgeExitError, match=cause):
        load_with_first_graph(edit_first_graph(edit), tmp_path / "model.edgeexit")


@pytest.mark.parametrize(
    "content",
    [b"x", FASHION.graphs[0], FASHION.lowered_graphs[0][:999]],
    ids=["byte", "onnx", "truncated"],
)
def test_load_damaged_graph_raises(content, tmp_path):
    with pytest.raises(edgeexit.EdgeExitError, match="cannot run the model"):
        load_with_first_graph(content, tmp_path / "model.edgeexit")


def test_load_graph_of_another_segment_raises(tmp_path):
    with pytest.raises(edgeexit.EdgeExitError, match="has the tensors"):
        load_with_first_graph(FASHION.lowered_graphs[1], tmp_path / "model.edgeexit")


@given(st.binary(max_size=200))
def test_validate_tflite_arbitrary_bytes_raise_value_error(content):
    with pytest.raises(ValueError, match="tflite member"):
        validate_tflite(b"\x08\0\0\0TFL3" + content)
