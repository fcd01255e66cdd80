import numpy as np
import pytest
from click.testing import CliRunner
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.bundle.archive import read_bundle
from edgeexit.cli.info import info
from export import knn


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("knn") / "wine.edgeexit"
    result = CliRunner().invoke(knn.main, ["wine", "-o", str(path), "--shares", "4"])
    assert result.exit_code == 0, result.output
    return path


def test_knn_at_last_exit_matches_scikit_learn(path):
    training_set, test = knn.read_table("wine")
    references, queries = (np.array([v for v, _ in part]) for part in (training_set.training, test))
    scaler = StandardScaler().fit(references)
    reference = KNeighborsClassifier(5).fit(
        scaler.transform(references), training_set.training.targets
    )
    predictions = edgeexit.load(path).predict_many(queries, "full")
    votes = [
        [dict(prediction.top).get(label, 0) for label in training_set.labels]
        for prediction in predictions
    ]
    np.testing.assert_allclose(votes, reference.predict_proba(scaler.transform(queries)), atol=0.01)


def test_knn_with_each_shard_never_increases_neighbour_distance(path):
    distances = read_bundle(path).trace.ood_scores
    assert (np.diff(distances, axis=0) <= 1e-5).all()
    assert distances[-1].mean() < distances[0].mean()


def test_predict_accepts_sequences_and_rejects_distant_vector(path):
    model, (vector, target) = edgeexit.load(path), next(iter(knn.read_table("wine").test))
    assert [prediction.exit for prediction in model.refine(vector.tolist())] == [1, 2, 3, 4]
    assert model.predict(tuple(vector), deadline_ms=1000).label == model.labels[target]
    assert model.predict(20 * vector).outcome == "unknown"
    model.retime()
    assert "vector of 13" in CliRunner().invoke(info, [str(path)]).output


@pytest.mark.parametrize(
    "value", [[1, 2], np.zeros((8, 8, 3), np.uint8), "a.jpg", None, [np.nan] * 13, [1e300] * 13]
)
def test_predict_with_invalid_vector_raises(path, value):
    with pytest.raises(EdgeExitError, match="vector of 13 finite numbers"):
        edgeexit.load(path).predict(value)
