"""The connection to a broker. Network I/O runs in paho's thread, so publishing never blocks."""

import logging
import queue
import ssl
import sys
import threading
import time
from collections.abc import Callable, KeysView
from contextlib import suppress

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from edgeexit.config.settings import MqttSettings
from edgeexit.errors import EdgeExitError
from edgeexit.service.mqtt.messages import Topics

log = logging.getLogger(__name__)

_KEEPALIVE_S = 30
_MAX_RECONNECT_DELAY_S = 15
_MAX_COMMAND_BYTES = 200
_CLOSE_TIMEOUT_S = 2.0
# retainAsPublished (MQTT 5) keeps the flag on live messages, so retained commands are recognized.
_SUBSCRIBE_OPTIONS = SubscribeOptions(qos=1, noLocal=True, retainAsPublished=True)


class MqttClient:
    max_in_flight = 20

    def __init__(self, settings: MqttSettings, switch_mode: Callable[[str], object]) -> None:
        self.settings, self.topics = settings, Topics(settings)
        self.error: str | None = None
        self.sync_request_count = 0
        """Incremented on each connection and each Home Assistant start: both need all states."""
        self.retained_topics: queue.SimpleQueue[str] = queue.SimpleQueue()
        """This device's topics on which a retained message has been received."""
        self.rejection: str | None = None
        """Why the broker rejected the last event, if it did."""
        self._switch_mode = switch_mode
        self._port = settings.port or (8883 if settings.tls else 1883)
        self._name = f"The MQTT broker at {settings.host}:{self._port}"
        self._is_refused = False
        self._in_flight: dict[str, MQTTMessageInfo] = {}
        self._rejections: dict[int, ReasonCode] = {}
        client = self._client = Client(
            CallbackAPIVersion.VERSION2,
            f"{self.topics.node}@{settings.prefix}",
            protocol=MQTTProtocolVersion.MQTTv5,
        )
        if settings.username:
            client.username_pw_set(settings.username, settings.password or None)
        if settings.tls:
            client.tls_set_context(_create_tls_context(settings))
        client.will_set(self.topics.availability, b"offline", qos=1, retain=True)
        client.max_queued_messages_set(self.max_in_flight)
        client.reconnect_delay_set(1, _MAX_RECONNECT_DELAY_S)
        client.suppress_exceptions = True
        client.on_connect = lambda _, __, ___, reason, ____: self._handle_connect(reason)
        client.on_connect_fail = lambda *_: self._handle_connect_failure(sys.exception())
        client.on_disconnect = lambda *_: self._handle_disconnect()
        client.on_message = lambda _, __, message: self._handle_message(message)
        client.on_publish = lambda _, __, mid, reason, ___: self._record_rejection(mid, reason)
        client.connect_async(settings.host, self._port, _KEEPALIVE_S, clean_start=True)
        client.loop_start()

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected()

    @property
    def is_send_buffer_empty(self) -> bool:
        """Whether every message has been written to the socket, so a snapshot would not queue."""
        return not self._client.want_write()

    @property
    def in_flight_ids(self) -> KeysView[str]:
        """The events that were published, and that `take_acknowledgements` has not returned."""
        return self._in_flight.keys()

    def publish_retained(self, topic: str, payload: bytes) -> None:
        """Publish a state. If it is lost, the next connection sends it again."""
        self._client.publish(topic, payload, retain=True)

    def publish_event(self, event_id: str, payload: bytes) -> bool:
        """Return whether an event was queued. paho repeats it until the broker acknowledges it."""
        info = self._client.publish(self.topics.event, payload, qos=1)
        if is_queued := info.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
            self._in_flight[event_id] = info
        return is_queued

    def supersede_event(self, event_id: str) -> None:
        """Ignore the acknowledgement of an event that has a newer version."""
        self._in_flight.pop(event_id, None)

    def take_acknowledgements(self, timeout_s: float = 0.0) -> dict[str, bool]:
        """Return, by event id, whether the broker accepted each event that it has acknowledged."""
        deadline, acknowledgements = time.monotonic() + timeout_s, {}
        for event_id, info in list(self._in_flight.items()):
            with suppress(RuntimeError):  # paho has discarded it, so it will be published again.
                if (remaining_s := deadline - time.monotonic()) > 0:
                    info.wait_for_publish(remaining_s)
                if not info.is_published():
                    continue
                reason = self._rejections.pop(info.mid, None)
                acknowledgements[event_id], self.rejection = reason is None, None
                if reason is not None:
                    self.rejection = (
                        f"{self._name} rejects events: {reason}. "
                        f"Allow `username` to publish to {self.topics.event}."
                    )
            del self._in_flight[event_id]
        return acknowledgements

    def close(self, wait: bool) -> None:
        """Disconnect, and request that the broker publishes the will. If `wait`, block briefly."""
        # paho's thread may be in a connection attempt, which cannot be interrupted.
        thread = threading.Thread(target=self._disconnect, name="mqtt-close", daemon=True)
        thread.start()
        thread.join(_CLOSE_TIMEOUT_S if wait else 0)

    def _disconnect(self) -> None:
        client = self._client
        client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
        client.loop_stop()
        # paho closes its last sockets only once it is freed, and these callbacks form a cycle.
        client.on_connect = client.on_connect_fail = client.on_disconnect = client.on_message = None
        client.on_publish = None

    def _record_rejection(self, message_id: int, reason: ReasonCode) -> None:
        if reason.is_failure:
            self._rejections[message_id] = reason

    def _handle_connect(self, reason: ReasonCode) -> None:
        self._is_refused = reason.is_failure
        if self._is_refused:
            self.error = (
                f"{self._name} refuses: {reason}. "
                "Check `username` and `password`, and that it supports MQTT 5."
            )
            return
        topics = [self.topics.set_mode, self.topics.birth, *self.topics.config_dependent_filters]
        if not self.settings.snapshots:
            topics.append(self.topics.snapshot)
        self._client.subscribe([(topic, _SUBSCRIBE_OPTIONS) for topic in topics])
        log.info("%s is connected; the topics are under %s/.", self._name, self.topics.base)
        self.error = None
        self.sync_request_count += 1

    def _handle_connect_failure(self, error: BaseException | None) -> None:
        cause = getattr(error, "verify_message", None) or getattr(error, "strerror", None) or error
        self.error = (
            f"{self._name} cannot be reached: {str(cause).rstrip('.')}. Events are queued; "
            "check `host`, `port`, `tls` and `ca_file`."
        )

    def _handle_disconnect(self) -> None:
        if not self._is_refused:
            self.error = (
                f"{self._name} closed the connection. If this repeats, check `tls`, "
                "and that no other camera has the same `name`."
            )

    def _handle_message(self, message: MQTTMessage) -> None:
        if message.topic == self.topics.set_mode:
            # A retained command is stale, and would be repeated at every connection.
            if message.payload and not message.retain:
                self._handle_mode_command(
                    message.payload[:_MAX_COMMAND_BYTES].decode(errors="replace")
                )
        elif message.topic == self.topics.birth:
            self.sync_request_count += message.payload == b"online"
        elif message.retain and message.payload:
            self.retained_topics.put(message.topic)

    def _handle_mode_command(self, mode: str) -> None:
        try:
            self._switch_mode(" ".join(mode.split()))
        except EdgeExitError as error:
            log.warning("An MQTT command was rejected. %s", error)


def _create_tls_context(settings: MqttSettings) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise EdgeExitError(
            f"`mqtt.ca_file`: cannot use {settings.ca_file} ({error.strerror}). "
            "Give a certificate in PEM format that the service's user may read."
        ) from None
