"""What a network expects of its pixels. It is stated by the user or the model, never guessed."""

import math
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.manifest import Input
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key

_MIN_CROP = 0.1
_MAX_NORMALISED_VALUE = 16


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The network reads `(pixel / 255 - mean) / std`. None is left to the model's metadata."""

    channel_order: str | None = None
    """Either "rgb" or "bgr"."""
    mean: tuple[float, ...] | None = None
    """One value, or one a channel in the network's order, as is `std`."""
    std: tuple[float, ...] | None = None
    crop: float | None = None
    """The central fraction of each side that the network sees. By default all of it."""
    keep_aspect: bool | None = None
    """Whether the image is first cropped to the input's aspect ratio, or by default stretched."""

    @staticmethod
    def from_preset(name: str) -> "Preprocessing":
        if get_name_key(name) not in PRESETS:
            raise EdgeExitError(
                f"There is no preprocessing '{name}'. {suggest_names(name, PRESETS)}"
            )
        return PRESETS[get_name_key(name)]

    def with_defaults(self, other: "Preprocessing") -> "Preprocessing":
        """Return this, with its None fields taken from `other`."""
        return replace(other, **{k: v for k, v in asdict(self).items() if v is not None})

    def compute_scale_and_shift(self, channels: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return what to multiply each channel's 8-bit values by, and then add."""
        mean, std = (np.broadcast_to(np.array(v, float), channels) for v in (self.mean, self.std))
        return (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)

    def describe_input(self, name: str, size: tuple[int, int], channels: int) -> Input:
        """Return the bundle input of this `size` that shows the network's region of an image."""
        crop, keep_aspect = self.crop or 1.0, bool(self.keep_aspect)
        return Input(name, *size, 1 if channels == 1 else 3, crop=crop, keep_aspect=keep_aspect)

    def __str__(self) -> str:
        mean, std = (",".join(f"{v:.4g}" for v in vs or ()) for vs in (self.mean, self.std))
        return (
            f"{(self.channel_order or 'grey').upper()}, mean {mean}, std {std}"
            + (", centre crop to the input's aspect ratio" if self.keep_aspect else "")
            + (f", central {self.crop:.1%} of each side" if self.crop and self.crop < 1 else "")
        )


PRESETS = {
    "imagenet": Preprocessing(
        channel_order="rgb", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
    "zero-to-one": Preprocessing(channel_order="rgb", mean=(0,), std=(1,)),
    "minus-one-to-one": Preprocessing(channel_order="rgb", mean=(0.5,), std=(0.5,)),
    "raw": Preprocessing(channel_order="rgb", mean=(0,), std=(1 / 255,)),
    "caffe": Preprocessing(
        channel_order="bgr", mean=(103.939 / 255, 116.779 / 255, 123.68 / 255), std=(1 / 255,)
    ),
    "teachable-machine": Preprocessing(
        channel_order="rgb", mean=(0.5,), std=(0.5,), keep_aspect=True
    ),
    "ultralytics": Preprocessing(channel_order="rgb", mean=(0,), std=(1,), keep_aspect=True),
}


def parse_numbers(text: str, name: str) -> tuple[float, ...]:
    """Return the numbers in "0.5", "0.1, 0.2, 0.3" or "[0.1 0.2 0.3]"."""
    try:
        return tuple(map(float, re.split(r"[\s,;]+", text.strip("[](), \n"))))
    except ValueError:
        raise EdgeExitError(
            f"The {name} is '{text}'. Give one number or three, such as 0.485,0.456,0.406."
        ) from None


def parse_preprocessing_options(
    preset: str | None,
    mean: str | None,
    std: str | None,
    channel_order: str | None,
    crop: float | None = None,
    keep_aspect: bool | None = None,
) -> Preprocessing:
    """Return what a command's options state. The individual values override the preset."""
    return Preprocessing(
        channel_order=channel_order,
        mean=None if mean is None else parse_numbers(mean, "mean"),
        std=None if std is None else parse_numbers(std, "std"),
        crop=crop,
        keep_aspect=keep_aspect,
    ).with_defaults(Preprocessing.from_preset(preset) if preset else Preprocessing())


def validate_preprocessing(stated: Preprocessing, channels: int) -> Preprocessing:
    """Return `stated` if it is complete and valid, or raise an error that names the options."""
    order = get_name_key(stated.channel_order or "") if channels == 3 else None
    if not stated.mean or not stated.std or order == "":
        provided = {"--mean": stated.mean, "--std": stated.std, "--channel-order": order != ""}
        raise EdgeExitError(
            "The model does not say how its pixels are scaled and ordered, and a wrong guess "
            "would give wrong predictions. Add --preprocess with imagenet (torchvision, timm), "
            "teachable-machine, ultralytics, zero-to-one, minus-one-to-one (Keras MobileNetV2), "
            "raw (0 to 255) or caffe; "
            f"or add {' and '.join(option for option, value in provided.items() if not value)}."
        )
    if order not in ("rgb", "bgr", None):
        raise EdgeExitError(f"The channel order is '{stated.channel_order}'. Give rgb or bgr.")
    if stated.crop is not None and not _MIN_CROP <= stated.crop <= 1:
        raise EdgeExitError(
            f"The crop is {stated.crop:g}. Give the fraction of each side to keep, from "
            f"{_MIN_CROP} to 1, such as 0.875 for 224 of 256 pixels."
        )
    for name, values, lower_bound in (("mean", stated.mean, -math.inf), ("std", stated.std, 0)):
        if len(values) not in (1, channels):
            raise EdgeExitError(
                f"The {name} has {len(values)} values, and the network reads "
                f"{'grey' if channels == 1 else 'three channels'}. Give --{name} one for each."
            )
        # A std of 2 is rare but real; one of 58 was meant for pixels up to 255.
        if not all(lower_bound < value <= 4 for value in values):
            raise EdgeExitError(
                f"The {name} is {', '.join(f'{value:g}' for value in values)}. Give --{name} for "
                "pixels from 0 to 1: divide by 255 what was meant for 0 to 255."
                + (" It must be above 0." if name == "std" else "")
            )
    return replace(stated, channel_order=order)


def fit_input_range(
    stated: Preprocessing, input_range: tuple[float, float], channels: int
) -> Preprocessing:
    """Check `stated` against an 8-bit input whose integers stand for real values in `input_range`.

    Pixels from 0 to 255 for an input that is quantised for a much smaller range can only mean
    the integers themselves, which is how such a model is usually called.
    """
    low, high = input_range
    direct_mean, direct_std = abs(low) / (high - low), 1 / (high - low)
    scale, shift = stated.compute_scale_and_shift(channels)
    stated_low, stated_high = float(shift.min()), float((255 * scale + shift).max())
    if np.allclose((stated_low, stated_high), (0, 255)) and high < _MAX_NORMALISED_VALUE:
        return replace(stated, mean=(direct_mean,), std=(direct_std,))
    overlap = min(high, stated_high) - max(low, stated_low)
    # Dim calibration images narrow the range, but do not remove its negative half.
    lacks_negatives = stated_low < -0.5 and low == 0
    if lacks_negatives or overlap < max(high - low, stated_high - stated_low) / 16:
        raise EdgeExitError(
            f"The model's input is quantised for values from {low:.3g} to {high:.3g}, but the "
            f"preprocessing gives {stated_low:.3g} to {stated_high:.3g}. Give the --preprocess "
            f"that it was trained with, or --mean {direct_mean:.4g} "
            f"--std {direct_std:.4g} to map black and white to the ends of its range."
        )
    return stated
