"""The routes for collecting and labelling images, and for changing the model."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct, structs

from edgeexit.config.settings import UncertainImageCount
from edgeexit.files import atomic_write
from edgeexit.names import normalize_name
from edgeexit.service.loop import Service
from edgeexit.service.models.store import ModelStore
from edgeexit.service.teaching.archive import stream_zip
from edgeexit.service.teaching.jobs import JobStore, create_job
from edgeexit.service.web import responses
from edgeexit.service.web.responses import ApiError
from edgeexit.storage.dataset import ImageStore

MAX_UPLOAD_BYTES = 100_000_000
_CHUNK_BYTES = 256 * 1024


class _CaptureBody(Struct, forbid_unknown_fields=True):
    label: str | None
    region: str | None = None
    count: int = 20
    seconds: float | None = None


class _SettingsBody(Struct, forbid_unknown_fields=True):
    keep_unsure: UncertainImageCount


class _LabelBody(Struct, forbid_unknown_fields=True):
    label: str | None


class _ImagesQuery(Struct):
    label: str | None = None
    start: Annotated[int, Meta(ge=0)] = 0
    count: Annotated[int, Meta(ge=1, le=500)] = 24


class _UploadQuery(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=255)] = "model.edgeexit"


class TeachingApi:
    """Disk access runs in worker threads, so that a slow SD card does not block the preview."""

    def __init__(self, service: Service) -> None:
        state_dir = service.active_config.config.state_dir
        self._service, self._model_store = service, ModelStore(service)
        self._image_store, self._job_store = ImageStore(state_dir), JobStore(state_dir)
        self._model_lock = asyncio.Lock()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/teaching", self._get_summary),
            web.put("/api/teaching", self._save_settings),
            web.post("/api/capture", self._submit_job),
            web.delete("/api/capture", self._cancel_job),
            web.get("/api/pictures", self._list_images),
            web.get("/api/pictures.zip", self._download_images, allow_head=False),
            web.get("/api/pictures/{id}.jpg", self._get_image),
            web.put("/api/pictures/{id}", self._relabel_image),
            web.delete("/api/pictures/{id}", self._delete_image),
            web.put("/api/model", self._upload_model),
            web.post("/api/model/rollback", self._roll_back),
        ]

    async def _get_summary(self, request: web.Request) -> web.Response:
        return responses.send_json(await asyncio.to_thread(self._build_summary))

    def _build_summary(self) -> dict[str, object]:
        job = self._job_store.get_active_job()
        return {
            "capture": job
            and structs.asdict(job) | {"taken": self._job_store.get_captured_count(job)},
            "labels": self._image_store.count_images(),
            "unlabelled": len(self._image_store.list_entries(None)),
            "keep_unsure": self._service.active_config.config.teaching.keep_unsure,
            "previous_model": self._model_store.previous_model,
        }

    async def _save_settings(self, request: web.Request) -> web.Response:
        count = (await responses.parse_body(request, _SettingsBody)).keep_unsure
        await asyncio.to_thread(self._service.save_setting, "teaching.keep_unsure", count)
        return responses.send_no_content()

    async def _submit_job(self, request: web.Request) -> web.Response:
        body = await responses.parse_body(request, _CaptureBody)
        job = create_job(self._service.active_config.config, *structs.astuple(body))
        await asyncio.to_thread(self._job_store.submit_job, job)
        return responses.send_json(job, 202)

    async def _cancel_job(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._job_store.cancel_job)
        return responses.send_no_content()

    async def _list_images(self, request: web.Request) -> web.Response:
        query = responses.parse_query(request, _ImagesQuery)
        entries = await asyncio.to_thread(self._image_store.list_entries, query.label)
        return responses.send_json(entries[query.start : query.start + query.count])

    async def _get_image(self, request: web.Request) -> web.Response:
        image_id = request.match_info["id"]
        return responses.send_jpeg(
            await asyncio.to_thread(lambda: self._image_store.find_image(image_id).read_bytes())
        )

    async def _relabel_image(self, request: web.Request) -> web.Response:
        label = (await responses.parse_body(request, _LabelBody)).label
        await asyncio.to_thread(self._image_store.relabel_image, request.match_info["id"], label)
        return responses.send_no_content()

    async def _delete_image(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._image_store.delete_image, request.match_info["id"])
        return responses.send_no_content()

    async def _download_images(self, request: web.Request) -> web.StreamResponse:
        if not await asyncio.to_thread(self._image_store.count_images):
            raise ApiError(404, "No image has a label yet. Collect some first.")
        response = web.StreamResponse()
        response.content_type = "application/zip"
        response.headers["Content-Disposition"] = 'attachment; filename="pictures.zip"'
        await response.prepare(request)
        chunks = stream_zip(self._image_store.list_labelled_files())
        try:
            while chunk := await asyncio.to_thread(next, chunks, b""):
                await response.write(chunk)
        except OSError:
            if request.transport:  # The client must not accept a truncated zip as complete.
                request.transport.abort()
        return response

    async def _upload_model(self, request: web.Request) -> web.Response:
        name = normalize_name(responses.parse_query(request, _UploadQuery).name)
        size_bytes = request.content_length
        if size_bytes is None:
            raise ApiError(411, "Send the bundle as the body, with a Content-Length.")
        if size_bytes > MAX_UPLOAD_BYTES:
            raise ApiError(
                413, f"{name} is over {MAX_UPLOAD_BYTES // 10**6} MB. Use a smaller model."
            )
        loop = asyncio.get_running_loop()

        def read_chunk() -> bytes:
            pending_read = responses.read_with_timeout(request.content.read(_CHUNK_BYTES))
            return asyncio.run_coroutine_threadsafe(pending_read, loop).result()

        def install_upload() -> None:
            path = self._model_store.create_upload_path(name, size_bytes)
            with atomic_write(path) as file:
                while chunk := read_chunk():
                    file.write(chunk)
            self._model_store.activate_model(str(path), name)

        return await self._change_model(install_upload)

    async def _roll_back(self, request: web.Request) -> web.Response:
        return await self._change_model(self._model_store.roll_back)

    async def _change_model(self, apply_change: Callable[[], None]) -> web.Response:
        if self._model_lock.locked():
            raise ApiError(409, "Another model is being tested. Wait for that to finish.")
        async with self._model_lock:
            try:
                await asyncio.to_thread(apply_change)
            finally:
                await asyncio.to_thread(self._model_store.delete_unused_uploads)
        model = self._service.active_config.loaded_model.name
        return responses.send_json(
            {"model": model, "previous_model": self._model_store.previous_model}
        )
