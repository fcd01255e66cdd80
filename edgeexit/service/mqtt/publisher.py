"""The observer that keeps a broker's retained messages current, and publishes events."""

from typing import TYPE_CHECKING

import msgspec

from edgeexit.config.settings import Config, MqttSettings
from edgeexit.errors import EdgeExitError
from edgeexit.runtime.model import Model
from edgeexit.service.filters import SENSOR_OUTCOMES, resolve_state_keys
from edgeexit.service.loop import Service
from edgeexit.service.mqtt.messages import (
    Messages,
    build_discovery_messages,
    build_region_messages,
    build_status_messages,
)
from edgeexit.service.observer import Observer
from edgeexit.service.status import RegionStatus, Status
from edgeexit.storage.records import Event
from edgeexit.storage.snapshots import SnapshotStore

if TYPE_CHECKING:
    from edgeexit.service.mqtt.client import MqttClient

STOP_TIMEOUT_S = 1.0


class MqttPublisher(Observer):
    """States are never queued: each new connection publishes the current ones.

    Events stay in the log's outbox until the broker acknowledges them.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings: MqttSettings | None = None
        self._client: MqttClient | None = None
        self._config_error: str | None = None
        self._database = service.database
        self._snapshot: bytes | None = None
        self._is_snapshot_pending = False
        self._sensors: dict[str, set[str]] = {}
        self._discovery: Messages = {}
        self._published: Messages = {}
        self._sync_count = 0
        self._status_key: object = None
        self._next_refresh_time = 0.0

    def on_config(self, config: Config) -> None:
        if config.mqtt != self._settings or not self._client:
            self._replace_client(config.mqtt)
        self._build_entities()

    def on_model(self, model: Model) -> None:
        self._build_entities()

    def _replace_client(self, new_settings: MqttSettings | None) -> None:
        old_settings = self._settings
        if self._client and old_settings:
            if new_settings and _get_identity(new_settings) != _get_identity(old_settings):
                for topic in [*self._published, self._client.topics.snapshot]:
                    self._client.publish_retained(topic, b"")
            self._collect_acknowledgements(self._client)
            self._client.close(wait=False)
        self._settings, self._client, self._config_error = new_settings, None, None
        self._published, self._sync_count = {}, 0
        self._database.is_outbox_enabled = new_settings is not None
        if new_settings:
            # A lazy import saves paho's memory in a service without a broker.
            from edgeexit.service.mqtt.client import MqttClient

            try:
                self._client = MqttClient(new_settings, self._service.switch_mode)
            except EdgeExitError as error:
                self._config_error = str(error)

    def on_reload(self, finished: bool) -> None:
        if finished and not self._client:  # A missing `ca_file` may exist now.
            self.on_config(self._service.active_config.config)

    def on_status(self, status: Status) -> None:
        status_key = status.mode, status.active_mode, sorted(status.problems), status.fps is None
        if status_key != self._status_key:
            self._status_key, self._next_refresh_time = status_key, 0.0

    def on_tick(self) -> None:
        client = self._client
        if client and client.is_connected:
            self._sync_broker(client)
        self.component_errors = {
            "mqtt": (client and (client.error or client.rejection)) or self._config_error or ""
        }

    def on_state(self, region: str, state: RegionStatus) -> None:
        client = self._client
        if client and client.is_connected and self._sync_count:
            self._publish_changes(
                client, build_region_messages(client.topics, region, state, self._sensors)
            )

    def on_event(self, event: Event) -> None:
        if self._settings:
            state_dir = self._service.active_config.config.state_dir
            if self._settings.snapshots and (jpeg := SnapshotStore.read(state_dir, event.snapshot)):
                self._snapshot, self._is_snapshot_pending = jpeg, True
            if self._client:
                self._client.supersede_event(event.id)
                if self._client.is_connected:
                    self._publish_outbox(self._client)

    def on_stop(self, restarting: bool) -> None:
        if self._client:
            self.on_tick()
            self._collect_acknowledgements(
                self._client, STOP_TIMEOUT_S if self._client.is_connected else 0
            )
            self._client.close(wait=True)

    def _build_entities(self) -> None:
        if not (client := self._client):
            return
        settings, active_config = client.settings, self._service.active_config
        self._sensors, self._config_error, self._next_refresh_time = {}, None, 0.0
        for label in settings.labels:
            try:
                self._sensors[label] = resolve_state_keys(label, active_config, SENSOR_OUTCOMES)
            except EdgeExitError as error:
                self._config_error = f"`mqtt.labels`: {error}"
        self._discovery = {}
        if settings.discovery:
            self._discovery = build_discovery_messages(
                active_config.config, settings, client.topics
            )

    def _sync_broker(self, client: "MqttClient") -> None:
        now, topics = self._service.dependencies.clock(), client.topics
        is_sync_requested = (request_count := client.sync_request_count) != self._sync_count
        if is_sync_requested:
            self._sync_count, self._published, self._is_snapshot_pending = request_count, {}, True
        if (
            self._snapshot
            and self._is_snapshot_pending
            and client.is_send_buffer_empty
            and client.settings.snapshots
        ):
            self._is_snapshot_pending = False
            client.publish_retained(topics.snapshot, self._snapshot)
        if is_sync_requested or now >= self._next_refresh_time:
            self._next_refresh_time = now + client.settings.status_seconds
            status = self._service.get_status()
            messages = self._discovery | build_status_messages(topics, status)
            for name, region in status.regions.items():
                messages |= build_region_messages(topics, name, region, self._sensors)
            # Last, so that nothing becomes available with the state from before an outage.
            messages[topics.availability] = b"online"
            for topic in self._published.keys() - messages.keys():
                client.publish_retained(topic, b"")
                del self._published[topic]
            self._publish_changes(client, messages)
        while self._sync_count and not client.retained_topics.empty():
            # Clear a topic of an earlier config, or Home Assistant would keep a stale entity.
            if (topic := client.retained_topics.get()) not in self._published:
                client.publish_retained(topic, b"")
        self._publish_outbox(client)

    def _publish_changes(self, client: "MqttClient", messages: Messages) -> None:
        for topic, payload in messages.items():
            if self._published.get(topic) != payload:
                self._published[topic] = payload
                client.publish_retained(topic, payload)

    def _publish_outbox(self, client: "MqttClient") -> None:
        self._collect_acknowledgements(client)
        for event in self._database.read_outbox(client.max_in_flight):
            is_new = event.id not in client.in_flight_ids
            if is_new and not client.publish_event(event.id, msgspec.json.encode(event)):
                return

    def _collect_acknowledgements(self, client: "MqttClient", timeout_s: float = 0.0) -> None:
        for event_id, is_accepted in client.take_acknowledgements(timeout_s).items():
            self._database.acknowledge_event(event_id)
            if not is_accepted:
                self._database.count_dropped("mqtt_events")


def _get_identity(settings: MqttSettings) -> tuple[str, ...]:
    return settings.name, settings.prefix, settings.discovery_prefix
