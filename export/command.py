"""Options and error handling for the recipes' commands."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path

import click

from edgeexit.errors import EdgeExitError

output_option = click.option("-o", "--output", type=Path, required=True, help="The file to write.")
checkpoints_option = click.option(
    "--checkpoints", type=Path, help="A directory to keep, so that other runs reuse the training."
)


def create_command(help: str | None) -> Callable[[Callable[..., None]], click.Command]:
    """Return a `click.command` decorator that reports `EdgeExitError` without a traceback."""

    def decorate_function(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run_command(**arguments: object) -> None:
            try:
                function(**arguments)
            except EdgeExitError as error:
                raise click.ClickException(str(error)) from None

        return click.command(help=help)(run_command)

    return decorate_function
