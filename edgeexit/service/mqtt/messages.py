"""Topics, retained state messages and Home Assistant discovery messages. No I/O.

No user-provided name is interpolated into a Home Assistant template.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from edgeexit.config.settings import Config, MqttSettings
from edgeexit.names import get_name_key
from edgeexit.service.events import PAUSED, UNAVAILABLE
from edgeexit.service.filters import get_state_key
from edgeexit.service.regions import get_regions
from edgeexit.service.status import RegionStatus, Status

Messages = dict[str, bytes]
"""Payloads by topic."""

_STATUS_KEYS = (
    *("mode", "active_mode", "reason", "fps", "watts", "energy_source"),
    *("temperature_c", "battery_percent", "hours_left"),
)
_MAX_SLUG_LENGTH = 40
Entity = tuple[str, str, dict[str, object]]
"""A Home Assistant component, an id within the device, and the entity's specific config."""

# The `Status` field, then the entity's name, unit, device class and decimals.
_METRICS = (
    ("fps", "Frame rate", "fps", None, 1),
    ("watts", "Power", "W", "power", 2),
    ("temperature_c", "Temperature", "°C", "temperature", 0),
    ("battery_percent", "Battery", "%", "battery", 0),
    ("hours_left", "Time left", "h", "duration", 1),
)
# Home Assistant reserves these states for a sensor without data, and automations skip them.
_STATE_TEMPLATE = (
    "'unrecognized' if value_json.outcome == 'unknown' "
    "else value_json.state ~ ' (label)' if value_json.label in ['unknown', 'unavailable', 'None'] "
    "else value_json.state"
)


def make_slug(name: str) -> str:
    """Return `name` as a topic level or an id. If that loses characters, append a checksum."""
    key = get_name_key(name).replace(" ", "_")
    slug = re.sub(r"[^a-z0-9-]+", "_", key)[:_MAX_SLUG_LENGTH]
    return slug if slug == key else f"{slug}_{hashlib.sha256(key.encode()).hexdigest()[:6]}"


class Topics:
    def __init__(self, settings: MqttSettings) -> None:
        self.node = f"edgeexit_{make_slug(settings.name)}"
        self.base = base = f"{settings.prefix}/{make_slug(settings.name)}"
        self.availability, self.status = f"{base}/availability", f"{base}/status"
        self.event, self.snapshot = f"{base}/event", f"{base}/snapshot"
        self.set_mode = f"{base}/mode/set"
        self.birth = f"{settings.discovery_prefix}/status"
        self._discovery_prefix = settings.discovery_prefix

    def get_region_topic(self, name: str) -> str:
        return f"{self.base}/regions/{make_slug(name)}"

    def get_presence_topic(self, region: str, label: str) -> str:
        return f"{self.get_region_topic(region)}/{make_slug(label)}"

    def get_discovery_topic(self, component: str, entity: str) -> str:
        return f"{self._discovery_prefix}/{component}/{self.node}/{entity}/config"

    @property
    def config_dependent_filters(self) -> Iterable[str]:
        """Filters for the retained topics whose existence depends on the config."""
        return self.get_discovery_topic("+", "+"), f"{self.base}/regions/#"


def build_status_messages(topics: Topics, status: Status) -> Messages:
    fields = {key: getattr(status, key) for key in _STATUS_KEYS}
    return {topics.status: msgspec.json.encode(fields | {"problems": sorted(status.problems)})}


def build_region_messages(
    topics: Topics, name: str, region: RegionStatus, sensors: Mapping[str, set[str]]
) -> Messages:
    """Return a region's messages. `sensors` maps each label to the state keys that mean ON."""
    fields = {"state": region.label or region.outcome} | msgspec.structs.asdict(region)
    messages = {topics.get_region_topic(name): msgspec.json.encode(fields)}
    is_inactive = region.outcome in (PAUSED.outcome, UNAVAILABLE.outcome)
    for label, keys in sensors.items():
        # Home Assistant shows "None" as unknown. An inactive camera must not report OFF.
        payload = b"None" if is_inactive else b"ON" if get_state_key(region) in keys else b"OFF"
        messages[topics.get_presence_topic(name, label)] = payload
    return messages


def build_discovery_messages(config: Config, settings: MqttSettings, topics: Topics) -> Messages:
    shared = {
        "availability_topic": topics.availability,
        "device": {"identifiers": [topics.node], "name": settings.name, "model": "edgeexit"},
        "origin": {"name": "edgeexit"},
    }
    entities = [
        *_build_device_entities(config, settings, topics),
        *_build_region_entities(config, settings, topics),
    ]
    return {
        topics.get_discovery_topic(component, entity_id): msgspec.json.encode(
            {key: value for key, value in entity_config.items() if value is not None}
            | shared
            | {"unique_id": f"{topics.node}__{entity_id}"}
        )
        for component, entity_id, entity_config in entities
    }


def _build_device_entities(
    config: Config, settings: MqttSettings, topics: Topics
) -> Iterator[Entity]:
    def build_status_sensor(name: str, expression: str, **options: object) -> dict[str, object]:
        return _build_sensor_config(name, topics.status, expression) | options

    mode = build_status_sensor("Mode", "value_json.mode", options=config.get_mode_names())
    yield "select", "mode", mode | {"command_topic": topics.set_mode}
    active = build_status_sensor(
        "Active mode", "value_json.active_mode", entity_category="diagnostic"
    )
    yield "sensor", "active_mode", active
    error_sensor = build_status_sensor("Problem", "'ON' if value_json.problems else 'OFF'")
    yield "binary_sensor", "problem", error_sensor | {"device_class": "problem"}
    for key, name, unit, device_class, decimals in _METRICS:
        sensor = build_status_sensor(name, f"value_json.{key}", device_class=device_class)
        yield "sensor", key, sensor | _build_measurement_config(unit, decimals)
    if settings.snapshots:
        yield "image", "snapshot", {"name": "Last snapshot", "image_topic": topics.snapshot}


def _build_region_entities(
    config: Config, settings: MqttSettings, topics: Topics
) -> Iterator[Entity]:
    for region in get_regions(config):
        topic, slug = topics.get_region_topic(region), make_slug(region)
        title = region if config.regions else ""
        state = _build_sensor_config(title or "State", topic, _STATE_TEMPLATE)
        yield "sensor", f"{slug}__state", state
        percent = "value_json.confidence * 100 if value_json.confidence is number else None"
        confidence = _build_sensor_config(
            f"{title} confidence" if title else "Confidence", topic, percent
        )
        yield "sensor", f"{slug}__confidence", confidence | _build_measurement_config("%", 0)
        for label in settings.labels:
            name, presence = f"{title} {label}".strip(), topics.get_presence_topic(region, label)
            sensor: dict[str, object] = {"name": name, "state_topic": presence}
            yield "binary_sensor", f"{slug}__is_{make_slug(label)}", sensor


def _build_sensor_config(name: str, topic: str, expression: str) -> dict[str, object]:
    return {"name": name, "state_topic": topic, "value_template": f"{{{{ {expression} }}}}"}


def _build_measurement_config(unit: str, decimals: int) -> dict[str, object]:
    return {
        "unit_of_measurement": unit,
        "state_class": "measurement",
        "suggested_display_precision": decimals,
    }
