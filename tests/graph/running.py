"""Running one graph on each engine."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel

from edgeexit.engines.onnxruntime import OnnxRuntimeEngine
from edgeexit.engines.registry import load_graph
from edgeexit.engines.tflite import pack_model
from edgeexit.graph.lowering import lower_graph


def run_onnxruntime(onnx_file, samples):
    engine = OnnxRuntimeEngine(onnx_file, 1)
    return [engine.compute_outputs(inputs) for inputs in samples]


def run_both_engines(onnx_file, samples):
    """Return all outputs on onnxruntime and on LiteRT, each as one flat array."""
    engine = load_graph("litert", lower_graph(onnx_file).serialize(), 1)
    expected, actual = run_onnxruntime(onnx_file, samples), []
    for inputs, outputs in zip(samples, expected, strict=True):
        actual.append({name: np.full_like(values, np.nan) for name, values in outputs.items()})
        engine.bind(inputs, actual[-1])()
    return flatten_outputs(expected), flatten_outputs(actual)


def flatten_outputs(outputs):
    return np.concatenate([values.ravel() for tensors in outputs for values in tensors.values()])


def is_fully_delegated(tflite_file, ignored_operators=()):
    """Return whether XNNPACK runs every operator but `ignored_operators`.

    It leaves any that it does not support to LiteRT's slow built-in kernels. LiteRT reports only
    whether there are any, so the ignored ones are first removed from the graph.
    """
    model = schema.ModelT.InitFromPackedBuf(tflite_file, 0)
    subgraph = model.subgraphs[0]
    ignored_codes = {getattr(schema.BuiltinOperator, name) for name in ignored_operators}
    subgraph.operators = [
        operator
        for operator in subgraph.operators
        if model.operatorCodes[operator.opcodeIndex].builtinCode not in ignored_codes
    ]
    consumed = {index for operator in subgraph.operators for index in operator.inputs}
    produced = {index for operator in subgraph.operators for index in operator.outputs}
    subgraph.inputs = sorted(i for i in consumed - produced if not subgraph.tensors[i].buffer)
    subgraph.outputs = sorted(produced - consumed | produced & set(subgraph.outputs))
    return CompiledModel.from_buffer(pack_model(model)).is_fully_accelerated()
