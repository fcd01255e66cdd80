import numpy as np
import torch

from edgeexit.cascade.closed_form import KernelHead, MahalanobisScore
from edgeexit.estimators import fit_kernel_ridge, fit_mahalanobis, normalize_rows

FEATURES, NEW_FEATURES = np.random.default_rng(0).standard_normal((2, 60, 12), np.float32)


@torch.no_grad()
def test_kernel_head_matches_the_estimator():
    fit = fit_kernel_ridge(FEATURES, [8, 4], FEATURES[:, :2] ** 2)
    actual = KernelHead(fit)(torch.from_numpy(NEW_FEATURES))
    np.testing.assert_allclose(actual, fit(NEW_FEATURES), atol=1e-3)


def test_mahalanobis_score_matches_the_estimator():
    score = MahalanobisScore(12, 4, unit_length=True)
    score.fit_embeddings(torch.from_numpy(FEATURES))
    expected = fit_mahalanobis(normalize_rows(FEATURES), 4)(normalize_rows(NEW_FEATURES))
    np.testing.assert_allclose(score(torch.from_numpy(NEW_FEATURES))[:, 0], expected, atol=1e-5)
