"""The manual's Python runs, its configs load, and its links resolve."""

import json
import re
from importlib import import_module
from pathlib import Path
from unittest.mock import create_autospec

import pytest
import yaml
from msgspec.structs import replace

from edgeexit import camera
from edgeexit.config.loader import parse_config
from tests.docs.examples import (
    CODE_BLOCK,
    PAGES,
    ROOT,
    SHELL_LANGUAGES,
    create_block_params,
    find_blocks,
    get_page_id,
    read_prose,
)

# These take minutes and have tests of their own, so only their arguments are checked.
SLOW_FUNCTIONS = {"edgeexit.training": "train", "edgeexit.export.adopt": "adopt"}
# tests/service/test_recipes.py runs that page, on simulated hardware.
SCRIPTS = [
    block for block in create_block_params("python") if not block.id.startswith("docs/recipes.md")
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_python_block_runs(script, example_directory, monkeypatch):
    for path, function in SLOW_FUNCTIONS.items():
        if path in script:
            module = import_module(path)
            monkeypatch.setattr(module, function, create_autospec(getattr(module, function)))
    open_source = camera.open_source
    monkeypatch.setattr(
        camera, "open_source", lambda settings: open_source(replace(settings, source="clip.mp4"))
    )
    exec(script, {"__name__": "__main__"})


@pytest.mark.parametrize("text", create_block_params("toml"))
def test_toml_block_loads_as_config(text):
    config = text if re.search("^model =", text, re.MULTILINE) else f'model = "general"\n{text}'
    assert parse_config(config, Path("edgeexit.toml")).model


def test_json_and_yaml_blocks_load():
    assert all(json.loads(text) for _, text in find_blocks("json"))
    assert all(yaml.safe_load(text) for _, text in find_blocks("yaml"))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_code_blocks_use_checked_languages(page):
    languages = {language for language, _ in CODE_BLOCK.findall(page.read_text("utf-8"))}
    assert languages <= {*SHELL_LANGUAGES, "python", "toml", "json", "yaml", "text"}


def find_anchors(page):
    titles = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=get_page_id)
def test_relative_links_resolve(page):
    prose = read_prose(page)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in find_anchors(target), f"{file}#{anchor}"
