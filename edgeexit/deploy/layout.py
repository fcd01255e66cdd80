"""The paths of an installation, on the machine and on its boot partition."""

from pathlib import Path, PurePosixPath

SERVICE_NAME = "edgeexit"
"""The name of the systemd unit, its user and its group."""

INSTALL_DIRECTORY = PurePosixPath("/opt/edgeexit")
RELEASES_DIRECTORY = INSTALL_DIRECTORY / "releases"
CURRENT_RELEASE = INSTALL_DIRECTORY / "current"
PROGRAM = CURRENT_RELEASE / "bin/edgeexit"
COMMAND_LINK = PurePosixPath("/usr/local/bin/edgeexit")
CONFIG = PurePosixPath("/etc/edgeexit/edgeexit.toml")
STATE_DIRECTORY = PurePosixPath("/var/lib/edgeexit")
ASSETS_DIRECTORY = STATE_DIRECTORY / "installed"
"""Holds the model and the other files that the config refers to."""

UNIT = PurePosixPath("/etc/systemd/system/edgeexit.service")
SYSUSERS = PurePosixPath("/etc/sysusers.d/edgeexit.conf")
POLKIT_RULE = PurePosixPath("/etc/polkit-1/rules.d/50-edgeexit.rules")
MODULES = PurePosixPath("/etc/modules-load.d/edgeexit.conf")

BOOT_DIRECTORY = PurePosixPath("/boot/firmware")
# These are relative to the boot partition.
CARD_DIRECTORY = PurePosixPath("edgeexit")
CARD_SCRIPT = CARD_DIRECTORY / "first-boot.sh"
CARD_LOG = CARD_DIRECTORY / "install.log"
CARD_MARKER = CARD_DIRECTORY / "installed.txt"
"""Shows `provision`, which cannot read the root partition, that the Pi has a config."""


def read_template(name: str) -> str:
    """Return a file of `system/`, with the LF line endings that a Windows checkout may lack."""
    return (Path(__file__).with_name("system") / name).read_text(encoding="utf-8")
