"""Run `edgeexit serve` under injected faults, and check for leaks and lost data. Linux only.

python -m bench.soak --frames 1000000      # needs mosquitto
"""

import click

from bench.soak.faults import VARIANT_COUNT
from bench.soak.run import find_misses, run_soak
from bench.support.results import save_result
from edgeexit.files import create_scratch_directory


@click.command(help=__doc__)
@click.option("--frames", "frame_count", default=1_000_000)
@click.option("--rounds", "round_count", default=20, type=click.IntRange(VARIANT_COUNT + 1))
@click.option("--seed", default=0)
def main(frame_count: int, round_count: int, seed: int) -> None:
    with create_scratch_directory() as directory:
        metrics = run_soak(directory, frame_count, round_count, VARIANT_COUNT, seed)
    save_result("soak", metrics)
    if misses := find_misses(metrics):
        raise click.ClickException(f"Missed: {', '.join(misses)}.")


if __name__ == "__main__":
    main()
