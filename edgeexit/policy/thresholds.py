"""The solver's results. They are stored in the bundle's manifest, so their keys must not change.

This module imports no numpy, so that a manifest can be parsed while numpy loads.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from edgeexit.config.modes import Goal, StopRule

Milliseconds = Annotated[float, Meta(ge=1e-6, le=1e8)]
_Fraction = Annotated[float, Meta(ge=0, le=1.001)]  # A sum of fractions may round up.
_PerExit = tuple[Annotated[float, Meta(ge=-3e38, le=3e38)], ...]  # Compared with float32 scores.


class Thresholds(Struct, frozen=True, kw_only=True):
    """The parameters of the exit rule. Each tuple has one value per exit."""

    stop_rule: StopRule
    confidence: _PerExit = field(name="sure")
    """The minimum confidence, under `stop_rule`, at which inference stops."""
    deferral: _PerExit = field(name="familiar")
    """The OOD score above which inference continues, whatever the confidence."""
    rejection: _PerExit = field(name="foreign")
    """The OOD score above which inference stops with the outcome "unknown"."""
    rejection_if_cut_short: _PerExit = field(name="foreign_if_cut_short")
    """Replaces `rejection` when a deadline or the caller ends inference early."""
    ruled_out: _PerExit
    """The selected classes' summed probability up to which the outcome is "ignored"."""


class Expected(Struct, frozen=True, kw_only=True):
    """The metrics of a set of thresholds on the trace. Fractions run from 0 to 1."""

    accuracy: _Fraction
    weakest_class: int
    weakest_recall: _Fraction
    ms: Milliseconds
    exit_fractions: tuple[_Fraction, ...] = field(name="exit_shares")
    unknown_fraction: _Fraction = field(name="unknown_share")
    correct_fraction: _Fraction | None = field(default=None, name="correct_share")
    """`accuracy`, with each unknown image counted as an error. None in older bundles."""


class Mode(Struct, frozen=True, kw_only=True):
    """A goal, and the thresholds that were solved for it."""

    goal: Goal
    thresholds: Thresholds
    expected: Expected
    caution: str | None = None
    """Why the thresholds do not meet the goal, or None if they do."""
