"""Joining a bundle's ONNX segments into one graph without exits, as a baseline.

The device has no onnx package, but onnxruntime depends on protobuf. A schema of only the fields
that are edited here is enough, as protobuf preserves unknown fields.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Manifest

_OPTIONAL, _REPEATED = "LABEL_OPTIONAL", "LABEL_REPEATED"
_FIELDS: dict[str, list[tuple[str, int, str, str | None]]] = {
    "Model": [("graph", 7, _OPTIONAL, "Graph")],
    "Graph": [
        ("node", 1, _REPEATED, "Node"),
        ("initializer", 5, _REPEATED, "Tensor"),
        ("input", 11, _REPEATED, "Value"),
        ("output", 12, _REPEATED, "Value"),
        ("value_info", 13, _REPEATED, "Value"),
    ],
    "Node": [
        ("input", 1, _REPEATED, None),
        ("output", 2, _REPEATED, None),
        ("name", 3, _OPTIONAL, None),
        ("attribute", 5, _REPEATED, "Attribute"),
    ],
    "Attribute": [("g", 6, _OPTIONAL, "Graph")],
    "Tensor": [("name", 8, _OPTIONAL, None)],
    "Value": [("name", 1, _OPTIONAL, None)],
}
"""Each field's name, number, label and message type in onnx.proto. None means a string."""


def join_segments(bundle: Bundle) -> tuple[bytes, list[str]]:
    """Return the last pass as one graph that outputs the last probabilities, and its input names.

    Earlier passes, early heads and OOD scores are removed. Any tensor that the last exit takes
    from an earlier head, such as a histogram, becomes a further input.
    """
    manifest, model_class = bundle.manifest, _create_model_class()
    shared = {spec.name for spec in manifest.inputs} | {
        tensor.name for segment in manifest.segments for tensor in segment.writes
    }
    joined, needed = model_class(), {manifest.segments[-1].probabilities}
    models, carried = [], set[str]()
    for index in reversed(range(len(bundle.graphs))):
        model = model_class.FromString(bundle.graphs[index])
        _prefix_local_names(model.graph, shared, f"{index}/")
        _prune_graph(model.graph, needed - carried)
        reads = {value.name for value in model.graph.input}
        carried |= reads & find_carried_tensors(manifest, index)
        needed |= reads
        models.append(model)
    for model in reversed(models):
        if model.graph.node:
            joined.MergeFrom(model)
    graph = joined.graph
    computed = {name for node in graph.node for name in node.output}
    inputs = {value.name: value for value in graph.input if value.name not in computed}
    _replace_items(graph.input, list(inputs.values()))
    _prune_graph(graph, {manifest.segments[-1].probabilities})
    return bytes(joined.SerializeToString()), [value.name for value in graph.input]


def find_carried_tensors(manifest: Manifest, segment_index: int) -> set[str]:
    """Return the earlier heads' vectors that a segment reads beside an image or a feature map."""
    vectors = {t.name for s in manifest.segments for t in s.writes if len(t.shape) <= 2}
    reads = set(manifest.segments[segment_index].reads)
    return reads & vectors if reads - vectors else set()


def _create_model_class() -> Any:
    schema = descriptor_pb2.FileDescriptorProto(name="onnx_outline.proto")
    for message_name, fields in _FIELDS.items():
        message = schema.message_type.add(name=message_name)
        for name, number, label, type_name in fields:
            field_type = {"type_name": type_name} if type_name else {"type": "TYPE_STRING"}
            message.field.add(name=name, number=number, label=label, **field_type)
    return message_factory.GetMessages([schema])["Model"]


def _prefix_local_names(graph: Any, shared: set[str], prefix: str) -> None:
    """Prefix every name but the `shared` ones, as names may collide between segments."""

    def add_prefix(name: str) -> str:
        return name if name in shared or not name else prefix + name

    for value in (*graph.initializer, *graph.input, *graph.output, *graph.value_info):
        value.name = add_prefix(value.name)
    for node in graph.node:
        node.name = node.name and prefix + node.name
        node.input[:], node.output[:] = map(add_prefix, node.input), map(add_prefix, node.output)
        for subgraph in _iterate_subgraphs(node):
            _prefix_local_names(subgraph, shared, prefix)


def _prune_graph(graph: Any, outputs: set[str]) -> None:
    """Remove everything that `outputs` do not depend on. onnxruntime would run it regardless."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, _iterate_inputs(node)))
            nodes.append(node)
    _replace_items(graph.node, nodes[::-1])
    _replace_items(graph.output, [value for value in graph.output if value.name in outputs])
    used = {name for node in graph.node for name in _iterate_inputs(node)}
    for values in (graph.initializer, graph.input, graph.value_info):
        _replace_items(values, [value for value in values if value.name in used])


def _iterate_inputs(node: Any) -> Iterator[str]:
    """Yield the names that `node` reads, including those that its subgraphs read."""
    yield from node.input
    for subgraph in _iterate_subgraphs(node):
        for inner_node in subgraph.node:
            yield from _iterate_inputs(inner_node)


def _iterate_subgraphs(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _replace_items(field: Any, values: list[Any]) -> None:
    del field[:]
    field.extend(values)
