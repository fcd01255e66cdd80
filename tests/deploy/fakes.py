"""A fake machine in a directory. tests/deploy/pi runs the same scenarios under a real systemd."""

import os
import zipfile
from pathlib import Path

from edgeexit.deploy.host import Account, CommandError, Host


def write_small_package(checkout):
    """Write a package of one file, to pack in place of edgeexit's 14 MB. Return that file."""
    source = checkout / "edgeexit/__init__.py"
    source.parent.mkdir(parents=True)
    source.touch()
    (checkout / "pyproject.toml").write_text(
        '[project]\nname = "edgeexit"\nversion = "1.0"\ndependencies = ["lens"]\nscripts = {}\n'
    )
    return source


class FakeHost(Host):
    """Runs no program. `replies` maps a substring of a command line to its output or error."""

    is_root = True

    def __init__(self, root):
        super().__init__(root)
        self.root = root
        (root / "run/systemd/system").mkdir(parents=True, exist_ok=True)
        self.account = Account(os.geteuid(), os.getegid(), [])
        self.replies = {"version_info": "3 11 64"}
        self.commands = []

    def run_command(self, *command, account=None, scratch=None):
        line = " ".join(map(str, command))
        self.commands.append(line)
        reply = next((reply for part, reply in self.replies.items() if part in line), "")
        if isinstance(reply, Exception):
            raise CommandError(Path(command[0]).name, str(reply))
        if "pip install" in line:
            with zipfile.ZipFile(command[-1]) as wheel:
                wheel.extractall(command[0].parents[1])
        return reply

    def get_service_account(self):
        return self.account

    def count_commands(self, part):
        return sum(part in line for line in self.commands)
