"""Print each device dependency of pyproject.toml pinned to its lower bound, for pip."""

import tomllib
from pathlib import Path

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
for requirement in pyproject["project"]["dependencies"]:
    print(requirement.replace(">=", "==", 1))
