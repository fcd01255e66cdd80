"""The accuracy and latency goal of a mode."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

StopRule = Literal["top", "entropy", "agreement", "entropic-agreement", "evidence"]
Percent = Annotated[float, Meta(ge=0, le=100)]


class Goal(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The constraints that exit thresholds are solved for. Without limits, every segment runs."""

    max_loss: Percent | None = None
    """The expected accuracy loss, in points, relative to running every segment."""
    budget_ms: Annotated[float, Meta(gt=0)] | None = None
    """The mean time per image. It overrides `max_loss` if both cannot be met."""
    stop_rule: StopRule | None = None
    """None selects the rule that calibration found best for the model."""
    unknown_percent: Annotated[float, Meta(ge=0, le=50)] = 3.0
    """The percentage of in-distribution images that may be rejected; 0 disables the check."""
    only: tuple[str, ...] = ()
    """The selected labels or groups; other images are ignored. Empty selects all."""
    recall_loss: Percent = 1.0
    """The recall of the selected classes, in points, that early rejection may lose."""
    answer_groups: bool = False
    """Whether an exit that is confident of a group, but not of a class, predicts the group."""
    groups: dict[str, tuple[str, ...]] = {}
    """Named sets of labels, added to the model's own."""


GOALS = {
    "full": Goal(),
    "balanced": Goal(max_loss=0.5),
    "eco": Goal(max_loss=3.0),
    "survival": Goal(max_loss=10.0),
}
