import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgeexit
from edgeexit.runtime.executor import SegmentExecutor, TensorCache
from edgeexit.runtime.inference import get_top_labels, predict_by_deadline
from tests.models import (
    TIMINGS,
    create_colour_image,
    create_ood_image,
    generate_labelled_images,
    get_colour_bundle,
)

IMAGES = [image for image, _ in generate_labelled_images(32, seed=5)]


def predict_on_fake_clock(images, deadline_ms, slowdown=1.0, actual_timings=TIMINGS):
    """Run the real segments, each advancing a fake clock. Return the predictions and its ms."""
    now, run_segment = [0.0], TensorCache.run_segment

    def run_and_advance_clock(cache, segment_index, image):
        now[0] += slowdown * actual_timings[segment_index] / 1000
        run_segment(cache, segment_index, image)

    plan, deadline = edgeexit.Model(get_colour_bundle()).plan("full"), deadline_ms / 1000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorCache, "run_segment", run_and_advance_clock)
        executor = SegmentExecutor(get_colour_bundle())
        answers = predict_by_deadline(deadline, images, executor, plan, TIMINGS, lambda: now[0])
    return answers, 1000 * now[0]


@given(st.lists(st.sampled_from([0, 0.125, 0.25, 0.5]), min_size=2, max_size=80))
def test_get_top_labels_with_ties_matches_stable_sort(values):
    probabilities, labels = np.array(values, np.float32), tuple(map(str, range(len(values))))
    indices = np.argsort(-probabilities, kind="stable")[:5]
    assert get_top_labels(probabilities, labels) == [(labels[i], values[i]) for i in indices]
    assert probabilities.tolist() == values


@given(count=st.integers(0, 32), deadline=st.floats(0, 300), slowdown=st.floats(0.1, 10))
def test_predict_by_deadline_any_cpu_speed_meets_and_fills_deadline(count, deadline, slowdown):
    answers, ms = predict_on_fake_clock(IMAGES[:count], deadline, slowdown)
    assert len(answers) == count
    assert ms <= max(deadline, count * slowdown * TIMINGS[0]) + 1e-6
    assert ms == pytest.approx(sum(answer.ms for answer in answers))
    margin = 1.3 if slowdown < 1 else 1
    for answer in answers:
        assert answer.exit == 3 or ms + margin * slowdown * TIMINGS[answer.exit] > deadline - 1e-6


@given(count=st.integers(1, 3), deadline=st.floats(3, 21))
def test_predict_by_deadline_fast_first_segment_starts_no_late_segment(count, deadline):
    actual_timings = (0.78 * TIMINGS[0], *TIMINGS[1:])
    _, ms = predict_on_fake_clock(IMAGES[:count], deadline, actual_timings=actual_timings)
    assert ms <= deadline + 1e-6


def test_predict_by_deadline_time_for_one_segment_refines_least_confident_image():
    first_exits, _ = predict_on_fake_clock(IMAGES, 0)
    answers, _ = predict_on_fake_clock(IMAGES, len(IMAGES) * TIMINGS[0] + TIMINGS[1] + 0.1)
    least_confident = np.argmin([answer.confidence for answer in first_exits])
    assert [index for index, answer in enumerate(answers) if answer.exit > 1] == [least_confident]


def test_predict_many_zero_deadline_rejects_ood_image_and_keeps_order(colour_model):
    crops = [create_colour_image("green"), create_ood_image(), create_colour_image("blue")]
    answers = colour_model.predict_many(crops, "full", deadline_ms=0)
    assert [(a.label, a.exit) for a in answers] == [("green", 1), (None, 1), ("blue", 1)]


def test_predict_many_distant_deadline_matches_no_deadline(colour_model):
    expected = [(answer.top, answer.exit) for answer in colour_model.predict_many(IMAGES)]
    answers = colour_model.predict_many(IMAGES, deadline_ms=1e6)
    assert [(answer.top, answer.exit) for answer in answers] == expected
    assert colour_model.predict(IMAGES[0], "full", deadline_ms=1e6).exit == 3
