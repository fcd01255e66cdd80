"""Loading a trained classifier as ONNX, with its preprocessing, labels and output encoding."""
