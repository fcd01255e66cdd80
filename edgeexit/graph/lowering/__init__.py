"""Lowering an ONNX segment to a TFLite file, without TensorFlow.

`converter` walks the graph, `operators` and `layers` translate each node, `builder` tracks each
tensor's layout and precision, and `program` holds and serializes the result.
"""

from edgeexit.graph.lowering.converter import lower_graph
from edgeexit.graph.lowering.program import Program, UnsupportedGraphError

__all__ = ["Program", "UnsupportedGraphError", "lower_graph"]
