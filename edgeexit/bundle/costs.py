"""The boards that a model can be built for, and its segments' estimated times on them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key

if TYPE_CHECKING:  # `edgeexit --help` imports this module, and must not load msgspec.
    from edgeexit.bundle.manifest import Manifest, Precision

DEFAULT_TARGET = "pi3b+"
TARGETS = {"pi3b+": 1.4, "pi3b": 1.2, "zero2w": 1.0}
"""Each board's clock in GHz. All have the Cortex-A53 that the cost model was fitted to."""

_POWER_LAWS = {
    ("litert", "int8"): (0.51, 0.91),
    ("litert", "fp32"): (0.85, 0.9),
    ("onnxruntime", "int8"): (2.5, 0.7),
    ("onnxruntime", "fp32"): (4.2, 0.7),
}
"""Milliseconds at a million MACs, and the exponent, fitted to three simulated MobileNets."""
_MIN_MS = 0.1


def normalize_target(target: str) -> str:
    """Return the key of `TARGETS` that `target` names."""
    if (key := get_name_key(str(target)).replace(" ", "")) not in TARGETS:
        raise EdgeExitError(f"There is no target '{target}'. {suggest_names(key, TARGETS)}")
    return key


def scale_to_target(ms: float, target: str, source: str = DEFAULT_TARGET) -> float:
    """Return the time on `target` of work that takes `ms` on the board `source`."""
    return ms * TARGETS[normalize_target(source)] / TARGETS[normalize_target(target)]


def estimate_ms_from_macs(macs: float, engine: str, precision: Precision) -> float:
    """Return an approximate time on the default target, for a network with no lowered graph."""
    coefficient, exponent = _POWER_LAWS[engine, precision]
    return max(float(coefficient * (macs / 1e6) ** exponent), _MIN_MS)


def estimate_timings(manifest: Manifest, target: str = DEFAULT_TARGET) -> tuple[float, ...]:
    """Return each segment's milliseconds on one core of `target`."""
    if manifest.target:
        return tuple(scale_to_target(ms, target, manifest.target) for ms in manifest.timings)
    # The stored times are those of an unknown machine, so they cannot be scaled.
    return tuple(
        scale_to_target(estimate_ms_from_macs(s.macs, "onnxruntime", s.precision), target)
        for s in manifest.segments
    )
