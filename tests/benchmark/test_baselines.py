import numpy as np
import onnx
from onnx import parser

import edgeexit
from edgeexit.benchmark.baselines import create_no_exits_baseline
from edgeexit.benchmark.onnx_joining import join_segments
from edgeexit.bundle.archive import Bundle, read_bundle
from edgeexit.bundle.manifest import Input, Manifest, Segment, Tensor
from edgeexit.embedded import FASHION_SAMPLE, locate_bundle
from edgeexit.engines.onnxruntime import OnnxRuntimeEngine
from edgeexit.engines.tflite import prune_tflite
from edgeexit.runtime.executor import SegmentExecutor

TYPES = {"small": "uint8[1,2,2,3]", "large": "uint8[1,4,4,3]", "map": "float[1,4,4,3]"}


def create_segment(number, reads, writes, body):
    """Every segment has local tensors named `x` and `k`, and outputs its probabilities as `p`."""
    writes = [*writes, f"p{number}"]
    inputs, outputs = (
        ", ".join(f"{TYPES.get(name, 'float[1,3]')} {name}" for name in names)
        for names in (reads, writes)
    )
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        segment ({inputs}) => ({outputs}) <float k = {{{number / 100}}}> {{ {body} }}""")
    tensors = tuple(Tensor(name, (1, 4, 4, 3) if name == "map" else (1, 3)) for name in writes)
    return Segment(reads=reads, writes=tensors, probabilities=f"p{number}"), model


def create_two_pass_bundle(last_reads, last_body):
    """Return a small pass with one exit, then a large one with two."""
    pool = "ReduceMean <axes = [1, 2], keepdims = 0>"
    segments, models = zip(
        create_segment(
            1, ("small",), ["h1"], f"x = Cast <to = 1> (small) h1 = {pool} (x) p1 = Tanh (h1)"
        ),
        create_segment(
            2,
            ("large", "h1"),
            ["map", "h2"],
            f"x = Cast <to = 1> (large) map = Mul (x, k) y = {pool} (x) h2 = Max (y, h1) "
            "p2 = Sigmoid (h2)",
        ),
        create_segment(3, last_reads, [], f"x = {pool} (map) {last_body}"),
        strict=True,
    )
    inputs = (Input("small", 2, 2, 3), Input("large", 4, 4, 3))
    manifest = Manifest(labels=("a", "b", "c"), inputs=inputs, segments=segments)
    return Bundle(manifest, tuple(model.SerializeToString() for model in models))


def describe_joined_graph(bundle):
    """Return the joined graph's inputs and operations, and whether its baseline is scored."""
    joined, input_names = join_segments(bundle)
    model = onnx.load_from_string(joined)
    onnx.checker.check_model(model)
    assert input_names == [value.name for value in model.graph.input]
    is_scored = create_no_exits_baseline(bundle, "onnxruntime", 1).is_scored
    return input_names, [node.op_type for node in model.graph.node], is_scored


def assert_same_probabilities(bundle, image):
    cache = SegmentExecutor(bundle).acquire_cache()
    cache.run_all_segments(image)
    engine = OnnxRuntimeEngine(join_segments(bundle)[0], 1)
    [joined] = engine.compute_outputs(
        {n: cache.tensors[n] for n, _, _ in engine.describe_inputs()}
    ).values()
    np.testing.assert_allclose(joined[0], cache.probabilities[-1], atol=1e-5)


IMAGE = np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8)


def test_join_segments_removes_earlier_passes_and_heads():
    bundle = create_two_pass_bundle(("map",), "y = Mul (x, k) p3 = Softmax (y)")
    assert describe_joined_graph(bundle) == (
        ["large"],
        ["Cast", "Mul", "ReduceMean", "Mul", "Softmax"],
        True,
    )
    assert_same_probabilities(bundle, IMAGE)


def test_join_segments_last_exit_reads_earlier_head_takes_it_as_input_and_is_unscored():
    bundle = create_two_pass_bundle(("map", "h2"), "y = Add (x, h2) p3 = Softmax (y)")
    operations = ["Cast", "Mul", "ReduceMean", "Add", "Softmax"]
    assert describe_joined_graph(bundle) == (["large", "h2"], operations, False)
    assert_same_probabilities(bundle, IMAGE)


def test_join_segments_subgraph_keeps_its_outer_inputs():
    branch = "b () => (float[1,3] y) { y = Mul (x, k) }"
    bundle = create_two_pass_bundle(
        ("map",),
        f"c = Cast <to = 9> (k) z = If (c) <then_branch = {branch}, else_branch = {branch}> "
        "p3 = Softmax (z)",
    )
    assert_same_probabilities(bundle, IMAGE)


def test_join_segments_quantised_model_keeps_its_probabilities():
    bundle = read_bundle(locate_bundle("fashion"))
    inputs, operations, is_scored = describe_joined_graph(bundle)
    assert (inputs, operations.count("Softmax"), is_scored) == (["picture_1"], 1, True)
    with np.load(FASHION_SAMPLE) as sample:
        assert_same_probabilities(bundle, sample["pictures"][17])


def test_no_exits_baseline_on_litert_matches_last_exit_without_early_heads():
    bundle, model = read_bundle(locate_bundle("fashion")), edgeexit.load("fashion")
    baseline = create_no_exits_baseline(bundle, "litert", 1)
    with np.load(FASHION_SAMPLE) as sample:
        images = sample["pictures"][:100]
    expected = [model.labels.index(model.predict(image, "full").top[0][0]) for image in images]
    assert (baseline.is_scored, list(map(baseline.classify, images))) == (True, expected)
    _, input_names = prune_tflite(bundle.lowered_graphs[1], {"features_2"})
    assert input_names == ["features_1"] != list(bundle.manifest.segments[1].reads)
