"""The Prometheus exposition of the service's telemetry, in base units with few label values."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from edgeexit.service.loop import Service
from edgeexit.service.status import Status
from edgeexit.service.telemetry import LATENCY_BUCKETS_S

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
COMPONENTS = (
    *("camera", "config", "model", "clock", "log", "snapshots", "power"),
    *("mqtt", "on_event", "teaching"),
)
# The metric name, the `Status` field, the factor to base units, and the help text.
_GAUGES = (
    ("frame_rate_hertz", "fps", 1, "Recent frames processed per second."),
    ("power_watts", "watts", 1, "The whole board's draw, measured or estimated."),
    ("temperature_celsius", "temperature_c", 1, "The processor's temperature."),
    ("battery_ratio", "battery_percent", 0.01, "The battery's charge."),
    ("battery_left_seconds", "hours_left", 3600, "How long the battery should last."),
    ("expected_accuracy_ratio", "expected_accuracy", 1, "Accuracy of the active thresholds."),
    ("expected_agreement_ratio", "expected_agreement", 1, "Agreement with the full network."),
)
Samples = Iterable[tuple[Iterable[object], float]]


def render_metrics(service: Service) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_ServiceCollector(service))
    return generate_latest(registry)


class _ServiceCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from _collect_counters(self._service)
        yield from _collect_gauges(self._service.get_status())


def _collect_counters(service: Service) -> Iterator[Metric]:
    def create_counter(name: str, help_text: str, labels: list[str], samples: Samples) -> Metric:
        return _add_samples(
            CounterMetricFamily(f"edgeexit_{name}", help_text, labels=labels), samples
        )

    counters = service.telemetry.counters
    yield create_counter("frames", "Frames processed.", [], [((), counters.frame_count)])
    yield create_counter(
        "classified_frames", "Frames that reached the model.", [], [((), counters.classified_count)]
    )
    yield create_counter("energy_joules", "The whole board's energy.", [], [((), counters.joules)])
    exit_numbers = range(1, len(service.active_config.loaded_model.model.manifest.segments) + 1)
    exits = [([number], counters.exit_counts[number]) for number in exit_numbers]
    yield create_counter("answers", "Predictions, by exit.", ["exit"], exits)
    events = dict(counters.event_counts).items()
    yield create_counter("events", "Events started.", ["region", "outcome", "label"], events)
    bounds = [*map(str, LATENCY_BUCKETS_S), "+Inf"]
    yield HistogramMetricFamily(
        "edgeexit_inference_duration_seconds",
        "Inference time per image.",
        list(zip(bounds, accumulate(list(counters.latency_counts)), strict=True)),
        counters.latency_sum_s,
    )


def _collect_gauges(status: Status) -> Iterator[Metric]:
    def create_gauge(name: str, help_text: str, labels: list[str], samples: Samples) -> Metric:
        return _add_samples(
            GaugeMetricFamily(f"edgeexit_{name}", help_text, labels=labels), samples
        )

    for name, field, factor, help_text in _GAUGES:
        if (value := getattr(status, field)) is not None:
            yield create_gauge(name, help_text, [], [((), value * factor)])
    modes = [((status.mode, status.active_mode), 1)]
    yield create_gauge(
        "mode_info", "The configured mode, and the active one.", ["mode", "active"], modes
    )
    regions = status.regions.items()
    states = [((name, state.outcome, state.label or ""), 1) for name, state in regions]
    yield create_gauge(
        "region_state", "Each region's debounced state.", ["region", "outcome", "label"], states
    )
    confidences = [
        ([name], state.confidence) for name, state in regions if state.confidence is not None
    ]
    yield create_gauge(
        "region_confidence_ratio", "The debounced label's confidence.", ["region"], confidences
    )
    errors = [([component], component in status.problems) for component in COMPONENTS]
    yield create_gauge("problem", "Whether a component has an error.", ["part"], errors)


def _add_samples(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        family.add_metric([str(label) for label in labels], value)
    return family
