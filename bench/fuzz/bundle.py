"""Fuzzes the bundle: its manifest, trace and graphs with valid checksums, and the zip's bytes.

An accepted bundle must predict in every mode, and solve a new goal from its trace.
"""

import hashlib
import io
import json
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import numpy as np
import onnx
from ai_edge_litert.schema_py_generated import ModelT

import edgeexit
from bench.fuzz.cases import FuzzCase, create_small_bundle
from bench.fuzz.mutate import mutate_bytes, mutate_number, mutate_tree
from edgeexit.bundle.archive import write_bundle
from edgeexit.bundle.reader import MANIFEST_NAME, TRACE_DTYPES
from edgeexit.cascade.lowering import lower_bundle
from edgeexit.config.modes import GOALS, Goal
from edgeexit.engines.tflite import OPERATOR_CODES, pack_model
from edgeexit.names import is_valid_name

_OPERATORS = ("Abs", "Log", "Exp", "Neg", "Sqrt", "Div", "Mul", "Identity", "Shape", "Softmax")
_IMAGE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)


@contextmanager
def open_target(directory: Path) -> Iterator[FuzzCase]:
    path = directory / "model.edgeexit"
    originals = []
    for bundle in (create_small_bundle(), lower_bundle(create_small_bundle(), [_IMAGE])):
        write_bundle(bundle, path)
        with zipfile.ZipFile(path) as archive:
            originals.append({name: archive.read(name) for name in archive.namelist()})

    def run_case(rng: Random) -> None:
        path.write_bytes(_create_mutated_bundle(rng, dict(rng.choice(originals))))
        with warnings.catch_warnings(action="error"):
            model = edgeexit.load(path)
            try:
                _check_model(model, solve=rng.random() < 0.2)
            except edgeexit.EdgeExitError as error:
                # Non-finite outputs cannot be detected until the graph runs.
                if "no valid numbers" in str(error):
                    raise
                raise AssertionError(f"The bundle loads, but inference fails: {error}") from None

    yield run_case


def _check_model(model: edgeexit.Model, solve: bool) -> None:
    predictions = [model.predict(_IMAGE, mode) for mode in {*GOALS, *model.manifest.modes}]
    predictions += [*model.refine(_IMAGE), model.predict(_IMAGE, deadline_ms=1)]
    for mode in GOALS:
        expected = model.plan(mode).expected
        assert 0 <= expected.accuracy <= 1.001, expected
        assert 0 < expected.ms < 1e9, expected
    if solve:
        goal = Goal(max_loss=2, only=model.labels[:2], answer_groups=True)
        predictions.append(model.predict(_IMAGE, goal))
    for prediction in predictions:
        assert 0 <= prediction.confidence <= 1.01, prediction
        assert is_valid_name(prediction.top[0][0]), prediction


def _create_mutated_bundle(rng: Random, members: dict[str, bytes]) -> bytes:
    manifest, roll = json.loads(members.pop(MANIFEST_NAME)), rng.random()
    if roll < 0.15:
        name, dtype = rng.choice(list(TRACE_DTYPES.items()))
        members[f"trace/{name}"] = _mutate_array(rng, members[f"trace/{name}"], dtype)
    elif roll < 0.45:
        is_lowered = "segment-1.tflite" in members
        suffix, mutate_graph = (
            (".tflite", _mutate_tflite) if is_lowered else (".onnx", _mutate_onnx)
        )
        name = rng.choice([name for name in members if name.endswith(suffix)])
        members[name] = (mutate_graph if roll < 0.35 else mutate_bytes)(rng, members[name])
    manifest["sha256"] = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    if 0.45 <= roll < 0.7:  # The modes hold most of its values, and would get most changes.
        key = rng.choice(list(manifest))
        manifest |= _coerce_dict(mutate_tree(rng, {key: manifest[key]}))
    elif 0.7 <= roll < 0.85:
        manifest = mutate_tree(rng, manifest)
    text = json.dumps(manifest, ensure_ascii=False).encode()
    members[MANIFEST_NAME] = mutate_bytes(rng, text) if 0.85 <= roll < 0.9 else text

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as zip:
        for name, data in members.items():
            zip.writestr(zipfile.ZipInfo(name), data, zip.compression)
    content = file.getvalue()
    # The zip keeps its directory at the end.
    offset = rng.choice([0, len(content) - 500])
    return content[:offset] + mutate_bytes(rng, content[offset:]) if roll >= 0.9 else content


def _coerce_dict(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}


def _mutate_array(rng: Random, data: bytes, dtype: str) -> bytes:
    if rng.random() < 0.3:
        return mutate_bytes(rng, data)
    values = np.frombuffer(data, dtype).copy()
    index = rng.randrange(len(values))
    selection = rng.choice([slice(index, index + 1), slice(None), slice(len(values) // 2)])
    with suppress(OverflowError, ValueError), np.errstate(all="ignore"):
        values[selection] = mutate_number(rng)
    return values.tobytes()


def _mutate_tflite(rng: Random, data: bytes) -> bytes:
    model = ModelT.InitFromPackedBuf(data)
    (graph,) = model.subgraphs
    operator, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
    indices = [rng.randrange(-1, len(graph.tensors) + 1) for _ in range(rng.randrange(4))]
    match rng.randrange(8):
        case 0:
            code = rng.choice(model.operatorCodes)
            code.builtinCode = code.deprecatedBuiltinCode = rng.choice([*OPERATOR_CODES.values()])
        case 1:
            setattr(operator, rng.choice(["inputs", "outputs"]), indices)
        case 2:
            setattr(graph, rng.choice(["inputs", "outputs"]), indices)
        case 3:
            tensor.type = rng.randrange(12)
        case 4:
            tensor.shape = [rng.choice([0, -1, 1, 2, 3, 999]) for _ in indices]
        case 5:
            tensor.buffer, tensor.quantization = rng.randrange(len(model.buffers) + 1), None
        case 6:
            rng.shuffle(graph.operators)
        case _:
            buffer = rng.choice(model.buffers[1:])
            values = _mutate_array(rng, buffer.data.tobytes(), rng.choice(["<i4", "<f4"]))
            buffer.data = np.frombuffer(values, np.uint8)
    return pack_model(model)


def _mutate_onnx(rng: Random, data: bytes) -> bytes:
    model = onnx.load_from_string(data)
    graph = model.graph
    node, weights = rng.choice(graph.node), rng.choice(graph.initializer)
    value_info = rng.choice([*graph.input, *graph.output])
    names = [name for graph_node in graph.node for name in (*graph_node.input, *graph_node.output)]
    match rng.randrange(8):
        case 0:
            node.op_type = rng.choice(_OPERATORS)
        case 1:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            value_info.name = rng.choice(names)
        case 3:
            value_info.type.tensor_type.elem_type = rng.randrange(20)
        case 4:
            rng.choice(value_info.type.tensor_type.shape.dim).dim_value = rng.choice(
                [0, -1, 2, 2**40]
            )
        case 5:
            model.opset_import[0].version = rng.choice([0, 1, 7, 12, 21, 99])
        case _:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(weights.data_type).str
            weights.raw_data = _mutate_array(rng, weights.raw_data, dtype)
    return bytes(model.SerializeToString())
