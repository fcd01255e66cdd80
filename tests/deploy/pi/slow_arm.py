"""The card's own wheels, installed and run on an emulated Cortex-A53 with no network."""

import os
import subprocess

import cv2
import pytest

from edgeexit.deploy.card import provision_card
from edgeexit.deploy.wheels import TARGETS
from tests.deploy.cards import write_card
from tests.models import create_colour_image

PACKAGES = "base-files,python3,python3-pip-whl,libstdc++6"
CORE = """\
processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4

"""


@pytest.mark.parametrize(("system", "version"), [("bookworm", "3.11"), ("trixie", "3.13")])
def test_wheels_on_arm_install_offline_and_run_service(
    get_debian_root, get_wheel_directory, colour_path, tmp_path, system, version
):
    image = get_debian_root(
        system, "--variant=extract", "--architectures=arm64", f"--include={PACKAGES}"
    )
    root, site_packages = tmp_path / "root", tmp_path / "site_packages"
    subprocess.run(["cp", "-a", image, root], check=True)
    # onnxruntime picks its kernels by this file, which the emulator takes from the root.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))

    def run_python(*arguments):
        emulator = ["unshare", "--net", "qemu-aarch64-static", "-cpu", "cortex-a53", "-L", root]
        result = subprocess.run(
            [*emulator, root / f"usr/bin/python{version}", *arguments],
            env={
                "PATH": os.defpath,
                "PYTHONHOME": root / "usr",
                "PYTHONPATH": site_packages,
                "PIP_CONFIG_FILE": os.devnull,
            },
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    (tmp_path / "images").mkdir()
    for index in range(6):
        cv2.imwrite(tmp_path / f"images/{index}.png", create_colour_image("blue"))
    config = tmp_path / "edgeexit.toml"
    config.write_text('mode = "full"\n[camera]\nsource = "images"\n[web]\nport = 0\n')
    card = write_card(tmp_path / "boot", system) / "edgeexit"
    provision_card(card.parent, config, str(colour_path), get_wheel_directory(TARGETS))

    pip = next(root.glob("usr/share/python-wheels/pip-*.whl")) / "pip"
    offline = [
        "--no-index",
        "--find-links",
        card / "wheels",
        "--no-compile",
        "--target",
        site_packages,
    ]
    run_python(pip, "install", *offline, *card.glob("wheels/edgeexit-*.whl"))
    assert next(site_packages.glob(f"onnxruntime/capi/*{version.replace('.', '')}-aarch64*.so"))

    config = card / "edgeexit.toml"
    config.write_text(config.read_text().replace("/var/lib/edgeexit", str(tmp_path / "state")))
    assert "Event in frame: blue" in run_python("-m", "edgeexit", "serve", "--config", config)
