"""Packing the running edgeexit into a wheel, because it is not on a package index."""

import base64
import csv
import hashlib
import io
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_WHEEL_METADATA = (
    "Wheel-Version: 1.0\nGenerator: edgeexit\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)


class _Project(NamedTuple):
    version: str
    requirements: list[str]
    scripts: dict[str, str]


def pack_wheel(output_directory: Path) -> Path:
    """Write the wheel, without extras, into `output_directory`, and return its path.

    The wheel is reproducible: a copy that is installed from it packs the same bytes.
    """
    project = _read_project()
    dist_info = f"edgeexit-{project.version}.dist-info"
    members = {
        name.as_posix(): path.read_bytes()
        for path in PACKAGE_DIRECTORY.rglob("*")
        if path.is_file() and not _is_excluded(name := path.relative_to(PACKAGE_DIRECTORY.parent))
    }
    requirements = [Requirement(text) for text in project.requirements]
    required = sorted(str(item) for item in requirements if "extra" not in str(item.marker))
    members[f"{dist_info}/METADATA"] = _encode_lines(
        "Metadata-Version: 2.1",
        "Name: edgeexit",
        f"Version: {project.version}",
        *(f"Requires-Dist: {requirement}" for requirement in required),
    )
    members[f"{dist_info}/WHEEL"] = _WHEEL_METADATA.encode()
    members[f"{dist_info}/entry_points.txt"] = _encode_lines(
        "[console_scripts]", *(f"{name} = {target}" for name, target in project.scripts.items())
    )
    members = dict(sorted(members.items()))
    members[f"{dist_info}/RECORD"] = _build_record(members, f"{dist_info}/RECORD")

    wheel = output_directory / f"edgeexit-{project.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, content in members.items():
            # A bare ZipInfo has a fixed date. Models are compressed already.
            method = zipfile.ZIP_STORED if member.endswith(".edgeexit") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(member), content, method)
    return wheel


def _read_project() -> _Project:
    # In a checkout, the installed metadata may be stale or absent.
    pyproject = PACKAGE_DIRECTORY.with_name("pyproject.toml")
    if pyproject.is_file():
        project = tomllib.loads(pyproject.read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == "edgeexit":
            return _Project(project["version"], project["dependencies"], project["scripts"])
    installed = metadata.distribution("edgeexit")
    scripts = {entry.name: entry.value for entry in installed.entry_points}
    return _Project(installed.version, installed.requires or [], scripts)


def _is_excluded(name: Path) -> bool:
    return any(part == "__pycache__" or part.startswith(".") for part in name.parts)


def _encode_lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _build_record(members: dict[str, bytes], record_name: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for name, content in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
        writer.writerow([name, f"sha256={digest.decode()}", len(content)])
    writer.writerow([record_name, "", ""])
    return text.getvalue().encode()
