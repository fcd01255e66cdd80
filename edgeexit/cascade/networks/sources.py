"""Loading a network from an ONNX or TFLite file, a timm model's name, or a torch module."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edgeexit.bundle.reader import check_network_size
from edgeexit.cascade.errors import wrap_errors
from edgeexit.cascade.networks.classifier import Size, SourceNetwork
from edgeexit.cascade.networks.labels import get_imagenet_labels
from edgeexit.cascade.networks.metadata import (
    parse_ultralytics_files,
    read_class_names,
    read_preprocessing,
    read_size,
)
from edgeexit.cascade.networks.outputs import get_zipmap_keys
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.tracing import trace_module
from edgeexit.engines.tflite import has_tflite_identifier
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.graph.edit import create_session
from edgeexit.graph.tflite_import.conversion import import_tflite_model
from edgeexit.graph.tflite_import.metadata import read_tflite_metadata
from edgeexit.names import decode_text, get_name_key, to_printable

NetworkLike: TypeAlias = "str | os.PathLike[str] | nn.Module"

MODEL_SUFFIXES = (".onnx", ".tflite")

_TENSORFLOW = "Convert it to TFLite where TensorFlow is installed, and give that file: {}"
_KERAS = _TENSORFLOW.format(
    "tf.lite.TFLiteConverter.from_keras_model(model).convert() returns its bytes. "
    "Teachable Machine offers the file under Export Model, Tensorflow Lite."
)
_SAVED_MODEL = _TENSORFLOW.format(
    "tf.lite.TFLiteConverter.from_saved_model(directory).convert() returns its bytes."
)
_COPY_AGAIN = "Copy or export it again."
_TORCH = "Load it in Python, and pass the module to edgeexit.export.adopt.adopt."
_OTHER_FORMATS = {
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS),
    ".zip": "Unpack it, and give the model inside.",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors"), _TORCH),
    ".edgeexit": "It has exits already; 'edgeexit calibrate' fits them to other images.",
}


def load_network(
    source: NetworkLike, size: Size | None, branch_at: Sequence[str] = (), with_labels: bool = True
) -> SourceNetwork:
    """Return the graph of `source`. Without `with_labels`, its labels are not read."""
    if isinstance(source, nn.Module):
        if size is None:
            raise EdgeExitError("A torch module does not say what size it takes. Give size=224.")
        model, layers = _trace_layers(source, size, branch_at)
        return SourceNetwork(
            model, f"torch's {type(source).__name__}", Preprocessing(), branch_at=layers
        )
    path = Path(source).expanduser()
    if path.is_dir() and (path / "saved_model.pb").exists():
        raise EdgeExitError(f"{path} is a TensorFlow SavedModel. {_SAVED_MODEL}")
    if path.is_file():
        if branch_at:
            raise EdgeExitError("A model file has no layers to name. Leave out --branch-at.")
        check_network_size(path)
        with path.open("rb") as file:
            is_tflite = has_tflite_identifier(file.read(8))
        if is_tflite:
            return _load_tflite(path, size, with_labels)
    if remedy := _OTHER_FORMATS.get(path.suffix.lower()):
        raise EdgeExitError(f"{path} is no ONNX or TFLite file. {remedy}")
    if path.is_file():
        return _load_onnx(path, with_labels)
    if path.suffix.lower() in MODEL_SUFFIXES or (os.sep in str(source) and ":" not in str(source)):
        raise EdgeExitError(
            f"There is no file {path}. Give an ONNX or TFLite file, or a timm model's name."
        )
    return _load_timm(str(source).strip(), size, branch_at)


def get_timm_input(module: Any) -> tuple[Size, Preprocessing]:
    """Return the size and the preprocessing that a timm model was trained with."""
    settings = module.pretrained_cfg
    _, height, width = settings["input_size"]
    preprocessing = Preprocessing(channel_order="rgb", mean=settings["mean"], std=settings["std"])
    return (width, height), preprocessing


def _load_onnx(path: Path, with_labels: bool) -> SourceNetwork:
    expected_format = "TFLite" if path.suffix.lower() == ".tflite" else "ONNX"
    with wrap_errors(f"{path} is damaged, or is no {expected_format} file", _COPY_AGAIN):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it holds no graph")
    with wrap_errors(f"{path} keeps its weights in another file", "Put that file beside it."):
        onnx.load_external_data_for_model(model, str(path.parent))
    metadata = {get_name_key(entry.key): entry.value for entry in model.metadata_props}
    class_keys = next(iter(get_zipmap_keys(model.graph).values()), None)
    if class_keys and isinstance(class_keys[0], str):
        metadata.setdefault("labels", json.dumps(class_keys))
    return _describe_file(path, model, metadata, with_labels)


def _load_tflite(path: Path, size: Size | None, with_labels: bool) -> SourceNetwork:
    content = path.read_bytes()
    with wrap_errors(f"{path} is damaged, or is no TFLite file that LiteRT can run", _COPY_AGAIN):
        embedded = read_tflite_metadata(content)
        metadata = parse_ultralytics_files(embedded.files)
        if embedded.mean and embedded.std:
            metadata["channel_order"] = "rgb"  # the only colour space of TFLite metadata
            for key, values in (("mean", embedded.mean), ("std", embedded.std)):
                metadata[key] = str([value / 255 for value in values])
        if with_labels and embedded.labels_name and "names" not in metadata:
            metadata["labels"] = decode_text(embedded.files[embedded.labels_name])
        stated = _describe_file(path, onnx.ModelProto(), metadata, with_labels)
        imported = import_tflite_model(content, size or stated.size)
    return replace(
        stated,
        model=imported.model,
        run_original=imported.run_original,
        input_range=imported.input_range,
        is_exact=imported.is_exact,
    )


def _describe_file(
    path: Path, model: onnx.ModelProto, metadata: Mapping[str, str], with_labels: bool
) -> SourceNetwork:
    preprocessing = read_preprocessing(metadata)
    labels = read_class_names(metadata, str(path)) if with_labels else None
    return SourceNetwork(model, to_printable(path.name), preprocessing, labels, read_size(metadata))


def _load_timm(name: str, size: Size | None, branch_at: Sequence[str]) -> SourceNetwork:
    import timm

    from edgeexit.cascade.networks.hub import create_timm_model

    if ":" not in name and not timm.is_model(name := name.lower()):
        nearest = suggest_names(name.partition(".")[0], timm.list_models())
        raise EdgeExitError(f"'{name}' is neither a file nor a timm model. {nearest}")
    with wrap_errors(f"Cannot get the weights of {name}", "Check the name and the connection."):
        module = create_timm_model(name, pretrained=True, exportable=True)
    settings = module.pretrained_cfg
    if not module.num_classes:
        raise EdgeExitError(f"{name} has no classifier. Give a model that has one.")
    subset, labels = timm.data.infer_imagenet_subset(module), settings.get("label_names")
    native_size, preprocessing = get_timm_input(module)
    model, layers = _trace_layers(module, size or native_size, branch_at)
    return SourceNetwork(
        model,
        f"timm's {settings.get('hf_hub_id', name).removeprefix('timm/')} "
        f"({settings.get('license', 'licence not stated')})",
        preprocessing,
        tuple(labels) if labels else get_imagenet_labels(subset) if subset else None,
        branch_at=layers,
    )


class _LayerOutputs(nn.Module):
    """Returns a module's outputs, and those of its named layers, as one dict."""

    def __init__(self, module: nn.Module, layers: Sequence[str]) -> None:
        super().__init__()
        self.module, self._layers = module, layers

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def record_output(name: str, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            # A copy, as a later layer may work in place.
            outputs[f"layer {name}"] = output.clone()

        hooks = [
            self.module.get_submodule(name).register_forward_hook(partial(record_output, name))
            for name in self._layers
        ]
        result = self.module(image)
        for hook in hooks:
            hook.remove()
        if isinstance(result, Mapping):
            result = list(result.values())
        heads = [result] if isinstance(result, Tensor) else [r for r in result if r is not None]
        return outputs | {f"head {number}": head for number, head in enumerate(heads, 1)}


def _trace_layers(
    module: nn.Module, size: Size, layers: Sequence[str]
) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    layer_names = [name for name, _ in module.named_modules() if name]
    for name in layers:
        if name not in layer_names:
            raise EdgeExitError(
                f"The network has no layer '{name}'. {suggest_names(name, layer_names)}"
            )
    stem = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    shape = (1, stem.in_channels if stem else 3, size[1], size[0])
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    # The caller's module keeps its device and its training mode.
    wrapper = _LayerOutputs(copy.deepcopy(module).cpu().float(), layers).eval()
    with wrap_errors(f"The network fails on an input of shape {shape}", "Check the size."):
        expected = {name: value.detach() for name, value in wrapper(image).items()}
    outputs = tuple(f"layer {name}" for name in layers)
    if unused := [name for name in outputs if name not in expected]:
        raise EdgeExitError(f"The network never runs its {unused[0]}. Name another.")
    with wrap_errors(
        "torch cannot export the network", "Its forward pass may not branch on values."
    ):
        model = trace_module(wrapper, {"input": image})
        actual = create_session(model).run(list(expected), {"input": image.numpy()})
    for name, values in zip(expected, actual, strict=True):
        if not np.allclose(values, expected[name], 1e-3, 1e-3 * max(1, np.abs(values).max())):
            raise EdgeExitError(
                f"The exported graph differs from torch at its {name}, so no model was written. "
                "Upgrade torch, onnx and onnxruntime."
            )
    return model, outputs
