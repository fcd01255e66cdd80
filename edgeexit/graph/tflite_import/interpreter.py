"""Running an unmodified TFLite file in LiteRT.

This file is also run as a script, so it imports nothing from edgeexit.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

_VALIDATION_TIMEOUT_SECONDS = 120


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """LiteRT logs from C++ and has no log level in Python. Its errors arrive as exceptions."""
    saved_fd = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved_fd, 2)
        os.close(saved_fd)


class TfliteInterpreter:
    """A model with one input, loaded in LiteRT and run once."""

    def __init__(self, content: bytes, input_shape: Sequence[int], keep_tensors: bool) -> None:
        """`keep_tensors` makes every tensor readable, and so turns off the XNNPACK delegate."""
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with _discard_stderr():
            self._interpreter = Interpreter(
                model_content=content,
                num_threads=1,
                experimental_op_resolver_type=resolver if keep_tensors else OpResolverType.AUTO,
                experimental_preserve_all_tensors=keep_tensors,
            )
            self._input = self._interpreter.get_input_details()[0]
            self._interpreter.resize_tensor_input(self._input["index"], input_shape)
            self._interpreter.allocate_tensors()
            self._outputs = self._interpreter.get_output_details()
            self.run_model(np.zeros(input_shape, np.float32))

    def run_model(self, values: NDArray[Any]) -> dict[int, NDArray[Any]]:
        """Return the outputs by tensor index. Input and outputs are real, not quantized, values."""
        dtype, (scale, zero_point) = self._input["dtype"], self._input["quantization"]
        if scale and np.issubdtype(dtype, np.integer):
            type_info = np.iinfo(dtype)
            values = (np.rint(values / scale) + zero_point).clip(type_info.min, type_info.max)
        self._interpreter.set_tensor(self._input["index"], np.ascontiguousarray(values, dtype))
        self._interpreter.invoke()
        outputs = {}
        for details in self._outputs:
            output, (scale, zero_point) = self.get_tensor(details["index"]), details["quantization"]
            if scale and output.dtype.kind != "f":
                output = (output.astype(np.float32) - zero_point) * scale
            outputs[details["index"]] = output
        return outputs

    def get_tensor(self, index: int) -> NDArray[Any]:
        """Return a copy of a tensor as it is stored, after the last run."""
        return np.asarray(self._interpreter.get_tensor(index))


def load_interpreters(
    content: bytes, input_shape: Sequence[int]
) -> tuple[TfliteInterpreter, TfliteInterpreter]:
    """Return one interpreter that keeps its tensors, and one with LiteRT's default settings."""
    inspectable = TfliteInterpreter(content, input_shape, keep_tensors=True)
    try:
        return inspectable, TfliteInterpreter(content, input_shape, keep_tensors=False)
    except RuntimeError:  # XNNPACK rejects some scales that the built-in kernels accept.
        return inspectable, inspectable


def validate_in_subprocess(content: bytes, input_shape: Sequence[int]) -> None:
    """Run the model once in a child process, and raise ValueError if that fails.

    LiteRT's kernels abort the process on some inconsistent files that its verifier accepts.
    """
    command = [sys.executable, "-P", __file__, *map(str, input_shape)]
    result = subprocess.run(
        command,
        input=content,
        capture_output=True,
        timeout=_VALIDATION_TIMEOUT_SECONDS,
        check=False,
    )
    if result.returncode:
        message = result.stdout.decode(errors="replace").strip()
        raise ValueError(message or f"LiteRT crashes on it, with status {result.returncode}")


if __name__ == "__main__":
    try:
        load_interpreters(sys.stdin.buffer.read(), [int(length) for length in sys.argv[1:]])
    except (ValueError, RuntimeError, MemoryError) as error:
        print(error)
        sys.exit(1)
