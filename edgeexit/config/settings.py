"""The schema of the config file. The fields are its keys; docs/config.md is the reference.

The tables that other packages use on their own are in `camera` and `power`.
"""

import re
from collections.abc import Iterable
from datetime import datetime, time
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args
from urllib.parse import urlsplit

from msgspec import UNSET, Meta, Struct, UnsetType, field, structs

from edgeexit.config.camera import WHOLE_FRAME, Area, CameraSettings, MotionSettings, check_area
from edgeexit.config.modes import GOALS, Goal, Percent, StopRule
from edgeexit.config.power import RATE_LIMITS, FrameRate, PowerSettings, RateLimit
from edgeexit.config.values import Duration, Secret, split_command
from edgeexit.engines import registry
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import match_name

AUTO = "auto"
PAUSE = "pause"
MAX_REGIONS = 32
MAX_MODES = 32
MAX_ACTIONS = 16
MAX_PERIODS = 100
MAX_GROUPS = 1000
MAX_MQTT_LABELS = 100

Name = Annotated[str, Meta(min_length=1, max_length=4096)]
Milliseconds = Annotated[float, Meta(gt=0)]
UnknownPercent = Annotated[float, Meta(ge=0, le=50)]
Text = Annotated[str, Meta(min_length=1, max_length=200)]
UncertainImageCount = Annotated[int, Meta(ge=0, le=2000)]
Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_DAYS: tuple[Day, ...] = get_args(Day)
_StructT = TypeVar("_StructT", bound=Struct)


class WebSettings(Struct, frozen=True, kw_only=True):
    """`[web]`: the page, its API and the metrics."""

    enabled: bool = True
    password: Secret = Secret()
    """If set, the server listens on every interface; otherwise on loopback only."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    """0 selects any free port."""

    def __post_init__(self) -> None:
        if self.password.isspace():
            raise ValueError("password is only spaces. Choose one, or remove the line")


class TeachingSettings(Struct, frozen=True, kw_only=True):
    """`[teaching]`: the uncertain images that the service collects for labelling."""

    keep_unsure: UncertainImageCount = 0
    """How many of the lowest-confidence images are stored."""
    unsure_below: Annotated[float, Meta(gt=0, le=1)] = 0.8
    """An image with at least this confidence is stored only if its outcome is unknown."""


class MqttSettings(Struct, frozen=True, kw_only=True):
    """`[mqtt]`: the broker, and this camera's entities in Home Assistant."""

    host: Text
    name: Text
    """It has no default, because two cameras with one name would share their topics."""
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    username: Text | None = None
    password: Secret = Secret()
    tls: bool = False
    ca_file: Path | None = None
    """Replaces the system's certificate authorities, and implies `tls`."""
    labels: tuple[Text, ...] = ()
    """Each gets a binary sensor in every region."""
    snapshots: bool = False
    status_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 10.0
    prefix: Text = "edgeexit"
    discovery: bool = True
    discovery_prefix: Text = "homeassistant"

    def __post_init__(self) -> None:
        if not _is_host(self.host):
            raise ValueError(
                'host must be a bare name or address, such as "192.168.1.5". '
                "The port, username, password and tls are settings of their own"
            )
        for key in ("prefix", "discovery_prefix"):
            if not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", getattr(self, key)):
                raise ValueError(f"{key} may hold only letters, digits, _ . - and inner slashes")
        if self.password and not self.username:
            raise ValueError("password needs a username. Add it")
        if len(self.labels) > MAX_MQTT_LABELS:
            raise ValueError(f"There are more than {MAX_MQTT_LABELS} labels. Name a group instead")
        structs.force_setattr(self, "tls", self.tls or bool(self.ca_file) or self.port == 8883)


class ActionSettings(Struct, frozen=True, kw_only=True):
    """`[[on_event]]`: a command to run, or an address to post to."""

    command: tuple[str, ...] = ()
    webhook: Secret = Secret()
    headers: dict[str, Secret] = {}
    labels: tuple[Text, ...] = ()
    """Labels, groups, "unknown" or "unavailable". Empty matches every event."""
    regions: tuple[Text, ...] = ()
    timeout: Duration = Duration(10)
    cooldown: Duration | None = None
    """After an event, how long further events with its label and region are skipped."""

    def __post_init__(self) -> None:
        structs.force_setattr(self, "command", split_command("command", self.command))
        structs.force_setattr(self, "webhook", Secret(self.webhook.strip()))
        if bool(self.command) == bool(self.webhook):
            raise ValueError("Give either a command or a webhook; for both, write two tables")
        if self.webhook and not _is_web_address(self.webhook):
            raise ValueError(
                'webhook must be an address such as "https://example.org/hook". '
                "In a password, / ? # and % are written %2F %3F %23 and %25"
            )
        if self.headers and not self.webhook:
            raise ValueError("headers are for a webhook. Remove them")
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[A-Za-z0-9_-]+", name) and value.isprintable()):
                raise ValueError('headers must be single lines, such as {X-Token = "abc"}')
        if self.timeout > 3600:
            raise ValueError('timeout is over "1h". Shorten it')

    @property
    def name(self) -> str:
        """The program or the host, for display. Paths and arguments may contain secrets."""
        return Path(self.command[0]).name if self.command else urlsplit(self.webhook).hostname or ""


def _is_host(host: str) -> bool:
    is_name = re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host, re.ASCII)
    return bool(is_name or re.fullmatch(r"[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*(%\w+)?", host))


def _is_web_address(address: str) -> bool:
    try:
        parts = urlsplit(address)
        has_host = parts.port != 0 and _is_host(parts.hostname or "")
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https")


class SchedulePeriod(Struct, frozen=True, kw_only=True):
    """`[[schedule]]`: a period of local time. If it ends before it starts, it spans midnight."""

    start: Any = field(name="from")
    """Text such as "7:30", or a TOML time."""
    end: Any = field(name="to")
    mode: str
    """A mode's name, or "pause"."""
    days: tuple[Day, ...] = _DAYS
    """The days on which it starts."""

    def __post_init__(self) -> None:
        _parse_time(self.start, "from")
        _parse_time(self.end, "to")

    def contains(self, local_time: datetime) -> bool:
        start, end = _parse_time(self.start, "from"), _parse_time(self.end, "to")
        today, yesterday = _DAYS[local_time.weekday()], _DAYS[local_time.weekday() - 1]
        if local_time.time() >= start:
            return today in self.days and (end <= start or local_time.time() < end)
        return yesterday in self.days and local_time.time() < end <= start


def get_scheduled_mode(schedule: Iterable[SchedulePeriod], local_time: datetime) -> str | None:
    """Return the mode of the first period that contains `local_time`, or None."""
    return next((period.mode for period in schedule if period.contains(local_time)), None)


def _parse_time(value: object, key: str) -> time:
    match = re.fullmatch(r"(?:([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?|24:00)", str(value))
    if not match:
        raise ValueError(f'`{key}` is not a time. Use the 24-hour clock, as in "21:30".')
    hour, minute, second = (int(part or 0) for part in match.groups())
    return time(hour, minute, second)


class FixedMode(NamedTuple):
    """A fixed mode, with every setting applied."""

    goal: Goal
    rate_limit: RateLimit
    deadline_ms: float | None


class _SharedModeSettings(Struct, frozen=True, kw_only=True):
    """Keys that apply to every mode at the top of the file, or to one mode in its table."""

    only: tuple[Name, ...] | UnsetType = UNSET
    recall_loss: Percent | UnsetType = UNSET
    answer_groups: bool | UnsetType = UNSET
    stop_rule: StopRule | UnsetType = UNSET
    unknown_percent: UnknownPercent | UnsetType = UNSET
    deadline_ms: Milliseconds | UnsetType = UNSET


class ModeSettings(_SharedModeSettings, frozen=True, kw_only=True):
    """`[modes.NAME]`: changes to a built-in mode, or a new mode."""

    like: str | None = None
    """The built-in mode that a new one starts from; by default `balanced`."""
    max_loss: Percent | UnsetType = UNSET
    budget_ms: Milliseconds | UnsetType = UNSET
    max_fps: FrameRate | UnsetType = UNSET
    idle_fps: FrameRate | UnsetType = UNSET
    gate: bool | UnsetType = UNSET


class RegionSettings(Struct, frozen=True, kw_only=True):
    """`[regions.NAME]`: a part of the frame with its own gate, state and events."""

    area: Area = WHOLE_FRAME
    crops: bool | None = None
    """None follows `[motion]`."""

    def __post_init__(self) -> None:
        check_area("area", self.area)


class EventSettings(Struct, frozen=True, kw_only=True):
    """`[events]`: how predictions are debounced into events, and the events' snapshots."""

    confirm_seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 0.6
    release_seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.5
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.4
    background: tuple[Name, ...] = ()
    """Labels that mean an empty scene."""
    unknown: bool = True
    snapshots: bool = True
    snapshots_mb: Annotated[float, Meta(ge=0.01, le=1e6)] = 200.0


class LogSettings(Struct, frozen=True, kw_only=True):
    """`[log]`: the length of an interval, and the size cap."""

    interval_seconds: Annotated[float, Meta(ge=0.05, le=50)] = 10.0
    max_mb: Annotated[float, Meta(ge=0.1, le=1e6)] = 100.0


class Config(_SharedModeSettings, frozen=True, kw_only=True, dict=True):
    """The whole file."""

    model: Name
    mode: str = AUTO
    state_dir: Path = Path("state")
    threads: Annotated[int, Meta(ge=1, le=64)] = 1
    engine: registry.EngineChoice = registry.AUTO
    groups: Annotated[dict[str, tuple[Name, ...]], Meta(max_length=MAX_GROUPS)] = {}
    modes: Annotated[dict[str, ModeSettings], Meta(max_length=MAX_MODES)] = {}
    regions: Annotated[dict[str, RegionSettings], Meta(max_length=MAX_REGIONS)] = {}
    schedule: Annotated[tuple[SchedulePeriod, ...], Meta(max_length=MAX_PERIODS)] = ()
    camera: CameraSettings = CameraSettings()
    motion: MotionSettings = MotionSettings()
    events: EventSettings = EventSettings()
    log: LogSettings = LogSettings()
    power: PowerSettings = PowerSettings()
    web: WebSettings = WebSettings()
    teaching: TeachingSettings = TeachingSettings()
    mqtt: MqttSettings | None = None
    on_event: Annotated[tuple[ActionSettings, ...], Meta(max_length=MAX_ACTIONS)] = ()

    def __post_init__(self) -> None:
        for name in self.modes:
            if match_name(name, (AUTO, PAUSE)):
                raise ValueError(
                    f"`modes.{name}` cannot be set. Choose another name; to shape `auto`, "
                    "change `balanced`, `eco` and `survival`, which it moves between"
                )
        self.get_fixed_modes()

    def get_mode_names(self) -> list[str]:
        return [AUTO, *self.get_fixed_modes(), PAUSE]

    def get_fixed_modes(self) -> dict[str, FixedMode]:
        """Return the built-in modes and the user's, with every setting applied."""
        return self._fixed_modes

    @cached_property
    def _fixed_modes(self) -> dict[str, FixedMode]:
        tables = dict.fromkeys(GOALS, ModeSettings())
        tables |= {match_name(name, GOALS) or name: table for name, table in self.modes.items()}
        return {name: self._build_mode(name, tables) for name in tables}

    def _build_mode(self, name: str, tables: dict[str, ModeSettings]) -> FixedMode:
        table = tables[name]
        base = name if name in GOALS else match_name(table.like or "balanced", GOALS)
        if base is None:
            raise ValueError(
                f"`modes.{name}.like` is no built-in mode. {suggest_names(table.like or '', GOALS)}"
            )
        if table.like and name in GOALS:
            raise ValueError(f"`modes.{name}.like` is for new modes only. Remove it")
        layers = (self, tables[base], table)
        limit = _apply_layers(RATE_LIMITS[base], layers)
        if limit.max_fps and limit.idle_fps:
            limit = structs.replace(limit, idle_fps=min(limit.idle_fps, limit.max_fps))
        camera_off = limit.max_fps is not None and 1 / limit.max_fps >= self.camera.off_seconds
        deadlines = [layer.deadline_ms for layer in layers if layer.deadline_ms is not UNSET]
        return FixedMode(
            _apply_layers(GOALS[base], layers),
            structs.replace(limit, camera_off=camera_off),
            deadlines[-1] if deadlines else None,
        )


def resolve_mode_name(name: str, config: Config, key: str) -> str:
    """Return the canonical spelling of the mode `name`. An error names the setting `key`."""
    if (mode := match_name(name, config.get_mode_names())) is None:
        choices = suggest_names(name, config.get_mode_names(), MAX_MODES)
        raise EdgeExitError(f"`{key}`: there is no mode '{name}'. {choices}")
    return mode


def _apply_layers(base: _StructT, layers: tuple[Struct, ...]) -> _StructT:
    """Return `base` with each field that a layer sets; later layers win."""
    return structs.replace(
        base,
        **{
            key: value
            for layer in layers
            for key in base.__struct_fields__
            if (value := getattr(layer, key, UNSET)) is not UNSET
        },
    )
