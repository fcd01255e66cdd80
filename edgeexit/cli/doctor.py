"""`edgeexit doctor`"""

from pathlib import Path

import click

from edgeexit.cli import options
from edgeexit.cli.output import print_json
from edgeexit.names import escape_controls

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": None}


@click.command()
@options.config
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per check.")
def doctor(config: Path | None, as_json: bool) -> None:
    """Check the system, camera, sensors, config and service.

    Each failure is printed with its remedy, and sets the exit status to 1. With sudo, the checks
    run as the installed service's user. Nothing is changed.

    \b
    Example:
      sudo edgeexit doctor
    """
    from edgeexit.deploy.doctor import run_checks
    from edgeexit.deploy.host import Host

    has_failed = False
    for check, result in run_checks(Host(), config):
        has_failed |= result.verdict == "fail"
        if as_json:
            print_json({"check": check, "verdict": result.verdict, "message": result.message})
        else:
            verdict = click.style(f"{result.verdict:<4}", fg=_COLOURS[result.verdict])
            click.echo(f"{verdict}  {check:<12}  {escape_controls(result.message)}")
    if has_failed:
        raise SystemExit(1)
