"""The `[camera]` and `[motion]` tables of the config."""

import re
import shlex
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Fraction = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e7)]
Pixels = Annotated[int, Meta(ge=32, le=8192)]

Area = tuple[Fraction, Fraction, Fraction, Fraction]
"""Left, top, width and height, as fractions of the frame, independent of its resolution."""
WHOLE_FRAME: Area = (0.0, 0.0, 1.0, 1.0)
MAX_MASKS = 100
SLOW_STREAM_TIMEOUTS = 6
"""A slow stream's frames may be this many times `timeout_seconds` apart."""

SourceKind = Literal["auto", "csi", "usb", "stream", "file"]

_STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")
# A mistyped address must not be classed as a file, whose name is shown in full.
_ADDRESS = re.compile(
    r"""
    :// | ^(rtsp|http)s?[:/][/\\]
    | ^[^/]*:.*@                                  # user:password@host
    | ^([a-z][\w.-]*|\[[\w:.%]+\]):[0-9]+(/|$)    # host:port
    | ^[0-9]{1,3}(\.[0-9]{1,3}){3}(/|:|$)
    | ^[\w.-]+\.(local|lan)/
    | \?[\w.-]+=                                  # a query
    | (pwd|pass|passwd|password|token)=
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# These determine rpicam-vid's output format. Each maps to the setting to use instead, if any.
_RESERVED_OPTIONS = {
    "--width": "width",
    "--height": "height",
    "--framerate": "fps",
    "--camera": 'source = "csi:1"',
    **dict.fromkeys(("--codec", "-o", "--output", "-t", "--timeout", "--frames"), ""),
}


def check_area(name: str, area: Area) -> None:
    """Raise `ValueError` unless `area` is a rectangle inside the frame."""
    left, top, width, height = area
    # The tolerance lets thirds be typed as 0.67 + 0.34.
    if min(width, height) <= 0 or max(left, top) >= 1 or max(left + width, top + height) > 1.011:
        raise ValueError(
            f"{name} {list(area)} is empty or leaves the frame. Give [left, top, width, height] "
            "as fractions of the frame, such as [0.5, 0, 0.5, 1] for its right half"
        )


class CameraSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`[camera]`: the frame source. Display `name`, never `source`, which may hold a password."""

    source: str | Annotated[int, Meta(ge=0, le=999)] = "auto"
    """"auto", "csi", "csi:1", "usb", a USB device's number or path, a URL, file or directory."""
    width: Pixels = 640
    """Requested from a CSI or USB camera, which uses its nearest supported size."""
    height: Pixels | None = None
    """By default it follows the sensor's aspect ratio, so that nothing is cropped."""
    fps: Annotated[float, Meta(ge=0.001, le=240)] | None = None
    """The maximum rate of a CSI or USB camera; the rate of a directory or a snapshot URL."""
    rotate: Literal[0, 90, 180, 270] = 0
    """Degrees clockwise. Rotating comes first, then flipping, then cropping."""
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    crop: Area = WHOLE_FRAME
    options: str | tuple[str, ...] = ()
    """Passed to rpicam-vid, such as "--autofocus-mode manual --lens-position 2"."""
    loop: bool = False
    realtime: bool | None = None
    """Whether a file plays at its own speed, as a camera would. By default, only if it loops."""
    settle_seconds: Annotated[float, Meta(ge=0, le=30)] = 5.0
    """The timeout for exposure and focus to settle after a CSI or USB camera starts."""
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=600)] = 5.0
    """A camera that sends nothing for this long is hung."""
    frozen_seconds: Seconds = 60.0
    """A camera that repeats one image for this long is frozen. 0 disables the check."""
    off_seconds: Seconds = 5.0
    """The camera is switched off when the next frame is at least this far away."""

    def __post_init__(self) -> None:
        if not self.address:
            raise ValueError('source is empty. Give "auto", a camera, an address or a file')
        if self.kind == "stream" and self.address.partition("://")[0] not in _STREAM_SCHEMES:
            raise ValueError(
                "source looks like an address, but does not start with "
                + " or ".join(f"{scheme}://" for scheme in _STREAM_SCHEMES)
                + ". Add that or, if it is a file, rename it"
            )
        check_area("crop", self.crop)
        for argument in self.arguments:
            option = argument.partition("=")[0]
            if (setting := _RESERVED_OPTIONS.get(option)) is not None:
                remedy = f"Use the setting {setting}" if setting else "Remove it"
                raise ValueError(f"options has {option}, which edgeexit sets itself. {remedy}")

    def __repr__(self) -> str:
        fields = msgspec.structs.asdict(self) | {"source": self.name}
        return f"CameraSettings({', '.join(f'{key}={value!r}' for key, value in fields.items())})"

    @property
    def address(self) -> str:
        """`source` as normalized text. It may hold a password."""
        text = str(self.source).strip()
        if re.fullmatch(r"auto|usb|csi(:[0-9]{1,3})?", text, re.IGNORECASE):
            return text.lower()
        if re.fullmatch(r"[0-9]{1,3}", text):
            return f"/dev/video{int(text)}"
        scheme, separator, rest = text.partition("://")
        return f"{scheme.lower()}://{rest}" if separator else text

    @property
    def kind(self) -> SourceKind:
        """The type of `source`. A directory counts as a file."""
        address = self.address
        if address == "auto":
            return "auto"
        if re.fullmatch(r"csi(:[0-9]{1,3})?", address):
            return "csi"
        if address == "usb" or address.startswith(("/dev/video", "/dev/v4l/")):
            return "usb"
        return "stream" if _ADDRESS.search(address) else "file"

    @property
    def name(self) -> str:
        """The source, for display. A stream shows only its host: a path may contain a secret."""
        if self.kind != "stream":
            return self.address
        scheme, _, rest = self.address.partition("://")
        authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
        if "@" in rest[len(authority) :]:
            return f"{scheme}://***"  # The end of the password is ambiguous.
        host = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:[0-9]+)?", authority.rpartition("@")[2])
        return f"{scheme}://{host[0] if host else '***'}"

    @property
    def arguments(self) -> list[str]:
        """`options` as an argv list, whether typed as one line or as a list."""
        try:
            if isinstance(self.options, str):
                return shlex.split(self.options)
            return [
                argument
                for item in self.options
                for argument in (shlex.split(item) if item.lstrip().startswith("-") else [item])
            ]
        except ValueError:
            raise ValueError("options has a quotation mark that is never closed") from None


class MotionSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`[motion]`: motion detection, for the gate and for crops around moving subjects."""

    gate: bool = True
    """Whether the last prediction is reused while the scene is still."""
    threshold: Annotated[float, Meta(ge=1, le=255)] = 12.0
    """The minimum change, in levels of 255, after compensating for illumination."""
    refresh_seconds: Seconds = 10.0
    """No prediction is reused for longer than this."""
    masks: Annotated[tuple[Area, ...], Meta(max_length=MAX_MASKS)] = ()
    """Parts of the whole frame where motion is ignored."""
    crops: bool = False
    """Whether to classify crops around moving subjects, instead of the whole frame."""
    min_size: Annotated[float, Meta(gt=0, le=1)] = 0.03
    """The minimum side of a cropped subject, as a fraction of the frame's longer side."""
    max_crops: Annotated[int, Meta(ge=1, le=32)] = 8
    absorb_seconds: Seconds = 600.0
    """A subject that is stationary for this long becomes background. 0 disables that."""

    def __post_init__(self) -> None:
        for mask in self.masks:
            check_area("mask", mask)
