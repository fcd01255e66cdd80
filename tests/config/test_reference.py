import re
from pathlib import Path
from typing import get_args

import msgspec

from edgeexit.config.settings import Config

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "config.md").read_text(encoding="utf-8")


def flatten_types(annotation):
    return [
        annotation,
        *(member for inner in get_args(annotation) for member in flatten_types(inner)),
    ]


def list_keys(annotation):
    for field in msgspec.structs.fields(annotation):
        tables = [
            member for member in flatten_types(field.type) if hasattr(member, "__struct_fields__")
        ]
        if tables:
            yield from list_keys(tables[0])
        else:
            yield field.encode_name


def test_config_reference_names_every_key():
    assert [key for key in list_keys(Config) if not re.search(rf"`\[?{key}\]?`", PAGE)] == []
