"""Factories of log records."""

from edgeexit.storage.records import Event, Interval


def create_event(time, label="robin"):
    return Event(id=str(time), time=time, region="frame", outcome="classified", label=label)


def create_interval(time, **overrides):
    defaults = {
        "seconds": 10,
        "mode": "eco",
        "level": overrides.get("mode", "eco"),
        "frames": 20,
        "classified": 4,
        "inference_ms": 40,
        "slowest_ms": 25,
        "exits": [3, 1],
        "cpu_percent": 5,
        "other_cpu_percent": None,
        "temperature_c": 50,
        "battery_percent": None,
        "joules": 30,
        "energy_source": "estimate",
    }
    return Interval(time=time, **defaults | overrides)
