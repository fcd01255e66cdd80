import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.estimators import (
    compute_softmax,
    cross_fit_ridge,
    fit_codebook,
    fit_kernel_ridge,
    fit_mahalanobis,
    fit_mixing_weights,
    fit_ridge,
    fit_scaled_ridge,
)


def create_samples(count, seed):
    """A wide group of large noise, and two small features whose product is the target."""
    features = np.random.default_rng(seed).standard_normal((count, 42))
    return features * ([100] * 40 + [0.01] * 2), np.sign(features[:, -2:-1] * features[:, -1:])


def test_fit_kernel_ridge_nonlinear_narrow_group_beats_linear_ridge():
    (features, targets), (new_features, expected) = create_samples(400, 0), create_samples(400, 1)
    kernel = fit_kernel_ridge(features, [40, 2], targets)
    assert (np.sign(kernel(new_features)) == expected).mean() > 0.85
    assert (np.sign(fit_scaled_ridge(features, targets)(new_features)) == expected).mean() < 0.65


@pytest.mark.parametrize("fit", [fit_scaled_ridge, lambda x, y: fit_kernel_ridge(x, [2, 2], y)])
def test_fit_identical_samples_predicts_the_mean(fit):
    head = fit(np.ones((6, 4)), np.arange(6.0)[:, None])
    assert head(np.ones((1, 4))).item() == pytest.approx(2.5, abs=0.1)


@given(st.integers(2, 30), st.integers(1, 30), st.floats(0.01, 100), st.integers(0, 99))
def test_fit_ridge_any_shape_solves_the_normal_equations(count, width, penalty, seed):
    rng = np.random.default_rng(seed)
    features, targets = rng.normal(3, 1, (count, width)), rng.normal(size=(count, 2))
    fit = fit_ridge(features, targets, penalty)
    residuals = targets - fit(features)
    np.testing.assert_allclose(residuals.sum(0), 0, atol=1e-8)
    np.testing.assert_allclose(residuals.T @ features, penalty * fit.weight, atol=1e-7)


def test_fit_mahalanobis_equal_offsets_score_higher_off_the_principal_direction():
    features = np.random.default_rng(0).standard_normal((2000, 6)) * [10, 1, 1, 1, 1, 1]
    scores = fit_mahalanobis(features, 1)(10 * np.eye(6)[:2])
    assert scores == pytest.approx([1, 100], rel=0.15)


@pytest.mark.parametrize("weights", [(0.3,), (4.0,), (0.5, 2.0)])
def test_fit_mixing_weights_sampled_targets_recovers_the_weights(weights):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(len(weights), 20_000, 4))
    probabilities = compute_softmax(np.tensordot(weights, logits, 1))
    targets = rng.multinomial(1, probabilities).argmax(1)
    assert fit_mixing_weights(logits, targets) == pytest.approx(weights, rel=0.06)


@given(st.integers(20, 60), st.integers(1, 10), st.integers(0, 99))
def test_cross_fit_ridge_linear_targets_are_predicted_in_each_fold(count, width, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(5, 1, (count, width))
    targets = features @ np.ones((width, 1))
    fit, outputs = cross_fit_ridge(
        features, targets, np.arange(count) % 5, rng.uniform(1, 2, count)
    )
    assert np.std(fit(features) - targets) < 0.2 * targets.std()
    assert np.std(outputs - targets) < 0.5 * targets.std()


def test_fit_codebook_separate_clusters_get_different_codewords():
    rng, clusters = np.random.default_rng(0), np.arange(300) % 3
    vectors = 10 * np.eye(4)[clusters] + rng.normal(0, 0.1, (300, 4))
    nearest = fit_codebook(vectors, 12)(vectors).argmax(1)
    assert all(len(set(clusters[nearest == codeword])) == 1 for codeword in set(nearest))
