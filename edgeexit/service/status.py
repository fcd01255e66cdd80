"""The service's status. Its field names are the keys of `status --json`."""

from msgspec import Struct, field

from edgeexit.storage.records import IntervalMetrics


class RegionStatus(Struct, kw_only=True):
    outcome: str
    label: str | None
    confidence: float | None
    since: float
    """When the state last changed, in seconds since 1970."""


class Status(IntervalMetrics, kw_only=True):
    """The current state of the service, with the metrics of its last seconds in this mode."""

    running: bool
    time: float
    mode: str
    """The configured mode."""
    active_mode: str
    """The effective mode, after the schedule and the governor."""
    reason: str = ""
    model: str
    pid: int | None = None
    uptime_s: float | None = None
    target_fps: float | None = None
    threads: int | None = None
    engine: str | None = None
    expected_accuracy: float | None = None
    expected_agreement: float | None = None
    """Replaces `expected_accuracy` for a model that was calibrated without labels."""
    expected_ms: float | None = None
    hours_left: float | None = None
    page: str | None = None
    """The web page's URL."""
    regions: dict[str, RegionStatus] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """The current error message of each component that has one."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many records were lost or deleted over the life of the log, by reason."""
