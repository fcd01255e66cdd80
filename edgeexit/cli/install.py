"""`edgeexit install`"""

import socket
import sys
from pathlib import Path

import click

from edgeexit.cli.provision import add_payload_options, print_settings, warn_about_unused_config


@click.command()
@add_payload_options
@click.option("--uninstall", is_flag=True, help="Remove the service; keep its config and state.")
def install(model: str | None, config: Path | None, wheels: Path | None, uninstall: bool) -> None:
    """Install this edgeexit as a systemd service, and start it. It needs root.

    Run it again to upgrade, or to install a new model or config. The config, the model and the log
    are kept, and so is the running installation if the new one does not start.

    \b
    Example:
      sudo edgeexit install --model garden.edgeexit
    """
    if sys.platform != "linux":
        raise click.ClickException("install needs Linux. For an SD card, run `edgeexit provision`.")
    from edgeexit.deploy import installer
    from edgeexit.deploy.host import Host
    from edgeexit.deploy.layout import CONFIG, STATE_DIRECTORY

    if uninstall:
        if model or config or wheels:
            raise click.UsageError("--uninstall takes no other option.")
        installer.uninstall(Host())
        click.echo(f"edgeexit is removed. {CONFIG.parent} and {STATE_DIRECTORY} are kept.")
        return
    warn_about_unused_config(config)
    payload = installer.install(Host(), config, model, wheels)
    click.echo("The service is running. Check it with: sudo edgeexit doctor")
    click.echo(f"Config:   {CONFIG}")
    print_settings(payload, socket.gethostname())
