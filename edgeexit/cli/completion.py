"""Shell completion of values. It runs on every Tab, so it loads no model."""

from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from edgeexit.errors import EdgeExitError

Completions = list[str] | list[CompletionItem]


def complete_paths(_context: click.Context, _option: click.Parameter, prefix: str) -> Completions:
    """Let the shell complete file names, for a value that may be a path or a name."""
    return [CompletionItem(prefix, type="file")]


def complete_models(context: click.Context, option: click.Parameter, prefix: str) -> Completions:
    """Complete embedded model names if no file matches `prefix`, and otherwise file names.

    Bash cannot show both in one list.
    """
    from edgeexit.embedded import list_embedded_models

    names = [name for name in list_embedded_models() if name.startswith(prefix)]
    if names and not any(Path().glob(f"{prefix}*" if prefix else "*.edgeexit")):
        return names
    return complete_paths(context, option, prefix)


def complete_model_modes(
    _context: click.Context, _option: click.Parameter, prefix: str
) -> Completions:
    from edgeexit.config.modes import GOALS

    return [name for name in GOALS if name.startswith(prefix)]


def complete_service_modes(
    context: click.Context, _option: click.Parameter, prefix: str
) -> Completions:
    """Complete the built-in modes and, if the config is readable, its custom modes."""
    from edgeexit.config.loader import find_config, load_config
    from edgeexit.config.settings import Config

    settings = Config(model="general")
    with suppress(EdgeExitError, OSError):
        settings = load_config(find_config(context.params.get("config")))
    return [name for name in settings.get_mode_names() if name.startswith(prefix)]
