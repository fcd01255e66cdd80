"""The baselines that modes are compared with: the network without exits, and a user's model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.reader import MAX_BYTES
from edgeexit.data.images import ImageArray
from edgeexit.engines.base import Buffers
from edgeexit.engines.registry import AUTO, group_engines_by_format, load_graph, load_segment
from edgeexit.errors import EdgeExitError
from edgeexit.names import to_printable
from edgeexit.runtime.preprocess import resize_into

NO_EXITS = "no exits"
_MAX_INPUT_VALUES = 64 * 2**20

_BoundNetwork = tuple[Callable[[], None], set[str]]
"""A call that runs the network, and the names of the tensors that it reads."""
_PreparedModel = tuple[list[NDArray[Any]], Callable[[], object]]
"""The model's random inputs, and a call that runs it on them."""


class Baseline(NamedTuple):
    name: str
    classify: Callable[[ImageArray], int]
    is_scored: bool
    """Whether its predictions are valid. Otherwise it can only be timed."""


def create_no_exits_baseline(bundle: Bundle, engine_name: str, threads: int) -> Baseline:
    """Return the last pass with minimal overhead: resize, run, argmax.

    `engine_name` is the `Model.engine` of the modes. The baseline runs on its TFLite engine if it
    has one and the whole pass is lowered, and otherwise on its ONNX engine.
    """
    manifest, engines = bundle.manifest, group_engines_by_format(engine_name)
    tensors = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in manifest.inputs}
    tensors |= {t.name: np.zeros(t.shape, "f4") for s in manifest.segments for t in s.writes}
    bound = None
    if "tflite" in engines:
        bound = _bind_lowered(bundle, tensors, engines["tflite"], threads)
    run, read_names = bound or _bind_joined(bundle, tensors, engines.get("onnx", AUTO), threads)
    probabilities = tensors[manifest.segments[-1].probabilities]
    buffers = [(spec, tensors[spec.name][0]) for spec in manifest.inputs if spec.name in read_names]

    def classify(image: ImageArray) -> int:
        for spec, buffer in buffers:
            resize_into(spec.select_region(image), buffer)
        run()
        return int(probabilities.argmax())

    return Baseline(NO_EXITS, classify, is_scored=len(buffers) == len(read_names))


def load_user_baseline(path: Path, threads: int, size: int | None) -> Baseline:
    """Return a resize and a run of an ONNX or TFLite file. `size` sets any dynamic image side.

    The file does not specify its input normalisation, so it runs on noise, without that step.
    """
    prepare = {".onnx": _prepare_onnx, ".tflite": _prepare_tflite}.get(path.suffix.lower())
    if prepare is None:
        raise EdgeExitError(f"Cannot time {path.name}. Give an .onnx or a .tflite file.")
    if path.stat().st_size > MAX_BYTES:
        raise EdgeExitError(f"{path} is over {MAX_BYTES >> 20} MB. Use a smaller model.")
    try:
        inputs, run = prepare(path, threads, size)
        run()
    except EdgeExitError as error:
        raise EdgeExitError(f"Cannot time {path}: {error}") from None
    except Exception as error:  # The engines' errors share no other base class.
        cause = " ".join(str(error).split())
        raise EdgeExitError(f"Cannot time {path}: {cause.rstrip('.')}. Check the file.") from None
    image_shapes = filter(None, (_get_image_shape(array.shape) for array in inputs))
    buffers = [np.zeros(shape, np.uint8) for shape in image_shapes]

    def classify(image: ImageArray) -> int:
        for buffer in buffers:
            resize_into(image, buffer)
        run()
        return 0

    return Baseline(to_printable(path.name), classify, is_scored=False)


def _bind_joined(bundle: Bundle, tensors: Buffers, engine_name: str, threads: int) -> _BoundNetwork:
    from edgeexit.benchmark.onnx_joining import join_segments

    graph, input_names = join_segments(bundle)
    engine = load_segment({"onnx": graph}, threads, engine_name)
    output_name = bundle.manifest.segments[-1].probabilities
    reads = {name: tensors[name] for name in input_names}
    return engine.bind(reads, {output_name: tensors[output_name]}), set(reads)


def _bind_lowered(
    bundle: Bundle, tensors: Buffers, engine_name: str, threads: int
) -> _BoundNetwork | None:
    """The segments stay separate, as TFLite graphs cannot be joined on the device."""
    from edgeexit.benchmark.onnx_joining import find_carried_tensors
    from edgeexit.engines.tflite import prune_tflite

    segments, calls = bundle.manifest.segments, list[Callable[[], None]]()
    needed, carried = {segments[-1].probabilities}, set[str]()
    for index, lowered_graph in reversed(list(enumerate(bundle.lowered_graphs))):
        if written := {tensor.name for tensor in segments[index].writes} & (needed - carried):
            if lowered_graph is None:
                return None
            pruned, read_names = prune_tflite(lowered_graph, written)
            reads, writes = ({n: tensors[n] for n in names} for names in (read_names, written))
            calls.insert(0, load_graph(engine_name, pruned, threads).bind(reads, writes))
            needed = (needed - written).union(read_names)
            carried |= find_carried_tensors(bundle.manifest, index).intersection(read_names)

    def run_segments() -> None:
        for call in calls:
            call()

    return run_segments, needed


def _prepare_onnx(path: Path, threads: int, size: int | None) -> _PreparedModel:
    from edgeexit.engines.onnxruntime import OnnxRuntimeEngine

    engine = OnnxRuntimeEngine(path, threads)
    reads = {
        name: _create_random_input(shape, dtype, size)
        for name, shape, dtype in engine.describe_inputs()
    }
    # Strings and maps, such as a label and a ZipMap, cannot be bound to buffers.
    outputs = engine.compute_outputs(reads)
    writes = {name: array for name, array in outputs.items() if array.dtype.kind != "O"}
    run = engine.bind(reads, writes) if writes else lambda: engine.compute_outputs(reads)
    return list(reads.values()), run


def _prepare_tflite(path: Path, threads: int, size: int | None) -> _PreparedModel:
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ImportError:
        raise EdgeExitError("it needs LiteRT. Run: pip install ai-edge-litert") from None
    interpreter, inputs = Interpreter(model_path=str(path), num_threads=threads), {}
    for details in interpreter.get_input_details():
        shape = [None if side < 0 else int(side) for side in details["shape_signature"]]
        inputs[details["index"]] = array = _create_random_input(shape, details["dtype"], size)
        interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()

    def run_model() -> None:
        for index, values in inputs.items():  # A run may overwrite its inputs.
            interpreter.set_tensor(index, values)
        interpreter.invoke()

    return list(inputs.values()), run_model


def _create_random_input(shape: Sequence[int | None], dtype: Any, size: int | None) -> NDArray[Any]:
    """Return an array of `shape`. A dynamic (None) batch axis gets 1, and any other gets `size`."""
    if None in shape[1:] and size is None:
        raise EdgeExitError(
            "its input's size is dynamic. Give the one that you use, such as --against-size 224."
        )
    sides = [side or (size or 1 if axis else 1) for axis, side in enumerate(shape)]
    if len(sides) == 4 and sides[0] > 1:
        raise EdgeExitError(f"it takes {sides[0]} images at once. Export it for one.")
    if np.prod(sides, dtype=float) > _MAX_INPUT_VALUES:
        raise EdgeExitError(f"it takes an input of shape {sides}. Use a smaller one.")
    values = np.random.default_rng(0).random(sides, np.float32)
    return np.asarray(values * 127 if np.dtype(dtype).itemsize == 1 else values, dtype)


def _get_image_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return (height, width, channels) of an NHWC or NCHW `shape`, or None if it is neither."""
    if len(shape) == 4 and shape[3] in (1, 3):
        return shape[1:]
    return (*shape[2:], shape[1]) if len(shape) == 4 and shape[1] in (1, 3) else None
