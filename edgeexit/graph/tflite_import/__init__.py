"""Reading a TFLite file as an ONNX graph, without TensorFlow."""
