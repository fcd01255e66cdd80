"""`edgeexit serve`"""

from pathlib import Path

import click

from edgeexit.cli import options
from edgeexit.cli.output import print_line
from edgeexit.progress import logger


@click.command()
@options.config
@click.option("--check", is_flag=True, help="Check the config and its model, then exit.")
def serve(config: Path | None, check: bool) -> None:
    """Run the camera service.

    Saving the config, or its model, takes effect without a restart. A file source stops the
    service after its last frame.

    \b
    Example:
      printf 'model = "garden.edgeexit"\\n[camera]\\nsource = "auto"\\n' > edgeexit.toml
      edgeexit serve --config edgeexit.toml
    """
    from edgeexit.config.loader import find_config
    from edgeexit.service import daemon, filters, reload

    path = find_config(config)
    if check:
        for warning in filters.find_filter_errors(reload.check_config(path)):
            logger.info(f"Warning: {warning}")
        print_line(f"{path} is valid.")
    else:
        daemon.serve(path)
