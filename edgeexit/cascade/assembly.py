"""Joining the selected stages and exits into the one graph that `partition_model` takes."""

from collections.abc import Sequence

import onnx
from onnx import helper

from edgeexit.cascade.activations import Activations
from edgeexit.cascade.branches import add_summary_nodes
from edgeexit.cascade.distilled import DistilledExit, DistilledExits
from edgeexit.cascade.tracing import IR_VERSION, trace_module
from edgeexit.graph.edit import get_opset, remove_metadata, rename_tensors, set_outputs


def assemble_model(
    activations: Sequence[Activations], exits: Sequence[DistilledExit]
) -> onnx.ModelProto:
    points = [exit_activations.branch_point for exit_activations in activations]
    stages = list({point.stage.input: point.stage.model for point in points}.values())
    examples, connections = {}, {}
    for number, recorded in enumerate(activations, 1):
        examples[f"summary_{number}"] = recorded.summaries[:1].float()
        if recorded.branch_point.logits and recorded.logits is not None:
            examples[f"logits_{number}"] = recorded.logits[:1].clone()
            connections[f"logits_{number}"] = recorded.branch_point.logits
    has_logits = [recorded.logits is not None for recorded in activations]
    heads = trace_module(DistilledExits(exits, has_logits), examples)
    outputs = [output.name for output in heads.graph.output]
    connections = {name: name for name in (*examples, *outputs)} | connections
    heads = rename_tensors(heads, lambda name: connections.get(name, f"exits/{name}"))

    opset = max(map(get_opset, stages))
    *stages, heads = (_convert_opset(part, opset) for part in (*stages, heads))
    model = helper.make_model(
        onnx.GraphProto(name="edgeexit"),
        ir_version=IR_VERSION,
        opset_imports=list({o.domain: o for stage in stages for o in stage.opset_import}.values()),
    )
    graph = model.graph
    for stage in stages:
        graph.input.extend(stage.graph.input)
        graph.node.extend(stage.graph.node)
        graph.initializer.extend(stage.graph.initializer)
        graph.value_info.extend([*stage.graph.value_info, *stage.graph.output])
    for number, point in enumerate(points, 1):
        add_summary_nodes(graph, point, f"summary_{number}")
    graph.node.extend(heads.graph.node)
    graph.initializer.extend(heads.graph.initializer)
    set_outputs(graph, outputs)
    # The quantizer stops at these tensors, and identifies nodes by their names.
    features = {point.tensor: f"features_{number}" for number, point in enumerate(points, 1)}
    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{index}"
    return remove_metadata(rename_tensors(model, lambda name: features.get(name, name)))


def _convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if get_opset(model) == opset:
        return model
    return onnx.version_converter.convert_version(model, opset)
