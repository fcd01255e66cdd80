"""The model report: the cost and accuracy of each mode, and the errors of each exit."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgeexit.benchmark.machine import describe_machine
from edgeexit.bundle.archive import read_bundle
from edgeexit.bundle.manifest import Manifest
from edgeexit.data.datasets import read_labelled_images, sample_balanced_files, scan_held_out_split
from edgeexit.data.images import ImageArray, read_image
from edgeexit.errors import EdgeExitError
from edgeexit.names import to_printable
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.ood import create_full_thresholds
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import sweep_thresholds
from edgeexit.policy.thresholds import Mode, Thresholds
from edgeexit.policy.trace import Trace, get_trace_capacity
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.training.analysis import metrics
from edgeexit.training.analysis.render import (
    THUMBNAIL_SIZE,
    Marker,
    encode_heatmap,
    encode_thumbnail,
    render_chart,
    render_template,
)

_MAX_BATCH_SIZE = 500
_MAX_LISTED_ERRORS = 12
_MAX_LISTED_CONFUSIONS = 10


@dataclass(frozen=True)
class ModeResult:
    """Accuracies and fractions are in [0, 1]."""

    name: str
    mode: Mode
    accuracy: float
    accuracy_change: float
    """Relative to the last exit on the same images."""
    margin: float
    """Half the 95% interval of `accuracy_change`."""
    ms: float
    unknown_fraction: float
    exit_fractions: list[float]


@dataclass(frozen=True)
class ModelEvaluation:
    manifest: Manifest
    ms_at_exit: NDArray[Any]
    targets: NDArray[Any]
    predicted_classes: NDArray[Any]
    """(exits, images): each exit's top class."""
    confidences: NDArray[Any]
    """(exits, images): the probability of that class."""
    curve: NDArray[Any]
    """Rows of mean ms and accuracy, from the strictest thresholds to the loosest."""
    modes: list[ModeResult]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return np.asarray(self.predicted_classes == self.targets)

    def rank_errors(self, exit_index: int) -> NDArray[np.intp]:
        """Return the indices of the images that an exit misclassifies, most confident first."""
        indices = np.flatnonzero(~self.is_correct[exit_index])
        return indices[np.argsort(-self.confidences[exit_index, indices], kind="stable")]


@dataclass(frozen=True)
class _MisclassifiedImage:
    image_index: int
    path: str
    thumbnail_url: str


@dataclass(frozen=True)
class _MatrixDisplay:
    submatrix: metrics.Submatrix
    heatmap_url: str | None
    """A heatmap of all classes, if there are more than the submatrix can show."""


@dataclass(frozen=True)
class _ExitSection:
    confusion: _MatrixDisplay
    difference: _MatrixDisplay
    """This exit's confusion matrix minus the last exit's."""
    top_confusions: list[tuple[int, int, int, int]]
    """The true class, the predicted class, and the counts at this exit and at the last."""
    errors: list[_MisclassifiedImage]


def create_model_report(path: Path, data_directory: Path | None, max_images: int | None) -> str:
    """Return the HTML report of a bundle on `data_directory`, or else on its validation trace."""
    bundle = read_bundle(path)
    manifest, validation, executor = bundle.manifest, bundle.trace, SegmentExecutor(bundle)
    assert validation is not None  # Every bundle file has a trace.
    readable_paths: list[Path] = []

    def read_examples(directory: Path) -> Iterator[tuple[ImageArray, int]]:
        files = scan_held_out_split(directory, ("test", "val")).list_with_targets(manifest.labels)
        files = sample_balanced_files(files, max_images or len(files))
        indexed_files = [(file, index) for index, (file, _) in enumerate(files)]
        for image, index in read_labelled_images(indexed_files, manifest.min_decode_side):
            file, target = files[index]
            readable_paths.append(file)
            yield image, target

    traces: Iterable[Trace] = [validation]
    if data_directory:
        traces = record_traces(executor, read_examples(data_directory))
    evaluation = evaluate_model(manifest, validation, traces, executor.time_segments())
    return render_model_report(to_printable(path.name), evaluation, data_directory, readable_paths)


def record_traces(
    executor: SegmentExecutor,
    examples: Iterable[tuple[ImageArray, int]],
    max_batch_size: int = _MAX_BATCH_SIZE,
) -> Iterator[Trace]:
    """Yield a trace for each batch of `examples`, of bounded size for any number of classes."""
    capacity = get_trace_capacity(len(executor.manifest.segments), len(executor.manifest.labels))
    batch_size, remaining = min(max_batch_size, capacity), iter(examples)
    for first in remaining:
        yield executor.record_trace(chain([first], islice(remaining, batch_size - 1)))


def evaluate_model(
    manifest: Manifest, validation: Trace, traces: Iterable[Trace], segment_ms: Sequence[float]
) -> ModelEvaluation:
    """Evaluate on `traces` each exit, each mode, and the thresholds swept on `validation`."""
    candidates = _sweep_candidates(manifest, validation)
    batches, curve_sums = [], []
    mode_outcomes: dict[str, list[NDArray[Any]]] = {name: [] for name in manifest.modes}
    for trace in traces:
        batches.append((trace.targets, trace.probabilities.argmax(-1), trace.probabilities.max(-1)))
        replay = Replay(trace, segment_ms, manifest.stop_rule)
        outcomes = replay.compute_outcomes(candidates)
        total_ms = replay.ms_at_exit[outcomes.exit_index].sum(-1)
        curve_sums.append(np.column_stack([total_ms, outcomes.is_correct.sum(-1)]))
        for name, mode in manifest.modes.items():
            label_map = LabelMap(manifest.labels, manifest.groups, mode.goal)
            replay = Replay(trace, segment_ms, mode.thresholds.stop_rule, label_map)
            outcomes = replay.compute_outcomes(mode.thresholds)
            mode_outcomes[name].append(
                np.stack([outcomes.exit_index, outcomes.is_correct, outcomes.is_unknown])
            )
    if not batches:
        raise EdgeExitError("None of the images could be read. Check the directory.")
    targets, classes, confidences = (np.hstack(parts) for parts in zip(*batches, strict=True))
    curve, ms_at_exit = np.sum(curve_sums, axis=0) / len(targets), np.cumsum(segment_ms)
    evaluation = ModelEvaluation(manifest, ms_at_exit, targets, classes, confidences, curve, [])
    modes = [
        _summarize_mode(evaluation, name, *np.hstack(parts))
        for name, parts in mode_outcomes.items()
    ]
    return replace(evaluation, modes=modes)


def render_model_report(
    name: str, evaluation: ModelEvaluation, data_directory: Path | None, image_paths: Sequence[Path]
) -> str:
    """Return the HTML of `evaluation`, whose images are `image_paths` under `data_directory`."""
    labels, exit_accuracies = evaluation.manifest.labels, evaluation.is_correct.mean(axis=1)
    markers = [Marker(mode.ms, mode.accuracy, mode.name, "primary") for mode in evaluation.modes]
    # The last exit needs no marker: it is the mode `full`.
    markers += [
        Marker(ms, exit_accuracies[index], f"exit {index + 1}", "hollow")
        for index, ms in enumerate(evaluation.ms_at_exit[:-1])
    ]
    return render_template(
        "model.html",
        name=name,
        directory_name=data_directory and to_printable(data_directory.resolve().name),
        machine=describe_machine(),
        evaluation=evaluation,
        labels=labels,
        present_class_count=len(np.unique(evaluation.targets)),
        classes_per_bin=metrics.count_classes_per_bin(len(labels)),
        chart=render_chart(evaluation.curve, markers, "Mean time per image, ms", "Accuracy"),
        sections=[
            _build_exit_section(evaluation, exit_index, data_directory, image_paths)
            for exit_index in range(len(exit_accuracies))
        ],
    )


def _sweep_candidates(manifest: Manifest, validation: Trace) -> Thresholds:
    # With the bundle's stored timings, these are the thresholds that its modes were chosen from.
    segment_ms = [segment.ms for segment in manifest.segments]
    replay = Replay(validation, segment_ms, manifest.stop_rule)
    thresholds = create_full_thresholds(replay, 0)
    return sweep_thresholds(replay, thresholds) if replay.last_exit_index else thresholds


def _summarize_mode(
    evaluation: ModelEvaluation,
    name: str,
    exit_indices: NDArray[Any],
    is_correct: NDArray[Any],
    is_unknown: NDArray[Any],
) -> ModeResult:
    is_last_exit_correct = evaluation.is_correct[-1]
    exit_counts = np.bincount(exit_indices, minlength=len(evaluation.ms_at_exit))
    return ModeResult(
        name=name,
        mode=evaluation.manifest.modes[name],
        accuracy=float(is_correct.mean()),
        accuracy_change=float(is_correct.mean() - is_last_exit_correct.mean()),
        margin=metrics.compute_paired_margin(is_correct, is_last_exit_correct),
        ms=float(evaluation.ms_at_exit[exit_indices].mean()),
        unknown_fraction=float(is_unknown.mean()),
        exit_fractions=(exit_counts / len(exit_indices)).tolist(),
    )


def _build_exit_section(
    evaluation: ModelEvaluation,
    exit_index: int,
    data_directory: Path | None,
    image_paths: Sequence[Path],
) -> _ExitSection:
    matrix, last_matrix = (
        metrics.count_confusion(evaluation.targets, evaluation.predicted_classes[index])
        for index in (exit_index, -1)
    )
    top_cells = metrics.rank_confusions(matrix)[:_MAX_LISTED_CONFUSIONS]
    errors = [
        _MisclassifiedImage(
            int(index),
            to_printable(image_paths[index].relative_to(data_directory).as_posix()),
            encode_thumbnail(read_image(image_paths[index], THUMBNAIL_SIZE)),
        )
        for index in evaluation.rank_errors(exit_index)[:_MAX_LISTED_ERRORS]
        if data_directory
    ]
    class_count = len(evaluation.manifest.labels)
    return _ExitSection(
        _build_matrix_display(matrix, class_count),
        _build_matrix_display(metrics.subtract_confusion(matrix, last_matrix), class_count),
        [(*cell, matrix[cell], last_matrix[cell]) for cell in top_cells],
        errors,
    )


def _build_matrix_display(matrix: metrics.ConfusionMatrix, class_count: int) -> _MatrixDisplay:
    heatmap_url = None
    if class_count > metrics.MAX_SUBMATRIX_CLASSES:
        heatmap_url = encode_heatmap(metrics.compute_binned_errors(matrix, class_count))
    return _MatrixDisplay(metrics.extract_submatrix(matrix), heatmap_url)
