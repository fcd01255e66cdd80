"""Installing, upgrading and removing the service on a running machine."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgeexit.config.loader import find_state_dir
from edgeexit.deploy import layout
from edgeexit.deploy.assets import ASSET_DIRECTORY_GLOB
from edgeexit.deploy.bootfiles import enable_i2c, is_boot_partition, read_boot_file
from edgeexit.deploy.content import has_content, is_program, open_content, write_file, write_symlink
from edgeexit.deploy.host import Account, CommandError, Host
from edgeexit.deploy.layout import (
    ASSETS_DIRECTORY,
    CONFIG,
    CURRENT_RELEASE,
    SERVICE_NAME,
    STATE_DIRECTORY,
    read_template,
)
from edgeexit.deploy.package import pack_wheel
from edgeexit.deploy.payload import Payload, prepare_payload
from edgeexit.deploy.release import build_release, remove_releases
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write, create_scratch_directory, remove_stale_temporaries
from edgeexit.progress import logger

_PREVIOUS_CONFIG = CONFIG.with_name("previous.toml")
_NEXT_CONFIG = CONFIG.with_name(".next.toml")
_INSTALLED_MARKER_TEXT = (
    b"edgeexit is installed on this card, so `edgeexit provision` keeps the Pi's config.\n"
)


def install(
    host: Host, config: Path | None = None, model: str | None = None, wheels: Path | None = None
) -> Payload:
    """Install or upgrade, and start the service. On failure, the previous installation stays.

    `config` and `model` are as for `prepare_payload`. The libraries come from the directory
    `wheels`, or else from the package index.
    """
    _check_host(host)
    installed_config = host.resolve_path(CONFIG)

    def create_payload() -> Payload:
        return prepare_payload(config, model, installed_config, ASSETS_DIRECTORY, in_place=True)

    initial_bytes = _read_if_exists(installed_config)
    payload = create_payload()
    with _lock_installation(host):
        with create_scratch_directory() as scratch:
            release = build_release(host, pack_wheel(scratch), wheels)
        account = _create_account(host)
        # The build takes minutes, during which the web page may have saved a mode or a model.
        if _read_if_exists(installed_config) != initial_bytes:
            payload = create_payload()
        _copy_assets(host, account, payload)
        _validate_config(host, account, release, payload.config_text)
        _configure_i2c(host, payload)
        _switch_release(host, account, release, payload.config_text)
        remove_releases(host, keep=release)
        _remove_unused_assets(host, account)
    return payload


def uninstall(host: Host) -> None:
    """Remove the service and the program. The config, the state and the account stay."""
    _check_host(host)
    with _lock_installation(host):
        if host.resolve_path(layout.UNIT).exists():
            host.run_command("systemctl", "disable", "--now", SERVICE_NAME)
        for path in (layout.UNIT, layout.POLKIT_RULE, layout.MODULES, layout.SYSUSERS):
            host.resolve_path(path).unlink(missing_ok=True)
        if _is_command_managed(host):
            host.resolve_path(layout.COMMAND_LINK).unlink(missing_ok=True)
        host.run_command("systemctl", "daemon-reload")
        host.resolve_path(CURRENT_RELEASE).unlink(missing_ok=True)
        remove_releases(host)
        shutil.rmtree(host.resolve_path(layout.INSTALL_DIRECTORY))


def _read_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _check_host(host: Host) -> None:
    if not host.has_systemd:
        raise EdgeExitError(
            "This machine is not running systemd, so there is no service to install. Run "
            "`edgeexit serve` here, or prepare a Pi's card with `edgeexit provision`."
        )
    if not host.is_root:
        raise EdgeExitError(
            "Installing needs root. Run it with sudo, which may need the command's full path: "
            'sudo "$(command -v edgeexit)" install'
        )


@contextmanager
def _lock_installation(host: Host) -> Iterator[None]:
    """Hold the installation lock, with a umask that lets the service read new files."""
    umask = os.umask(0o022)
    host.resolve_path(layout.INSTALL_DIRECTORY).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(host.resolve_path(layout.INSTALL_DIRECTORY), os.O_RDONLY)
    # If this process is killed, its pip continues, and must hold the lock until it exits.
    os.set_inheritable(descriptor, True)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EdgeExitError("Another `edgeexit install` is running. Wait for it.") from None
        yield
    finally:
        os.close(descriptor)
        os.umask(umask)


def _create_account(host: Host) -> Account:
    """Create and return the service's account, as owner of the config and state directories."""
    write_file(host.resolve_path(layout.SYSUSERS), read_template("edgeexit.sysusers").encode())
    host.run_command("systemd-sysusers", host.resolve_path(layout.SYSUSERS))
    account = host.get_service_account()
    assert account, "systemd-sysusers has created it"
    # The setgid bit keeps the config readable for the service, whoever in its group saves it.
    for path, mode in ((CONFIG.parent, 0o2770), (STATE_DIRECTORY, 0o750)):
        directory = host.resolve_path(path)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        host.run_command("chown", "--recursive", f"{account.uid}:{account.gid}", f"{directory}/")
        directory.chmod(mode)
    with host.switch_user(account), suppress(FileNotFoundError):
        host.resolve_path(CONFIG).chmod(0o660)
    sudo_user = os.environ.get("SUDO_USER")
    if (
        sudo_user
        and sudo_user != "root"
        and SERVICE_NAME not in host.run_command("id", "-nG", "--", sudo_user).split()
    ):
        host.run_command("usermod", "--append", "--groups", SERVICE_NAME, "--", sudo_user)
        logger.info(
            f"From the next login, {sudo_user} can use `edgeexit status` and `mode` without sudo."
        )
    return account


def _validate_config(host: Host, account: Account, release: Path, text: str) -> None:
    """Raise unless `release` can load the config `text` and its model, as `account`."""
    candidate = host.resolve_path(_NEXT_CONFIG)
    with host.switch_user(account):
        write_file(candidate, text.encode())
    try:
        host.run_command(
            release / "bin/edgeexit", "serve", "--check", "--config", candidate, account=account
        )
    except CommandError as error:
        cause = error.output.removeprefix("Error: ").replace(candidate.name, CONFIG.name)
        raise EdgeExitError(f"The service would not start, so it is unchanged. {cause}") from None
    finally:
        candidate.unlink(missing_ok=True)


def _configure_i2c(host: Host, payload: Payload) -> None:
    if not payload.config.power.battery.uses_i2c:
        return
    write_file(host.resolve_path(layout.MODULES), b"i2c-dev\n")
    with suppress(CommandError):  # Some kernels have it built in.
        host.run_command("modprobe", "i2c-dev")
    boot = host.resolve_path(layout.BOOT_DIRECTORY)
    if is_boot_partition(boot):
        before = read_boot_file(boot / "config.txt") or ""
        if (after := enable_i2c(before)) != before:
            write_file(boot / "config.txt", after.encode())
            logger.info("The I2C bus is on from the next boot. Run: sudo reboot")


def _switch_release(host: Host, account: Account, release: Path, text: str) -> None:
    """Start `release` with the config `text`, and roll back if the service does not start."""
    current = host.resolve_path(CURRENT_RELEASE)
    unit, config = host.resolve_path(layout.UNIT), host.resolve_path(CONFIG)
    with host.switch_user(account):
        old_text = _read_if_exists(config)
    old_release = current.resolve() if current.exists() else None
    old_unit = _read_if_exists(unit)

    def activate_release(release: Path, unit_text: bytes, config_text: bytes) -> None:
        # A release can read older configs, so it is switched first. The unit needs both.
        write_symlink(current, release)
        with host.switch_user(account):
            write_file(config, config_text)
        write_file(unit, unit_text)
        host.run_command("systemctl", "daemon-reload")
        host.run_command("systemctl", "enable", SERVICE_NAME)
        host.run_command("sync", "--file-system", release)

    if old_text not in (None, text.encode()):
        with host.switch_user(account):
            write_file(host.resolve_path(_PREVIOUS_CONFIG), old_text or b"")
        logger.info(f"The previous config is saved as {_PREVIOUS_CONFIG}.")
    write_file(host.resolve_path(layout.POLKIT_RULE), read_template("edgeexit.rules").encode())
    activate_release(release, read_template("edgeexit.service").encode(), text.encode())
    _register_installation(host)
    logger.info("Starting the service.")
    try:
        host.run_command("systemctl", "restart", SERVICE_NAME)
    except CommandError:
        journal = host.run_command(
            "journalctl", "--unit", SERVICE_NAME, "--lines=15", "--output=cat"
        ).strip()
        outcome = "systemd keeps trying. Run `sudo edgeexit doctor`"
        if old_release and old_unit and old_text:
            activate_release(old_release, old_unit, old_text)
            host.run_command("systemctl", "restart", "--no-block", SERVICE_NAME)
            outcome = "The previous installation is back in place"
        raise EdgeExitError(f"The service did not start. {outcome}. Its log:\n{journal}") from None


def _register_installation(host: Host) -> None:
    """Link the command into PATH and, on a Pi, write the marker file that `provision` reads."""
    if _is_command_managed(host):
        write_symlink(host.resolve_path(layout.COMMAND_LINK), host.resolve_path(layout.PROGRAM))
    else:
        logger.info(
            f"{layout.COMMAND_LINK} is another copy, and stays. The service runs {layout.PROGRAM}."
        )
    if is_boot_partition(host.resolve_path(layout.BOOT_DIRECTORY)):
        with suppress(OSError):  # The partition may be mounted read-only.
            write_file(
                host.resolve_path(layout.BOOT_DIRECTORY / layout.CARD_MARKER),
                _INSTALLED_MARKER_TEXT,
            )


def _is_command_managed(host: Host) -> bool:
    """Return whether `COMMAND_LINK` is absent, or is the link that `install` creates."""
    command = host.resolve_path(layout.COMMAND_LINK)
    if command.is_symlink():
        return command.readlink() == host.resolve_path(layout.PROGRAM)
    return not command.exists()


def _copy_assets(host: Host, account: Account, payload: Payload) -> None:
    for name, content in payload.files.items():
        copy = host.resolve_path(ASSETS_DIRECTORY / name)
        if not has_content(copy, content):
            is_executable = is_program(content)
            # Only root may be able to read the original.
            with open_content(content) as source, host.switch_user(account):
                copy.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(copy) as file:
                    if is_executable:
                        os.fchmod(file.fileno(), 0o770)
                    shutil.copyfileobj(source, file)
        with host.switch_user(account):
            remove_stale_temporaries(copy.parent)


def _remove_unused_assets(host: Host, account: Account) -> None:
    """Remove the assets that no config, current or previous, and no rollback record refers to."""
    with host.switch_user(account), suppress(OSError):  # If a file is unreadable, remove nothing.
        state_dir = host.resolve_path(str(find_state_dir(host.resolve_path(CONFIG))))
        config_directory = host.resolve_path(CONFIG.parent)
        referrers = [*config_directory.glob("*.toml"), *state_dir.glob("uploads/*.json")]
        references = b"\n".join(path.read_bytes() for path in referrers)
        for directory in host.resolve_path(ASSETS_DIRECTORY).glob(ASSET_DIRECTORY_GLOB):
            if directory.name.encode() not in references:
                shutil.rmtree(directory, ignore_errors=True)
