"""Train the embedded `fashion` model, and write the demo's sample.

apt-get install dataset-fashion-mnist
python -m export.fashion
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from edgeexit import embedded
from edgeexit.files import atomic_write
from edgeexit.training import Exit, Pass, default_recipe, train
from export.command import create_command
from export.datasets import DEBIAN_FASHION, NO_AUGMENTATION, read_fashion

EXITS = (
    Exit("pool1", codewords=32, regions=4),
    Exit("pool2", codewords=32, regions=4),
    Exit("fc", head="gap", hierarchical=False),
)
SAMPLE_SIZE = 500


@create_command(__doc__)
@click.option("--data", type=Path, default=DEBIAN_FASHION, help="The four IDX files.")
@click.option(
    "--output", type=Path, default=embedded.EMBEDDED_DIRECTORY, help="The directory to write in."
)
@click.option("--epochs", default=3.0)
def main(data: Path, output: Path, epochs: float) -> None:
    training_set, test = read_fashion(data, validation_count=5_000)
    recipe = replace(
        default_recipe("cnn-2"),
        passes=(Pass(28, epochs, EXITS),),
        channels=1,
        fewest_steps=1,
        augmentation=NO_AUGMENTATION,
    )
    # In fp32, the fully connected layer alone would be 13 MB.
    train(training_set, output / "fashion.edgeexit", recipe, "int8")

    sample = test.take(np.arange(min(SAMPLE_SIZE, len(test))))
    with atomic_write(output / embedded.FASHION_SAMPLE.name) as file:
        np.savez_compressed(file, pictures=[p for p, _ in sample], targets=sample.targets)


if __name__ == "__main__":
    main()
