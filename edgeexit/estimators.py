"""Closed-form estimators in NumPy: ridge and kernel ridge regression, and Mahalanobis distance.

`features` have shape (samples, features), and regression `targets` (samples, outputs). Unless a
penalty is passed, it is the one with the lowest leave-one-out error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NORM_EPSILON = 1e-7
"""Keeps the norm of a zero vector above 0. torch's ONNX exporter drops an addend below 1e-8."""
KERNEL_SHARPNESS = 1.5
_MAX_KERNEL_DIRECTIONS = 256
_MIXING_PRIORS = {1: (1.0,), 2: (0.9, 0.35)}
_MIXING_PRIOR_STRENGTH = 8.0
"""Keeps a few validation images, or a set with no errors, from producing extreme weights."""
_MAX_NEWTON_STEPS = 50
_RELATIVE_PENALTIES = (0.03, 0.2, 1.5)
"""Multiples of the mean diagonal of the scatter matrix."""
_KMEANS_STEPS, _WHITENING_FLOOR = 8, 0.1


class LinearMap(NamedTuple):
    weight: Array
    """Of shape (outputs, features)."""
    bias: Array

    def __call__(self, features: Array) -> Array:
        return np.asarray(features @ self.weight.T + self.bias)


class KernelRidge(NamedTuple):
    """Regresses on the similarity of a projected, unit-length sample to each of the `anchors`."""

    projection: LinearMap
    anchors: Array
    output: LinearMap

    def __call__(self, features: Array) -> Array:
        return self.output(_compute_kernel(normalize_rows(self.projection(features)), self.anchors))


class Mahalanobis(NamedTuple):
    """A squared Mahalanobis distance whose covariance keeps its principal directions only.

    Every other direction has the mean residual variance, which is the unit of the distance. So a
    score costs one small matrix product, whatever the number of training samples.
    """

    mean: Array
    """Of shape (1, features)."""
    directions: Array

    def __call__(self, features: Array) -> Array:
        offsets = features - self.mean
        return np.asarray(np.square(offsets).sum(1) - np.square(offsets @ self.directions.T).sum(1))


def normalize_rows(features: Array) -> Array:
    return np.asarray(features / np.sqrt(np.square(features).sum(1, keepdims=True) + NORM_EPSILON))


def compute_softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def fit_ridge(features: Array, targets: Array, penalty: float | None = None) -> LinearMap:
    mean, target_mean = features.mean(0), targets.mean(0)
    left_vectors, singular_values, right_vectors = np.linalg.svd(features - mean, False)
    offsets, eigenvalues = targets - target_mean, np.square(singular_values)
    penalty = penalty or _select_penalty(left_vectors, eigenvalues, offsets)
    gains = singular_values / (eigenvalues + penalty)
    weight = (right_vectors.T @ (gains[:, None] * (left_vectors.T @ offsets))).T
    return LinearMap(weight, target_mean - weight @ mean)


def fit_scaled_ridge(features: Array, targets: Array) -> LinearMap:
    """Like `fit_ridge`, for features of different scales."""
    scales = _compute_scales(features)
    weight, bias = fit_ridge(features / scales, targets)
    return LinearMap(weight / scales, bias)


def cross_fit_ridge(
    features: Array, targets: Array, folds: Array, weights: Array
) -> tuple[LinearMap, Array]:
    """Return a weighted fit to all samples, and each sample's output from the other `folds`.

    The penalty has the lowest error over folds: leaving out one sample would leave its
    near-duplicates in. The cost is linear in the number of samples.
    """
    mean, target_mean = (np.average(a, 0, weights).astype(a.dtype) for a in (features, targets))
    roots = np.sqrt(weights / weights.mean()).astype(features.dtype)[:, None]
    x, y = roots * (features - mean), roots * (targets - target_mean)
    scatter, moments = x.T @ x, x.T @ y
    unit = (scatter.diagonal().mean() + 1e-9) * np.eye(len(scatter), dtype=scatter.dtype)
    outputs = np.empty((len(_RELATIVE_PENALTIES), *y.shape), y.dtype)
    for fold in np.unique(folds):
        rows = folds == fold
        fold_scatter, fold_moments = scatter - x[rows].T @ x[rows], moments - x[rows].T @ y[rows]
        for output, penalty in zip(outputs, _RELATIVE_PENALTIES, strict=True):
            output[rows] = x[rows] @ np.linalg.solve(fold_scatter + penalty * unit, fold_moments)
    best = int(np.square(outputs - y).sum((1, 2)).argmin())
    weight = np.linalg.solve(scatter + _RELATIVE_PENALTIES[best] * unit, moments).T
    return LinearMap(weight, target_mean - weight @ mean), outputs[best] / roots + target_mean


def fit_kernel_ridge(features: Array, group_widths: Sequence[int], targets: Array) -> KernelRidge:
    """`features` are consecutive groups of `group_widths` columns. Each group has equal weight."""
    mean, target_mean = features.mean(0), targets.mean(0)
    groups = np.split(features, np.cumsum(group_widths)[:-1], 1)
    scales = np.concatenate([_compute_scales(group) * group.shape[1] ** 0.5 for group in groups])
    right_vectors = np.linalg.svd((features - mean) / scales, False)[2]
    directions = right_vectors[:_MAX_KERNEL_DIRECTIONS] / scales
    projection = LinearMap(directions, -directions @ mean)
    anchors = normalize_rows(projection(features))
    eigenvalues, eigenvectors = np.linalg.eigh(_compute_kernel(anchors, anchors))
    offsets, eigenvalues = targets - target_mean, eigenvalues.clip(0)
    penalty = _select_penalty(eigenvectors, eigenvalues, offsets)
    weight = eigenvectors @ ((eigenvectors.T @ offsets) / (eigenvalues + penalty)[:, None])
    return KernelRidge(projection, anchors, LinearMap(weight.T, target_mean))


def fit_codebook(vectors: Array, codeword_count: int) -> LinearMap:
    """Return the map from a vector to its similarity to each codeword, by spherical k-means."""
    mean = vectors.mean(0)
    variances, axes = np.linalg.eigh(np.cov(vectors.T))
    whitening = axes / np.sqrt(variances.clip(0) + _WHITENING_FLOOR * variances.mean() + 1e-9)
    points = (vectors - mean) @ whitening
    codewords = normalize_rows(np.random.default_rng(0).choice(points, codeword_count))
    for _ in range(_KMEANS_STEPS):
        np.add.at(codewords, (points @ codewords.T).argmax(1), points)
        codewords = normalize_rows(codewords)
    weight = codewords @ whitening.T
    return LinearMap(weight, -weight @ mean)


def fit_mahalanobis(features: Array, max_directions: int) -> Mahalanobis:
    mean = features.mean(0, keepdims=True)
    count = min(max_directions, features.shape[1] // 2, len(features) // 4)
    offsets = features - mean
    variances, axes = np.linalg.eigh(offsets.T @ offsets)
    variances, directions = variances[::-1].clip(0) + 1e-12, axes.T[::-1]
    residual_variance = variances[count:].sum() / (features.shape[1] - count)
    gains = np.sqrt((1 - residual_variance / variances[:count]).clip(0))
    return Mahalanobis(mean, gains[:, None] * directions[:count])


def fit_mixing_weights(logits: Array, targets: Array) -> NDArray[np.float32]:
    """Return the positive weights under which the sum of one or two `logits` is best calibrated.

    `logits` has shape (sources, samples, classes), and `targets` are class indices. For one source
    the weight is an inverse temperature.
    """
    logits = logits.astype(np.float64)
    log_prior = np.log(_MIXING_PRIORS[len(logits)])
    target_sums = logits[:, np.arange(len(targets)), targets].sum(1)

    def compute_loss(log_weights: Array) -> float:
        mixed = np.tensordot(np.exp(log_weights), logits, 1)
        maxima = mixed.max(1)
        normalizers = maxima + np.log(np.exp(mixed - maxima[:, None]).sum(1))
        penalty = _MIXING_PRIOR_STRENGTH * np.square(log_weights - log_prior).sum()
        return float(normalizers.sum() - np.exp(log_weights) @ target_sums + penalty)

    log_weights, loss = log_prior, compute_loss(log_prior)
    for _ in range(_MAX_NEWTON_STEPS):
        weights = np.exp(log_weights)
        weighted = compute_softmax(np.tensordot(weights, logits, 1)) * logits
        means = weighted.sum(2)
        gradient = weights * (means.sum(1) - target_sums)
        covariance = np.tensordot(weighted, logits, ((1, 2), (1, 2))) - means @ means.T
        # Dropping the negative curvature of the exponential keeps the Hessian positive definite.
        hessian = np.outer(weights, weights) * covariance
        hessian += np.diag(gradient.clip(0) + 2 * _MIXING_PRIOR_STRENGTH)
        gradient += 2 * _MIXING_PRIOR_STRENGTH * (log_weights - log_prior)
        step = np.linalg.solve(hessian, gradient).clip(-1, 1)
        while np.abs(step).max() > 1e-5 and (new_loss := compute_loss(log_weights - step)) >= loss:
            step /= 2
        if not np.abs(step).max() > 1e-5:
            break
        log_weights, loss = log_weights - step, new_loss
    return np.asarray(np.exp(log_weights), np.float32)


def mix_logits(logits: Sequence[Array], targets: Array) -> tuple[NDArray[np.float32], Array]:
    """Return the `fit_mixing_weights` of `logits`, and the sum under those weights."""
    sources = np.stack(logits)
    weights = fit_mixing_weights(sources, targets)
    return weights, np.tensordot(weights, sources, 1)


def _compute_kernel(points: Array, anchors: Array) -> Array:
    return np.asarray(np.exp(KERNEL_SHARPNESS * (points @ anchors.T - 1)))


def _compute_scales(features: Array) -> Array:
    """Equalize the features only partly, so that a nearly constant one is not amplified."""
    deviations = features.std(0, ddof=1)
    return np.asarray(deviations + deviations.mean() + 1e-9)


def _select_penalty(eigenvectors: Array, eigenvalues: Array, offsets: Array) -> float:
    """Minimize the leave-one-out error, from the Gram matrix's eigenpairs and centred targets."""
    projected, sample_count = eigenvectors.T @ offsets, len(eigenvectors)
    # The mean is fitted too, unless the eigenvectors already span it.
    mean_leverage = (1 - np.square(eigenvectors.sum(0)).sum() / sample_count) / sample_count

    def compute_error(penalty: float) -> float:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        leverage = np.square(eigenvectors) @ shrinkage + mean_leverage
        residuals = offsets - eigenvectors @ (shrinkage[:, None] * projected)
        return float(np.square(residuals / (1 - leverage[:, None]).clip(1e-9)).mean())

    penalties: list[float] = ((eigenvalues.mean() + 1e-9) * np.logspace(-3, 3, 13)).tolist()
    return min(penalties, key=compute_error)
