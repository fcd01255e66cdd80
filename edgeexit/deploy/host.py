"""The machine to install on: its files, its programs and the service's account.

It imports only the standard library, because the first boot uses it before anything is installed.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from edgeexit.deploy.layout import SERVICE_NAME
from edgeexit.errors import EdgeExitError

_MAX_OUTPUT_LINES = 12


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


class CommandError(EdgeExitError):
    def __init__(self, program: str, output: str) -> None:
        self.output = "\n".join(output.strip().splitlines()[-_MAX_OUTPUT_LINES:])
        super().__init__(f"{program} failed:\n{self.output}")


def run_command(
    *command: object, account: Account | None = None, scratch: Path | None = None
) -> str:
    """Run `command` as `account`, and return its stdout. Raise `CommandError` if it fails.

    `scratch` becomes its TMPDIR, so that its temporary files are removed even if it is killed.
    """
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    argv = [str(argument) for argument in command]
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            close_fds=False,  # The child inherits the installation lock.
            # Neither a checkout in the working directory nor PYTHONPATH may shadow a release.
            cwd=os.sep,
            env=environment | ({"TMPDIR": str(scratch)} if scratch else {}),
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
        )
    except OSError as error:
        raise CommandError(argv[0], error.strerror or "") from None
    if result.returncode:
        output = result.stdout + result.stderr
        raise CommandError(argv[0], output or f"It exited with status {result.returncode}.")
    return result.stdout


class Host:
    """The machine whose file system is at `root`. Tests replace it with a subclass."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def resolve_path(self, absolute: PurePosixPath | str) -> Path:
        """Return the host's path `absolute`, below `root`."""
        return self._root / PurePosixPath(absolute).relative_to("/")

    @property
    def has_systemd(self) -> bool:
        return self.resolve_path("/run/systemd/system").is_dir()

    @property
    def is_root(self) -> bool:
        return os.geteuid() == 0

    def run_command(
        self, *command: object, account: Account | None = None, scratch: Path | None = None
    ) -> str:
        return run_command(*command, account=account, scratch=scratch)

    def get_service_account(self) -> Account | None:
        import pwd  # Windows lacks it

        try:
            user = pwd.getpwnam(SERVICE_NAME)
        except KeyError:
            return None
        return Account(user.pw_uid, user.pw_gid, os.getgrouplist(SERVICE_NAME, user.pw_gid))

    @contextmanager
    def switch_user(self, account: Account) -> Iterator[None]:
        """Access files with the permissions of `account`.

        The service owns its directories, so a symbolic link there could redirect a write by root.
        """
        uid, gid, umask = os.geteuid(), os.getegid(), os.umask(0o007)
        os.setegid(account.gid)
        os.seteuid(account.uid)
        try:
            yield
        finally:
            os.seteuid(uid)
            os.setegid(gid)
            os.umask(umask)
