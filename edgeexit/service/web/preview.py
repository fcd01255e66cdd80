"""The live preview. Clients request each frame, so a slow client only receives fewer."""

import asyncio
import math
import time
from typing import NamedTuple

import cv2
import msgspec

from edgeexit.data.pixels import scale_to_bgr
from edgeexit.runtime.inference import Answer
from edgeexit.service.observer import FrameResult, RegionPrediction
from edgeexit.service.power import OperatingState
from edgeexit.service.web.frame_cache import FrameCache

_STOP_RULE_REASONS = {
    "entropy": "its entropy was low enough",
    "agreement": "it agreed with the previous exit",
    "entropic-agreement": "it was confident enough, or agreed with the previous exit",
    "evidence": "the combined confidence of the exits so far was high enough",
}
MAX_FPS = 10
MAX_SIDE_PX = 960
_JPEG_QUALITY = 70


def explain_exit(prediction: Answer, operating_state: OperatingState) -> str:
    """Return a sentence on why inference stopped at `prediction.exit`."""
    thresholds, number = operating_state.plan.thresholds, prediction.exit
    deadline_ms = operating_state.deadline_ms
    if prediction.outcome == "unknown":
        return f"Exit {number} found this image unlike the training images."
    if prediction.outcome == "ignored":
        return f"Exit {number} found none of the labels in `only`."
    if number == len(thresholds.confidence):
        if any(threshold <= 1 for threshold in thresholds.confidence[:-1]):
            return "No earlier exit passed its confidence and novelty checks, so the last one ran."
        return "With these settings only the last exit is used."
    threshold = thresholds.confidence[number - 1]
    if thresholds.stop_rule != "top":
        reason = _STOP_RULE_REASONS[thresholds.stop_rule]
        alternative = ", or the deadline came first" if deadline_ms else ""
        return f"Inference stopped at exit {number} because {reason}{alternative}."
    if prediction.confidence < threshold and deadline_ms:
        return f"The deadline of {deadline_ms:g} ms left no time to go past exit {number}."
    requirement = f"needs {threshold:.0%}" if threshold > 0 else "has no threshold"
    return (
        f"Exit {number} was {prediction.confidence:.0%} confident and {requirement}, "
        "so the rest was skipped."
    )


class EncodedFrame(NamedTuple):
    number: int
    jpeg: bytes
    json: bytes


class PreviewEncoder:
    """Encodes each frame at most once for all clients, and only while a client is waiting."""

    def __init__(self, frame_cache: FrameCache) -> None:
        self._frame_cache = frame_cache
        self._frame: EncodedFrame | None = None
        self._next_encode_time = -math.inf

    async def get_next_frame(self, after: int | None, timeout_s: float) -> EncodedFrame | None:
        """Return the latest frame whose number is not `after`, or None after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while True:
            now, latest = time.monotonic(), self._frame_cache.latest
            if not latest:
                self._frame = None
            if now >= self._next_encode_time:
                self._next_encode_time = now + 1 / MAX_FPS
                if latest and not (self._frame and self._frame.number == latest[0]):
                    self._frame = self._encode_frame(*latest)
            if self._frame and self._frame.number != after:
                return self._frame
            if now >= deadline:
                return None
            await asyncio.sleep(self._next_encode_time - now)

    def _encode_frame(self, number: int, result: FrameResult) -> EncodedFrame:
        height, width = result.image.shape[:2]
        if (scale := MAX_SIDE_PX / max(width, height)) < 1:
            image = scale_to_bgr(result.image, math.ceil(width * scale), math.ceil(height * scale))
        else:
            image = result.picture
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
        predictions = [self._describe_prediction(item, result) for item in result.predictions]
        fields = {"number": number, "width": width, "height": height, "answers": predictions}
        return EncodedFrame(number, jpeg, msgspec.json.encode(fields | {"jpeg": jpeg}))

    def _describe_prediction(
        self, region_prediction: RegionPrediction, result: FrameResult
    ) -> dict[str, object]:
        region, box, prediction = region_prediction
        return {
            "region": region,
            "box": list(box),
            **msgspec.to_builtins(prediction),
            "fresh": any(fresh is region_prediction for fresh in result.fresh),
            "why": explain_exit(prediction, self._frame_cache.operating_states[region]),
        }
