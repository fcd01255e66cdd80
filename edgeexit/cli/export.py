import re
from pathlib import Path
from typing import Literal

import click

from edgeexit.cli import completion, options

PRESETS = (
    "imagenet",
    "zero-to-one",
    "minus-one-to-one",
    "raw",
    "caffe",
    "teachable-machine",
    "ultralytics",
)


def _parse_size(
    _context: click.Context, _option: object, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"(\d{1,5})(?:\s*[xX,]\s*(\d{1,5}))?", text.strip())):
        raise click.BadParameter(f"'{text}' is not a size. Give N or WxH, such as 224 or 320x240.")
    return int(sides[1]), int(sides[2] or sides[1])


@click.command()
@click.argument("source", shell_complete=completion.complete_paths)
@click.option(
    "-o", "--output", required=True, metavar="MODEL", type=options.PATH, help="The bundle to write."
)
@options.add_data_options
@click.option(
    "--preprocess",
    metavar="NAME",
    shell_complete=lambda _context, _option, prefix: [n for n in PRESETS if n.startswith(prefix)],
    help="The input normalization, if the model has no metadata for it: imagenet (torchvision, "
    "timm), zero-to-one, minus-one-to-one (Keras MobileNetV2), raw (0 to 255), all RGB; caffe "
    "(BGR); or teachable-machine and ultralytics, which also crop the centre.",
)
@click.option("--mean", metavar="A,B,C", help="Per-channel mean, for pixels scaled to [0, 1].")
@click.option("--std", metavar="A,B,C", help="Per-channel standard deviation, on the same scale.")
@click.option("--channel-order", type=click.Choice(["rgb", "bgr"], case_sensitive=False))
@click.option(
    "--keep-aspect/--stretch",
    default=None,
    help="Crop the image's centre to the input's aspect ratio, or stretch all of it. "
    "By default it is stretched, unless the preset or the model says otherwise.",
)
@click.option(
    "--crop", type=float, metavar="FRACTION", help="Keep only this central part of each side."
)
@click.option(
    "--size",
    metavar="N|WxH",
    callback=_parse_size,
    help="The input size in pixels, if the model's input shape is dynamic.",
)
@click.option(
    "--labels",
    metavar="FILE",
    shell_complete=completion.complete_paths,
    help="The classes in output order, one per line or as JSON; or 'imagenet'. "
    "Default: the model's metadata, or the class directories in sorted order.",
)
@click.option(
    "--branch-at", multiple=True, metavar="LAYER", help="A timm model's layer for a candidate exit."
)
@click.option(
    "--first-look/--no-first-look",
    "try_first_stage",
    default=True,
    help="Try a small pretrained first stage before a slow network. It is a 22 MB download.",
)
@click.option(
    "--precision",
    type=click.Choice(["auto", "int8", "fp32", "compact"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto keeps fp32 wherever int8 costs accuracy or time. compact is fp32 from int8 weights.",
)
@options.target
def export(
    source: str,
    output: Path,
    data: tuple[Path, ...],
    unlabelled: bool,
    preprocess: str | None,
    mean: str | None,
    std: str | None,
    channel_order: str | None,
    keep_aspect: bool | None,
    crop: float | None,
    size: tuple[int, int] | None,
    labels: str | None,
    branch_at: tuple[str, ...],
    try_first_stage: bool,
    precision: Literal["auto", "int8", "fp32", "compact"],
    target: str,
) -> None:
    """Add early exits to an existing classifier.

    SOURCE is an .onnx or .tflite file, or a timm model's name; its weights are not changed.
    Without labels, the exits are trained on its predictions, and the modes are calibrated for
    agreement with it.

    \b
    Example:
      edgeexit export birds.onnx -o birds.edgeexit --data feeder.mp4 \\
        --preprocess imagenet --labels birds.txt
      edgeexit export model.tflite -o my.edgeexit --data photos/ \\
        --preprocess teachable-machine --labels labels.txt
      edgeexit export resnet18.a1_in1k -o resnet.edgeexit --data photos/
    """
    from edgeexit.bundle.costs import normalize_target
    from edgeexit.bundle.reader import check_network_size
    from edgeexit.cli.tables import print_calibrated_modes
    from edgeexit.data.labels import read_labels
    from edgeexit.progress import logger

    # Validate before importing torch, which takes seconds and most of a gigabyte.
    target = normalize_target(target)
    if Path(source).is_file():
        check_network_size(Path(source))
    label_names = read_labels(Path(labels)) if labels and Path(labels).is_file() else labels
    with options.require_train_extra("Exporting"):
        from edgeexit.cascade.networks.preprocessing import parse_preprocessing_options
        from edgeexit.export.adopt import adopt

    preprocessing = parse_preprocessing_options(
        preprocess, mean, std, channel_order, crop, keep_aspect
    )
    bundle = adopt(
        source,
        output,
        data,
        preprocessing=preprocessing,
        size=size,
        labels=label_names,
        unlabelled=unlabelled,
        branch_at=branch_at,
        first_look=try_first_stage,
        precision=None if precision == "auto" else precision,
        target=target,
    )
    logger.info(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
    print_calibrated_modes(bundle)
