"""Static int8 quantization of an ONNX segment, in the QDQ form.

The scales are chosen so that all engines' integer arithmetic rounds identically. One differing
integer would propagate through all later layers, and change about as many predictions as
quantization itself does.
"""

from edgeexit.graph.quantization.quantizer import quantize_graph

__all__ = ["quantize_graph"]
