from bench.support.timing import time_classifiers


def test_time_classifiers_returns_one_prediction_per_image_in_order():
    ms, predictions = time_classifiers({"same": lambda n: n, "listed": lambda n: [n]}, range(21))
    assert predictions == {"same": list(range(21)), "listed": [[n] for n in range(21)]}
    assert min(ms["same"], ms["listed"]) > 0
