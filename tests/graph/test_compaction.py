import numpy as np
import onnxruntime

from edgeexit.bundle.archive import Bundle
from edgeexit.graph.compaction import compact_bundle
from tests.export.adopt.networks import Builder


def test_compact_bundle_quarters_the_size_and_keeps_small_channels():
    rng, op = np.random.default_rng(0), Builder()
    spreads = np.geomspace(1e-3, 1e3, 128)
    x = op("Conv", "input", rng.normal(size=(128, 16, 3, 3)) * spreads[:, None, None, None])
    x = op("Div", op("Flatten", x), spreads)
    x = op("Div", op("Gemm", x, rng.normal(size=(128, 128)) * spreads[:, None], transB=1), spreads)
    x = op("Div", op("MatMul", x, rng.normal(size=(128, 128)) * spreads), spreads)
    graph = op.model([1, 16, 3, 3], [x]).SerializeToString()
    [small] = compact_bundle(Bundle(None, (graph,))).graphs
    feed = {"input": rng.normal(size=(1, 16, 3, 3)).astype("f4")}
    expected, actual = (onnxruntime.InferenceSession(g).run(None, feed)[0] for g in (graph, small))
    assert len(small) < 0.27 * len(graph)
    assert np.abs(actual - expected).max() < 0.05 * expected.std()
