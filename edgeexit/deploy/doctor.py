"""Running the checks of `doctor`, as the service's user if it is installed."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from edgeexit.config.loader import DEFAULT_PATHS, find_config, find_state_dir, load_config
from edgeexit.config.settings import Config
from edgeexit.deploy import checks
from edgeexit.deploy.checks import CheckResult, DiagnosticContext, fail, ok, skip, warn
from edgeexit.deploy.host import Host
from edgeexit.deploy.layout import CONFIG, PROGRAM
from edgeexit.engines.registry import ENGINES
from edgeexit.errors import EdgeExitError
from edgeexit.service.status import Status

_CHECKS: dict[str, Callable[[DiagnosticContext], CheckResult]] = {
    "permissions": checks.check_permissions,
    "camera": checks.check_camera,
    "temperature": checks.check_temperature,
    "power supply": checks.check_power_supply,
    "battery": checks.check_battery,
    "shutdown": checks.check_shutdown,
    "service": checks.check_service,
}


def run_checks(host: Host, config_path: Path | None) -> Iterator[tuple[str, CheckResult]]:
    """Yield each check's name and result, as soon as it is known."""
    try:
        has_config = config_path or any(map(Path.exists, DEFAULT_PATHS))
        path = find_config(config_path) if has_config else None
    except PermissionError:
        path = host.resolve_path(CONFIG)
    is_installed = path == host.resolve_path(CONFIG) and host.resolve_path(PROGRAM).exists()
    if is_installed and host.is_root and host.get_service_account():
        yield from _run_checks_as_service_user(host)
        return

    yield "system", checks.check_system(host)
    broken_engines = []
    for engine_name in ENGINES:
        yield engine_name, (result := checks.check_engine(engine_name))
        broken_engines += [engine_name] if result.verdict == "fail" else []
    if broken_engines:
        # The other checks import the same libraries, and might crash too.
        yield from (
            (name, skip(f"Fix {broken_engines[0]} first.")) for name in ("config", *_CHECKS)
        )
        return
    config, result = _check_config(path)
    yield "config", result
    context = DiagnosticContext(
        host,
        config or Config(model="general"),
        path,
        is_installed,
        _read_live_status(path),
        is_config_invalid=path is not None and config is None,
    )
    for name, check in _CHECKS.items():
        try:
            yield name, check(context)
        except (EdgeExitError, OSError) as error:
            yield name, fail(str(error))


def _run_checks_as_service_user(host: Host) -> Iterator[tuple[str, CheckResult]]:
    """Run the installed `doctor` as the service's user, because root passes every access check."""
    account = host.get_service_account()
    assert account
    with subprocess.Popen(
        [host.resolve_path(PROGRAM), "doctor", "--json", "--config", host.resolve_path(CONFIG)],
        stdout=subprocess.PIPE,
        cwd="/",
        env={"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
        user=account.uid,
        group=account.gid,
        extra_groups=account.groups,
    ) as child:
        check_names = []
        for row in map(json.loads, child.stdout or ()):
            check_names.append(row["check"])
            yield row["check"], msgspec.convert(row, CheckResult)
    if check_names[-1:] != list(_CHECKS)[-1:]:
        remedy = "From another copy of edgeexit, run `install --uninstall`, and then `install`."
        yield "service", fail(f"The installed program, {PROGRAM}, is damaged. {remedy}")


def _check_config(path: Path | None) -> tuple[Config | None, CheckResult]:
    """Return the config at `path`, or None if it cannot be loaded, and the check's result."""
    from edgeexit.service import reload

    config = None
    if path is None:
        return None, warn("There is none, so the defaults are checked. Name one with --config.")
    try:
        config = load_config(path)
        engine_name = reload.check_config(path).loaded_model.model.engine
    except EdgeExitError as error:
        is_denied = "Permission denied" in str(error)
        return config, fail(f"Cannot read {path}. Run this with sudo." if is_denied else str(error))
    return config, ok(
        f"{path} and its model, {Path(config.model).name}, are valid. It runs on {engine_name}."
    )


def _read_live_status(path: Path | None) -> Status | None:
    """Return the status of a service that is running with the config at `path`, if any."""
    if path is None or sys.platform == "win32":
        return None
    from edgeexit.service.control import get_live_status

    with suppress(EdgeExitError, OSError):
        return get_live_status(find_state_dir(path))
    return None
