"""The payload of a deployment: a config rewritten for the installed service, and its assets.

`provision` writes one to a card, and `install` to the local machine.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from edgeexit.config.editor import ConfigDocument
from edgeexit.config.loader import read_config_text
from edgeexit.config.settings import Config
from edgeexit.deploy.assets import AssetCollector, list_commands
from edgeexit.deploy.content import Content
from edgeexit.deploy.layout import STATE_DIRECTORY, read_template
from edgeexit.embedded import EMBEDDED_DIRECTORY, locate_bundle
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger

_PASSWORD_KEYS = ("web", "password")
_PASSWORD_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # without i, l, o, 0 and 1, which look alike


@dataclass(frozen=True)
class Payload:
    config_text: str
    config: Config
    """The input config: with this machine's paths, and without an added password."""
    files: dict[PurePosixPath, Content]
    """The assets, by their paths relative to the destination."""
    new_password: str | None
    is_local: bool
    """Whether an empty password restricts the web page to localhost."""


def prepare_payload(
    config: Path | None,
    model: str | None,
    existing_config: Path,
    destination: PurePosixPath,
    *,
    in_place: bool = False,
    generate_password: bool = True,
) -> Payload:
    """Return the payload for `config`, or else `existing_config`, or else the template.

    `model` overrides its model, and its assets are given paths below `destination`. With
    `in_place`, `existing_config` is already installed, so its paths are not rewritten.
    A config without a password inherits that of `existing_config`, or else gets a new one if
    `generate_password` is set.
    """
    source_path = config or existing_config
    is_default = config is None and not existing_config.exists()
    document = ConfigDocument(
        read_template("edgeexit.toml") if is_default else read_config_text(source_path), source_path
    )
    if model is not None:
        bundle = locate_bundle(model).absolute()
        document.set(
            ("model",), bundle.stem if bundle.parent == EMBEDDED_DIRECTORY else str(bundle)
        )
    settings = document.parse()

    assets = AssetCollector(document, destination)
    is_relocated = config is not None or not in_place
    if is_relocated:
        if error := find_sudo_error(settings):
            raise EdgeExitError(f"{source_path}: {error}")
        if document.get(("state_dir",)) not in (None, str(STATE_DIRECTORY)):
            logger.info(
                f"state_dir becomes {STATE_DIRECTORY}, the service's only writable directory."
            )
        document.set(("state_dir",), str(STATE_DIRECTORY))
        assets.collect_other_files(settings)
    if is_relocated or model is not None:
        # Imported lazily, so that `doctor` starts even if an engine crashes at import.
        from edgeexit.service.filters import find_filter_errors
        from edgeexit.service.models.loading import ActiveConfig, load_checked_model

        active_config = ActiveConfig(settings, load_checked_model(settings.model, settings))
        for warning in find_filter_errors(active_config):
            logger.info(f"Warning: {warning}")
        assets.collect_model(settings)

    new_password = None
    if settings.web.enabled and document.get(_PASSWORD_KEYS) is None:
        password = _read_password(existing_config)
        if password is None and generate_password:
            password = new_password = _generate_password()
        if password is not None:
            document.set(_PASSWORD_KEYS, password)
    is_local = document.get(_PASSWORD_KEYS) == ""
    return Payload(document.get_text(), settings, assets.files, new_password, is_local)


def find_sudo_error(config: Config) -> str | None:
    """Return an error message if a command escalates privileges, which the unit forbids."""
    for keys, (program, *_) in list_commands(config):
        if PurePosixPath(program).name in ("sudo", "doas", "pkexec"):
            return (
                f"`{keys[-1]}` starts with {program}, which the installed service cannot use. "
                'Remove it: GPIO and "systemctl poweroff --ignore-inhibitors" work without.'
            )
    return None


def _read_password(path: Path) -> str | None:
    # A config that is being replaced may be invalid.
    with suppress(EdgeExitError):
        password = ConfigDocument(read_config_text(path), path).get(_PASSWORD_KEYS)
        return str(password) if isinstance(password, str) else None
    return None


def _generate_password() -> str:
    """Return a password with 79 bits of entropy that is easy to type on a phone."""
    return "-".join("".join(secrets.choice(_PASSWORD_ALPHABET) for _ in range(4)) for _ in range(4))
