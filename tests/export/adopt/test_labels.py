import pytest

from edgeexit import EdgeExitError
from edgeexit.cascade.networks.labels import check_labels, get_imagenet_labels
from edgeexit.data.datasets import create_class_lookup
from edgeexit.data.labels import read_labels


@pytest.mark.parametrize(
    "text",
    [
        "fox\nblue tit\n",
        "\ufefffox \r\n\r\n blue  tit\r\n\r\n",
        "0 fox\n1 blue tit",
        "2: blue tit\n1: fox",
        "0,fox\n1,blue tit",
        "1. fox\n2. blue tit",
        '"0","fox"\r\n"1","blue tit"\r\n',
        "0.0;fox;;\n;;;\n1.0;blue tit;;",
        "0E+00,fox\n1.00E+00,blue tit",
        '```json\r\n["fox", "blue tit"]\r\n```\r\n',
        "```\nfox\nblue tit\n```",
        '"fox",\n"blue tit",',
        '["fox", "blue tit"]',
        '{"1": "blue tit", "0": "fox"}',
        "{0: 'fox', 1: 'blue tit'}",
        '{"blue tit": 1, "fox": 0}',
    ],
)
def test_read_labels_common_formats_give_the_same_labels(tmp_path, text):
    (tmp_path / "labels").write_bytes(text.encode())
    assert check_labels(read_labels(tmp_path / "labels"), 2) == ("fox", "blue tit")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m\u00e9sange", " me\u0301sange\u00a0"])
def test_read_labels_accents_and_encodings_give_one_label(tmp_path, encoding, name):
    (tmp_path / "labels").write_bytes(f"fox\r\n{name}\r\n".encode(encoding))
    assert check_labels(read_labels(tmp_path / "labels"), 2) == ("fox", "m\u00e9sange")


def test_read_labels_json_escapes_are_decoded(tmp_path):
    (tmp_path / "labels").write_text(r'["\ud83e\udd8a", "30 km\/h"]')
    assert read_labels(tmp_path / "labels") == ("\N{FOX FACE}", "30 km/h")


def test_read_labels_numbers_that_are_not_indices_are_kept(tmp_path):
    (tmp_path / "labels").write_text("30 km/h\n50 km/h")
    assert read_labels(tmp_path / "labels") == ("30 km/h", "50 km/h")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fox", "1 labels, and the network has 2"),
        (b"fox\nFox", "2 labels are 'fox'"),
        (b'["fox", ""]', "empty"),
        (b"fox\0\ntit", "invisible character"),
        (b'{"5": "fox", "6": "tit"}', "indices from 0"),
        (b"id,name\n0,fox\n1,tit", "'id,name' has none"),
        (b"0,fox\n2,tit", "do not count up"),
        (rb'["fox", "\ud83e"]', "neither a list"),
        (b"[" * 9999, "neither a list"),
        ("fox\nm\u00e9sange".encode("cp1252"), "not UTF-8"),
    ],
)
def test_read_labels_invalid_file_is_refused(tmp_path, content, message):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(EdgeExitError, match=message):
        check_labels(read_labels(tmp_path / "labels"), 2)


def test_get_imagenet_labels_are_distinct_and_match_directory_names():
    labels = check_labels(get_imagenet_labels(), 1000)
    assert not any("n0" in label for label in labels)
    find = create_class_lookup(labels)
    names = ("English_springer", "217_English_springer", "517_crane", "216_English_springer")
    assert [find(name) for name in names] == [217, 217, 517, None]


def test_check_labels_shared_name_gets_each_index():
    assert check_labels(["crane", "heron", "Crane"], 3) == ("crane (0)", "heron", "Crane (2)")
    assert len(set(check_labels(["a", "a", "a (0)"], 3))) == 3
