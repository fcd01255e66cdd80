"""The models and sample images that ship inside the package."""

import os
from pathlib import Path

from edgeexit.errors import EdgeExitError
from edgeexit.names import get_name_key

EMBEDDED_DIRECTORY = Path(__file__).parent
FASHION_SAMPLE = EMBEDDED_DIRECTORY / "fashion-sample.npz"
"""Fashion-MNIST test images, as the arrays `pictures` (n, 28, 28) and `targets`."""
_NETWORK_SUFFIXES = (".onnx", ".tflite", ".pt", ".pth", ".keras", ".h5")


def list_embedded_models() -> dict[str, Path]:
    """Return each embedded model's path by its name."""
    return {path.stem: path for path in sorted(EMBEDDED_DIRECTORY.glob("*.edgeexit"))}


def locate_bundle(model: str | os.PathLike[str]) -> Path:
    """Return the bundle's path for `model`, a path or an embedded model's name."""
    path, embedded = Path(model).expanduser(), list_embedded_models()
    if path.suffix.lower() in _NETWORK_SUFFIXES:
        raise EdgeExitError(
            f"{model} is a plain network, without exits. Make an .edgeexit model of it first: "
            "see `edgeexit export --help`."
        )
    if path.is_file():
        return path
    if embedded_path := embedded.get(get_name_key(str(model))):
        return embedded_path
    cause = f"{model} is a directory" if path.is_dir() else f"There is no model {model}"
    raise EdgeExitError(
        f"{cause}. Give the path of an .edgeexit file, or an embedded model's name: "
        f"{', '.join(embedded)}."
    )
