from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgeexit import EdgeExitError
from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Input, Manifest
from edgeexit.cascade.precision import select_precisions
from edgeexit.cascade.tracing import trace_network, verify_segments
from edgeexit.data.datasets import Examples
from edgeexit.graph.partition import partition_model
from edgeexit.training import Exit, Pass, default_recipe
from tests.models import generate_labelled_images
from tests.training.tiny import untrained

INPUTS = (Input("image", 64, 64, 3),)


class TwoExits(nn.Module):
    """A skip connection jumps the first exit, and one huge channel spoils int8 in the second."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 4, 1)
        self.first.weight.data = torch.eye(3).view(3, 3, 1, 1)
        self.second.weight.data = torch.cat([torch.eye(3), torch.full((1, 3), 3e3)]).view(
            4, 3, 1, 1
        )
        nn.init.zeros_(self.first.bias)
        nn.init.zeros_(self.second.bias)

    def forward(self, image):
        skipped = image.permute(0, 3, 1, 2).float() / 255
        first = self.first(skipped)
        second = self.second(first + skipped)
        return {
            "features_1": first,
            "probabilities_1": (60 * first.mean((2, 3))).softmax(1),
            "features_2": second,
            "probabilities_2": (30 * second.mean((2, 3))[:, :3]).softmax(1),
        }


@pytest.fixture(scope="module")
def bundle():
    segments, graphs = zip(*partition_model(trace_network(TwoExits(), INPUTS)), strict=True)
    manifest = Manifest(labels=("blue", "green", "red"), inputs=INPUTS, segments=segments)
    return Bundle(manifest, tuple(graph.SerializeToString() for graph in graphs))


@pytest.fixture(scope="module")
def examples():
    images, targets = zip(*generate_labelled_images(200), strict=True)
    return Examples(images, np.array(targets))


def list_operators(graph):
    return [node.op_type for node in onnx.load_from_string(graph).graph.node]


def test_partition_model_skip_connection_is_cached(bundle, examples):
    first, second = bundle.manifest.segments
    assert len(second.reads) == 2
    assert set(second.reads) < {tensor.name for tensor in first.writes}
    assert [list_operators(graph).count("Conv") for graph in bundle.graphs] == [1, 1]
    verify_segments(TwoExits(), bundle, examples.images[:20])


def test_verify_segments_mismatch_with_torch_is_refused(bundle, examples):
    changed = TwoExits()
    changed.second.weight.data[0] *= 1.01
    with pytest.raises(EdgeExitError, match="differs from torch at exit 2"):
        verify_segments(changed, bundle, examples.images[:20])


@pytest.mark.parametrize(("force", "expected"), [(False, "fp32"), (True, "int8")])
def test_select_precisions_lossy_segment_stays_fp32_unless_forced(
    bundle, examples, force, expected, log_messages
):
    selected = select_precisions(bundle, examples.images[:40], examples, force, "pi3b+")
    assert selected.manifest.segments[1].precision == expected
    assert ("QuantizeLinear" in list_operators(selected.graphs[1])) == force
    assert f"Keeping {expected}" in log_messages[1]
    assert ("changes too many predictions" in log_messages[1]) != force


def test_partition_model_cnn_1_macs_match_the_paper():
    exits = (Exit("pool1", codewords=64, regions=2), Exit("pool2", codewords=32, regions=2))
    recipe = replace(
        default_recipe("cnn-1"), passes=(Pass(28, 1, exits),), channels=1, familiar_directions=0
    )
    segments = partition_model(trace_network(untrained(recipe, 10), [Input("image", 28, 28, 1)]))
    first = 26 * 26 * 32 * 9 + 13 * 13 * 32 * 64 + 256 * 10
    second = 11 * 11 * 64 * 32 * 9 + 5 * 5 * 64 * 32 + (256 + 128) * 10
    assert [segment.macs for segment, _ in segments] == [first, second]
    assert (first + second) / 1e6 == pytest.approx(2.87, rel=0.02)
