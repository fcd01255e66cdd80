"""The manifest: everything that a device needs to run a bundle's graphs.

Field names are the keys of `manifest.json`, so they are part of the file format.
"""

from typing import Annotated, Any, Literal, Protocol, Self, TypeVar

from msgspec import Meta, Struct

from edgeexit.config.modes import StopRule
from edgeexit.policy.thresholds import Milliseconds, Mode

FORMAT_VERSION = 2
MAX_CLASSES = 25_000
MAX_SEGMENTS = 64

Precision = Literal["fp32", "int8"]
Measure = Literal["accuracy", "agreement"]
_Side = Annotated[int, Meta(ge=1, le=4096)]


class _Sliceable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> Self: ...


_Image = TypeVar("_Image", bound=_Sliceable)


class Input(Struct, frozen=True):
    """A region of the image, resized to uint8 of shape (1, height, width, channels).

    Three channels are in BGR order, and one is grey. A vector is float32 of shape (1, width).
    """

    name: str
    width: _Side
    height: _Side
    channels: Literal[1, 3]
    kind: Literal["picture", "vector"] = "picture"
    crop: Annotated[float, Meta(ge=0.1, le=1)] = 1.0
    """The central fraction of each side that is kept."""
    keep_aspect: bool = False
    """Whether `crop` applies to the largest central box with this input's aspect ratio."""

    @classmethod
    def vector(cls, name: str, length: int) -> "Input":
        return cls(name, length, 1, 1, "vector")

    @property
    def shape(self) -> tuple[int, ...]:
        if self.kind == "vector":
            return (1, self.width)
        return (1, self.height, self.width, self.channels)

    @property
    def dtype(self) -> str:
        return "float32" if self.kind == "vector" else "uint8"

    def select_region(self, image: _Image) -> _Image:
        """Return the part of `image` that this input covers, without copying it."""
        if self.crop == 1 and not self.keep_aspect:
            return image
        image_height, image_width = image.shape[:2]
        height, width = self.crop * image_height, self.crop * image_width
        if self.keep_aspect:
            scale = min(height / self.height, width / self.width)
            height, width = scale * self.height, scale * self.width
        rows, columns = max(1, round(height)), max(1, round(width))
        top, left = (image_height - rows) // 2, (image_width - columns) // 2
        return image[top : top + rows, left : left + columns]

    def __str__(self) -> str:
        if self.kind == "vector":
            return f"vector of {self.width}"
        is_cropped = self.crop < 1 or self.keep_aspect
        return f"{self.width}x{self.height} {'centre crop' if is_cropped else 'image'}"


class Tensor(Struct, frozen=True):
    """A float32 tensor in the cache."""

    name: str
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**31)], ...], Meta(max_length=8)]


class Segment(Struct, frozen=True, kw_only=True):
    """One graph: it reads tensors from the cache, writes new ones, and ends in an exit."""

    reads: tuple[str, ...]
    writes: tuple[Tensor, ...]
    probabilities: str
    """The written tensor that holds the exit's class probabilities."""
    unfamiliarity: str | None = None
    """The written tensor that holds the exit's OOD score: a distance from the training data.

    If None, the previous exit's score applies.
    """
    precision: Precision = "fp32"
    macs: Annotated[int, Meta(ge=0, le=2**60)] = 0
    ms: Milliseconds = 1.0
    """Its time on one core of the manifest's `target`, with the inputs that it first uses."""


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT_VERSION
    labels: Annotated[tuple[str, ...], Meta(min_length=2, max_length=MAX_CLASSES)]
    groups: dict[str, tuple[str, ...]] = {}
    inputs: Annotated[tuple[Input, ...], Meta(min_length=1, max_length=MAX_SEGMENTS)]
    segments: Annotated[tuple[Segment, ...], Meta(min_length=1, max_length=MAX_SEGMENTS)]
    target: str | None = None
    """The board that the times are estimates for. None if the calibrating machine measured them."""
    stop_rule: StopRule = "top"
    """The stop rule that calibration selected."""
    measure: Measure = "accuracy"
    """The metric that the modes bound. With "agreement", the targets are the last exit's."""
    copy_fraction: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The fraction of the trace's images that are augmented copies of the others."""
    modes: dict[str, Mode] = {}
    source: dict[str, str] = {}
    """The model's provenance, as free text."""
    sha256: dict[str, str] = {}
    """The checksum of every other file in the bundle."""

    @property
    def min_decode_side(self) -> int:
        """The side, in pixels, to which a decoder may shrink an image without loss to any input."""
        return 2 * max(max(spec.width, spec.height) for spec in self.inputs)

    @property
    def timings(self) -> tuple[float, ...]:
        """Each segment's `ms`."""
        return tuple(segment.ms for segment in self.segments)

    def get_first_used_inputs(self, segment_index: int) -> list[Input]:
        """Return the inputs that the segment reads and no earlier segment does."""
        earlier = {name for segment in self.segments[:segment_index] for name in segment.reads}
        names = set(self.segments[segment_index].reads) - earlier
        return [spec for spec in self.inputs if spec.name in names]
