"""The LiteRT engine, which runs a lowered segment with XNNPACK's kernels."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from edgeexit.engines.base import Buffers
from edgeexit.engines.registry import create_engine_error
from edgeexit.engines.tflite import validate_tflite

_GetView = Callable[[], NDArray[Any]]
_STDERR = 2
_allocation_lock, _has_allocated = threading.Lock(), threading.Event()


class _Worker(NamedTuple):
    """An interpreter. It raises if invoked while a view of its memory exists, so none is kept."""

    invoke: Callable[[], None]
    inputs: dict[str, _GetView]
    outputs: dict[str, _GetView]


class LiteRTEngine:
    """A loaded TFLite graph. Any number of bindings may run it at once.

    An interpreter is not thread-safe, and holds its own packed copy of the weights. So bindings
    copy their buffers to and from an idle one, and only concurrent calls create another.
    """

    name = "litert"

    def __init__(self, tflite_file: bytes, threads: int) -> None:
        self._tflite_file, self._threads = tflite_file, threads
        try:
            validate_tflite(tflite_file)
            worker = self._create_worker()
        except (ValueError, RuntimeError) as error:
            raise create_engine_error(self.name, error) from None
        self._signature = [
            {name: _describe_array(get_view()) for name, get_view in views.items()}
            for views in (worker.inputs, worker.outputs)
        ]
        self._idle_workers = [worker]

    def bind(self, reads: Buffers, writes: Buffers) -> Callable[[], None]:
        for expected, arrays in zip(self._signature, (reads, writes), strict=True):
            if expected != (provided := {n: _describe_array(a) for n, a in arrays.items()}):
                cause = ValueError(f"its graph has the tensors {expected}, and not {provided}")
                raise create_engine_error(self.name, cause)
        sources, targets, idle_workers = [*reads.items()], [*writes.items()], self._idle_workers

        def run_graph() -> None:
            try:
                worker = idle_workers.pop()  # Atomic, so it needs no lock.
            except IndexError:
                worker = self._create_worker()
            invoke, inputs, outputs = worker
            for name, array in sources:
                inputs[name]()[...] = array
            invoke()
            for name, array in targets:
                array[...] = outputs[name]()
            idle_workers.append(worker)

        return run_graph

    def _create_worker(self) -> _Worker:
        interpreter = Interpreter(model_content=self._tflite_file, num_threads=self._threads)
        _allocate_quietly(interpreter)
        inputs, outputs = (
            {tensor["name"]: interpreter.tensor(tensor["index"]) for tensor in tensors}
            for tensors in (interpreter.get_input_details(), interpreter.get_output_details())
        )
        return _Worker(interpreter.invoke, inputs, outputs)


def load_graph(graph: bytes, threads: int) -> LiteRTEngine:
    return LiteRTEngine(graph, threads)


def _allocate_quietly(interpreter: Interpreter) -> None:
    """A process's first allocation prints a notice to stderr, which no option turns off."""
    with _allocation_lock:  # Segments may load in parallel, and any of them could print it.
        if not _has_allocated.is_set() and sys.__stderr__ is not None:
            with _discard_stderr():
                interpreter.allocate_tensors()
            _has_allocated.set()
            return
    interpreter.allocate_tensors()


@contextmanager
def _discard_stderr() -> Iterator[None]:
    saved_descriptor = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as sink:
            os.dup2(sink.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved_descriptor, _STDERR)
        os.close(saved_descriptor)


def _describe_array(array: NDArray[Any]) -> str:
    return f"{array.dtype.name}{list(array.shape)}"
