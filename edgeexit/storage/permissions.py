"""Access to the state directory: its owner and group may read it, other users may not."""

import stat
from contextlib import suppress
from pathlib import Path

DIRECTORY_MODE = 0o750
FILE_MODE = 0o640
_PRIVATE_PATTERNS = ("log.sqlite*", "damaged-*.sqlite*", "snapshots", "teaching")


def deny_other_users(path: Path) -> None:
    """Clear the permission bits of other users. FAT has none, and only the owner may do so."""
    with suppress(OSError):
        if (mode := path.stat().st_mode) & stat.S_IRWXO:
            path.chmod(stat.S_IMODE(mode) & ~stat.S_IRWXO)


def prepare_state_directory(state_dir: Path) -> None:
    """Create `state_dir`, or restrict the logs and images in it.

    An existing directory keeps its own mode, since it may be a home or a project directory.
    """
    state_dir.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
    for pattern in _PRIVATE_PATTERNS:
        for path in state_dir.glob(pattern):
            deny_other_users(path)
