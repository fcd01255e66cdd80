"""Label files with indices, and ambiguous ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit import EdgeExitError
from edgeexit.data.labels import parse_labels

NAMES = ["cat", "blue tit", "30 km/h", "tench, Tinca tinca", "Route 66"]


@given(
    order=st.permutations(range(len(NAMES))),
    first_index=st.integers(0, 1),
    row=st.sampled_from(
        [
            *("{index},{name}", "{index}: {name}", "{index}\t{name}", "{index}. {name}"),
            *("{index}) {name}", "{index} - {name}", "{index} = '{name}'", ",{index},{name},,"),
            *("{name},{index}", "{name}; {index}", "{name}\t{index}", '"{name}": {index},'),
        ]
    ),
)
def test_parse_labels_delimited_indices_determine_the_order(order, first_index, row):
    text = "\n".join(row.format(index=index + first_index, name=NAMES[index]) for index in order)
    assert parse_labels(text, "labels.txt") == tuple(NAMES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dog,1\ncat,0", ("cat", "dog")),
        ("0 Class 1\n1 Class 2", ("Class 1", "Class 2")),
        ("0 0\n1 1", ("0", "1")),
        ("0,0\n1,1", ("0", "1")),
        ("Class 2\nClass 1", ("Class 2", "Class 1")),
        ("2 euro\n1 euro", ("2 euro", "1 euro")),
        ("0 eggs\n1 egg\n2 eggs", ("0 eggs", "1 egg", "2 eggs")),
        ("level:1\nlevel:2", ("level:1", "level:2")),
        ("1\n0", ("1", "0")),
        ("- cat\n- dog", ("cat", "dog")),
        ("tench, Tinca tinca\ngoldfish, Carassius", ("tench, Tinca tinca", "goldfish, Carassius")),
    ],
)
def test_parse_labels_unambiguous_text_returns_the_labels(text, expected):
    assert parse_labels(text, "labels.txt") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 euro\n1 dollar", "'2 euro' could be an index or a part of the label"),
        ("1 star\n2 stars", "'1 star' could be an index"),
        ("dog 1\ncat 0", "'dog 1' could be an index"),
        ("0,dog,1\n1,cat,0", "two columns that could be the index"),
        ("dog,120\ncat,98", "do not count up"),
        ("name,id\ndog,1\ncat,0", "'name,id' has none"),
        ("dog,Hund\ncat,Katze", "several columns"),
        ("0,dog,mammal\n1,tit,bird", "several columns"),
        ('// labels\n["dog", "cat"]', "could be a comment"),
        ("1,\n0,", "indices and no labels"),
        ('{"dog": 0, "cat": 0}', "indices from 0"),
    ],
)
def test_parse_labels_ambiguous_text_names_the_cause(text, cause):
    with pytest.raises(EdgeExitError, match=cause):
        parse_labels(text, "labels.txt")
