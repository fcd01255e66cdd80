"""The routes that monitor the service and switch its mode. docs/web.md is the reference."""

import asyncio
import math
import socket
import time
from contextlib import suppress
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from edgeexit.errors import EdgeExitError
from edgeexit.service.regions import get_regions
from edgeexit.service.web import responses
from edgeexit.service.web.frame_cache import FrameCache, is_camera_inactive
from edgeexit.service.web.preview import PreviewEncoder
from edgeexit.service.web.responses import ApiError
from edgeexit.storage.queries import read_chart_points, read_last_events
from edgeexit.storage.records import ChartPoint
from edgeexit.storage.snapshots import SnapshotStore

_HISTORY_POINT_COUNT = 180
_LOOP_STALL_TIMEOUT_S = 30.0


class _ModeBody(Struct, forbid_unknown_fields=True):
    mode: Annotated[str, Meta(max_length=200)]


class _PreviewQuery(Struct):
    after: int | None = None
    wait: Annotated[float, Meta(ge=0, le=25)] = 10.0


class _HistoryQuery(Struct):
    seconds: Annotated[float, Meta(ge=60, le=31 * 86_400)] = 3600.0


class _EventsQuery(Struct):
    count: Annotated[int, Meta(ge=1, le=500)] = 20
    before: float = math.inf


class ServiceApi:
    def __init__(self, frame_cache: FrameCache) -> None:
        self._service = frame_cache.service
        self._preview = PreviewEncoder(frame_cache)

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._get_health),
            web.get("/metrics", self._get_metrics),
            web.get("/api/status", self._get_status),
            web.get("/api/setup", self._get_setup),
            web.put("/api/mode", self._switch_mode),
            web.get("/api/view", self._get_preview),
            web.get("/api/view.jpg", self._get_preview_jpeg),
            web.get("/api/history", self._get_history),
            web.get("/api/events", self._get_events),
            web.get("/api/snapshots/{name:.+}", self._get_snapshot),
        ]

    async def _get_health(self, request: web.Request) -> web.Response:
        """This route needs no password, so it names the failing components but not the errors."""
        components = sorted(self._service.get_status().problems)
        if time.monotonic() - self._service.health.last_poll_time > _LOOP_STALL_TIMEOUT_S:
            components.append("loop")
        is_healthy = not {"camera", "loop"} & set(components)
        return responses.send_json(
            {"ok": is_healthy, "problems": components}, 200 if is_healthy else 503
        )

    async def _get_metrics(self, request: web.Request) -> web.Response:
        from edgeexit.service.web import metrics  # Lazy: only scraping loads prometheus-client.

        headers = {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=metrics.render_metrics(self._service), headers=headers)

    async def _get_status(self, request: web.Request) -> web.Response:
        return responses.send_json(self._service.get_status())

    async def _get_setup(self, request: web.Request) -> web.Response:
        config, loaded_model = self._service.active_config
        model = loaded_model.model
        return responses.send_json(
            {
                "name": config.mqtt.name if config.mqtt else socket.gethostname(),
                "has_password": bool(config.web.password),
                "modes": config.get_mode_names(),
                "regions": {name: region.area for name, region in get_regions(config).items()},
                "labels": model.labels,
                "segment_ms": model.timings,
                "min_confidence": config.events.min_confidence,
            }
        )

    async def _switch_mode(self, request: web.Request) -> web.Response:
        body = await responses.parse_body(request, _ModeBody)
        mode = await asyncio.to_thread(self._service.switch_mode, body.mode)
        return responses.send_json({"mode": mode})

    async def _get_preview(self, request: web.Request) -> web.Response:
        query = responses.parse_query(request, _PreviewQuery)
        frame = await self._preview.get_next_frame(query.after, query.wait)
        if not frame:
            return responses.send_no_content()
        return web.Response(body=frame.json, content_type="application/json")

    async def _get_preview_jpeg(self, request: web.Request) -> web.Response:
        is_active = not is_camera_inactive(self._service.get_status())
        if is_active and (frame := await self._preview.get_next_frame(None, _PreviewQuery().wait)):
            return responses.send_jpeg(frame.jpeg, is_cacheable=False)
        raise ApiError(503, "There is no image: the camera is paused, or has failed.")

    async def _get_history(self, request: web.Request) -> web.Response:
        seconds = responses.parse_query(request, _HistoryQuery).seconds
        return responses.send_json(await asyncio.to_thread(self._read_points, seconds))

    def _read_points(self, seconds: float) -> list[ChartPoint]:
        now, points = self._service.dependencies.wall_clock(), list[ChartPoint]()
        with suppress(EdgeExitError):  # The status already reports an unreadable log.
            state_dir = self._service.active_config.config.state_dir
            points = read_chart_points(
                state_dir, now - seconds, now, seconds / _HISTORY_POINT_COUNT
            )
        last_written_time = points[-1].time if points else now - seconds
        # Append the unwritten intervals: flushing them on every poll would wear the SD card.
        return points + [
            ChartPoint(
                interval.time,
                interval.seconds,
                interval.frames / interval.seconds,
                interval.joules / interval.seconds,
                interval.temperature_c,
                interval.battery_percent,
            )
            for interval in self._service.telemetry.counters.recent_intervals.copy()
            if last_written_time < interval.time <= now
        ]

    async def _get_events(self, request: web.Request) -> web.Response:
        query = responses.parse_query(request, _EventsQuery)
        state_dir = self._service.active_config.config.state_dir
        return responses.send_json(
            await asyncio.to_thread(read_last_events, state_dir, query.count, query.before)
        )

    async def _get_snapshot(self, request: web.Request) -> web.Response:
        state_dir = self._service.active_config.config.state_dir
        if jpeg := await asyncio.to_thread(
            SnapshotStore.read, state_dir, request.match_info["name"]
        ):
            return responses.send_jpeg(jpeg)
        raise ApiError(404, "The snapshot does not exist: the size limit may have removed it.")
