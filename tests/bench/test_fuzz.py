import pytest

from bench.fuzz.cases import open_cases

INPUT_COUNTS = {"bundle": 100, "config": 100, "sensors": 200, "camera": 40, "api": 100}


@pytest.mark.parametrize("parser", INPUT_COUNTS)
def test_parser_with_mutated_inputs_accepts_or_rejects_clearly(parser):
    with open_cases(parser) as is_accepted:
        accepted_count = sum(map(is_accepted, range(INPUT_COUNTS[parser])))
    # The inputs must cover both acceptance and rejection.
    assert 0.1 < accepted_count / INPUT_COUNTS[parser] < 0.9
