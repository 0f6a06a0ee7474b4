import re

import pytest

from simref.core.errors import SimrefError
from simref.daemon.config import load_config


@pytest.fixture
def load_toml(tmp_path):
    def write_and_load(text, encoding="utf-8", **flags):
        (tmp_path / "simref.toml").write_text(f'recipes = ["m1"]\n{text}', encoding=encoding)
        return load_config(tmp_path / "simref.toml", flags)

    return write_and_load


def test_load_config_overrides_the_file_only_with_flags_that_are_set(load_toml):
    text = 'name = "a"\nbackend = "torch"\nshared_stream = true'
    config = load_toml(text, name="b", backend=None, shared_stream=False, recipes=())
    assert (config.name, config.backend, config.shared_stream, len(config.recipes)) == ("b", "torch", True, 1)


def test_load_config_resolves_paths_relative_to_their_origin(load_toml, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    config = load_toml('shadow = {m1 = "m1-b"}', state="here")
    assert config.shadow == {"m1": str(tmp_path / "m1-b")}
    assert (config.recipes, config.state) == ((str(tmp_path / "m1"),), str(tmp_path / "cwd/here"))


def test_load_config_accepts_a_utf_8_byte_order_mark_and_rejects_utf_16(load_toml):
    assert load_toml('name = "ü"\r\n', encoding="utf-8-sig").name == "ü"
    with pytest.raises(SimrefError, match="save it as UTF-8"):
        load_toml("", encoding="utf-16")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("queue_mib = 5", "`queue_mib`; the keys are"),
        ("queue_mb = 0", "$.queue_mb"),
        ("queue_mb = nan", "$.queue_mb"),
        ('insecure = "false"', "$.insecure"),
        ("false_alarm_rate = 1", "$.false_alarm_rate"),
        ('backend = "AUTO"', "choose from auto, tensorrt"),
        ("name = tool", "line 2"),
        ('metrics = "9555"', "HOST:PORT"),
        ('frames = "127.0.0.1:5555"', "tcp://HOST:PORT"),
        ('frames = "push+bind:tcp://127.0.0.1:5555"', "pull+bind:"),
        ('results = "tcp://127.0.0.1:99999"', "tcp://HOST:PORT"),
        ('secret_key = "daemon.key_secret"', "client_keys"),
        ("klarf_version = 1.8", 'choose from "1.2", "1.8"'),
        ("class_numbers = {bridge = -1}", "from 0 to"),
        ('klarf_directory = "k"\nshared_stream = true', "only part of a wafer"),
        ('[[routes]]\nrecipe = "m1"\nqueue_mb = 5', "other keys go above [[routes]]"),
    ],
)
def test_load_config_error_names_the_invalid_setting(load_toml, text, expected_message):
    with pytest.raises(SimrefError, match=re.escape(expected_message)):
        load_toml(text)


@pytest.mark.parametrize("key", ["frames", "results"])
@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "eth0", "127.0.0.1.example", "127.0.0.1:0;192.0.2.1"])
def test_non_loopback_endpoint_requires_keys_or_insecure(load_toml, key, host):
    text = f'{key} = "tcp://{host}:5555"\n'
    with pytest.raises(SimrefError, match="needs CURVE"):
        load_toml(text)
    load_toml(text, insecure=True)
    load_toml(text + 'secret_key = "a"\nclient_keys = ["b"]')


@pytest.mark.parametrize("address", ["tcp://localhost:1", "tcp://127.0.0.2:1", "tcp://[::1]:1", "ipc://frames"])
def test_loopback_endpoint_requires_no_keys(load_toml, address):
    assert load_toml(f'frames = "pull+bind:{address}"').frames_endpoint.address == address
