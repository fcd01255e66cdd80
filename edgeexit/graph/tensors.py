"""Tensor layouts and quantization parameters, for conversions in both directions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from edgeexit.graph.editable import Array, Shape

Axes = tuple[int, ...]
"""A layout: axis `i` of the stored tensor is axis `axes[i]` of the source graph's tensor."""


class Uint8Quantization(NamedTuple):
    """Per-tensor parameters for uint8, the activation type that onnxruntime fuses on every CPU."""

    scale: float
    zero_point: int

    @property
    def value_range(self) -> tuple[float, float]:
        """The real values of the integers 0 and 255."""
        return -self.zero_point * self.scale, (255 - self.zero_point) * self.scale

    @property
    def operands(self) -> list[Array]:
        """The second and third inputs of a QuantizeLinear or DequantizeLinear."""
        return [np.array(self.scale, np.float32), np.array(self.zero_point, np.uint8)]


def permute_shape(shape: Sequence[int], axes: Axes) -> Shape:
    """Return `shape` as stored in the layout `axes`."""
    return tuple(shape[axis] for axis in axes)


def drop_axes(axes: Axes, dropped: Collection[int]) -> Axes:
    """Return the layout `axes` after the source axes `dropped` are removed."""
    remaining = [axis for axis in axes if axis not in dropped]
    return tuple(map(sorted(remaining).index, remaining))


def has_same_element_order(shape: Sequence[int], axes: Axes, other_axes: Axes) -> bool:
    """Return whether two layouts of `shape` differ only in axes of length 1, as in a reshape."""
    return [a for a in axes if shape[a] > 1] == [a for a in other_axes if shape[a] > 1]


def is_row_major(shape: Sequence[int], axes: Axes) -> bool:
    """Return whether the layout `axes` stores the elements of `shape` in their source order."""
    return has_same_element_order(shape, axes, tuple(sorted(axes)))


def dequantize_array(integers: Array, scales: Array, zero_points: Array, axis: int) -> Array:
    """Return `integers` as float32. The parameters have one value, or one per index of `axis`."""
    shape = [1] * integers.ndim
    if scales.size > 1:
        shape[axis] = -1
    return np.asarray((integers - zero_points.reshape(shape)) * scales.reshape(shape), np.float32)
