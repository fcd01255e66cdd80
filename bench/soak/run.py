"""The soak's rounds, the leak check after each, and the final audit of the log."""

import json
import os
import random
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from bench.soak.environment import SoakEnvironment
from bench.soak.faults import inject_faults, switch_mode
from bench.soak.resources import ResourceUsage, find_growth, measure_idle_usage
from bench.support.service import connect_viewers
from edgeexit.files import TEMPORARY_PREFIX
from edgeexit.progress import logger
from edgeexit.storage.dataset import ImageStore
from edgeexit.storage.queries import read_events, read_intervals
from edgeexit.storage.snapshots import SNAPSHOT_DIRECTORY_NAME

_RELEASE_TIMEOUT_S = 60


def run_soak(
    directory: Path, frame_count: int, round_count: int, warm_up_count: int, seed: int = 0
) -> dict[str, Any]:
    """Run the soak and return its metrics. The first `warm_up_count` rounds set the baseline."""
    rng, started, usages = random.Random(seed), time.monotonic(), list[ResourceUsage]()
    with ExitStack() as stack:
        environment = SoakEnvironment(directory, stack)
        for round_index in range(round_count):
            with connect_viewers(environment.port, viewer_count=2) as frame_numbers:
                inject_faults(environment, round_index, rng)
                while (
                    environment.scrape_frame_counts()["frames"]
                    < frame_count * (round_index + 1) / round_count
                ):
                    time.sleep(1)
            if not frame_numbers:
                raise click.ClickException("The viewer received no frame.")
            total_frame_count = environment.scrape_frame_counts()["frames"]
            baselines = usages[:warm_up_count] if round_index >= warm_up_count else []
            usages.append(_measure_paused(environment, baselines))
            logger.info(
                f"Round {round_index + 1}, {total_frame_count:,} frames: {usages[-1].get_totals()}"
            )
        audit = _audit_log(environment)
    warm_up, later = usages[:warm_up_count], usages[warm_up_count:]
    return {
        "seed": seed,
        "rounds": round_count,
        "warm_up_rounds": warm_up_count,
        "minutes": round((time.monotonic() - started) / 60, 1),
        "cpu_minutes": round(sum(os.times()[:4]) / 60, 1),
        **audit,
        "max_in_warm_up": _get_max_totals(warm_up),
        "max_after_warm_up": _get_max_totals(later),
        "resident_mb_by_round": [usage.resident_mb for usage in usages],
        "leaks": [leak for usage in later for leak in find_growth(usage, warm_up)],
    }


def find_misses(metrics: dict[str, Any]) -> list[str]:
    """Describe each target that the `metrics` of `run_soak` do not meet."""
    faults = [f"{name} is {count}, not 0" for name, count in metrics["faults"].items() if count]
    return [*metrics["leaks"], *faults]


def _get_max_totals(usages: list[ResourceUsage]) -> dict[str, float]:
    totals = [usage.get_totals() for usage in usages]
    return {name: max(row[name] for row in totals) for name in ResourceUsage._fields}


def _measure_paused(environment: SoakEnvironment, baselines: list[ResourceUsage]) -> ResourceUsage:
    """Measure the service while it is paused and its web server is off.

    A running service has no constant count: it closes the video at the end of each repetition,
    starts commands and webhooks for events, and adds threads to the web server's pool on demand.
    """
    # SQLite keeps a closed reader's descriptor for reuse until the writer disconnects. A read
    # after the disk outage makes that descriptor present in every round.
    environment.wait_until("recovery", lambda status: not status.problems and status.frames)
    environment.send_request("GET", "/api/history")
    switch_mode(environment, "pause")
    environment.edit_config("web.enabled", False)
    environment.wait_until("MQTT connection", lambda _: environment.has_broker_connection())
    usage = measure_idle_usage(environment.process, baselines, _RELEASE_TIMEOUT_S)
    environment.edit_config("web.enabled", True)
    switch_mode(environment, "auto")
    return usage


def _audit_log(environment: SoakEnvironment) -> dict[str, Any]:
    """Stop the service, and compare its log with its counters and with what each receiver got."""

    def get_published_ids() -> set[str]:
        return {json.loads(payload)["id"] for _, payload in list(environment.subscriber.received)}

    switch_mode(environment, "pause")
    scraped = environment.scrape_frame_counts()
    with suppress(click.ClickException):  # Missing events are counted below.
        environment.wait_until(
            "last event", lambda _: get_published_ids() >= environment.command_event_ids
        )
    exit_status = environment.stop()
    events, intervals = (
        list(read_events(environment.state_dir)),
        list(read_intervals(environment.state_dir)),
    )
    logged_ids = {event.id for event in events}
    received_ids = {
        "command": environment.command_event_ids,
        "webhook": {event["id"] for *_, event in environment.webhook.posts},
        "subscriber": get_published_ids(),
    }
    logged_frame_count = sum(interval.frames for interval in intervals)
    classified_count = sum(interval.classified for interval in intervals)
    snapshots = [
        environment.state_dir / SNAPSHOT_DIRECTORY_NAME / event.snapshot
        for event in events
        if event.snapshot
    ]
    return {
        "frames": logged_frame_count,
        "classified": classified_count,
        "gated": logged_frame_count - classified_count,
        "from_live_cameras": environment.live_frame_count,
        "events": len(events),
        "snapshots": len(snapshots),
        "collected_images": sum(ImageStore(environment.state_dir).count_images().values()),
        "faults": {
            "frames_not_logged": scraped["frames"] - logged_frame_count,
            "classified_not_logged": scraped["classified_frames"] - classified_count,
            "events_not_logged": len(set().union(*received_ids.values()) - logged_ids),
            **{
                f"events_missed_by_{name}": len(logged_ids - ids)
                for name, ids in received_ids.items()
            },
            "events_never_ended": sum(event.seconds is None for event in events),
            "snapshots_gone": sum(not path.exists() for path in snapshots),
            "unfinished_files": len(list(environment.directory.rglob(f"{TEMPORARY_PREFIX}*"))),
            "tracebacks": environment.traceback_count,
            "exit_status": exit_status,
        },
    }
