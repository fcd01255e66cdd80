from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace
from PIL import Image

import edgeexit
from edgeexit import EdgeExitError, Goal
from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.runtime import executor
from edgeexit.runtime.calibration import calibrate_bundle
from edgeexit.runtime.executor import SegmentExecutor
from tests.models import (
    TIMINGS,
    create_colour_image,
    create_ood_image,
    generate_labelled_images,
    get_colour_bundle,
    write_colour_model,
)


@pytest.fixture
def operations(monkeypatch):
    """Records the size of every resize, and the graph of every run, of models loaded after it."""
    recorded = []
    run, resize_into = onnxruntime.InferenceSession.run_with_iobinding, executor.resize_into

    def record_run(session, binding):
        recorded.append(session.get_modelmeta().graph_name)
        run(session, binding)

    def record_resize(image, target):
        recorded.append(len(target))
        resize_into(image, target)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", record_run)
    monkeypatch.setattr(executor, "resize_into", record_resize)
    return recorded


def test_predict_runs_each_step_once_and_none_after_the_exit(operations, colour_path):
    model = edgeexit.load(colour_path)
    steps = [2, "segment_1", 6, "segment_2", 16, "segment_3"]
    exits = set()
    for image, _ in generate_labelled_images(60, seed=3):
        operations.clear()
        exits.add(exit_number := model.predict(image).exit)
        assert operations == steps[: 2 * exit_number]
    assert exits == {1, 2, 3}
    operations.clear()
    next(model.refine(create_colour_image("red")))
    assert operations == steps[:2]


def test_predict_every_input_type_gives_same_result(colour_model, tmp_path):
    image = next(generate_labelled_images(1))[0]
    cv2.imwrite(str(tmp_path / "a.png"), image)
    padded = np.pad(image, ((3, 3), (3, 3), (0, 0)))
    read_only = np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape)
    sources = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(image[..., ::-1])]
    sources += [padded[3:-3, 3:-3], np.asfortranarray(image), image[..., ::-1].copy()[..., ::-1]]
    for source in [*sources, read_only]:
        assert colour_model.predict(source, "full").top == colour_model.predict(image, "full").top


@pytest.mark.parametrize("shape", [(1, 1), (9, 700), (9, 9, 1)])
def test_predict_grey_image_of_any_size_matches_three_channel_copy(colour_model, shape):
    grey, copy = np.full(shape, 107, np.uint8), np.full((*shape[:2], 3), 107, np.uint8)
    colour_model.predict(create_colour_image("red"), "full")  # Leaves colour data in the buffers.
    assert colour_model.predict(grey, "full").top == colour_model.predict(copy, "full").top


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((0, 5, 3), np.uint8), "empty"),
        (np.zeros((8, 8, 3), np.float32), "float32.*uint8"),
        (np.full((8, 8, 3), np.nan), "float64"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        (np.zeros((1, 8, 8, 3), np.uint8), "one image"),
        (np.zeros((8, 8, 4), np.uint8), "BGR"),
        (np.zeros(8, np.uint8), "shape"),
        (Image.new("RGB", (0, 0)), "empty"),
        (None, "OpenCV gives None"),
        ([[1, 2]], "list"),
        ("missing.jpg", "missing.jpg"),
    ],
)
def test_predict_invalid_image_raises_with_cause(colour_model, image, message):
    for call in (colour_model.predict, colour_model.refine):
        with pytest.raises(EdgeExitError, match=message):
            call(image)


def test_model_invalid_argument_value_raises_with_its_name(colour_model, colour_path):
    image = create_colour_image("red")
    for call, message in [
        (lambda: colour_model.predict(image, "ecco"), "Did you mean 'eco'"),
        (lambda: colour_model.predict(image, only=["gren"]), "Did you mean 'green'"),
        (lambda: colour_model.predict(image, Goal(max_loss=-1)), "max_loss"),
        (lambda: colour_model.predict(image, deadline_ms=float("nan")), "deadline_ms"),
        (lambda: colour_model.predict_many(image), "list of images"),
        (lambda: colour_model.set_timings([1, 2]), "each segment"),
        (lambda: edgeexit.load(colour_path).predict(image, colour_model.plan()), "another model"),
        (lambda: edgeexit.load(colour_path, threads=0), "threads"),
        (lambda: edgeexit.load("fashoin"), "no model fashoin.*fashion"),
    ]:
        with pytest.raises(EdgeExitError, match=message):
            call()
    assert colour_model.predict(image, " Eco").label == "red"


def test_model_invalid_argument_type_raises_with_its_name(colour_model, colour_path):
    image = create_colour_image("red")
    for call, message in [
        (lambda: edgeexit.load(None), "model is of type NoneType"),
        (lambda: edgeexit.load(colour_path, threads="2"), "threads is '2'"),
        (lambda: edgeexit.Model(colour_path), "call edgeexit.load"),
        (lambda: colour_model.predict(image, ["eco"]), "mode is of type list"),
        (lambda: colour_model.predict(image, {"max_loss": 1}), "a Goal"),
        (lambda: colour_model.predict(image, only=2), "only is of type int"),
        (lambda: colour_model.predict(image, only=[["red"]]), "only is of type list"),
        (lambda: colour_model.refine(image, only=b"red"), "only is of type"),
        (lambda: colour_model.predict(image, deadline_ms="5"), "deadline_ms is '5'"),
        (lambda: colour_model.predict_many(None), "list of images"),
        (lambda: colour_model.predict_many(Image.new("RGB", (4, 4))), "list of images"),
        (lambda: colour_model.predict_many(colour_path), "list of images"),
        (lambda: colour_model.ladder(None, "eco"), "mode is of type NoneType"),
        (lambda: colour_model.set_timings(None), "each segment"),
        (lambda: colour_model.set_timings("123"), "each segment"),
    ]:
        with pytest.raises(EdgeExitError, match=message):
            call()


def test_model_numpy_scalars_and_strings_are_accepted(colour_path):
    model = edgeexit.load(colour_path, threads=np.int64(2))
    model.set_timings(np.array(TIMINGS, np.float32))
    answer = model.predict(
        create_colour_image("red"), only=np.array(["red"]), deadline_ms=np.int32(99)
    )
    assert answer.label == "red"


def test_predict_from_many_threads_matches_sequential_results(colour_model):
    images = [image for image, _ in generate_labelled_images(400, seed=4)]
    expected = [colour_model.predict(image).top for image in images]
    with ThreadPoolExecutor(8) as pool:
        assert [answer.top for answer in pool.map(colour_model.predict, images)] == expected


def test_refine_paused_is_unaffected_by_other_calls_and_reused_buffer(colour_model):
    buffer = create_colour_image("blue")
    paused = colour_model.refine(buffer)
    first = next(paused)
    buffer[:] = create_colour_image("red")
    assert colour_model.predict(buffer, "full").label == "red"
    answers = [first, *paused]
    assert [(a.exit, a.label) for a in answers] == [(1, "blue"), (2, "blue"), (3, "blue")]
    assert answers[-1].top == colour_model.predict(create_colour_image("blue"), "full").top
    assert first.ms < answers[-1].ms


def test_predict_confident_ood_image_is_unknown_at_first_exit(colour_model):
    answer = colour_model.predict(create_ood_image())
    assert (answer.outcome, answer.label, answer.exit) == ("unknown", None, 1)
    assert answer.top[0] == ("red", answer.confidence)
    assert answer.confidence > 0.99
    assert colour_model.predict(create_ood_image(), "full").outcome == "unknown"
    assert {answer.outcome for answer in colour_model.refine(create_ood_image())} == {"unknown"}
    assert colour_model.predict(create_ood_image(), Goal(unknown_percent=0)).label == "red"


def test_predict_borderline_ood_score_defers_to_next_exit_despite_confidence(colour_model):
    thresholds = colour_model.plan().thresholds
    brightness_offset = round((thresholds.deferral[0] + thresholds.rejection[0]) / 2)
    answer = colour_model.predict(create_colour_image("red") + brightness_offset)
    assert (answer.outcome, answer.exit) == ("unknown", 2)


def test_predict_only_selects_labels_and_groups_per_call(colour_model):
    def predict_labels(only):
        return [
            colour_model.predict(create_colour_image(c), only=only).label
            for c in colour_model.labels
        ]

    assert predict_labels("Cool") == ["blue", "green", None]
    assert predict_labels(["red", "blue"]) == ["blue", None, "red"]
    assert predict_labels(None) == ["blue", "green", "red"]
    ignored = colour_model.predict(create_colour_image("red"), only="cool")
    assert (ignored.outcome, ignored.top[0][0]) == ("ignored", "red")


def test_predict_confident_in_group_but_not_class_gives_group(colour_model):
    teal = np.full((8, 8, 3), (130, 130, 61), np.uint8)
    goal = Goal(max_loss=0.5, answer_groups=True)
    grouped = colour_model.predict(teal, goal)
    assert (grouped.label, grouped.exit, grouped.top[0][0]) == ("cool", 1, "cool")
    assert colour_model.predict(teal).exit == 3
    assert colour_model.predict(create_colour_image("blue"), goal).label == "blue"
    custom_goal = Goal(
        max_loss=0.5, answer_groups=True, groups={"Warm": ("red", "GREEN")}, only=("warm",)
    )
    assert colour_model.predict(teal[..., ::-1], custom_goal).label == "Warm"


def test_with_threads_after_file_changed_raises(tmp_path):
    path = write_colour_model(tmp_path / "m.edgeexit")
    model = edgeexit.load(path)
    bundle = get_colour_bundle()
    write_bundle(calibrate_bundle(bundle, bundle.trace.take(np.arange(50)), TIMINGS), path)
    with pytest.raises(EdgeExitError, match="has changed"):
        model.with_threads(2)
    assert model.predict(create_colour_image("red")).label == "red"


def test_predict_exit_without_ood_score_uses_previous_score():
    bundle = get_colour_bundle()
    first, *later = bundle.manifest.segments
    segments = (first, *(replace(segment, unfamiliarity=None) for segment in later))
    bundle = Bundle(replace(bundle.manifest, segments=segments), bundle.graphs)
    model = edgeexit.Model(
        calibrate_bundle(
            bundle, SegmentExecutor(bundle).record_trace(generate_labelled_images(600)), TIMINGS
        )
    )
    assert model.predict(create_ood_image(), "full").outcome == "unknown"
    # The first exit's errors mostly fit into survival's loss, but not into balanced's.
    labelled = list(generate_labelled_images(600))
    full_unknown = [model.predict(image, "full").label is None for image, _ in labelled]
    for mode, exit_number in (("survival", 1), ("balanced", 2)):
        answers = [model.predict(image, mode) for image, _ in labelled]
        unknown_exits = [answer.exit for answer in answers if answer.outcome == "unknown"]
        assert 6 < len(unknown_exits) <= 18
        assert np.median(unknown_exits) == exit_number
        assert [answer.label is None for answer in answers] == full_unknown
        assert model.predict(create_ood_image(), mode).exit == 1
        assert any(answer.exit == 1 and answer.label for answer in answers)
