"""Validating a Raspberry Pi's boot partition, and editing the files that Imager wrote there.

Each edit takes and returns a file's text, keeps the existing settings, and is idempotent.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from edgeexit.deploy.layout import BOOT_DIRECTORY, CARD_SCRIPT
from edgeexit.errors import EdgeExitError

_KERNELS_64 = ("kernel8.img", "kernel_2712.img")
# A 32-bit image has these as well as kernel8.img.
_KERNELS_32 = ("kernel.img", "kernel7.img", "kernel7l.img")
_BOOKWORM_RELEASE_DATE = "2023-10-10"
_MAX_FILE_BYTES = 1_000_000

_HOOK = ["sh", str(BOOT_DIRECTORY / CARD_SCRIPT)]
_HEADER = "#cloud-config"
_JINJA = re.compile(r"## *template: *jinja\s*\n", re.IGNORECASE)
_FIRSTRUN_ARGUMENTS = (
    "systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot "
    "systemd.unit=kernel-command-line.target"
)
_MINIMAL_FIRSTRUN = f"""\
#!/bin/bash

rm -f {BOOT_DIRECTORY}/firstrun.sh
sed -i 's| systemd\\.[^ ]*||g' {BOOT_DIRECTORY}/cmdline.txt
exit 0
"""


def is_boot_partition(boot: Path) -> bool:
    has_settings = (boot / "config.txt").is_file() and (boot / "cmdline.txt").is_file()
    return has_settings and any((boot / name).is_file() for name in _KERNELS_64 + _KERNELS_32)


def check_boot_partition(boot: Path) -> None:
    """Raise unless `boot` belongs to a Raspberry Pi OS that can run edgeexit."""
    if not is_boot_partition(boot):
        raise EdgeExitError(
            f"{boot} is not a Raspberry Pi OS boot partition, which has config.txt, cmdline.txt "
            "and kernel8.img. After Imager has written the card, reinsert it and pass its drive "
            "'bootfs', such as /media/$USER/bootfs, /Volumes/bootfs or E:\\."
        )
    remedy = "Write Raspberry Pi OS Lite (64-bit) to the card with Raspberry Pi Imager."
    if any((boot / name).exists() for name in _KERNELS_32):
        raise EdgeExitError(
            f"{boot} holds a 32-bit system, for which there is no onnxruntime. {remedy}"
        )
    issue = read_boot_file(boot / "issue.txt") or ""
    build_date = re.search(r"reference (\d{4}-\d\d-\d\d)", issue)
    if build_date and build_date[1] < _BOOKWORM_RELEASE_DATE:
        raise EdgeExitError(
            f"{boot} holds a system of {build_date[1]}, older than Bookworm. {remedy}"
        )


def read_boot_file(path: Path) -> str | None:
    """Return the text of `path` with LF line endings and no BOM, or None if it is missing."""
    if not path.is_file():
        return None
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise EdgeExitError(f"{path} is over 1 MB, so it is damaged. Write the card again.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EdgeExitError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def add_user_data_hook(text: str) -> str:
    """Return cloud-init's `user-data` with the installation as its last `runcmd`."""
    if re.match(r"\s*(#!|#include|#cloud-(?!config\s)|Content-Type:)", f"{text}\n", re.IGNORECASE):
        raise EdgeExitError(
            "The card's user-data is not a #cloud-config file, so no command can be added. "
            "Write the card again with Raspberry Pi Imager."
        )
    jinja = _JINJA.match(text)
    header = f"{jinja[0] if jinja else ''}{_HEADER}\n"
    text = text.rstrip("\n") + "\n" if text.startswith(header) else header + text.rstrip() + "\n"
    settings = _parse_user_data(text)
    commands = settings.get("runcmd") or []
    if _HOOK in commands:
        return text
    expected = settings | {"runcmd": [*commands, _HOOK]}
    with suppress(yaml.YAMLError):
        if yaml.safe_load(edited := _insert_hook(text)) == expected:
            return edited
    # The text edit failed on an unusual layout. Serializing keeps the settings, but no comment.
    return header + yaml.safe_dump(expected, sort_keys=False, allow_unicode=True)


def _parse_user_data(text: str) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        raise EdgeExitError(
            f"The card's user-data is not valid YAML{f' at line {mark.line + 1}' if mark else ''}. "
            "Fix it, or write the card again with Raspberry Pi Imager."
        ) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("runcmd") or [], list):
        raise EdgeExitError(
            "The card's user-data should hold `key: value` settings, with `runcmd` as a list. "
            "Fix it, or write the card again with Raspberry Pi Imager."
        )
    return settings


def _insert_hook(text: str) -> str:
    item = f"- [{', '.join(_HOOK)}]\n"
    # The list continues over indented lines, items, comments and blank lines.
    matches = list(re.finditer(r"^runcmd:.*\n((?:[ #-].*\n|\n)*)", text, re.MULTILINE))
    if not matches:
        return f"{text}\nruncmd:\n  {item}"
    body, start = matches[-1][1], matches[-1].start(1)
    indent = re.search(r"^( *)-", body, re.MULTILINE)
    lines = list(re.finditer(r"^(-| +\S).*\n", body, re.MULTILINE))
    end = start + (lines[-1].end() if lines else 0)
    return f"{text[:end]}{indent[1] if indent else '  '}{item}{text[end:]}"


def add_firstrun_hook(text: str | None) -> str:
    """Return Imager's `firstrun.sh`, or a new one, with the installation as its last step."""
    text = text or _MINIMAL_FIRSTRUN
    call = f"{' '.join(_HOOK)}\n"
    if call in text.splitlines(keepends=True):
        return text
    # At boot, the initramfs truncates the script at the first line that matches this.
    cleanup_line = re.search(r"^.*rm.*firstrun\.sh$", text, re.MULTILINE)
    if cleanup_line is None:
        raise EdgeExitError(
            "The card's firstrun.sh is not Raspberry Pi Imager's: it never removes itself. "
            f"Add the line `{call.strip()}` to it, and run this again."
        )
    return f"{text[: cleanup_line.start()]}{call}{text[cleanup_line.start() :]}"


def find_hostname(text: str) -> str | None:
    """Return the hostname that `text`, Imager's `user-data` or `firstrun.sh`, sets."""
    name = r"""["']?([\w-]+)["']?"""
    match = re.search(rf"^hostname: +{name} *(?:#|$)|echo +{name} *> */etc/hostname", text, re.M)
    return match and (match[1] or match[2])


def has_firstrun_hook(cmdline: str) -> bool:
    return bool(re.search(r"\bsystemd\.run=/boot(/firmware)?/firstrun\.sh\b", cmdline))


def has_booted(cmdline: str) -> bool:
    """Return whether the card has booted, which removes the resize arguments from `cmdline`."""
    return not any(item == "resize" or item.startswith("init=") for item in cmdline.split())


def add_cmdline_hook(text: str) -> str:
    """Return `cmdline.txt`, on one line, with the arguments that start `firstrun.sh`."""
    if has_firstrun_hook(text):
        return text
    if "systemd.run=" in text:
        raise EdgeExitError(
            "The card's cmdline.txt already starts another program with systemd.run. "
            "Boot the Pi once, and then run this again."
        )
    return f"{' '.join(text.split())} {_FIRSTRUN_ARGUMENTS}\n"


def enable_i2c(text: str) -> str:
    """Return `config.txt` with the I2C bus enabled for every board."""
    is_enabled, in_all_section = False, True
    for line in text.lower().splitlines():
        if line.lstrip().startswith("["):
            in_all_section = line.lstrip().startswith("[all]")
        elif setting := re.match(r"\s*dtparam=(?:\S+,)?i2c(?:_arm)?(?:=(\w+))?(?:[,\s]|$)", line):
            enables = setting[1] in (None, "on", "true", "yes", "y", "1")
            is_enabled = enables and (in_all_section or is_enabled)
    if is_enabled:
        return text
    return f"{text.rstrip()}\n\n[all]\n# For edgeexit's battery gauge\ndtparam=i2c_arm=on\n"
