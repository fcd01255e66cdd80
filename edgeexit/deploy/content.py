"""The content of a file to deploy, and atomic writes that skip unchanged files."""

import filecmp
import io
import shutil
from pathlib import Path

from edgeexit.files import atomic_write, remove_stale_temporaries

Content = bytes | Path
"""The bytes themselves, or a file to copy."""


def get_size(content: Content) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def open_content(content: Content) -> io.BufferedReader | io.BytesIO:
    return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


def is_program(content: Content) -> bool:
    """Return whether `content` has a shebang or is ELF. FAT stores no execute permission."""
    with open_content(content) as source:
        return source.read(4).startswith((b"#!", b"\x7fELF"))


def has_content(path: Path, content: Content) -> bool:
    if not path.is_file():
        return False
    if isinstance(content, Path):
        return filecmp.cmp(path, content, shallow=False)
    return path.read_bytes() == content


def write_file(path: Path, content: Content) -> None:
    """Write `content` to `path` atomically, unless `path` already has it."""
    if has_content(path, content):
        remove_stale_temporaries(path.parent)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_content(content) as source, atomic_write(path) as file:
        shutil.copyfileobj(source, file)


def write_symlink(path: Path, target: Path) -> None:
    """Create or replace the symbolic link `path` to `target`, atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    temporary.unlink(missing_ok=True)
    temporary.symlink_to(target)
    temporary.replace(path)
