"""Conversion of a parsed TOML table to a Struct, with errors that name the key.

`_normalize_value` rewrites the accepted spellings into canonical ones. `msgspec.convert` then
validates the values and builds the Structs, and `_format_error` rewords its errors.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Struct, UnsetType

from edgeexit.config.values import Duration, Secret
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import CONTROL_CHARACTERS, fold_name, is_valid_name, match_name, normalize_name

_StructT = TypeVar("_StructT", bound=Struct)

_MAX_NAME_LENGTH = 100
_MAX_DEPTH = 8
_VARIABLE_PREFIX = re.compile(r"\$\{?[A-Za-z_]|%\w+%")
_TYPE_DESCRIPTIONS = {
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text in quotes",
    "`bool`": "true or false",
    "`array`": "a [list]",
    "`object`": "a table",
}
_MISSING_KEY_HINTS = {
    "model": ' above the first [table]: model = "general" serves until you have your own',
    "mqtt.name": ', such as name = "Porch", to tell this camera from others',
}


class _DecodeError(ValueError):
    """An invalid value of a custom type. The message is a clause that follows "`key`: "."""


class _PathError(ValueError):
    """An invalid path. The message is a predicate whose subject is the key."""


class _UnknownKeyError(Exception):
    def __init__(self, table_key: str, name: str, valid_names: list[str]) -> None:
        self.table_key, self.name, self.valid_names = table_key, name, valid_names


def convert_table(
    table: Mapping[str, object], struct_type: type[_StructT], directory: Path
) -> _StructT:
    """Return `table` as a `struct_type`. Relative paths in it are resolved against `directory`."""
    for key, value in table.items():
        _check_value(value, key)
    try:
        struct: _StructT = _convert_value(dict(table), struct_type, "", directory)
    except _UnknownKeyError as error:
        locations = " or ".join(_find_key_locations(error.name, struct_type, ""))
        suggestion = suggest_names(error.name, error.valid_names, 3)
        hint = f"It belongs {locations}." if locations else suggestion
        key = _join_keys(error.table_key, error.name)
        raise EdgeExitError(f"`{key}` is not a setting. {hint}") from None
    return struct


def resolve_path(text: str, key: str, directory: Path) -> Path:
    """Return the path `text` of the setting `key`, resolved against `directory`."""
    try:
        return _parse_path(text, directory)
    except _PathError as error:
        raise EdgeExitError(f"`{key}` {error}") from None


def _convert_value(value: object, annotation: Any, key: str, directory: Path) -> Any:
    normalized = _normalize_value(value, annotation, key, directory)
    decode = partial(_decode_custom_type, directory=directory)
    try:
        return msgspec.convert(normalized, annotation, strict=False, dec_hook=decode)
    except msgspec.ValidationError as error:
        raise EdgeExitError(_format_error(error, key)) from None


def _decode_custom_type(custom_type: type, value: object, directory: Path) -> object:
    """Return `value` as a `Duration`, `Secret` or `Path`."""
    if custom_type is Duration:
        try:
            return Duration.parse(value)
        except ValueError as error:
            raise _DecodeError(error) from None
    if not isinstance(value, str):
        raise _DecodeError("expected text in quotes")
    return _parse_path(value, directory) if custom_type is Path else custom_type(value)


def _parse_path(text: str, directory: Path) -> Path:
    try:
        path = directory / Path(text).expanduser()
    except RuntimeError:
        raise _PathError("starts at an unknown ~user. Give the whole path.") from None
    encoded = str(path).encode(errors="surrogateescape")
    if len(encoded) > 4000 or max(map(len, encoded.split(b"/"))) > 255:
        raise _PathError("is too long for a path. Check it.")
    if not os.path.lexists(path):  # A path that exists was meant literally.
        if CONTROL_CHARACTERS.search(text):
            raise _PathError(
                "holds a control character, as \\t or \\n gives in double quotes. "
                "Write the path with forward slashes, or in 'single' quotes."
            )
        if _VARIABLE_PREFIX.match(text):
            raise _PathError(
                "starts with a variable, which is not expanded. Give the whole path, or "
                "start it with ~ for the home directory."
            )
    return path


def _format_error(error: msgspec.ValidationError, parent_key: str) -> str:
    """Return the user's message for `error`, whose path is relative to `parent_key`."""
    cause = error.__cause__
    message = str(cause) if cause else str(error).partition(" - at `$")[0]
    path = str(error).removeprefix(message).removeprefix(" - at `$").removesuffix("`")
    path = re.sub(r"\d+(?=\])", lambda index: str(int(index[0]) + 1), path)
    key = f"{parent_key}{path}".removeprefix(".")
    if isinstance(cause, _PathError):
        return f"`{key}` {message}"
    if isinstance(cause, _DecodeError):
        return f"`{key}`: {message}."
    if cause:  # raised by a `__post_init__`
        sentence = f"{message.rstrip('.')}."
        return f"[{key}]: {sentence}" if key else sentence
    if missing := re.fullmatch(r"Object missing required field `(.+)`", message):
        key = _join_keys(key, missing[1])
        return f"`{key}` is missing. Add it{_MISSING_KEY_HINTS.get(key, '')}."
    # The value is left out of the message, because it may contain a password.
    message = re.sub(r", got `.*?`| \| null", "", message)
    message = re.sub(r"`\w+`", lambda name: _TYPE_DESCRIPTIONS.get(name[0], name[0]), message)
    return f"`{key}`: {message[0].lower()}{message[1:]}."


def _normalize_value(value: object, annotation: Any, key: str, directory: Path) -> object:
    """Return `value` with canonical keys and choices, stripped text, and brackets around lists."""
    base_type = _get_base_type(annotation)
    origin, arguments = get_origin(base_type), get_args(base_type)
    if isinstance(value, str) and base_type is not Secret:
        value = value.strip()
    if isinstance(value, str) and base_type in (int, float):
        with suppress(ValueError):
            _check_value(float(value), key)  # msgspec would parse "inf" in quotes.
    if origin is Literal:
        return _match_choice(value, arguments, key)
    if isinstance(value, dict) and _is_struct_type(base_type):
        return _normalize_table(value, base_type, key, directory)
    if origin in (dict, tuple) and isinstance(value, dict | list):
        _check_length(len(value), annotation, key)
    if origin is dict and isinstance(value, dict):
        return _convert_named_entries(value, arguments[1], key, directory)
    if origin is tuple and arguments[-1] is ... and isinstance(value, list | str | dict):
        return [
            _normalize_value(item, arguments[0], f"{key}[{number}]", directory)
            for number, item in enumerate(_wrap_single_item(value, arguments[0]), 1)
        ]
    return value


def _normalize_table(
    table: dict[str, object], struct_type: type[Struct], table_key: str, directory: Path
) -> dict[str, object]:
    annotations = {field.encode_name: field.type for field in msgspec.structs.fields(struct_type)}
    normalized: dict[str, object] = {}
    for typed_name, value in table.items():
        if (name := match_name(typed_name, annotations)) is None:
            raise _UnknownKeyError(table_key, typed_name, list(annotations))
        key = _join_keys(table_key, name)
        if name in normalized:
            raise EdgeExitError(f"`{key}` is set twice. Remove one.")
        normalized[name] = _normalize_value(value, annotations[name], key, directory)
    return normalized


def _convert_named_entries(
    entries: dict[str, object], annotation: Any, key: str, directory: Path
) -> dict[str, object]:
    """Convert a table whose keys the user chooses, such as `[regions]`.

    Each entry is converted separately, because msgspec's error paths omit the keys of a dict.
    """
    if len({fold_name(name) for name in entries}) < len(entries):
        raise EdgeExitError(f"`{key}` has the same name twice. Rename or remove one.")
    return {
        _parse_entry_name(name, key): _convert_value(value, annotation, f"{key}.{name}", directory)
        for name, value in entries.items()
    }


def _parse_entry_name(typed_name: str, key: str) -> str:
    """Return the normalized name of a mode, region, group or header, which must be printable."""
    name = normalize_name(typed_name)
    if not is_valid_name(name) or len(name) > _MAX_NAME_LENGTH:
        raise EdgeExitError(
            f"`{key}` has the name {typed_name!r}. Use 1 to {_MAX_NAME_LENGTH} visible characters."
        )
    return name


def _match_choice(value: object, choices: tuple[object, ...], key: str) -> object:
    choices_by_name = {str(choice): choice for choice in choices}
    if (name := match_name(str(value), choices_by_name)) is None:
        suggestion = suggest_names(str(value), choices_by_name, 20)
        raise EdgeExitError(f"`{key}` cannot be that. {suggestion}")
    return choices_by_name[name]


def _wrap_single_item(value: object, item_type: Any) -> list[object]:
    """Return `value` as a list of `item_type`. A single item may omit the outer brackets."""
    if not isinstance(value, list):
        return [value]
    is_one_tuple = get_origin(item_type) is tuple and value and not isinstance(value[0], list)
    return [value] if is_one_tuple else value


def _check_length(length: int, annotation: Any, key: str) -> None:
    """Apply `max_length` before msgspec does, so that thousands of tables are not normalized."""
    if get_origin(annotation) is Annotated and length > (
        max_length := get_args(annotation)[1].max_length
    ):
        raise EdgeExitError(f"There are more than {max_length} `{key}`. Remove some.")


def _check_value(value: object, key: str, depth: int = 0) -> None:
    """Reject values that are valid TOML, but invalid for every setting."""
    if isinstance(value, str) and "\0" in value:
        raise EdgeExitError(f"`{key}` holds a null character. Remove it.")
    if isinstance(value, int | float) and value and not 1e-12 < abs(value) < 2**63:
        raise EdgeExitError(f"`{key}` is not a usable number.")
    if isinstance(value, list | dict):
        if depth == _MAX_DEPTH:
            raise EdgeExitError(f"`{key}` nests too deeply. Check its brackets.")
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_value(item, f"{key}.{name}" if isinstance(name, str) else key, depth + 1)


def _find_key_locations(name: str, struct_type: type[Struct], table_key: str) -> Iterator[str]:
    """Yield the tables that have the key `name`. A line appended to a file is often misplaced."""
    for field in msgspec.structs.fields(struct_type):
        if match_name(name, [field.encode_name]):
            yield f"under [{table_key}]" if table_key else "at the top, above every [table]"
        field_type, field_key = _get_base_type(field.type), _join_keys(table_key, field.encode_name)
        if get_origin(field_type) is dict:
            field_type, field_key = get_args(field_type)[1], f"{field_key}.NAME"
        if _is_struct_type(field_type):
            yield from _find_key_locations(name, field_type, field_key)


def _join_keys(table_key: str, name: str) -> str:
    return f"{table_key}.{name}" if table_key else name


def _is_struct_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Struct)


def _get_base_type(annotation: Any) -> Any:
    """Return `annotation` without its constraints, `None` and `UnsetType`."""
    if get_origin(annotation) is Annotated:
        return _get_base_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        members = [member for member in get_args(annotation) if member not in (NoneType, UnsetType)]
        if len(members) == 1:
            return _get_base_type(members[0])
    return annotation
