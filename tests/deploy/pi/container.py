"""A Debian system with a real systemd, in a container that has no network."""

import os
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from tests import waiting
from tests.deploy.cards import simulate_initramfs

_REBOOT_STATUS = 133
# The container gets its own mounts, processes, network and control groups, twice: once here, and
# again from systemd-nspawn. So its `poweroff` can stop only its own PID 1.
_ENTER_NAMESPACES_SCRIPT = """
echo $$ >"$CGROUP/cgroup.procs"
exec unshare --mount --cgroup --net --pid --fork --kill-child --mount-proc sh -ec '
    umount -R /sys/fs/cgroup
    mount -t cgroup2 none /sys/fs/cgroup
    mount -t tmpfs none /run
    exec "$@"' sh "$@"
"""

wait_until = partial(waiting.wait_until, timeout=240, interval=1)


def _get_current_cgroup():
    mount = next(
        disk.mountpoint for disk in psutil.disk_partitions(True) if disk.fstype == "cgroup2"
    )
    return Path(mount, Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())


class Container:
    def __init__(self, root):
        self.root = root
        self.card = root / "boot/firmware"
        self._cgroup = _get_current_cgroup() / f"edgeexit-test-{os.getpid()}-{root.name}"
        self._process = None

    def power_on(self):
        """Boot with the card's kernel arguments."""
        self.cut_power()
        self._cgroup.mkdir()
        nspawn = ["systemd-nspawn", "--quiet", "--register=no", "--keep-unit", "--console=pipe"]
        nspawn += ["--private-network", "--directory", self.root, "--boot", "--"]
        with self.root.with_suffix(".console").open("a") as console:
            self._process = subprocess.Popen(
                [
                    "sh",
                    "-ec",
                    _ENTER_NAMESPACES_SCRIPT,
                    "sh",
                    *nspawn,
                    *simulate_initramfs(self.card),
                ],
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "CGROUP": self._cgroup},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        wait_until(
            lambda: self.outcome or self.run_shell("systemctl show", check=False).returncode == 0
        )

    @property
    def outcome(self):
        """None while it runs; then "poweroff", "reboot" or the status of a crash."""
        status = self._process.poll()
        return {0: "poweroff", _REBOOT_STATUS: "reboot"}.get(status, status)

    def cut_power(self):
        if self._cgroup.exists():
            (self._cgroup / "cgroup.kill").write_text("1")
            self._process.wait()
            wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
            for directory, _, _ in os.walk(self._cgroup, topdown=False):
                Path(directory).rmdir()

    def run_shell(self, line, check=True):
        """Run a shell line inside, as root."""
        init = self._find_init_pid()
        if init is None:
            assert not check, "the container is not running"
            return subprocess.CompletedProcess(line, 1, "", "")
        result = subprocess.run(
            ["nsenter", "--all", "--root", "--wd", f"--target={init}", "sh", "-c", line],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def _find_init_pid(self):
        """Return the PID of the descendant that is systemd, once it is in the container's root."""
        with suppress(psutil.Error, OSError):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                is_inside = Path(f"/proc/{child.pid}/root").samefile(self.root)
                if is_inside and child.name() == "systemd":
                    return child.pid
        return None
