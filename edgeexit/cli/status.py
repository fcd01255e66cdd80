"""`edgeexit status`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeexit.cli import options
from edgeexit.cli.output import format_local_time, print_json, print_line

if TYPE_CHECKING:
    from edgeexit.service.status import Status


@click.command()
@options.config
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(config: Path | None, as_json: bool) -> None:
    """Show what the service is doing.

    If it has stopped, this shows the last metrics that it logged.

    \b
    Example:
      edgeexit status
      edgeexit status --json | jq .fps
    """
    from edgeexit.config.loader import find_config
    from edgeexit.service.control import read_status

    service_status = read_status(find_config(config))
    if as_json:
        print_json(service_status)
        return
    for title, text in _format_rows(service_status):
        print_line(f"{title:<9} {text}")


def _format_rows(status: "Status") -> Iterator[tuple[str, str]]:
    """Yield the title and text of each line."""
    from edgeexit.storage.records import format_metrics

    if status.running:
        yield "Service", f"running as process {status.pid}"
    else:
        yield "Service", f"stopped; logged {format_local_time(status.time)}"
    mode = status.mode
    if status.active_mode != mode:
        mode += f", now {status.active_mode}"
    yield "Mode", f"{mode}: {status.reason}" if status.reason else mode
    yield "Model", status.model
    if status.engine:
        yield "Engine", status.engine
    if status.expected_accuracy is not None:
        yield "Expected", f"{status.expected_accuracy:.1%} accuracy"
    if status.expected_agreement is not None:
        yield "Expected", f"{status.expected_agreement:.1%} agreement with the whole network"
    if status.page:
        yield "Page", status.page
    yield "Recently", format_metrics(status)
    if status.hours_left is not None:
        yield "Battery", f"about {status.hours_left:.1f} h left"
    for name, region in status.regions.items():
        state = f"{region.label} ({region.confidence:.0%})" if region.label else region.outcome
        yield "State", f"{name}: {state} since {format_local_time(region.since)}"
    for message in status.problems.values():
        yield "Problem", message
    if status.dropped:
        counts = (f"{name.replace('_', ' ')}: {count}" for name, count in status.dropped.items())
        yield "Dropped", ", ".join(counts)
