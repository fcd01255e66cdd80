import subprocess
import sys
from pathlib import Path

import pytest

from edgeexit.files import atomic_write

WRITER_SOURCE = """
import sys
from pathlib import Path
from edgeexit.files import atomic_write, create_scratch_directory
directory = Path(sys.argv[1])
with create_scratch_directory(directory) as scratch, atomic_write(directory / sys.argv[2]) as file:
    (scratch / "inner").touch()
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""


def test_atomic_write_interrupted_keeps_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")

    def write_half():
        with atomic_write(path) as file:
            file.write(b"ha")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("file", b"old")]


def test_atomic_write_through_symlink_keeps_link_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


def test_atomic_write_removes_temporaries_of_killed_process_only(tmp_path):
    def start_writer(name):
        command = [sys.executable, "-c", WRITER_SOURCE, tmp_path, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)
        process.stdout.readline()
        return process

    with start_writer("running") as running, start_writer("killed") as killed:
        killed.kill()
        killed.wait()
        with atomic_write(tmp_path / "other"):
            pass
        running.communicate(b"whole")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        "running": b"whole",
        "other": b"",
    }


def test_atomic_write_maximum_name_length_succeeds(tmp_path):
    with atomic_write(tmp_path / ("n" * 255)) as file:
        file.write(b"new")
    assert (tmp_path / ("n" * 255)).read_bytes() == b"new"
