"""The `edgeexit` command. Each subcommand parses, calls the library and prints.

`--help` imports every command's module, so these import numpy and other large libraries only
inside their functions.
"""

import atexit
import errno
import gc
import io
import os
import sys
from importlib import import_module
from typing import Any

import click

from edgeexit.cli.signals import install_interrupt_handlers, was_interrupted
from edgeexit.errors import EdgeExitError, suggest_names

# Each is the function `NAME` in the module `edgeexit.cli.NAME`, in the order of `--help`.
COMMANDS = [
    "demo",
    "train",
    "export",
    "calibrate",
    "info",
    "predict",
    "bench",
    "analyze",
    "serve",
    "mode",
    "status",
    "report",
    "capture",
    "simulate",
    "provision",
    "install",
    "doctor",
]
_TRAINING_COMMANDS = {"train", "export", "analyze"}
_FILE_WRITING_COMMANDS = {*_TRAINING_COMMANDS, "calibrate", "provision", "install"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # the shell is completing
                return None
            ctx.fail(f"There is no command '{cmd_name}'. {suggest_names(cmd_name, COMMANDS, 3)}")
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EdgeExitError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click exits silently on a closed pipe
            raise click.ClickException(
                f"{error.filename or 'A file'}: {error.strerror or error}. "
                "Check the path, its permissions and the free space."
            ) from None
        except Exception:
            if was_interrupted(ctx):
                raise click.Abort from None
            raise


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="edgeexit")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Classify images on a small CPU, exiting the network as soon as it is confident.

    \b
    Example:
      edgeexit train photos/ -o garden.edgeexit
      edgeexit predict garden.edgeexit new.jpg
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for labels that it cannot encode
    if ctx.invoked_subcommand not in _TRAINING_COMMANDS:
        # At import, numpy and OpenCV each start one thread per core, which spins for 0.1 s.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # The final garbage collection would add 10% to a short command. The training commands
        # need it, because onnx reports every object that is alive at exit as a leak.
        atexit.register(gc.freeze)
    if ctx.invoked_subcommand in _FILE_WRITING_COMMANDS:
        install_interrupt_handlers(ctx)
