import numpy as np
import pytest

from edgeexit.cascade.screening import Probe, Samples, fit_exits, is_mirror_safe, select_probes

WIDTH = 8


def create_samples(count):
    indices = np.arange(count)
    targets = (indices % 2).astype(np.int32)
    return Samples(targets, 2, indices, indices * 5 // count, np.ones(count, bool))


def create_probe(samples, ms, separation, outlier_shift=30, is_general=False):
    """Two Gaussian classes whose means are `separation` standard deviations apart."""
    rng = np.random.default_rng(int(10 * ms))
    histograms, outliers = (rng.normal(10, 1, (n, WIDTH)) for n in (len(samples.targets), 100))
    histograms[:, 0] += separation * samples.targets
    outliers[:, 1] += outlier_shift
    return Probe(str(ms), ms, 0.1, histograms, outliers, is_general)


@pytest.mark.parametrize(("separation", "expected"), [(12, [0]), (4, [0, 1]), (0, [1])])
def test_select_probes_fast_exit_is_alone_first_or_dropped_by_its_accuracy(separation, expected):
    samples = create_samples(600)
    probes = [create_probe(samples, 1, separation), create_probe(samples, 20, 12)]
    assert select_probes(probes, samples, 4)[:2] == (expected, 0)


def test_select_probes_exit_that_accepts_outliers_is_dropped():
    samples = create_samples(600)
    probes = [create_probe(samples, 1, 12, outlier_shift=0), create_probe(samples, 20, 12)]
    assert select_probes(probes, samples, 4).indices == [1]
    assert select_probes(probes, samples, 0).indices == [0]


def test_select_probes_few_images_ends_in_a_general_exit():
    samples = create_samples(60)
    probes = [create_probe(samples, ms, 12, is_general=ms > 1) for ms in (1, 8, 40)]
    assert select_probes(probes, samples, 4).indices == [0, 1]


def test_fit_exits_random_labels_cross_fit_at_chance_although_the_head_memorizes():
    samples = create_samples(200)
    histograms = np.random.default_rng(0).normal(size=(2, 200, 150)).astype(np.float32)
    last = fit_exits(histograms, samples, 16)[-1]
    logits = last.classifier(np.hstack(histograms))
    assert (logits.argmax(1) == samples.targets).mean() > 0.8
    assert ((logits + last.logit_offsets).argmax(1) == samples.targets).mean() < 0.6
    assert last.score_offsets.mean() > 0


@pytest.mark.parametrize(("separation", "is_swapped"), [(6, False), (6, True), (1, False)])
def test_is_mirror_safe_only_if_mirrored_images_keep_their_class(separation, is_swapped):
    samples = create_samples(200)
    original, mirrored = (create_probe(samples, ms, separation).histograms for ms in (1, 2))
    mirrored = np.roll(mirrored, int(is_swapped), axis=0)
    assert is_mirror_safe(original, mirrored, samples) != is_swapped
