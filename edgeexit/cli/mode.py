"""`edgeexit mode`"""

from pathlib import Path

import click

from edgeexit.cli import completion, options
from edgeexit.progress import logger


@click.command()
@click.argument("name", required=False, shell_complete=completion.complete_service_modes)
@options.config
def mode(name: str | None, config: Path | None) -> None:
    """Show the service's mode, or switch it to NAME.

    NAME is auto, full, balanced, eco, survival, pause, or a custom mode. It is written to the
    config, whose comments are kept, and a running service applies it within two seconds.

    \b
    Example:
      edgeexit mode eco
    """
    from edgeexit.config.editor import set_mode
    from edgeexit.config.loader import find_config, load_config

    path = find_config(config)
    if name is None:
        settings = load_config(path)
        click.echo(settings.mode)
        logger.info(f"The modes are: {', '.join(settings.get_mode_names())}.")
    else:
        from edgeexit.service.control import confirm_mode

        mode_name = set_mode(path, name)
        confirm_mode(path, mode_name)
        click.echo(mode_name)
