"""A lowered segment's time on one core of a Pi 3B+, as a weighted sum of counts of its work.

`python -m bench.costs fit` fits the weights to runs on a simulated Cortex-A53.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec

from edgeexit.bundle.manifest import Input
from edgeexit.graph.lowering.program import Program, TfliteOperator, TfliteTensor

COEFFICIENTS_PATH = Path(__file__).with_name("cost_coefficients.json")
"""Nanoseconds for each unit of work."""

_CACHED_BYTES = 256 * 1024
"""The part of the 512 kB L2 cache that is available to an operator's activations."""
_L1_BYTES = 32 * 1024
_TILES = {"int8": (4, 16), "fp32": (2, 8)}
"""The pixels and channels that a layer's work is rounded up to by XNNPACK's kernels."""
_DEPTHWISE_TAPS = (3, 9, 25)
"""The tap counts of its depthwise kernels. A window is padded to the next one."""
_KERNEL_KINDS = {
    **dict.fromkeys(("DIV", "EXP", "LOG", "LOGISTIC", "SOFTMAX", "SQRT", "TANH"), "nonlinear"),
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE"), "conversion"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "SUM"), "reduction"),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "pooling"),
    **dict.fromkeys(("GATHER", "LOG_SOFTMAX", "TRANSPOSE"), "scattered"),
    "HARD_SWISH": "hard_swish",
}


def estimate_pi_latency_ms(program: Program, model_inputs: Sequence[Input]) -> float:
    """Return the time of `program`, and of resizing a 640x480 frame to each of `model_inputs`."""
    return apply_coefficients(count_work(program, model_inputs), _load_coefficients())


def apply_coefficients(work: Mapping[str, float], coefficients: Mapping[str, float]) -> float:
    return sum(count * coefficients.get(kind, 0) for kind, count in work.items()) / 1e6


def count_work(program: Program, model_inputs: Sequence[Input]) -> dict[str, float]:
    work = defaultdict[str, float](float, segments=1)
    for model_input in model_inputs:
        if model_input.kind != "picture":
            continue
        work["resized_rows"] += model_input.height
        work["resized_pixels"] += model_input.height * model_input.width
    constants = set[TfliteTensor]()
    for operator in program.operators:
        if operator.code == "DEQUANTIZE" and operator.inputs[0].data is not None:
            constants.add(operator.output)  # It is expanded once, at load time.
        elif operator.code not in ("PAD", "RESHAPE"):  # They merge into their neighbours.
            for kind, count in _count_operator(operator, constants):
                work[kind] += count
    return dict(work)


@cache
def _load_coefficients() -> dict[str, float]:
    return msgspec.json.decode(COEFFICIENTS_PATH.read_bytes(), type=dict[str, float])


def _count_operator(
    operator: TfliteOperator, constants: set[TfliteTensor]
) -> Iterator[tuple[str, float]]:
    source, output = operator.inputs[0], operator.output
    precision = "int8" if source.dtype.itemsize == 1 else "fp32"
    sizes = {tensor: tensor.size * tensor.dtype.itemsize for tensor in (*operator.inputs, output)}
    weight_bytes = sum(n for t, n in sizes.items() if t.data is not None or t in constants)
    yield "operators", 1
    yield "weight_bytes", weight_bytes
    yield "uncached_bytes", max(sum(sizes.values()) - weight_bytes - _CACHED_BYTES, 0)
    row_tile, channel_tile = _TILES[precision]
    channel_count = _round_up(output.shape[-1], channel_tile) if output.shape else 1
    row_count = math.prod(output.shape[:-1])
    if operator.code in ("CONV_2D", "FULLY_CONNECTED"):
        _, *window, depth = operator.inputs[1].shape
        tiled_rows = _round_up(row_count, row_tile) if row_count > 1 else 1
        outputs, taps = tiled_rows * channel_count, math.prod(window)
        yield f"{precision}_{'window' if taps > 1 else 'dense'}_macs", outputs * taps * depth
        yield f"{precision}_layers", 1
        if weight_bytes > _L1_BYTES and row_count > 1:  # They are loaded again for each tile.
            yield f"{precision}_macs_beyond_l1", outputs * taps * depth
        yield f"{precision}_dense_outputs", outputs
        yield f"{precision}_window_steps", outputs * taps * (taps > 1)
    elif operator.code == "DEPTHWISE_CONV_2D":
        taps = math.prod(operator.inputs[1].shape[1:3])
        window_bytes = operator.inputs[1].shape[1] * sizes[source] // source.shape[1]
        taps = next((size for size in _DEPTHWISE_TAPS if size >= taps), taps)
        if taps == _DEPTHWISE_TAPS[0]:
            yield f"{precision}_channel_scalings", row_count * channel_count
        else:
            yield f"{precision}_depthwise_macs", row_count * channel_count * taps
            if window_bytes > _L1_BYTES:
                yield f"{precision}_depthwise_macs_beyond_l1", row_count * channel_count * taps
    elif operator.code == "BATCH_MATMUL":
        yield "fp32_dense_macs", output.size * source.shape[-1]
    else:
        kind = _KERNEL_KINDS.get(operator.code, "arithmetic")
        prefix = "" if kind in ("conversion", "scattered") else f"{precision}_"
        yield f"{prefix}{kind}_values", max(source.size, output.size)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
