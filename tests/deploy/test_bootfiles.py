import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.deploy import bootfiles
from edgeexit.errors import EdgeExitError
from tests.deploy.cards import CONFIG_TXT, IMAGER_FIRSTRUN, IMAGER_USER_DATA, STOCK_USER_DATA

HOOK = ["sh", "/boot/firmware/edgeexit/first-boot.sh"]


def assert_hook_added(text):
    before = yaml.safe_load(text) or {}
    merged = bootfiles.add_user_data_hook(text)
    assert yaml.safe_load(merged) == before | {"runcmd": [*(before.get("runcmd") or []), HOOK]}
    assert merged.startswith(("#cloud-config\n", "## template: jinja\n#cloud-config\n"))
    assert bootfiles.add_user_data_hook(merged) == merged
    return merged


@pytest.mark.parametrize(
    "text",
    [
        "",
        "#cloud-config",
        STOCK_USER_DATA,
        IMAGER_USER_DATA,
        "#cloud-config\nruncmd:\n- ls\n- |\n  echo\n\n  echo\n\n# why\nhostname: a # here",
        "#cloud-config\nruncmd:  # none yet\nhostname: a\n",
        "#cloud-config\nruncmd:\n    - ls\n# - pwd\n",
        "#cloud-config\nruncmd:\n- first\nhostname: a\nruncmd:\n- second\n",
        "## template: jinja\n#cloud-config\nhostname: '{{ v1.instance_id }}'\n",
        "\nhostname: no-header\n",
    ],
)
def test_user_data_hook_keeps_every_line_and_adds_one_command(text):
    merged = iter(assert_hook_added(text).splitlines())
    assert all(line in merged for line in text.strip().splitlines())


@pytest.mark.parametrize(
    "text",
    ["runcmd: [ls, pwd]\nx: 1", "runcmd: []", "{hostname: a}", '"runcmd":\n- ls', "a: 1\n...\n"],
)
def test_user_data_hook_with_unusual_layout_keeps_settings(text):
    assert_hook_added(f"#cloud-config\n{text}")


_texts = st.text(st.sampled_from("ab #-:\n'é"), max_size=8)
_commands = st.lists(_texts | st.lists(_texts, max_size=2), max_size=3)


@given(
    st.dictionaries(st.sampled_from(["a", "runcmd", "z"]), _commands),
    st.sampled_from([None, False, True]),
    st.sampled_from([None, "|"]),
)
def test_user_data_hook_with_arbitrary_yaml_keeps_settings(settings, flow, style):
    assert_hook_added(
        "#cloud-config\n" + yaml.safe_dump(settings, default_flow_style=flow, default_style=style)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#!/bin/sh\nls\n", "not a #cloud-config"),
        ("#cloud-config-archive\n- a\n", "not a #cloud-config"),
        ("#cloud-config\n- a\n", "key: value"),
        ("#cloud-config\nruncmd: ls\n", "as a list"),
        ('#cloud-config\npasswd: "hunter2\n\tb: [\n', "not valid YAML at line"),
    ],
)
def test_user_data_hook_with_invalid_file_raises(text, cause):
    with pytest.raises(EdgeExitError, match=cause) as error:
        bootfiles.add_user_data_hook(text)
    assert "hunter2" not in str(error.value)


def test_firstrun_hook_is_inserted_before_cleanup_line():
    hooked = bootfiles.add_firstrun_hook(IMAGER_FIRSTRUN)
    call = f"{' '.join(HOOK)}\n"
    assert f"touch /etc/imager-ran\n{call}rm -f /boot/firstrun.sh\n" in hooked
    assert hooked.replace(call, "") == IMAGER_FIRSTRUN
    assert bootfiles.add_firstrun_hook(hooked) == hooked


def test_hooks_with_third_party_first_boot_raise():
    with pytest.raises(EdgeExitError, match="Add the line"):
        bootfiles.add_firstrun_hook("#!/bin/sh\nexit 0\n")
    with pytest.raises(EdgeExitError, match="another program"):
        bootfiles.add_cmdline_hook("rootwait systemd.run=/boot/mine.sh")


@pytest.mark.parametrize(
    ("lines", "is_enabled"),
    [
        ("", False),
        ("dtparam=i2c_arm=on", True),
        ("dtparam=i2c_arm", True),
        ("dtparam=spi=on,i2c=on,audio=on", True),
        ("dtparam=i2c_arm=on\n[pi5]\ndtparam=i2c_arm=on", True),
        ("dtparam=i2c_arm=on\ndtparam=i2c_arm=off", False),
        ("dtparam=i2c_arm_baudrate=10000", False),
        ("dtparam=i2c_vc=on", False),
        ("[pi5]\ndtparam=i2c_arm=on", False),
    ],
)
def test_enable_i2c_edits_only_when_not_enabled_for_all_boards(lines, is_enabled):
    before = f"{CONFIG_TXT}{lines}"
    after = bootfiles.enable_i2c(before)
    assert after.startswith(before.rstrip())
    assert (after == before) == is_enabled
    assert bootfiles.enable_i2c(after) == after


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (IMAGER_USER_DATA, "feeder"),
        (IMAGER_FIRSTRUN, "feeder"),
        ('hostname: "shed-2"  # mine', "shed-2"),
        ("   echo 'shed' > /etc/hostname", "shed"),
        (STOCK_USER_DATA, None),
        ("hostname: pi-{{ v1.instance_id }}", None),
    ],
)
def test_find_hostname_reads_imager_files(text, name):
    assert bootfiles.find_hostname(text) == name
