"""Reading, rewriting and converting ONNX graphs, without torch. Needs the `train` extra."""
