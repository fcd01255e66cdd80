"""Signal `train`, `export`, `calibrate`, `provision` and `install` at random times. Linux only.

python -m bench.interrupts      # needs [train]. It installs in a temporary directory only
"""

import os

import click

from bench.support.results import save_result
from edgeexit.files import create_scratch_directory

SIGNAL_COUNTS = {"calibrate": 30, "install": 150, "provision": 9, "export": 9, "train": 9}


@click.command(help=__doc__)
@click.argument("commands", nargs=-1, type=click.Choice(list(SIGNAL_COUNTS)))
@click.option("--seed", default=0)
def main(commands: tuple[str, ...], seed: int) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # A pool of threads does not survive a fork.
    from bench.interrupts.runner import FAULTS, interrupt_job

    metrics = {}
    for name in commands or SIGNAL_COUNTS:
        with create_scratch_directory() as directory:
            metrics[name] = interrupt_job(name, directory, SIGNAL_COUNTS[name], seed)
    save_result("interrupts", {"seed": seed, "commands": metrics})
    if any(counts[fault] for counts in metrics.values() for fault in FAULTS):
        raise click.ClickException(
            "An interrupted command had faults. The log above describes them."
        )


if __name__ == "__main__":
    main()
