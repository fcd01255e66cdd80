"""The tables of segments and modes that several commands print."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from edgeexit.cli.output import print_line, print_table
from edgeexit.progress import logger

if TYPE_CHECKING:
    from edgeexit.benchmark.report import BenchmarkReport
    from edgeexit.benchmark.results import BenchmarkResult
    from edgeexit.bundle.archive import Bundle
    from edgeexit.bundle.manifest import Manifest

_BUSY_PERCENT = 20
CORRECT_NOTE = "'correct' is the fraction predicted correctly; 'unknown' counts as an error."
EXITS_NOTE = "'exits' is the percentage of images that stop at each exit."


def print_segments(manifest: Manifest, engine_names: Sequence[str]) -> None:
    sizes = {spec.name: str(spec) for spec in manifest.inputs}
    print_table(
        ["exit", "reads", "precision", "engine", "M MACs", "ms"],
        [
            [
                str(number),
                ", ".join(sizes.get(name, name) for name in segment.reads),
                segment.precision,
                engine_names[number - 1],
                f"{segment.macs / 1e6:.2f}",
                f"{segment.ms:.3g}",
            ]
            for number, segment in enumerate(manifest.segments, 1)
        ],
        text_column_count=4,
    )


def print_calibrated_modes(bundle: Bundle) -> None:
    """Print each mode's metrics on the validation images."""
    from edgeexit.runtime.planner import audit_stored_modes

    assert bundle.trace is not None
    manifest, labels = bundle.manifest, bundle.manifest.labels
    modes, outdated_names = audit_stored_modes(manifest, bundle.trace)
    baseline_ms = _sum_last_stage_ms(manifest)
    columns = ("correct", "weakest recall", "unknown", "ms", "speed-up", "exits")
    print_table(
        ["mode", manifest.measure, *columns],
        [
            [
                name,
                f"{mode.expected.accuracy:.1%}",
                f"{mode.expected.correct_fraction:.1%}",
                f"{labels[mode.expected.weakest_class]} {mode.expected.weakest_recall:.1%}",
                f"{mode.expected.unknown_fraction:.1%}",
                f"{mode.expected.ms:.3g}",
                f"{baseline_ms / mode.expected.ms:.1f}x",
                _format_fractions(mode.expected.exit_fractions),
            ]
            for name, mode in modes.items()
        ],
    )
    timing_note = (
        f"Times are estimates for one core of a {manifest.target}, on the default engine."
        if manifest.target
        else "Times are for one thread of the machine that calibrated the model."
    )
    logger.info(
        f"On {len(bundle.trace)} validation images. {timing_note} "
        f"The stop rule is '{manifest.stop_rule}'.\n"
        f"{CORRECT_NOTE}\n{EXITS_NOTE}\n"
        f"Speed-ups are over the last stage alone ({baseline_ms:.3g} ms), without early exits."
    )
    balanced = manifest.modes.get("balanced")
    if balanced and not balanced.caution and balanced.expected.ms >= baseline_ms:
        logger.info(
            "On these images 'balanced' is no faster than that stage. Try 'eco' or --max-loss."
        )
    for name, mode in manifest.modes.items():
        if mode.caution:
            logger.info(f"'{name}' uses conservative thresholds. {mode.caution}")
    if outdated_names:
        logger.info(
            f"The stored thresholds of {', '.join(outdated_names)} may reject images that 'full' "
            "classifies, beyond the accuracy loss of the mode. Run 'edgeexit calibrate'."
        )


def _sum_last_stage_ms(manifest: Manifest) -> float:
    """Return the latency of the last stage, which is the baseline for speed-ups.

    The mode `full` also runs the earlier stages, so speed-ups over it would be overstated.
    """
    image_inputs = {spec.name for spec in manifest.inputs if spec.kind == "picture"}
    stage_starts = [
        index for index, segment in enumerate(manifest.segments) if image_inputs & {*segment.reads}
    ]
    return sum(segment.ms for segment in manifest.segments[max(stage_starts, default=0) :])


def print_benchmark_report(report: BenchmarkReport) -> None:
    """Print a benchmark as Markdown."""
    conditions, first_row = report.conditions, report.modes[0]
    temperature = (
        f"{conditions.start_celsius or 0:.0f} C at the start, "
        f"{conditions.peak_celsius or 0:.0f} C at most"
    )
    flag_text = {True: "YES", False: "no", None: "not reported"}
    fields = {
        "Machine": report.machine,
        "Software": report.software,
        "Model": f"{report.model}, in a process of {first_row.peak_memory_mb:.0f} MB",
        "Engine": report.engine,
        "Images": f"{first_row.image_count} from {report.data}"
        if report.data
        else f"none; {first_row.image_count} synthetic 640x480 frames per row",
        "Temperature": flag_text[None] if conditions.peak_celsius is None else temperature,
        "Throttled": flag_text[conditions.throttled],
        "Soft temperature limit (1.2 GHz on a 3B+)": flag_text[conditions.soft_temperature_limit],
        "Under-voltage": flag_text[conditions.under_voltage],
        "Other programs": f"{conditions.other_cpu_percent or 0:.0f}% of the CPU",
    }
    for title, value in (*fields.items(), *(("Problem", text) for text in conditions.errors)):
        print_line(f"- {title}: {value}")
    click.echo()
    score_columns = ["accuracy", "correct", "unknown", "efficiency"]
    if not report.data:
        score_columns = [f"stored {report.measure}", "stored correct"]
    print_metrics(
        report,
        [
            "threads",
            "FPS",
            "p50 ms",
            "p99 ms",
            "speed-up",
            "J/frame",
            *score_columns,
            "M MACs",
            "exits",
        ],
        markdown=True,
    )
    click.echo()
    for note in _generate_notes(report):
        for line in textwrap.wrap(note, 100, initial_indent="- ", subsequent_indent="  "):
            print_line(line)


def print_metrics(report: BenchmarkReport, columns: Sequence[str], markdown: bool = False) -> None:
    rows = sorted(report.modes + report.baselines, key=lambda row: row.threads)
    print_table(
        ["mode", *columns],
        [[row.mode, *map(_format_cells(row).__getitem__, columns)] for row in rows],
        markdown=markdown,
    )


def _format_cells(row: BenchmarkResult) -> dict[str, str]:
    def format_optional(value: float | None, template: str) -> str:
        return "-" if value is None else template.format(value)

    return {
        "threads": str(row.threads),
        "FPS": f"{row.fps:,.{1 if row.fps < 100 else 0}f}",
        "p50 ms": f"{row.p50_ms:.{3 if row.p50_ms < 999 else 5}g}",
        "p99 ms": f"{row.p99_ms:.{3 if row.p99_ms < 999 else 5}g}",
        "speed-up": f"{row.speed_up:.2f}x",
        "J/frame": f"{'' if row.energy_source == 'sensor' else 'est. '}{row.joules_per_frame:.3g}",
        "accuracy": format_optional(row.accuracy, "{:.1%}"),
        "correct": format_optional(row.correct_fraction, "{:.1%}"),
        "stored correct": format_optional(row.expected_correct_fraction, "({:.1%})"),
        "unknown": format_optional(row.unknown_fraction, "{:.1%}"),
        "efficiency": format_optional(row.efficiency, "{:.2f}"),
        "stored accuracy": format_optional(row.expected_accuracy, "({:.1%})"),
        "stored agreement": format_optional(row.expected_agreement, "({:.1%})"),
        "M MACs": format_optional(row.macs and row.macs / 1e6, "{:.1f}"),
        "exits": _format_fractions(row.exit_fractions) if row.exit_fractions else "-",
    }


def _generate_notes(report: BenchmarkReport) -> Iterator[str]:
    no_exits, *others = report.baselines
    if (report.conditions.other_cpu_percent or 0) > _BUSY_PERCENT:
        yield "Other programs were busy, which distorts the timings. Stop them, and run this again."
    if not report.data:
        reference = " with the whole network" if report.measure == "agreement" else ""
        yield (
            f"The {report.measure}{reference} was NOT measured here. It and the exit distribution "
            "are stored in the model, from its validation images. Pass --data to measure them."
        )
    yield CORRECT_NOTE
    yield (
        f"Speed-ups are over '{no_exits.mode}': the last stage alone, with no early head and "
        "no unknown check."
        + (" It needs earlier exits to predict, so it is only timed." * (no_exits.score is None))
        + (" Efficiency is speed-up times accuracy." * bool(report.data))
    )
    for name in {row.mode for row in others} - {no_exits.mode}:
        yield f"'{name}' is only timed, as its preprocessing is not known: a resize and a run."
    sources = {row.energy_source for row in report.modes + report.baselines}
    if "sensor" in sources:
        yield "Joules are the whole board's at full speed, from its power sensor."
    if sources != {"sensor"}:
        basis = (
            "your meter readings" if "calibrated" in sources else f"a {report.power_board}'s watts"
        )
        yield (
            f"'est.' marks an estimate for the whole board at full speed, from {basis} and the CPU "
            "time."
            + " This is another machine, so it serves only to compare the rows."
            * (not report.power_board_is_here)
        )


def _format_fractions(fractions: Iterable[float]) -> str:
    return " ".join(f"{fraction:4.0%}" for fraction in fractions)
