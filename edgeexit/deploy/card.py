"""Provisioning an SD card, so that its first boot installs the service."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from edgeexit.bundle.archive import read_bundle
from edgeexit.deploy import bootfiles
from edgeexit.deploy.bootfiles import check_boot_partition, read_boot_file
from edgeexit.deploy.content import Content, get_size, has_content, write_file
from edgeexit.deploy.layout import CARD_DIRECTORY, CARD_MARKER, CARD_SCRIPT, read_template
from edgeexit.deploy.package import pack_wheel
from edgeexit.deploy.payload import Payload, prepare_payload
from edgeexit.deploy.wheels import TARGETS, Target, fetch_libraries
from edgeexit.embedded import locate_bundle
from edgeexit.errors import EdgeExitError
from edgeexit.files import TEMPORARY_PREFIX, create_scratch_directory
from edgeexit.progress import track_progress

_CONFIG = CARD_DIRECTORY / "edgeexit.toml"
_MODEL = CARD_DIRECTORY / "model.edgeexit"
_FILES = CARD_DIRECTORY / "files"
_WHEELS = CARD_DIRECTORY / "wheels"
_RESERVED_BYTES = 2_000_000  # for install.log, and for the files that the first boot edits
_CLUSTER_BYTES = 32_768

Files = dict[PurePosixPath, Content]


@dataclass
class ProvisionResult:
    written_sizes: dict[PurePosixPath, int]
    """The size in bytes of each file that was missing or different."""
    payload: Payload | None
    """None if the Pi keeps its installed config."""
    hostname: str | None


def provision_card(
    boot: Path,
    config: Path | None = None,
    model: str | None = None,
    wheels: Path | None = None,
    dry_run: bool = False,
    targets: tuple[Target, ...] = TARGETS,
) -> ProvisionResult:
    """Write edgeexit, `config` and `model` to the boot partition `boot`, after all checks pass.

    The libraries for `targets` come from the directory `wheels`, or else from the package index.
    With `dry_run`, nothing is written.
    """
    check_boot_partition(boot)
    if not os.access(boot, os.W_OK):
        raise EdgeExitError(
            f"Cannot write to {boot}. Check the adapter's lock switch, and that the card is "
            "mounted for this user."
        )
    payload, config_files = _prepare_config_files(boot, config, model)
    boot_files = _prepare_boot_files(boot, payload)
    with create_scratch_directory() as scratch:
        edgeexit_wheel = pack_wheel(scratch)
        # Fail before the slow download if even these do not fit.
        local_files = {_WHEELS / edgeexit_wheel.name: edgeexit_wheel} | config_files
        _check_free_space(boot, _select_changed_files(boot, local_files))
        libraries = fetch_libraries(edgeexit_wheel, targets, wheels, scratch)
        script = read_template(CARD_SCRIPT.name).replace("@WHEEL@", edgeexit_wheel.name).encode()
        # Each file is written after its dependencies, so an interrupted run leaves a bootable card.
        files: Files = {_WHEELS / wheel.name: wheel for wheel in [*libraries, edgeexit_wheel]}
        files |= {CARD_SCRIPT: script} | config_files | boot_files
        changes = _select_changed_files(boot, files)
        _check_free_space(boot, changes)
        sizes = {name: get_size(content) for name, content in changes.items()}
        if not dry_run:
            for name, content in track_progress(changes.items(), "Writing the card", len(changes)):
                write_file(boot / name, content)
            _remove_stale_files(boot, files, keep_model=payload is None and model is None)
    texts = (read_boot_file(boot / name) or "" for name in ("user-data", "firstrun.sh"))
    return ProvisionResult(sizes, payload, bootfiles.find_hostname("\n".join(texts)))


def _prepare_config_files(
    boot: Path, config: Path | None, model: str | None
) -> tuple[Payload | None, Files]:
    is_installed = (boot / CARD_MARKER).exists()
    if is_installed and config is None and not (boot / _CONFIG).exists():
        if model is None:
            return None, {}
        read_bundle(locate_bundle(model))
        return None, {_MODEL: locate_bundle(model)}
    payload = prepare_payload(
        config,
        model,
        boot / _CONFIG,
        PurePosixPath(_FILES.name),
        generate_password=not is_installed,
    )
    files: Files = {_FILES / name: content for name, content in payload.files.items()}
    return payload, files | {_CONFIG: payload.config_text.encode()}


def _prepare_boot_files(boot: Path, payload: Payload | None) -> Files:
    cmdline = read_boot_file(boot / "cmdline.txt") or ""
    user_data = read_boot_file(boot / "user-data")
    edits = {}
    if payload and payload.config.power.battery.uses_i2c:
        edits["config.txt"] = bootfiles.enable_i2c(read_boot_file(boot / "config.txt") or "")
    if user_data is not None:
        edits["user-data"] = bootfiles.add_user_data_hook(user_data)
    # cloud-init runs its commands on the very first boot only.
    if user_data is None or bootfiles.has_booted(cmdline) or bootfiles.has_firstrun_hook(cmdline):
        edits["firstrun.sh"] = bootfiles.add_firstrun_hook(read_boot_file(boot / "firstrun.sh"))
        edits["cmdline.txt"] = bootfiles.add_cmdline_hook(cmdline)
    return {PurePosixPath(name): edited.encode() for name, edited in edits.items()}


def _select_changed_files(boot: Path, files: Files) -> Files:
    return {
        name: content for name, content in files.items() if not has_content(boot / name, content)
    }


def _check_free_space(boot: Path, changes: Files) -> None:
    required = _RESERVED_BYTES + sum(
        get_size(content) + _CLUSTER_BYTES for content in changes.values()
    )
    if required > (free_bytes := shutil.disk_usage(boot).free):
        raise EdgeExitError(
            f"{boot} has {free_bytes / 1e6:.0f} MB free, and edgeexit needs at least "
            f"{required / 1e6:.0f} MB. Delete files that you put there, choose a smaller model, or "
            "write the card again with Raspberry Pi Imager."
        )


def _remove_stale_files(boot: Path, files: Files, keep_model: bool) -> None:
    """Remove the files of earlier or interrupted runs that are not in `files`, and no others."""
    current_paths = {boot / name for name in files}
    managed_paths = [*(boot / _WHEELS).rglob("*"), *(boot / _FILES).rglob("*")]
    if not keep_model:
        managed_paths.append(boot / _MODEL)
    # On Windows, `atomic_write` does not remove stale temporary files.
    for directory in (boot, boot / CARD_DIRECTORY):
        managed_paths += directory.glob(f"{TEMPORARY_PREFIX}*")
    for path in sorted(set(managed_paths) - current_paths, reverse=True):
        if path.is_dir():
            with suppress(OSError):
                path.rmdir()
        else:
            path.unlink(missing_ok=True)
