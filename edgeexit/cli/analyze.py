from pathlib import Path

import click

from edgeexit.cli import options
from edgeexit.cli.export import export

_EXPORT_OPTION_NAMES = ("preprocess", "mean", "std", "channel_order", "keep_aspect", "crop", "size")


@click.command()
@options.model
@click.option(
    "--data", metavar="DIR", type=options.PATH, help="Test images, one directory per class."
)
@click.option("-o", "--output", required=True, type=options.FILE, help="The HTML file to write.")
@click.option(
    "--pictures",
    "max_images",
    type=click.IntRange(1),
    metavar="N",
    help="Maximum number of images to read. Default: all for a model, 2,000 for a backbone.",
)
def analyze(
    model: str,
    data: Path | None,
    output: Path,
    max_images: int | None,
    preprocess: str | None,
    mean: str | None,
    std: str | None,
    channel_order: str | None,
    keep_aspect: bool | None,
    crop: float | None,
    size: tuple[int, int] | None,
) -> None:
    """Report the errors of each exit, or the best layers for exits.

    For a model, the report shows accuracy against cost, the exit distribution, and each exit's
    confusions and worst errors. Without --data, it uses the model's validation results.

    MODEL may also be a backbone of 'train', a timm model's name, or an .onnx or .tflite file. The
    report then shows each layer's accuracy on your classes, and where exits would save time.

    \b
    Example:
      edgeexit analyze garden.edgeexit --data new-photos/ -o report.html
      edgeexit analyze mobilenetv2 --data photos/ -o layers.html
    """
    from edgeexit.progress import logger

    with options.require_train_extra("Analysis"):
        from edgeexit.cascade.networks.preprocessing import parse_preprocessing_options
        from edgeexit.training import analysis

    preprocessing = parse_preprocessing_options(
        preprocess, mean, std, channel_order, crop, keep_aspect
    )
    analysis.analyze(
        model, output, data, max_images=max_images, size=size, preprocessing=preprocessing
    )
    logger.info(f"Wrote {output}. Open it in a browser.")


analyze.params += [option for option in export.params if option.name in _EXPORT_OPTION_NAMES]
