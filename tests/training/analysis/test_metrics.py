import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from edgeexit.cascade.split import FOLD_COUNT, assign_folds
from edgeexit.training.analysis.metrics import (
    MAX_SUBMATRIX_CLASSES,
    compute_binned_errors,
    compute_class_separation,
    compute_linear_cka,
    compute_paired_margin,
    count_confusion,
    cross_validate_probe,
    extract_submatrix,
    subtract_confusion,
)


def create_blobs(spread, sizes=(20, 9, 14), width=6):
    targets = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(0, spread, (len(targets), width))
    return (np.eye(width)[targets] + noise).astype("f4"), targets


def test_class_separation_matches_pairwise_definition():
    features, targets = create_blobs(0.4)
    distances = cdist(features, features, "cosine")
    np.fill_diagonal(distances, np.nan)
    means = np.array(
        [[np.nanmean(distances[targets == a][:, targets == b]) for a in range(3)] for b in range(3)]
    )
    expected = 1 - means.diagonal().mean() / means.mean()
    assert compute_class_separation(features, targets) == pytest.approx(expected)
    assert compute_class_separation(*create_blobs(0)) == pytest.approx(1)


def test_linear_cka_matches_definition_and_ignores_rotation_and_scale():
    rng = np.random.default_rng(0)
    first, other = rng.normal(size=(30, 5)), rng.normal(size=(30, 8))
    rotated = 7 * first @ np.linalg.qr(rng.normal(size=(5, 5)))[0] + 3
    centring = np.eye(30) - 1 / 30
    a, b = (centring @ layer @ layer.T @ centring for layer in (first, other))
    expected = (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)
    assert compute_linear_cka([first, rotated, other])[0] == pytest.approx([1, 1, expected])


def test_metrics_constant_features_score_zero():
    features, targets = create_blobs(0.4)
    constant = np.ones_like(features)
    assert compute_class_separation(constant, targets) == 0
    assert compute_linear_cka([constant, features])[0, 1] == 0


def test_probe_fits_separable_classes_but_not_noise():
    features, targets = create_blobs(0.1, (30, 30, 30))
    folds = np.arange(90) % FOLD_COUNT
    noise = np.random.default_rng(1).normal(size=(90, 300))
    assert (cross_validate_probe(features, targets, folds).argmax(axis=1) == targets).all()
    assert (cross_validate_probe(noise, targets, folds).argmax(axis=1) == targets).mean() < 0.5


def test_assign_folds_nonadjacent_near_duplicates_get_same_fold():
    scenes = np.random.default_rng(0).integers(0, 250, (20, 300))
    thumbnails = np.vstack([scenes, scenes + 2]).astype(np.uint8)
    folds = assign_folds(thumbnails, np.zeros(40, int))
    assert (folds[:20] == folds[20:]).all()
    assert np.bincount(folds).tolist() == [8] * FOLD_COUNT


def test_paired_margin_covers_true_difference():
    rng = np.random.default_rng(0)
    cases = rng.choice(3, (1000, 300), p=[0.94, 0.01, 0.05])
    first, second = cases != 2, cases != 1
    errors = abs((first.mean(axis=1) - second.mean(axis=1)) + 0.04)
    assert 0.92 < np.mean(errors <= list(map(compute_paired_margin, first, second))) < 0.98
    assert compute_paired_margin(first[0], first[0]) > 0


@given(st.lists(st.tuples(st.integers(0, 119), st.integers(0, 119)), min_size=1, max_size=80))
def test_confusion_views_preserve_image_counts(pairs):
    targets, predicted_classes = np.array(pairs).T
    counts = count_confusion(targets, predicted_classes)
    submatrix = extract_submatrix(counts)
    assert len(submatrix.classes) == min(MAX_SUBMATRIX_CLASSES, len(set(targets)))
    assert submatrix.counts.sum(axis=1).tolist() == [
        (targets == c).sum() for c in submatrix.classes
    ]
    assert compute_binned_errors(counts, 120).sum() == (targets != predicted_classes).sum()
    difference = subtract_confusion(counts, count_confusion(targets, targets))
    assert not extract_submatrix(difference).counts.sum(axis=1).any()
