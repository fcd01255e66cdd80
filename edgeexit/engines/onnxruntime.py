"""The onnxruntime engine, which runs any ONNX graph."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from edgeexit.engines.base import Buffers
from edgeexit.engines.registry import create_engine_error


class OnnxRuntimeEngine:
    """A loaded ONNX graph. Any number of bindings may run it at once."""

    name = "onnxruntime"

    def __init__(self, onnx_file: bytes | Path, threads: int) -> None:
        """Only a graph that is given by its path may keep its weights in files beside it."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # Its errors are raised as exceptions anyway.
        # Idle threads would spin, and drain the battery between frames.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Otherwise 8-bit weights saturate on x86 processors that lack dot product instructions.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if isinstance(onnx_file, bytes):
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", os.devnull
            )
        try:
            self._session = onnxruntime.InferenceSession(
                onnx_file, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise create_engine_error(self.name, error) from None
        # It would keep the whole file, for a fallback that is disabled.
        self._session._model_bytes = None

    def describe_inputs(self) -> list[tuple[str, list[int | None], str]]:
        """Return each input's name, shape and numpy type. A dynamic size is None."""
        return [
            (
                argument.name,
                [side if isinstance(side, int) and side > 0 else None for side in argument.shape],
                argument.type.replace("(float)", "(float32)").removeprefix("tensor(").rstrip(")"),
            )
            for argument in self._session.get_inputs()
        ]

    def compute_outputs(self, reads: Buffers) -> Buffers:
        """Run once, unbound, and return the outputs that are tensors."""
        names = [output.name for output in self._session.get_outputs()]
        outputs = zip(names, self._session.run(names, reads), strict=True)
        return {name: value for name, value in outputs if isinstance(value, np.ndarray)}

    def bind(self, reads: Buffers, writes: Buffers) -> Callable[[], None]:
        """Return a call that runs the graph in place on these arrays, which the caller keeps."""
        binding = self._session.io_binding()
        run = partial(self._session.run_with_iobinding, binding)
        try:
            # Each OrtValue shares its array's memory.
            for name, array in reads.items():
                binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
            for name, array in writes.items():
                binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
        except Exception as error:
            raise create_engine_error(self.name, error) from None
        return run


def load_graph(graph: bytes, threads: int) -> OnnxRuntimeEngine:
    return OnnxRuntimeEngine(graph, threads)
