"""Processing a frame by region: motion gates, crops, one batched prediction, and the votes."""

import time
from collections.abc import Callable
from typing import NamedTuple

from edgeexit.camera import Box, MotionGate, SubjectFinder
from edgeexit.config.camera import WHOLE_FRAME, MotionSettings
from edgeexit.config.power import RateLimit
from edgeexit.config.settings import Config, RegionSettings
from edgeexit.data.pixels import FrameImage
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key, match_name
from edgeexit.runtime.inference import Answer
from edgeexit.service.events import EMPTY, IGNORED, UNKNOWN, EventRecorder, RegionState, Vote
from edgeexit.service.observer import FrameResult, ObserverGroup, RegionPrediction
from edgeexit.service.status import RegionStatus
from edgeexit.service.storage import Storage

DEFAULT_REGION = "frame"
"""The name of the only region of a config that defines none."""

BatchPredictor = Callable[[list[FrameImage]], list[Answer]]


def get_regions(config: Config) -> dict[str, RegionSettings]:
    return config.regions or {DEFAULT_REGION: RegionSettings()}


def resolve_region(name: str, config: Config) -> str:
    """Return the config's spelling of the region `name`, or raise `EdgeExitError`."""
    regions = get_regions(config)
    if (region := match_name(name, regions)) is None:
        raise EdgeExitError(f"There is no region '{name}'. {suggest_names(name, regions)}")
    return region


class RegionCropper:
    """Selects the model's inputs in a region. Teaching crops its images with the same code."""

    def __init__(self, region: RegionSettings, motion: MotionSettings) -> None:
        self.crops_subjects = motion.crops if region.crops is None else region.crops
        self._area = region.area
        self._finder = SubjectFinder(motion, region.area) if self.crops_subjects else None

    def find_boxes(self, image: FrameImage, now: float) -> list[Box]:
        """Return the region's area or, if `crops_subjects`, its subjects, largest first."""
        return self._finder.find(image, now) if self._finder else [Box.from_area(self._area, image)]


class FrameOutcome(NamedTuple):
    result: FrameResult
    inference_s: float
    is_active: bool
    """Whether there was motion, or a change of state needs more votes."""


class Region:
    """One region's motion gate, cropper, current predictions and event recorder."""

    def __init__(self, name: str, config: Config, storage: Storage, group: ObserverGroup) -> None:
        self.name = name
        self.recorder = EventRecorder(name, config.events, storage, group)
        self.predictions: list[RegionPrediction] = []
        self.has_motion = False
        self._subject_boxes: list[Box] = []
        self._settings: tuple[RegionSettings, MotionSettings] | None = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        region, motion = get_regions(config)[self.name], config.motion
        if (region, motion) != self._settings:
            self._settings, self._area, self._is_gated = (region, motion), region.area, motion.gate
            self._is_whole_frame = region.area == WHOLE_FRAME
            self._gate = MotionGate(motion, region.area)
            self._cropper = RegionCropper(region, motion)
        self._gate.reset()
        self._last_prediction: Answer | None = None
        self._last_state = UNKNOWN
        self.recorder.settings = config.events
        self._background_keys = {get_name_key(label) for label in config.events.background}

    def find_boxes(self, image: FrameImage, now: float, rate_limit: RateLimit) -> list[Box] | None:
        """Return the boxes to classify in `image`, or None to reuse `predictions`."""
        self.has_motion = False
        if (rate_limit.gate and self._is_gated) or rate_limit.idle_fps:
            has_changed = self._gate.check(image, now)
            self.has_motion = self._gate.has_motion
            if rate_limit.gate and not has_changed:
                return None
        return self._cropper.find_boxes(image, now)

    def cast_vote(self, image: FrameImage, now: float, position_s: float | None) -> None:
        """Reduce `predictions` to one state, and pass it to the recorder."""
        if self._cropper.crops_subjects:
            state, confidence = self._select_subject()
        else:
            _, _, prediction = self.predictions[0]
            if prediction is not self._last_prediction:  # The gate reuses one for many frames.
                self._last_prediction, self._last_state = prediction, self._get_state(prediction)
            state, confidence = self._last_state, prediction.confidence
        if not self._is_whole_frame:
            image = Box.from_area(self._area, image).cut(image)
        self.recorder.add_vote(Vote(state, confidence, image, now, position_s))

    def _select_subject(self) -> tuple[RegionState, float]:
        """Return the debounced state if a subject still has it, or else the most confident."""
        debounced = self.recorder.debouncer.state
        subjects = [
            (self._get_state(prediction), prediction.confidence, box)
            for _, box, prediction in self.predictions
        ]

        def get_priority(subject: tuple[RegionState, float, Box]) -> tuple[bool, bool, bool, float]:
            state, confidence, _ = subject
            return state.label is not None, state == UNKNOWN, state == debounced, confidence

        state, confidence = max(subjects, key=get_priority)[:2] if subjects else (EMPTY, 0.0)
        boxes = [box for subject_state, _, box in subjects if subject_state == state]
        overlapping = [box for box in boxes if any(map(box.overlaps, self._subject_boxes))]
        if state.label:
            self._subject_boxes = boxes
        elif debounced.label and state == UNKNOWN and overlapping:
            # An unknown crop that overlaps the labelled subject is that subject, in another pose.
            state, confidence, self._subject_boxes = debounced, 0.0, overlapping
        return state, confidence

    def _get_state(self, prediction: Answer) -> RegionState:
        if prediction.outcome == "ignored":
            return IGNORED
        label = prediction.label
        if label is None or prediction.confidence < self.recorder.settings.min_confidence:
            return UNKNOWN
        is_background = self._background_keys and get_name_key(label) in self._background_keys
        return EMPTY if is_background else RegionState("classified", label)


class RegionSet:
    """All the regions of one camera."""

    def __init__(self, config: Config, storage: Storage, group: ObserverGroup) -> None:
        self._storage, self._group = storage, group
        self._regions: dict[str, Region] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Apply `config` and reset the gates. Regions that remain in it keep their states."""
        previous = self._regions
        for name in previous.keys() & get_regions(config):
            previous[name].configure(config)
        self._regions = {
            name: previous.get(name) or Region(name, config, self._storage, self._group)
            for name in get_regions(config)
        }
        for name, region in previous.items():
            if name not in self._regions:
                region.recorder.close_event()

    def process_frame(
        self,
        image: FrameImage,
        now: float,
        rate_limit: RateLimit,
        predict_batch: BatchPredictor,
        position_s: float | None = None,
    ) -> FrameOutcome:
        """Classify all crops of `image` in one call, so that they share a deadline, and vote."""
        regions = self._regions.values()
        crop_origins: list[tuple[Region, Box]] = []
        crops = []
        for region in regions:
            if (boxes := region.find_boxes(image, now, rate_limit)) is not None:
                region.predictions = []
                for box in boxes:
                    crop_origins.append((region, box))
                    crops.append(box.cut(image))
        computed, current, inference_s, is_active = [], [], 0.0, False
        if crops:
            start_time = time.perf_counter()
            predictions = predict_batch(crops)
            inference_s = time.perf_counter() - start_time
            for (region, box), prediction in zip(crop_origins, predictions, strict=True):
                computed.append(RegionPrediction(region.name, box, prediction))
                region.predictions.append(computed[-1])
        for region in regions:
            region.cast_vote(image, now, position_s)
            current += region.predictions
            is_active = is_active or region.has_motion or bool(region.recorder.debouncer.candidates)
        return FrameOutcome(FrameResult(now, image, current, computed), inference_s, is_active)

    def interrupt(self, state: RegionState, now: float | None) -> None:
        for region in self._regions.values():
            region.recorder.interrupt(state, now)

    def reset_baselines(self) -> None:
        for region in self._regions.values():
            region.recorder.debouncer.reset_baseline()

    def shift_times(self, shift_s: float) -> None:
        for region in self._regions.values():
            region.recorder.shift_times(shift_s)

    def get_status(self) -> dict[str, RegionStatus]:
        return {name: region.recorder.status for name, region in self._regions.items()}

    def close(self) -> None:
        for region in self._regions.values():
            region.recorder.close_event()
