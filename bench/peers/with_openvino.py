"""A static classifier on OpenVINO, quantised by NNCF."""

from importlib import import_module
from pathlib import Path
from typing import Any

import openvino
from numpy.typing import NDArray
from openvino.preprocess import PrePostProcessor

from bench.peers.source import FoldedModel, Run
from edgeexit.data.images import ImageArray


def convert_model(source: FoldedModel, samples: ImageArray | None, directory: Path) -> None:
    steps = PrePostProcessor(openvino.Core().read_model(source.model.SerializeToString()))
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    model = steps.build()
    if samples is not None:
        nncf = import_module("nncf")  # Slow, and not needed for a cached conversion.
        model = nncf.quantize(model, nncf.Dataset(list(samples)), subset_size=len(samples))
    openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)


def load_model(directory: Path, canvas: ImageArray, threads: int) -> Run:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # or it takes 16 bits where the processor has them
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(directory / "model.xml", "CPU", settings)
    request = compiled.create_infer_request()
    request.set_input_tensor(openvino.Tensor(canvas, shared_memory=True))

    def run_model() -> NDArray[Any]:
        probabilities: NDArray[Any] = request.infer(share_outputs=True)[0]
        return probabilities

    return run_model
