"""The plug-in interface: the `Observer` hooks, their arguments, and their dispatch."""

import logging
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Concatenate, NamedTuple, ParamSpec

from cv2.typing import MatLike

from edgeexit.camera import Box
from edgeexit.config.settings import Config
from edgeexit.data.pixels import FrameImage, convert_to_bgr
from edgeexit.runtime.inference import Answer
from edgeexit.runtime.model import Model
from edgeexit.service.status import RegionStatus, Status
from edgeexit.storage.records import Event, Interval

log = logging.getLogger(__name__)

_P = ParamSpec("_P")


class RegionPrediction(NamedTuple):
    """The model's prediction for a region, or for one crop in it."""

    region: str
    box: Box
    prediction: Answer


class FrameResult(NamedTuple):
    """A processed frame and its predictions."""

    time: float
    image: FrameImage
    """The frame in its source's format: see `Frame.image`."""
    predictions: list[RegionPrediction]
    """The current predictions, including those that the motion gate reused."""
    fresh: list[RegionPrediction]
    """The predictions that were computed for this frame."""

    @property
    def picture(self) -> MatLike:
        """The BGR image, converted on first use. It may be retained, but not modified."""
        return convert_to_bgr(self.image)


class Observer:
    """The base class of plug-ins. Hooks run on the loop's thread, so they must not block."""

    component_errors: Mapping[str, str] = MappingProxyType({})
    """The current error messages by component. The health registry polls them on every tick."""

    def on_config(self, config: Config) -> None:
        """The service is starting, or has applied a changed `config`."""

    def on_model(self, model: Model) -> None:
        """The service is starting, or has switched to another `model`. It follows `on_config`."""

    def on_reload(self, finished: bool) -> None:
        """A reload of the config and the model has started, or has `finished`, perhaps failing."""

    def on_tick(self) -> None:
        """A heartbeat: several times a second, also in a pause and during the first load."""

    def on_status(self, status: Status) -> None:
        """The metrics have been updated (every few seconds), or the mode or an error changed."""

    def on_frame(self, result: FrameResult) -> None:
        """A frame has been processed."""

    def on_state(self, region: str, state: RegionStatus) -> None:
        """The debounced state of `region` has changed."""

    def on_event(self, event: Event) -> None:
        """An event has been logged. Its `id` repeats if an unknown subject then gets a label."""

    def on_interval(self, interval: Interval) -> None:
        """An interval of the log is complete."""

    def on_stop(self, restarting: bool) -> None:
        """The service is stopping. If `restarting`, it starts again in a new state directory."""


class ObserverGroup:
    """The observers of one service, in the order in which they are called."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self.observers = list(observers)

    def dispatch(
        self, hook: Callable[Concatenate[Observer, _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Call every observer's override of `hook`, such as `Observer.on_event`.

        An exception is logged, and stops neither the other observers nor classification.
        """
        name = hook.__name__
        for observer in self.observers:
            try:
                getattr(observer, name)(*args, **kwargs)
            except Exception:
                log.exception("%s.%s failed.", type(observer).__name__, name)
