"""The checks of `doctor`: the system, the engines, permissions, the hardware and the service."""

import logging
import os
import platform
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from msgspec import Struct

from edgeexit.benchmark.machine import describe_system
from edgeexit.config.camera import CameraSettings
from edgeexit.config.settings import PAUSE, Config
from edgeexit.deploy.assets import list_commands
from edgeexit.deploy.host import CommandError, Host
from edgeexit.deploy.layout import SERVICE_NAME, UNIT
from edgeexit.deploy.payload import find_sudo_error
from edgeexit.engines.registry import ENGINES, get_version, is_installed
from edgeexit.errors import EdgeExitError
from edgeexit.power import firmware, sysfs
from edgeexit.power.battery.gauges import open_smbus
from edgeexit.power.battery.reader import read_battery
from edgeexit.power.shutdown_record import describe_last_shutdown
from edgeexit.power.sysfs import read_board_model
from edgeexit.service.status import Status

_LOW_SPACE_MB = 100
_BLACK_LEVEL = 8  # of 255, at the 99th percentile, which excludes hot pixels
_THROTTLING_CELSIUS = 80
_SMOKE_TEST_SCRIPT = (
    "import edgeexit, numpy, sys;"
    "edgeexit.load('fashion', engine=sys.argv[1]).predict(numpy.zeros((32, 32, 3), 'uint8'))"
)
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_JOURNAL_COMMAND = f"sudo journalctl -u {SERVICE_NAME} -n 30"
_READ_ONLY = "Its disk is mounted read-only. If that is not intended, replace the failing card."
_NEEDS_SUDO = "Run this with sudo, to check it as the service's user."
_SUPPLY_REMEDY = "Use the official power supply, or one of 5.1 V and 2.5 A on a short, thick cable."


class CheckResult(Struct, frozen=True):
    verdict: Literal["ok", "warn", "fail", "skip"]
    message: str
    """The observation and, for a warning or a failure, the remedy."""


ok = partial(CheckResult, "ok")
warn = partial(CheckResult, "warn")
fail = partial(CheckResult, "fail")
skip = partial(CheckResult, "skip")


@dataclass(frozen=True)
class DiagnosticContext:
    host: Host
    config: Config
    config_path: Path | None
    """None if there is no config file, in which case `config` holds the defaults."""
    is_installed: bool
    """Whether `config_path` is the config of the systemd service."""
    status: Status | None
    """None unless the service is running."""
    is_config_invalid: bool = False
    """Whether `config_path` could not be loaded, in which case `config` holds the defaults."""


def check_system(host: Host) -> CheckResult:
    parts = [read_board_model(host.resolve_path("/sys")), describe_system(), platform.machine()]
    description = f"{', '.join(filter(None, parts))}, Python {platform.python_version()}"
    if sys.maxsize < 2**32:
        return fail(f"{description} is 32-bit. Write Raspberry Pi OS Lite (64-bit) to the card.")
    return ok(f"{description}.")


def check_engine(engine_name: str) -> CheckResult:
    """Classify an image in a subprocess, because SIGILL cannot be caught."""
    distribution = ENGINES[engine_name].distribution
    if not is_installed(engine_name):
        return warn(f"It is not installed. Run: {sys.executable} -m pip install {distribution}")
    result = subprocess.run(
        [sys.executable, "-c", _SMOKE_TEST_SCRIPT, engine_name],
        capture_output=True,
        errors="replace",
        cwd=Path(__file__).parents[2],
    )
    if result.returncode == 0:
        return ok(f"Version {get_version(engine_name)} classifies an image.")
    if result.returncode == -signal.SIGILL:
        cause = "It uses instructions that this processor lacks"
    else:
        cause = (result.stderr.strip() or f"Exit status {result.returncode}").splitlines()[-1]
    remedy = f"pip install --force-reinstall {distribution} opencv-python-headless"
    return fail(f"{cause.rstrip('.')}. Run: {sys.executable} -m {remedy}")


def check_permissions(context: DiagnosticContext) -> CheckResult:
    if _is_other_user(context):
        return skip(_NEEDS_SUDO)
    if errors := [
        *_find_inaccessible_devices(context),
        *_find_unwritable_directories(context),
        *_find_unusable_commands(context),
    ]:
        return fail(" ".join(errors))
    if (
        context.config_path
        and context.config.web.password
        and _is_world_readable(context.config_path)
    ):
        return warn(f"Every user can read the password. Run: chmod o= {context.config_path}")
    directory = _find_existing_ancestor(context.config.state_dir.absolute())
    if (free_mb := shutil.disk_usage(directory).free // 10**6) < _LOW_SPACE_MB:
        return warn(f"{directory} has only {free_mb} MB free. Free some, or lower `snapshots_mb`.")
    return ok(f"The devices and directories are accessible, with {free_mb:,} MB free.")


def _find_inaccessible_devices(context: DiagnosticContext) -> Iterator[str]:
    patterns: dict[str, tuple[str, ...]] = {}
    if context.config.camera.kind not in ("file", "stream"):
        patterns["video"] = ("video[0-9]*", "media[0-9]*")
    if context.config.power.battery.uses_i2c:
        patterns["i2c"] = (f"i2c-{context.config.power.battery.i2c_bus}",)
    user = SERVICE_NAME if context.is_installed else "$USER"
    for group, globs in patterns.items():
        devices = sorted(
            path for glob in globs for path in context.host.resolve_path("/dev").glob(glob)
        )
        if denied := [path for path in devices if not os.access(path, os.R_OK | os.W_OK)]:
            yield f"Cannot open {denied[0]}. Run `sudo usermod -aG {group} {user}`, and reboot."


def _find_unwritable_directories(context: DiagnosticContext) -> Iterator[str]:
    if context.config_path is None:
        return
    state_dir = context.config.state_dir
    # A command run with sudo may have created subdirectories that root owns.
    subdirectories = (
        path for glob in ("*", "*/*", "*/*/*") for path in state_dir.glob(glob) if path.is_dir()
    )
    directories = {
        "the log and images": chain([_find_existing_ancestor(state_dir)], subdirectories),
        "a change of mode": iter([context.config_path.resolve().parent]),
    }
    remedy = "Run: sudo edgeexit install" if context.is_installed else "Change its owner."
    for purpose, paths in directories.items():
        if denied := next((path for path in paths if not os.access(path, os.W_OK)), None):
            is_read_only = sys.platform != "win32" and os.statvfs(denied).f_flag & os.ST_RDONLY
            yield f"Cannot write {purpose} in {denied}. {_READ_ONLY if is_read_only else remedy}"


def _find_unusable_commands(context: DiagnosticContext) -> Iterator[str]:
    if context.is_installed and (error := find_sudo_error(context.config)):
        yield error
    for keys, argv in list_commands(context.config):
        program = argv[0]
        program_path = (
            context.config_path.parent / program
            if context.config_path and "/" in program
            else program
        )
        hidden = [argument for argument in argv if argument.startswith(("/home/", "/root/"))]
        if context.is_installed and hidden:
            yield f"`{keys[-1]}`: the service cannot see {hidden[0]}. Move it to /usr/local/bin."
        elif shutil.which(program_path) is None:
            yield f"`{keys[-1]}`: there is no program {program}. Check its path and mode."


def check_shutdown(context: DiagnosticContext) -> CheckResult:
    """Ask logind whether the service may power off, without running `shutdown_command`."""
    if not context.config.power.battery.shutdown_command:
        return skip("There is no `shutdown_command`.")
    if not context.is_installed:
        return skip("Only the installed service's permission to power off is checked.")
    if _is_other_user(context):
        return skip(_NEEDS_SUDO)
    with suppress(CommandError):
        if '"yes"' in context.host.run_command("busctl", "call", *_LOGIND, "CanPowerOff"):
            return ok("The service may power the machine off.")
    return fail(
        "The service may not power the machine off. "
        "Run: sudo apt install polkitd && sudo edgeexit install"
    )


def check_service(context: DiagnosticContext) -> CheckResult:
    status, restart_count = context.status, 0
    if context.is_installed:
        properties = "--property=ActiveState,UnitFileState,NRestarts"
        lines = context.host.run_command("systemctl", "show", properties, SERVICE_NAME).splitlines()
        unit = dict(line.split("=", 1) for line in lines)
        if unit["ActiveState"] == "inactive" or unit["UnitFileState"] != "enabled":
            state = "is stopped" if unit["ActiveState"] == "inactive" else "will not start at boot"
            return fail(f"It {state}. Run: sudo systemctl enable --now {SERVICE_NAME}")
        if status is None:
            return fail(
                f"It does not start, or does not respond. For the cause, run: {_JOURNAL_COMMAND}"
            )
        restart_count = int(unit["NRestarts"])
    if status is None:
        if context.host.resolve_path(UNIT).exists():
            return skip("The installed service has another config. Omit --config.")
        return warn("It is not running. Run `edgeexit serve`, or `sudo edgeexit install`.")
    # `check_camera` reports the camera's error.
    if errors := [text for component, text in status.problems.items() if component != "camera"]:
        return fail(" ".join(errors))
    description = f"Running as process {status.pid}, in the mode {status.mode}"
    if restart_count:
        return warn(
            f"{description}, after {restart_count} restart(s). "
            f"For the cause, run: {_JOURNAL_COMMAND}"
        )
    return ok(f"{description}.")


def _is_other_user(context: DiagnosticContext) -> bool:
    """Return whether the installed service runs as another user, with other permissions."""
    account = context.host.get_service_account() if context.is_installed else None
    return account is not None and account.uid != os.geteuid()


def _find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` or, if it does not exist yet, its nearest existing parent."""
    return next(path for path in (directory, *directory.parents) if path.exists())


def _is_world_readable(path: Path) -> bool:
    reachable = all(directory.stat().st_mode & stat.S_IXOTH for directory in path.resolve().parents)
    return os.name == "posix" and reachable and bool(path.stat().st_mode & stat.S_IROTH)


def check_camera(context: DiagnosticContext) -> CheckResult:
    """Read a frame, because a camera that opens may still deliver none."""
    if context.status and context.status.active_mode != PAUSE:
        return _check_service_camera(context)
    try:
        result = _check_camera_source(context.config.camera)
    except (EdgeExitError, OSError) as error:
        result = fail(str(error))
    if result.verdict == "fail" and context.is_config_invalid:
        # The config may name a stream or a file, so a missing default camera is not a fault.
        return skip(f"Fix the config first. The default source gave no frame: {result.message}")
    return result


def _check_camera_source(settings: CameraSettings) -> CheckResult:
    import numpy as np

    from edgeexit.camera import open_source

    logging.getLogger("edgeexit.camera").setLevel(logging.CRITICAL)  # The result has the error.
    with open_source(settings) as source:
        # The loop ends, because a source fails after its timeout.
        while not (frame := source.read()) and source.state not in ("failed", "ended"):
            pass
        if frame is None:
            return fail(source.error or f"{source.name} has no image. Name another source.")
        image = frame.picture
    description = f"Took a frame of {image.shape[1]}x{image.shape[0]} (source {source.name})"
    if np.percentile(image[::4, ::4], 99) < _BLACK_LEVEL:
        return warn(f"{description}, but it is black. Take the lens cap off, or try by daylight.")
    return ok(f"{description}.")


def _check_service_camera(context: DiagnosticContext) -> CheckResult:
    """Wait until the running service has a frame, because it holds the camera exclusively."""
    from edgeexit.service.control import read_status

    assert context.config_path
    settings = context.config.camera
    deadline = time.monotonic() + 4 * settings.timeout_seconds + settings.settle_seconds + 10
    while time.monotonic() < deadline:
        status = read_status(context.config_path)
        if error := status.problems.get("camera"):
            return fail(error)
        has_region_state = any(
            region.outcome != "unavailable" for region in status.regions.values()
        )
        if status.running and (status.frames or has_region_state):
            return ok(f"The running service is taking frames (source {settings.name}).")
        time.sleep(0.5)
    return fail("The service has no frame. Stop it, and run this again to try the camera alone.")


def check_temperature(context: DiagnosticContext) -> CheckResult:
    celsius = sysfs.read_cpu_celsius(context.config.power.sysfs)
    if celsius is None:
        return skip("There is no sensor, so `auto` cannot react to temperature.")
    if celsius < context.config.power.hot_celsius:
        return ok(f"{celsius:.0f} °C.")
    create_result = fail if celsius >= _THROTTLING_CELSIUS else warn
    return create_result(f"{celsius:.0f} °C, which slows it down. Add a heat sink, a fan or shade.")


def check_power_supply(context: DiagnosticContext) -> CheckResult:
    root = context.config.power.sysfs
    flags = read_error = None
    try:
        flags = firmware.read_flags(root)
    except EdgeExitError as error:
        read_error = f"Cannot read the throttling flags: {error}."
    is_low = firmware.read_under_voltage(root, flags)
    if is_low:
        return fail(f"The voltage is too low, which can corrupt the card. {_SUPPLY_REMEDY}")
    if read_error:
        return warn(read_error)
    if is_low is None:
        return skip("This board does not report its voltage.")
    if (flags or 0) >> firmware.HISTORY_SHIFT & firmware.Flag.UNDER_VOLTAGE:
        return warn(f"The voltage has been too low since this boot. {_SUPPLY_REMEDY}")
    return ok("The voltage is normal.")


def check_battery(context: DiagnosticContext) -> CheckResult:
    power = context.config.power
    try:
        reading = read_battery(power, open_smbus)
    except EdgeExitError as error:
        bus_is_off = power.battery.uses_i2c and "bus is off" in str(error)
        cause = "the I2C bus is off. Run `sudo edgeexit install`, and reboot"
        raise EdgeExitError(
            f"Cannot read the battery ({power.battery.source}): "
            f"{cause if bus_is_off and context.is_installed else error}."
        ) from None
    if reading is None:
        return skip("None is set under [power.battery], and the system reports none.")
    last_shutdown = describe_last_shutdown(context.config.state_dir)
    history = f" {last_shutdown}" if last_shutdown else ""
    if reading.percent <= power.battery.critical_percent and not reading.plugged:
        return warn(f"{reading.percent:.0f}%, which is critical. Charge it.{history}")
    return ok(f"{reading.percent:.0f}%{', on external power' if reading.plugged else ''}.{history}")
