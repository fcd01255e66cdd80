"""Assets: the files that a config refers to, which are deployed with it."""

import codecs
import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from msgspec import Struct, structs

from edgeexit.camera import open_source
from edgeexit.config.editor import ConfigDocument, KeyPath
from edgeexit.config.settings import Config
from edgeexit.deploy.content import Content, is_program, open_content
from edgeexit.errors import EdgeExitError

_DIGEST_LENGTH = 8
ASSET_DIRECTORY_GLOB = "[0-9a-f]" * _DIGEST_LENGTH
"""Matches the directory of each asset, which is named by the digest of its content."""

# These settings are paths on the target machine, and not files to copy.
_HOST_PATH_KEYS = {("state_dir",), ("power", "sysfs"), ("power", "battery", "file")}
_SOURCE_KEYS = ("camera", "source")
# A path below one of these is on the provisioning machine, or is hidden from the service.
_PRIVATE_PATH_PATTERN = re.compile(r"/(home|root|tmp|var/tmp|Users|Volumes)/")
_MAX_FIRST_LINE_BYTES = 4096


class AssetCollector:
    """Collects `files`, and rewrites their paths in `document` to copies below `destination`.

    A copy is named by its content, so it never overwrites one that an older config uses.
    """

    def __init__(self, document: ConfigDocument, destination: PurePosixPath) -> None:
        self._document, self._destination = document, destination
        self.files: dict[PurePosixPath, Content] = {}

    def collect_model(self, config: Config) -> None:
        """Collect the bundle of `config`, unless it is an embedded model."""
        if Path(config.model).is_absolute():
            self._document.set(("model",), self._collect_path(Path(config.model)))

    def collect_other_files(self, config: Config) -> None:
        """Collect certificates, media and scripts, unless their paths are valid on the target."""
        path_settings = [
            (keys, path)
            for keys, path in _find_path_settings(config, ())
            if keys not in _HOST_PATH_KEYS
        ]
        if config.camera.kind == "file":
            path_settings.append((_SOURCE_KEYS, Path(config.camera.address)))
        for keys, path in path_settings:
            if _needs_copy(str(self._document.get(keys)).strip()):
                self._document.set(keys, self._collect_path(path))
                if keys == _SOURCE_KEYS:
                    open_source(config.camera).close()
        for keys, command in list_commands(config):
            argv = [
                self._collect_argument(argument, is_program_name=index == 0)
                for index, argument in enumerate(command)
            ]
            if argv != list(command):
                # A single string is parsed as a command line, so it needs quoting.
                self._document.set(keys, argv if len(argv) > 1 else shlex.join(argv))

    def _collect_argument(self, argument: str, is_program_name: bool) -> str:
        """Return the path of the copy if `argument` names an asset, and otherwise `argument`."""
        path = self._document.path.absolute().parent / argument
        # An argument can be too long for a path, for which `Path.is_file` would raise.
        is_file = os.path.isfile(path)  # noqa: PTH113
        if not (("/" in argument if is_program_name else is_file) and _needs_copy(argument)):
            return argument
        deployed_path = self._collect_path(path)
        if is_program_name and not (is_file and is_program(_normalize_script(path))):
            raise EdgeExitError(
                f"{self._document.path} runs {path}, which is not executable. "
                "Start it with a shebang line, such as #!/bin/sh or #!/usr/bin/python3."
            )
        return deployed_path

    def _collect_path(self, path: Path) -> str:
        """Add the file or directory `path` to `files`, and return the path of its copy."""
        if not path.exists():
            raise EdgeExitError(f"{self._document.path} names {path}, which is missing. Fix it.")
        path = Path(os.path.normpath(path))
        files = {
            PurePosixPath(*map(_escape_fat_name, (path.name, *relative_parts))): _normalize_script(
                file
            )
            for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
            for relative_parts in [file.relative_to(path).parts]
            if file.is_file() and not any(part.startswith(".") for part in relative_parts)
        }
        digest = hashlib.sha256()
        for name, file in files.items():
            with open_content(file) as source:
                digest.update(bytes(name) + hashlib.file_digest(source, "sha256").digest())
        directory = PurePosixPath(digest.hexdigest()[:_DIGEST_LENGTH])
        self.files |= {directory / name: file for name, file in files.items()}
        return str(self._destination / directory / _escape_fat_name(path.name))


def list_commands(config: Config) -> Iterator[tuple[KeyPath, tuple[str, ...]]]:
    """Yield the config key and the argv of each command that the service may run."""
    if command := config.power.battery.shutdown_command:
        yield ("power", "battery", "shutdown_command"), command
    for index, action in enumerate(config.on_event):
        if action.command:
            yield ("on_event", index, "command"), action.command


def _normalize_script(file: Path) -> Content:
    """Return `file` or, for a script with a BOM or CRLF, which Linux cannot run, a fixed copy."""
    with file.open("rb") as source:
        line = source.readline(_MAX_FIRST_LINE_BYTES)
    stripped_line = line.removeprefix(codecs.BOM_UTF8)
    is_script = stripped_line.startswith(b"#!") or file.suffix.lower() == ".sh"
    if is_script and (stripped_line != line or line.endswith(b"\r\n")):
        return file.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return file


def _needs_copy(path_text: str) -> bool:
    """Return whether `path_text`, as written in the config, is invalid for the service."""
    return not path_text.startswith("/") or bool(_PRIVATE_PATH_PATTERN.match(path_text))


def _find_path_settings(table: Struct, parent_keys: KeyPath) -> Iterator[tuple[KeyPath, Path]]:
    for setting in structs.fields(table):
        keys, value = (*parent_keys, setting.encode_name), getattr(table, setting.name)
        if isinstance(value, Struct):
            yield from _find_path_settings(value, keys)
        elif isinstance(value, Path):
            yield keys, value


def _escape_fat_name(name: str) -> str:
    # FAT forbids some characters, and a Pi may decode others differently from the writing machine.
    return re.sub(r"[^A-Za-z0-9 ._-]|[ .]$", lambda match: f"_{ord(match[0]):x}", name)
