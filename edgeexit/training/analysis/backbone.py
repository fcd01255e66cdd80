"""The backbone report: how well each layer separates the classes, and where exits save time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgeexit.benchmark.machine import describe_machine
from edgeexit.cascade.networks.classifier import Size
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.selection import describe_cascade, estimate_mean_ms, select_exits
from edgeexit.cascade.split import FOLD_COUNT
from edgeexit.config.modes import GOALS, Goal
from edgeexit.names import to_printable
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import solve_goal
from edgeexit.policy.thresholds import Mode
from edgeexit.policy.trace import Floats
from edgeexit.progress import logger, track_progress
from edgeexit.training.analysis import metrics
from edgeexit.training.analysis.layers import Layer, load_backbone, record_layers
from edgeexit.training.analysis.render import Marker, render_chart, render_template
from edgeexit.training.analysis.sample import (
    DEFAULT_IMAGE_COUNT,
    ProbeSample,
    sample_images,
)
from edgeexit.training.backbones import CNN_FILTERS, RESNET_BLOCKS, TIMM_NAMES
from edgeexit.training.recipe import default_recipe


@dataclass(frozen=True)
class _ExitPlacement:
    layer_indices: list[int]
    """The layers at which an exit saves time, then the last layer."""
    modes: dict[str, Mode]
    """`balanced` and `eco`, solved for those exits."""
    single_exit_ms: list[float]
    """For each layer, the mean time per image if it had the only early exit."""


@dataclass(frozen=True)
class _LayerRow:
    name: str
    stage_title: str
    input_width: int
    is_smaller_stage: bool
    """Whether this is the output of the whole network at a smaller input size."""
    shape: tuple[int, ...]
    ms: float
    accuracy: float
    separation: float
    speedup: float
    """With the only early exit at this layer."""
    is_selected: bool


def create_backbone_report(
    source: str | Path,
    data_directory: Path,
    max_images: int | None,
    size: Size | None,
    preprocessing: Preprocessing,
) -> str:
    """Return the HTML report of a named backbone or a model file on `data_directory`."""
    sample = sample_images(data_directory, max_images or DEFAULT_IMAGE_COUNT)
    logger.info("Preparing the network.")
    backbone = load_backbone(source, size, preprocessing)
    layers = record_layers(backbone, sample.create_examples(2 * max(backbone.classifier.size)))
    return render_backbone_report(source, data_directory, sample, layers)


def render_backbone_report(
    source: str | Path, data_directory: Path, sample: ProbeSample, layers: Sequence[Layer]
) -> str:
    """Fit a probe to each of `layers`, which were recorded on `sample`, and return the HTML."""
    targets = sample.targets
    probabilities = [
        metrics.cross_validate_probe(layer.features, targets, sample.folds)
        for layer in track_progress(layers, "Fitting probes", len(layers))
    ]
    placement = _select_exit_layers(layers, probabilities, targets)
    rows = [
        _LayerRow(
            name=layer.name,
            stage_title=layer.stage.title,
            input_width=layer.stage.input.width,
            is_smaller_stage=layer.stage is not layers[-1].stage,
            shape=layer.activations.branch_point.shape[1:],
            ms=layer.activations.ms,
            accuracy=float((probabilities[index].argmax(axis=1) == targets).mean()),
            separation=metrics.compute_class_separation(layer.features, targets),
            speedup=placement.single_exit_ms[-1] / placement.single_exit_ms[index],
            is_selected=index in placement.layer_indices,
        )
        for index, layer in enumerate(layers)
    ]
    curve = np.array([(row.ms, row.accuracy) for row in rows if not row.is_smaller_stage])
    markers = [_create_marker(row) for row in sorted(rows, key=lambda row: not row.is_selected)]
    passes = default_recipe(source).passes if source in TIMM_NAMES else ()
    return render_template(
        "backbone.html",
        name=to_printable(Path(source).name),
        directory_name=to_printable(data_directory.resolve().name),
        machine=describe_machine(),
        is_untrained=source in CNN_FILTERS or source in RESNET_BLOCKS,
        epochs=[training_pass.epochs for training_pass in passes],
        image_count=len(targets),
        class_count=targets.max() + 1,
        total_class_count=sample.total_class_count,
        majority_fraction=np.bincount(targets).max() / len(targets),
        fold_count=FOLD_COUNT,
        rows=rows,
        full_ms=placement.single_exit_ms[-1],
        modes=placement.modes,
        cka=metrics.compute_linear_cka([layer.features for layer in layers]),
        chart=render_chart(curve, markers, "Cumulative time, ms", "Probe accuracy"),
    )


def _create_marker(row: _LayerRow) -> Marker:
    if row.is_selected:
        return Marker(row.ms, row.accuracy, row.name, "primary")
    return Marker(row.ms, row.accuracy, row.name, "hollow" if row.is_smaller_stage else "minor")


def _select_exit_layers(
    layers: Sequence[Layer], probabilities: Sequence[Floats], targets: NDArray[np.int32]
) -> _ExitPlacement:
    """Select exits as `export` does, treating the probes' held-out `probabilities` as exits'."""
    candidates = [
        layer.activations.to_candidate(values)
        for layer, values in zip(layers, probabilities, strict=True)
    ]
    layer_indices, last = select_exits(candidates, targets), candidates[-1]
    cascade = [candidates[index] for index in layer_indices]
    replay = Replay(*describe_cascade(cascade, targets), "top")
    modes = {
        name: solve_goal(replay, Goal(max_loss=GOALS[name].max_loss, unknown_percent=0))
        for name in ("balanced", "eco")
    }
    single_exit_cascades = [*([candidate, last] for candidate in candidates[:-1]), [last]]
    single_exit_ms = [estimate_mean_ms(exits, targets) for exits in single_exit_cascades]
    return _ExitPlacement(layer_indices, modes, single_exit_ms)
