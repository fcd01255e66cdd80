"""A static classifier on ncnn, converted by pnnx."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnx
from numpy.typing import NDArray

from bench.peers.cache import run_tool
from bench.peers.source import FoldedModel, Run
from edgeexit.data.images import ImageArray

_LAYERS, _WEIGHTS = "model.ncnn.param", "model.ncnn.bin"
_INT8_TAG = (0x000D4B38).to_bytes(4, "little")


def convert_model(source: FoldedModel, samples: ImageArray | None, directory: Path) -> None:
    onnx.save(source.model, directory / "model.onnx")
    run_tool(Path(sysconfig.get_path("scripts"), "pnnx"), "model.onnx", "fp16=0", cwd=directory)
    for file in list(directory.iterdir()):
        if file.name not in (_LAYERS, _WEIGHTS):
            file.unlink()
    if samples is not None:
        _quantize_model(directory, samples)


def load_model(directory: Path, canvas: ImageArray, threads: int) -> Run:
    net = _load_network(directory, threads)

    def run_model() -> NDArray[Any]:
        with net.create_extractor() as extractor:
            extractor.input("in0", _to_mat(canvas))
            return np.array(extractor.extract("out0")[1])

    return run_model


def _load_network(directory: Path, threads: int, keep_tensors: bool = False) -> Any:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.lightmode = threads, not keep_tensors
    net.opt.openmp_blocktime = 1  # ms; its threads must not spin while another case is timed
    for half in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{half}", False)
    net.load_param(str(directory / _LAYERS))
    net.load_model(str(directory / _WEIGHTS))
    return net


def _to_mat(canvas: ImageArray) -> Any:
    _, height, width, _ = canvas.shape
    return ncnn.Mat.from_pixels(canvas[0], ncnn.Mat.PixelType.PIXEL_BGR, width, height)


@dataclass(frozen=True)
class _Convolution:
    line: int
    reads: str
    writes: str
    channels: int
    weights: int

    @classmethod
    def parse_line(cls, line_index: int, line: str) -> "_Convolution":
        _, _, _, _, reads, writes, *rest = line.split()
        settings = dict(setting.split("=") for setting in rest)
        return cls(line_index, reads, writes, int(settings["0"]), int(settings["6"]))


def _quantize_model(directory: Path, samples: ImageArray) -> None:
    """Write the convolutions in ncnn's int8 format, since no wheel has its `ncnn2int8` tool.

    As in that tool, weights have per-channel scales, and consecutive convolutions stay in int8.
    """
    lines = (directory / _LAYERS).read_text().splitlines()
    convolutions = [
        _Convolution.parse_line(line_index, line)
        for line_index, line in enumerate(lines)
        if line.startswith("Convolution")
    ]
    net, peaks = (
        _load_network(directory, 1, keep_tensors=True),
        {c.reads: 0.0 for c in convolutions},
    )
    for sample in samples:
        with net.create_extractor() as extractor:
            extractor.input("in0", _to_mat(sample))
            for name, peak in peaks.items():
                peaks[name] = max(peak, np.abs(np.array(extractor.extract(name)[1])).max())

    # Each layer has a tag, its weights and its bias. The classifier's come last, and stay fp32.
    rest, written = np.fromfile(directory / _WEIGHTS, np.float32), []
    for layer in convolutions:
        _, flat, bias, rest = np.split(rest, np.cumsum([1, layer.weights, layer.channels]))
        weights = flat.reshape(layer.channels, -1)
        scales = 127 / np.abs(weights).max(1).clip(1e-6)
        steps = np.rint(weights * scales[:, None]).astype(np.int8).tobytes()
        activation_scales = [
            127 / peaks[name] for name in (layer.reads, layer.writes) if name in peaks
        ]
        floats = np.concatenate([bias, scales, activation_scales], dtype=np.float32)
        written += [_INT8_TAG, steps, bytes(-len(steps) % 4), floats.tobytes()]
        lines[layer.line] += " 8=101" if layer.writes in peaks else " 8=1"
    (directory / _WEIGHTS).write_bytes(b"".join([*written, rest.tobytes()]))
    (directory / _LAYERS).write_text("\n".join(lines) + "\n")
