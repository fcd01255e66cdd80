"""Run parsers on mutated inputs for a fixed time, and save the counts and faults."""

import click

from bench.fuzz.cases import PARSERS, open_cases
from bench.fuzz.runner import fuzz_parser
from bench.support.results import save_result


@click.command()
@click.argument("parsers", nargs=-1, type=click.Choice(PARSERS))
@click.option("--minutes", default=10.0, help="Duration for each parser.")
@click.option("--first", default=0, help="The first input's number, which is its seed.")
@click.option("--replay", type=int, help="Run only this input, and show its traceback.")
def main(parsers: tuple[str, ...], minutes: float, first: int, replay: int | None) -> None:
    """Fuzz PARSERS, or all five."""
    has_faults = False
    for parser in parsers or PARSERS:
        if replay is not None:
            with open_cases(parser) as is_accepted:
                click.echo("accepted" if is_accepted(replay) else "refused")
            continue
        metrics = fuzz_parser(parser, first, minutes)
        save_result(f"fuzz-{parser}", metrics)
        has_faults |= bool(metrics["faults"])
    raise SystemExit(has_faults)


if __name__ == "__main__":
    main()
