"""A static classifier on LiteRT with XNNPACK."""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from bench.peers.source import FoldedModel, Run
from bench.peers.with_onnxruntime import build_graph
from edgeexit.data.images import ImageArray
from edgeexit.graph.lowering import lower_graph


def convert_model(source: FoldedModel, samples: ImageArray | None, directory: Path) -> None:
    (directory / "model.tflite").write_bytes(lower_graph(build_graph(source, samples)).serialize())


def load_model(directory: Path, canvas: ImageArray, threads: int) -> Run:
    interpreter = Interpreter(str(directory / "model.tflite"), num_threads=threads)
    interpreter.allocate_tensors()
    # The interpreter cannot run while a view of its memory exists.
    view_input = interpreter.tensor(interpreter.get_input_details()[0]["index"])
    output = interpreter.get_output_details()[0]["index"]

    def run_model() -> NDArray[Any]:
        view_input()[...] = canvas
        interpreter.invoke()
        probabilities: NDArray[Any] = interpreter.get_tensor(output)
        return probabilities

    return run_model
