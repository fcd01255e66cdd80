from pathlib import Path

import pytest

from edgeexit.config.editor import set_value
from edgeexit.config.loader import load_config, parse_config
from edgeexit.errors import EdgeExitError

BROKER = '[mqtt]\nname = "a"\nhost = '


def parse_text(text):
    return parse_config(f'model = "general"\n{text}', Path("/etc/edgeexit.toml"))


def test_parse_config_preserves_passwords_and_splits_commands():
    config = parse_text('[Web]\nPassword = " a b "\n[[On-Event]]\ncommand = "say \'a b\' c"')
    assert config.web.password == " a b "
    assert config.on_event[0].command == ("say", "a b", "c")


@pytest.mark.parametrize("line", ['ca_file = "ca.pem"', "port = 8883", "tls = true"])
def test_mqtt_setting_that_implies_tls_enables_it(line):
    assert parse_text(f'{BROKER}"::1"\n{line}').mqtt.tls


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[web]\npassword = 12345", "text in quotes"),
        ("[web]\npassword = hunter2", "`password`"),
        ('[web]\npassword = " "', "only spaces"),
        ('password = "hunter2"', "under [web] or under [mqtt]"),
        ('[mqtt]\nhost = "a"', "`mqtt.name` is missing"),
        (BROKER + '"mqtt://me:hunter2@a"', "bare name"),
        (BROKER + '"a:1883"', "bare name"),
        (BROKER + '"a..b"', "bare name"),
        (BROKER + '"a"\npassword = "hunter2"', "needs a username"),
        (BROKER + '"a"\nprefix = "a/#"', "prefix may hold"),
        ("[[on_event]]", "either a command or a webhook"),
        ('[[on_event]]\ncommand = "a hunter2 | b"', "without a shell"),
        ('[[on_event]]\nwebhook = "file:///hunter2"', "must be an address"),
        ('[[on_event]]\nwebhook = "http://me:hunter2/x@a/"', "%2F"),
        ('[[on_event]]\nwebhook = "http://a"\nheaders = {A = "hunter2\\nB: c"}', "single lines"),
        ('[[on_event]]\ncommand = "a"\ntimeout = 10', "a number and a unit"),
        ('[[on_event]]\ncommand = "a"\n' * 17, "more than 16"),
    ],
)
def test_parse_config_invalid_integration_is_named_without_its_secret(text, cause):
    with pytest.raises(EdgeExitError) as caught:
        parse_text(text)
    assert cause in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert "12345" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[Teaching]\r\nKeep-Unsure = 1 # few\r\n",
        "teaching.unsure_below = 0.8\n[web]\nport = 1",
        "teaching = {unsure_below = 0.8}",
        '[[on_event]]\ncommand = "a"',
    ],
)
def test_set_value_any_table_syntax_sets_the_key(tmp_path, text):
    path = tmp_path / "edgeexit.toml"
    path.write_bytes(f'model = "general"\n{text}'.encode())
    set_value(path, "teaching.keep_unsure", 7)
    assert load_config(path).teaching.keep_unsure == 7
