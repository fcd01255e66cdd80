"""Finding and reading the config file."""

import re
import tomllib
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from edgeexit.config.convert import convert_table, resolve_path
from edgeexit.config.settings import Config, resolve_mode_name
from edgeexit.errors import EdgeExitError
from edgeexit.names import decode_text

DEFAULT_PATHS = (Path("edgeexit.toml"), Path("/etc/edgeexit/edgeexit.toml"))
MAX_BYTES = 250_000
# tomllib's memory grows with the square of a key's parts.
_DEEP_KEY = re.compile(
    r"""(?m)^[ \t\[]*+(?:(?:[\w-]+|"(?:\\.|[^"\n])*+"|'[^'\n]*')[ \t]*\.[ \t]*){16}"""
)


def find_config(explicit_path: Path | None) -> Path:
    """Return `explicit_path`, or else the first of `DEFAULT_PATHS` that exists."""
    path = explicit_path or next((path for path in DEFAULT_PATHS if path.exists()), None)
    if path is None:
        raise EdgeExitError(
            f"There is no config at {' or '.join(map(str, DEFAULT_PATHS))}. Name one with "
            '--config; the smallest is the line: model = "general"'
        )
    return path.absolute()


def load_config(path: Path) -> Config:
    return parse_config(read_config_text(path), path)


def read_config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise EdgeExitError(
                f"{path} is over {MAX_BYTES // 1000} kB, which no config is. Check the path."
            )
        return decode_text(content)
    except OSError as error:
        raise EdgeExitError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise EdgeExitError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def parse_config(text: str, path: Path) -> Config:
    """Return the settings in `text`, with canonical names and absolute paths."""
    directory = path.absolute().parent
    try:
        config = convert_table(_parse_toml(text), Config, directory)
        model, camera = resolve_path(config.model, "model", directory), config.camera
        if camera.kind == "file":
            source = resolve_path(camera.address, "camera.source", directory)
            camera = structs.replace(camera, source=str(source))
        is_embedded = config.model.isalnum() and not model.is_file()
        return structs.replace(
            config,
            model=config.model if is_embedded else str(model),
            mode=resolve_mode_name(config.mode, config, "mode"),
            state_dir=directory / config.state_dir,
            camera=camera,
            schedule=tuple(
                structs.replace(
                    period, mode=resolve_mode_name(period.mode, config, "schedule.mode")
                )
                for period in config.schedule
            ),
        )
    except EdgeExitError as error:
        raise EdgeExitError(f"{path}: {error}") from None


def find_state_dir(path: Path) -> Path:
    """Return the state directory even from an invalid config, since the service keeps running."""
    text = read_config_text(path)
    with suppress(EdgeExitError):
        return parse_config(text, path).state_dir
    line = re.search(r"(?im)^[ \t]*state[_-]dir[ \t]*=.*$", text)
    return parse_config(f'model = "any"\n{line[0].strip() if line else ""}', path).state_dir


def _parse_toml(text: str) -> dict[str, object]:
    text = re.sub(r"\r\n?", "\n", text)
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise EdgeExitError("It nests too deeply to be a config. Check the path.") from None
    except ValueError as error:
        # Only the key is shown: the rest of its line may hold a password.
        line_match = re.search(r"at line (\d+)", str(error))
        line_index = int(line_match[1]) - 1 if line_match else -1
        line = text.rstrip().split("\n")[line_index:][:1]
        key = re.match(r"\s*([\w.-]+)\s*=", "".join(line))
        raise EdgeExitError(
            f"{f'`{key[1]}`: ' if key else ''}{error}. Write each key once, as key = value, with "
            "text in straight \"quotes\" ('single' ones around a backslash), true and false in "
            "lower case, a point in decimals, and plain spaces."
        ) from None
