"""Editing the config file while preserving its comments and layout."""

import os
import re
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import tomlkit
from tomlkit.exceptions import TOMLKitError

from edgeexit.config.loader import parse_config, read_config_text
from edgeexit.config.settings import Config
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.names import match_name

KeyPath = tuple[str | int, ...]
"""The keys from the root to a setting. An integer indexes an array of `[[tables]]`."""


class ConfigDocument:
    """The editable text of a config. Keys match in any spelling that the loader accepts."""

    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        try:
            # Without a final newline, tomlkit would append a new key to the last line.
            self._document = tomlkit.parse(re.sub(r"\r\n?|(?<=[^\r\n])\Z", "\n", text))
        except (TOMLKitError, RecursionError):
            self._raise_uneditable(text)

    def get(self, keys: KeyPath) -> Any:
        """Return the unconverted value at `keys`, or None if it is not set."""
        value: Any = self._document
        for key in keys:
            if isinstance(key, int):
                # A single table is accepted in place of an array of one.
                value = value[key] if isinstance(value, list) else value
            elif isinstance(value, MutableMapping):
                value = value.get(match_name(key, value) or key)
            else:
                return None
        return value

    def set(self, keys: KeyPath, value: object) -> None:
        """Set the value at `keys`, creating any missing table."""
        if self.get(keys) == value:
            return
        if self.get(keys[:-1]) is None:
            self.set(keys[:-1], tomlkit.table())
        table, key = self.get(keys[:-1]), str(keys[-1])
        if not isinstance(table, MutableMapping):
            self._raise_uneditable(self.get_text())
        table[match_name(key, table) or key] = value

    def get_text(self) -> str:
        return self._document.as_string()

    def parse(self) -> Config:
        return parse_config(self.get_text(), self.path)

    def _raise_uneditable(self, text: str) -> NoReturn:
        parse_config(text, self.path)  # If `text` is invalid, this raises a more specific error.
        raise EdgeExitError(f"Cannot edit {self.path}. Write each [table] in one piece.") from None


def set_mode(path: Path, name: str) -> str:
    """Make `name` the configured mode, and return its canonical spelling."""
    with edit_config(path) as document:
        document.set(("mode",), name)
        mode = document.parse().mode
        document.set(("mode",), mode)
    return mode


def set_value(path: Path, key: str, value: object) -> None:
    """Set `key`, such as "model" or "teaching.keep_unsure", if that leaves the config valid."""
    with edit_config(path) as document:
        document.set(tuple(key.split(".")), value)
        document.parse()


@contextmanager
def edit_config(path: Path) -> Iterator[ConfigDocument]:
    """Lock the config and yield its document. Save any change with the original line endings."""
    with _lock_config(path):
        text = read_config_text(path)
        document = ConfigDocument(text, path)
        original_text = document.get_text()
        yield document
        if document.get_text() != original_text:
            _write_text(path, document.get_text().replace("\n", "\r\n" if "\r\n" in text else "\n"))


def _write_text(path: Path, text: str) -> None:
    try:
        with atomic_write(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise EdgeExitError(
            f"Cannot write {path}: {error.strerror}. Check the free space, or try with sudo."
        ) from None


@contextmanager
def _lock_config(path: Path) -> Iterator[None]:
    """Exclude other writers. The lock is on the directory, because saving replaces the file."""
    import fcntl  # Windows lacks it, and `edgeexit provision` uses `ConfigDocument` there.

    descriptor = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
