"""Boot partitions with the settings and layout of the OS images and Raspberry Pi Imager."""

import re
import zipfile

CMDLINE = (
    "console=serial0,115200 console=tty1 root=PARTUUID=1a2b3c4d-02 rootfstype=ext4 "
    "fsck.repair=yes rootwait"
)
CONFIG_TXT = """\
#dtparam=i2c_arm=on
camera_auto_detect=1
arm_64bit=1

[cm4]
otg_mode=1

[all]
"""
STOCK_USER_DATA = """\
#cloud-config

# Everything in this file is a comment.
#hostname: raspberrypi
#runcmd:
#- [ls, -l, /]
"""
IMAGER_USER_DATA = """\
#cloud-config
manage_resolv_conf: false

hostname: feeder
manage_etc_hosts: true
packages:
- avahi-daemon
apt:
  preserve_sources_list: true
  conf: |
    Acquire {
      Check-Date "false";
    };
timezone: Europe/Athens
keyboard:
  model: pc105
  layout: "gb"
user:
  name: owner
  shell: /bin/bash
  lock_passwd: false
  passwd: "$y$j9T$madeUpSalt$madeUpHash0123456789"
  ssh_authorized_keys:
    - "ssh-ed25519 AAAAmadeUpKey owner@laptop"
ssh_pwauth: true
runcmd:
  - [ systemctl, enable, --now, ssh ]
  - [ sh, -c, "touch /etc/imager-ran" ]
"""
IMAGER_FIRSTRUN = """\
#!/bin/bash

set +e

echo feeder >/etc/hostname
useradd --create-home --uid 1000 owner
rm -f /etc/localtime
touch /etc/imager-ran
rm -f /boot/firstrun.sh
sed -i 's| systemd.run.*||g' /boot/cmdline.txt
exit 0
"""
FIRSTRUN_ARGUMENTS = (
    "systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot "
    "systemd.unit=kernel-command-line.target"
)
_RESIZE_ARGUMENTS = "quiet init=/usr/lib/raspberrypi-sys-mods/firstboot"
CARD_FILES = {
    "bookworm-stock": {"cmdline.txt": f"{CMDLINE} {_RESIZE_ARGUMENTS}\n"},
    "bookworm": {
        "cmdline.txt": f"{CMDLINE} {_RESIZE_ARGUMENTS} {FIRSTRUN_ARGUMENTS}",
        "firstrun.sh": IMAGER_FIRSTRUN,
    },
    "trixie-stock": {
        "cmdline.txt": f"{CMDLINE} resize\n",
        "user-data": STOCK_USER_DATA,
        "meta-data": "dsmode: local\ninstance_id: rpios-image\n",
    },
    "trixie": {
        "cmdline.txt": f"{CMDLINE} resize ds=nocloud;i=rpi-imager-1700000000000",
        "user-data": IMAGER_USER_DATA,
        "meta-data": "instance-id: rpi-imager-1700000000000\n",
    },
}


def write_card(boot, kind):
    boot.mkdir(parents=True, exist_ok=True)
    files = {"config.txt": CONFIG_TXT, "kernel8.img": "", "kernel_2712.img": ""}
    files["issue.txt"] = "Raspberry Pi reference 2025-11-24\n"
    for name, text in (files | CARD_FILES[kind]).items():
        (boot / name).write_text(text)
    return boot


def simulate_initramfs(boot):
    """Change the card as the Pi does before systemd starts. Return the arguments for systemd."""
    cmdline = re.sub(r" resize| init=\S+", "", (boot / "cmdline.txt").read_text())
    if "systemd.run=/boot/firstrun.sh" in cmdline:
        cmdline = cmdline.replace("/boot/", "/boot/firmware/")
        script = boot / "firstrun.sh"
        head = re.split(r"(?m)^.*rm.*firstrun\.sh$", script.read_text())[0]
        clean_up = r"rm -f firstrun.sh; sed -i 's| systemd\.[^ ]*||g' cmdline.txt"
        script.write_text(f"{head}cd /boot/firmware; {clean_up}; exit 0\n")
        script.chmod(0o755)  # as every file on FAT is
    (boot / "cmdline.txt").write_text(cmdline)
    return [item for item in cmdline.split() if item.startswith("systemd.")]


def read_tree(directory):
    """Return the bytes of each file below `directory`, and False for each subdirectory."""
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


def write_wheel(directory, name, *requires, version="99", tag="py3-none-any"):
    """Write a wheel that has only metadata, and return its path."""
    directory.mkdir(exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    path = directory / f"{stem}-{tag}.whl"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as wheel:
        lines += [f"Requires-Dist: {requirement}" for requirement in requires]
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return path
