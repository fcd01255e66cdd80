"""Consistency checks on a bundle's manifest and trace. Each raises ValueError with the cause."""

import math

import numpy as np
from msgspec.structs import astuple

from edgeexit.bundle.costs import TARGETS
from edgeexit.bundle.manifest import Manifest
from edgeexit.config.modes import GOALS
from edgeexit.names import get_name_key, is_valid_name
from edgeexit.policy.trace import Trace, get_trace_capacity

_MAX_CACHE_VALUES = 32 * 2**20
_MAX_MEMBERSHIPS = 100_000_000
"""Groups times classes: each group becomes a mask over the classes."""


def check_manifest(manifest: Manifest) -> None:
    labels = set(manifest.labels)
    if len({get_name_key(label) for label in labels}) != len(manifest.labels):
        raise ValueError("two labels are the same")
    if not all(map(is_valid_name, (*labels, *manifest.groups))):
        raise ValueError("a label or group has a blank or invisible name")
    if len(manifest.groups) * len(labels) > _MAX_MEMBERSHIPS:
        raise ValueError(f"it has over {_MAX_MEMBERSHIPS // len(labels)} groups")
    if not all(members and labels.issuperset(members) for members in manifest.groups.values()):
        raise ValueError("a group is empty or names a label that the model lacks")
    if len(manifest.inputs) > 1 and any(spec.kind == "vector" for spec in manifest.inputs):
        raise ValueError("it has other inputs beside a vector")
    if manifest.target not in (None, *TARGETS):
        raise ValueError(f"its target {manifest.target!r} is no known board")
    _check_tensors(manifest)


def check_modes(manifest: Manifest) -> None:
    if missing := [name for name in GOALS if name not in manifest.modes]:
        raise ValueError(f"it lacks the mode '{missing[0]}'")
    for name, mode in manifest.modes.items():
        if name != get_name_key(name) or not is_valid_name(name):
            raise ValueError(f"the mode {name!r} is not named in plain lower case")
        if mode.goal.only or mode.goal.groups:
            raise ValueError(f"mode '{name}' is for some labels only")
        per_exit = (*astuple(mode.thresholds)[1:], mode.expected.exit_fractions)
        if any(len(values) != len(manifest.segments) for values in per_exit):
            raise ValueError(f"mode '{name}' does not have one value for each exit")
        if not 0 <= mode.expected.weakest_class < len(manifest.labels):
            raise ValueError(f"mode '{name}' names a class that the model lacks")


def check_trace(trace: Trace) -> None:
    exit_count, image_count, class_count = trace.probabilities.shape
    if not 0 < image_count <= get_trace_capacity(exit_count, class_count):
        raise ValueError(f"its trace holds {image_count} images")
    if trace.targets.min() < 0 or trace.targets.max() >= class_count:
        raise ValueError("its trace names a class that the model lacks")
    if not 0 <= trace.probabilities.min() <= trace.probabilities.max() <= 1.001:
        raise ValueError("its trace holds probabilities outside 0 to 1")
    if not np.abs(trace.ood_scores).max() < 1e30:
        raise ValueError("its trace holds scores that are not usable numbers")


def _check_tensors(manifest: Manifest) -> None:
    sizes = {spec.name: math.prod(spec.shape) for spec in manifest.inputs}
    if len(sizes) != len(manifest.inputs):
        raise ValueError("two inputs have the same name")
    for number, segment in enumerate(manifest.segments, 1):
        if missing := set(segment.reads) - sizes.keys():
            raise ValueError(f"segment {number} reads '{missing.pop()}', which nothing writes")
        written = {tensor.name: math.prod(tensor.shape) for tensor in segment.writes}
        if len(written) != len(segment.writes) or written.keys() & sizes.keys():
            raise ValueError(f"segment {number} writes a tensor that is already written")
        if written.get(segment.probabilities) != len(manifest.labels):
            raise ValueError(f"segment {number} does not give one probability for each label")
        if segment.unfamiliarity is not None and written.get(segment.unfamiliarity) != 1:
            raise ValueError(f"segment {number} does not give one OOD score")
        sizes |= written
    if sum(sizes.values()) > _MAX_CACHE_VALUES:
        raise ValueError(f"its tensors hold over {_MAX_CACHE_VALUES} values")
