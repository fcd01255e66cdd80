"""`analyze`: validates the arguments, selects the kind of report, and writes it."""

import os
from pathlib import Path

import timm

from edgeexit.cascade.networks.classifier import Size
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.networks.sources import MODEL_SUFFIXES
from edgeexit.embedded import list_embedded_models, locate_bundle
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.files import atomic_write, ensure_writable
from edgeexit.names import get_name_key
from edgeexit.training.analysis.backbone import create_backbone_report
from edgeexit.training.analysis.layers import TRAINABLE_BACKBONES, is_backbone_name
from edgeexit.training.analysis.model import create_model_report

_DEFAULT_PREPROCESSING = Preprocessing()


def analyze(
    subject: str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    max_images: int | None = None,
    size: Size | None = None,
    preprocessing: Preprocessing = _DEFAULT_PREPROCESSING,
) -> None:
    """Write one HTML file on a bundle, an embedded model, a named backbone or a model file.

    `data` is a directory per class, of which at most `max_images` are read. `size` is a backbone's
    input width and height, and `preprocessing` is for an ONNX or TFLite file.
    """
    output, data_directory = _check_output_path(Path(output)), None if data is None else Path(data)
    backbone = _resolve_backbone(subject)
    if preprocessing != _DEFAULT_PREPROCESSING and not isinstance(backbone, Path):
        raise EdgeExitError(f"{subject} defines its preprocessing. Omit the options for it.")
    if backbone is None:
        if size:
            raise EdgeExitError("A model's sizes are fixed. Omit --size, or name a backbone.")
        html = create_model_report(locate_bundle(subject), data_directory, max_images)
    elif data_directory is None:
        raise EdgeExitError(
            f"{subject} has no exits yet, so it needs --data: a directory per class."
        )
    else:
        html = create_backbone_report(backbone, data_directory, max_images, size, preprocessing)
    with atomic_write(output) as file:
        file.write(html.encode())


def _resolve_backbone(subject: str | os.PathLike[str]) -> str | Path | None:
    """Return the backbone's name or the model file's path, or None if `subject` is a bundle."""
    path, name = Path(subject).expanduser(), get_name_key(str(subject))
    if path.suffix.lower() in MODEL_SUFFIXES:
        return path
    if not path.is_file() and is_backbone_name(name):
        return name
    is_path = path.exists() or len(path.parts) > 1 or path.suffix.lower() == ".edgeexit"
    if is_path or name in list_embedded_models():
        return None
    known_names = [
        *list_embedded_models(),
        *TRAINABLE_BACKBONES,
        *timm.list_models(pretrained=True, include_tags=False),
    ]
    raise EdgeExitError(
        f"There is no model or backbone '{subject}'. {suggest_names(name, known_names)}"
    )


def _check_output_path(path: Path) -> Path:
    """Fail early if `path` is unwritable, or would overwrite a file that is not HTML."""
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise EdgeExitError(f"{path} is not an HTML file. Use a name such as report.html.")
    return ensure_writable(path)
