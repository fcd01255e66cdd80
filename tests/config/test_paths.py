"""Paths that TOML or a shell would read differently from how they were meant."""

import pytest

from edgeexit import EdgeExitError
from edgeexit.config.loader import parse_config


@pytest.mark.parametrize(
    ("typed", "literal_name", "cause"),
    [
        (r"data\temp", "data\temp", "control character"),
        ("$HOME", "$HOME", "variable"),
        ("${STATE}", "${STATE}", "variable"),
        ("%APPDATA%", "%APPDATA%", "variable"),
    ],
)
def test_parse_config_ambiguous_path_is_rejected_unless_it_exists(
    tmp_path, typed, literal_name, cause
):
    text, path = f'model = "general"\nstate_dir = "{typed}"', tmp_path / "edgeexit.toml"
    with pytest.raises(EdgeExitError, match=f"`state_dir` .*{cause}"):
        parse_config(text, path)
    (tmp_path / literal_name).mkdir()
    assert parse_config(text, path).state_dir == tmp_path / literal_name
