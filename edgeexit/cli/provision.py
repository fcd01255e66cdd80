"""`edgeexit provision`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeexit.cli import completion, options
from edgeexit.cli.output import print_line
from edgeexit.progress import logger

if TYPE_CHECKING:
    from edgeexit.deploy.payload import Payload


def add_payload_options(command: options.Command) -> options.Command:
    """Add the options that `provision` and `install` share."""
    command = click.option(
        "--wheels",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Install the libraries from this directory, offline.",
    )(command)
    command = click.option(
        "--config",
        "-c",
        type=options.FILE,
        help="The config to install. Default: the existing one, or else a commented template.",
    )(command)
    return click.option(
        "--model",
        shell_complete=completion.complete_models,
        help="A bundle or an embedded model's name. It overrides the config's.",
    )(command)


def print_settings(payload: "Payload", hostname: str) -> None:
    """Print the model, camera, MQTT broker and URL of `payload`, and its password if new."""
    web, mqtt = payload.config.web, payload.config.mqtt
    print_line(f"Model:    {Path(payload.config.model).name}")
    print_line(f"Camera:   {payload.config.camera.name}")
    print_line(f"MQTT:     {f'{mqtt.host}, as {mqtt.name}' if mqtt else 'none'}")
    if web.enabled and payload.is_local:
        click.echo(f"Page:     http://localhost:{web.port}, on that machine only")
    elif web.enabled:
        click.echo(f"Page:     http://{hostname}.local:{web.port}")
        click.echo(f"Password: {payload.new_password or 'as in the config, under [web]'}")
    if payload.new_password:
        logger.info("Save the password: it is shown only once. It is in the config, under [web].")


def warn_about_unused_config(config: Path | None) -> None:
    """Warn that ./edgeexit.toml is ignored if `config` is None.

    Other commands load it by default, but it may be an experiment that is not meant to be deployed.
    """
    from edgeexit.config.loader import DEFAULT_PATHS
    from edgeexit.deploy.layout import CONFIG

    local_config = DEFAULT_PATHS[0]
    if config is None and local_config.exists() and local_config.resolve() != Path(CONFIG):
        logger.info(f"./{local_config} is not used. To use it, add: --config {local_config}")


@click.command()
@click.argument("boot", type=options.PATH)
@add_payload_options
@click.option("--dry-run", is_flag=True, help="Check everything, and list what would be written.")
def provision(
    boot: Path, model: str | None, config: Path | None, wheels: Path | None, dry_run: bool
) -> None:
    """Prepare an SD card that installs the service at boot.

    First write Raspberry Pi OS Lite (64-bit) with Raspberry Pi Imager. BOOT is the card's drive
    'bootfs'. Imager's settings are kept, and the Pi needs no network.

    \b
    Example:
      edgeexit provision /media/$USER/bootfs --model garden.edgeexit
      edgeexit provision E:\\ --config edgeexit.toml --dry-run
    """
    from rich.filesize import decimal

    from edgeexit.deploy.card import provision_card
    from edgeexit.deploy.layout import CARD_LOG

    warn_about_unused_config(config)
    result = provision_card(boot, config, model, wheels, dry_run)
    count, size = len(result.written_sizes), sum(result.written_sizes.values())
    files = f"{count} file{'s' * (count != 1)}, {decimal(size)}"
    if dry_run:
        for name, size in result.written_sizes.items():
            print_line(f"{size:>11,}  {name}")
        logger.info(f"Nothing was changed. Without --dry-run, this writes {files}.")
        return
    click.echo(
        f"The card is ready ({files} written)." if result.written_sizes else "The card is ready."
    )
    if result.payload:
        print_settings(result.payload, result.hostname or "HOSTNAME")
    else:
        click.echo("The Pi keeps its config, password and log.")
    logger.info(
        "Eject the card, put it in the Pi, and leave the power on for ten minutes. "
        f"The Pi writes {CARD_LOG} on the card."
    )
