from pathlib import Path
from typing import Any, Literal

import click

from edgeexit.cli import options


def _parse_numbers(text: str | None) -> list[float]:
    try:
        return [float(part) for part in (text or "").replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not a list of numbers, such as 0.3,0.7.") from None


@click.command()
@click.argument("data_path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o", "--output", required=True, metavar="MODEL", type=options.PATH, help="The bundle to write."
)
@click.option("--quick", is_flag=True, help="Never fine-tune: faster, less accurate on photos.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N")
@click.option(
    "--backbone",
    metavar="NAME",
    help="The backbone of every stage, such as mobilenetv2 or resnet18; or, trained from scratch, "
    "cnn-1 to cnn-3 and small-resnet10, 18 or 34.",
)
@click.option("--epochs", type=float, metavar="N", help="Training epochs per stage.")
@click.option(
    "--size",
    type=click.IntRange(8, 1024),
    metavar="PX",
    help="Train one stage, with this input size.",
)
@click.option(
    "--width", default=1.0, metavar="X", help="Multiply the channels, and train from scratch."
)
@click.option(
    "--exits",
    type=click.IntRange(1),
    metavar="N",
    help="Train one stage, with N evenly spaced exits.",
)
@click.option(
    "--exit-weights",
    metavar="W,...",
    callback=lambda _context, _option, text: _parse_numbers(text),
    help="Each exit's loss weight, such as 0.2,0.2,0.2,0.4.",
)
@click.option(
    "--regime",
    type=click.Choice(["joint", "pre-trained", "fine-tuned", "exits-only"], case_sensitive=False),
    default="joint",
    help="The order in which a stage's backbone and exits are trained.",
)
@click.option(
    "--coarse",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="The first N exits predict only groups.",
)
@click.option(
    "--wanted",
    "priority_labels",
    metavar="LABEL,...",
    default="",
    help="Labels whose loss weight is doubled at early exits.",
)
@click.option(
    "--no-mirror",
    is_flag=True,
    help="Disable horizontal flips, for classes that depend on orientation.",
)
@click.option(
    "--precision",
    type=click.Choice(["auto", "int8", "fp32"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="auto keeps fp32 wherever int8 costs accuracy or time.",
)
@options.target
def train(
    data_path: Path,
    output: Path,
    quick: bool,
    seed: int,
    backbone: str | None,
    no_mirror: bool,
    precision: Literal["auto", "int8", "fp32"],
    target: str,
    priority_labels: str,
    **adjustments: Any,
) -> None:
    """Train a model on images in one directory per class.

    DIR may be a zip file, and may hold train/ and val/ directories of classes. After an
    interruption, the same command resumes from the last checkpoint.

    \b
    Examples:
      edgeexit train photos/ -o garden.edgeexit
      edgeexit train photos/ -o garden.edgeexit --exits 4 --regime fine-tuned --wanted fox
    """
    from dataclasses import replace

    from edgeexit.bundle.archive import check_output_path
    from edgeexit.bundle.costs import normalize_target
    from edgeexit.cli.tables import print_calibrated_modes
    from edgeexit.data.datasets import open_as_directory, scan_training_split
    from edgeexit.names import get_name_key
    from edgeexit.progress import logger

    target = normalize_target(target)
    with open_as_directory(data_path, check_output_path(output).parent) as directory:
        # Validate before importing torch, which takes seconds and most of a gigabyte.
        scan_training_split(directory)
        with options.require_train_extra("Training"):
            from edgeexit import training

        recipe = training.default_recipe(backbone and get_name_key(backbone), quick)
        augmentation = training.Augmentation(mirror=not no_mirror)
        recipe = replace(recipe, seed=seed, augmentation=augmentation)
        labels = [label for label in priority_labels.split(",") if label.strip()]
        recipe = training.adjust(recipe, wanted=labels, **adjustments)
        forced_precision = None if precision == "auto" else precision
        bundle = training.train(directory, output, recipe, forced_precision, target=target)
    logger.info(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
    print_calibrated_modes(bundle)
