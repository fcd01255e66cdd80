"""Running a stage once over the images, to record each branch point's values and time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Input, Manifest
from edgeexit.cascade.branches import BranchPoint, add_summary_nodes
from edgeexit.cascade.build import partition_bundle
from edgeexit.cascade.costs import estimate_segment_times
from edgeexit.cascade.selection import Candidate
from edgeexit.data.datasets import ImageSequence
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import add_node, copy_model, set_outputs
from edgeexit.policy.trace import Floats
from edgeexit.progress import track_progress
from edgeexit.runtime.executor import SegmentExecutor

_MAX_FLOAT16 = 65_000
_HEAD_MS = 0.4
"""For an exit head and the exit rule, on a Pi 3B+."""


@dataclass(frozen=True)
class Activations:
    branch_point: BranchPoint
    ms: float
    """From the image to the branch point and through its classifier, in fp32 on a Pi 3B+."""
    summaries: Tensor
    """(images, channels, rows, columns), as float16."""
    logits: Tensor | None

    @property
    def width(self) -> int:
        """The number of channels that precede those of the branch point's context."""
        return self.summaries.shape[1] - sum(point.shape[1] for point in self.branch_point.context)

    def get_predicted_classes(self) -> NDArray[np.intp]:
        assert self.logits is not None
        return self.logits.argmax(1).numpy()

    def select_images(self, indices: NDArray[np.intp]) -> "Activations":
        logits = None if self.logits is None else self.logits[indices]
        return Activations(self.branch_point, self.ms, self.summaries[indices], logits)

    def to_candidate(self, probabilities: Floats) -> Candidate:
        """Describe an exit here that gives `probabilities` on the validation images."""
        stage = self.branch_point.stage
        return Candidate(stage.input.name, self.ms, probabilities, _HEAD_MS, stage.model.ByteSize())


def create_probe_bundle(
    model: onnx.ModelProto, model_input: Input, tensors: Sequence[str]
) -> Bundle:
    """Return a bundle with a segment that ends in each of `tensors`. Modifies `model`."""
    outputs = [
        add_node(model.graph, "Identity", [tensor], f"probabilities_{number}")
        for number, tensor in enumerate(tensors, 1)
    ]
    set_outputs(model.graph, outputs)
    return partition_bundle(model, Manifest(labels=(), inputs=(model_input,), segments=()))


def record_activations(
    branch_points: Sequence[BranchPoint], images: ImageSequence, indices: NDArray[np.intp]
) -> list[Activations]:
    """Run the `images` at `indices` through one stage's `branch_points`, sorted by depth."""
    stage = branch_points[0].stage
    model = copy_model(stage.model)
    tensors: list[str] = []
    for index, point in enumerate(branch_points):
        summary = add_summary_nodes(model.graph, point, f"summary {index}")
        tensors += filter(None, (summary, point.logits))
    bundle = create_probe_bundle(model, stage.input, tensors)

    cache = SegmentExecutor(bundle).acquire_cache()
    outputs = [cache.tensors[segment.probabilities] for segment in bundle.manifest.segments]
    tables = [
        np.empty((len(indices), *output.shape[1:]), np.float16)
        if output.ndim == 4
        else np.empty((len(indices), output.size), np.float32)
        for output in outputs
    ]
    for row, index in enumerate(track_progress(indices, f"Running at {stage.title}", len(indices))):
        image = images[index]
        for segment_index, (output, table) in enumerate(zip(outputs, tables, strict=True)):
            cache.run_segment(segment_index, image)
            table[row] = output[0].clip(-_MAX_FLOAT16, _MAX_FLOAT16)
    if any(np.isnan(table).any() for table in tables):
        raise EdgeExitError("The network gives NaN values. Check --preprocess.")

    times = accumulate(estimate_segment_times(bundle))
    results = iter(zip(map(torch.from_numpy, tables), times, strict=True))
    activations = []
    for point in branch_points:
        summaries, ms = next(results)
        logits, ms = next(results) if point.logits else (None, ms)
        activations.append(Activations(point, ms, summaries, logits))
    return activations
