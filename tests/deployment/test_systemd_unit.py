import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from simref.daemon.config import Config, load_config
from simref.daemon.service import STALL_TIMEOUT_S

SYSTEMD_DIRECTORY = Path(__file__).parents[2] / "systemd"
UNIT = (SYSTEMD_DIRECTORY / "simref@.service").read_text()
DEVICE_UNIT_NAME = "simref-gpu-devices.service"
DEVICE_UNIT = (SYSTEMD_DIRECTORY / DEVICE_UNIT_NAME).read_text()

# Like the real program, it loads the driver first, and with -u creates only the UVM nodes.
FAKE_NVIDIA_MODPROBE = """#!/bin/sh
cp -r "$ROOT/driver/." "$ROOT/proc"
case "$*" in
    "-u -c 0") touch "$ROOT/dev/nvidia-uvm" "$ROOT/dev/nvidia-uvm-tools" ;;
    "-c 255") touch "$ROOT/dev/nvidiactl" ;;
    "-c "[0-9]*) touch "$ROOT/dev/nvidia$2" ;;
    *) exit 1 ;;
esac
"""


def get_values(unit, key):
    return re.findall(rf"(?m)^{key}=(.*)$", unit)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_units_are_valid_and_the_daemon_exposure_is_at_most_2_5(tmp_path):
    unit = tmp_path / "simref@0.service"
    unit.write_text(UNIT.replace("/opt/simref/bin/simref", shutil.which("true")))
    device_unit = shutil.copy(SYSTEMD_DIRECTORY / DEVICE_UNIT_NAME, tmp_path)
    subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit, device_unit], check=True)
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=25", unit], check=True)


def test_device_unit_completes_outside_the_device_policy_before_every_daemon_start():
    for key in "Wants", "After":
        assert DEVICE_UNIT_NAME in " ".join(get_values(UNIT, key)).split()
    assert get_values(UNIT, "ExecStartPre") == []
    assert get_values(DEVICE_UNIT, "Type") == ["oneshot"]
    assert get_values(DEVICE_UNIT, r"(?:RemainAfterExit|User|Device\w+|Private\w+|Protect\w+)") == []


def test_device_unit_creates_the_control_node_the_uvm_nodes_and_a_node_for_each_gpu(tmp_path):
    for bus_id, minor in ("0000:17:00.0", 2), ("0000:65:00.0", 0), ("0000:ca:00.0", 11):
        (tmp_path / "driver/gpus" / bus_id).mkdir(parents=True)
        (tmp_path / "driver/gpus" / bus_id / "information").write_text(f"IRQ:   \t\t 205\nDevice Minor: \t {minor}\n")
    (tmp_path / "dev").mkdir()
    (tmp_path / "nvidia-modprobe").write_text(FAKE_NVIDIA_MODPROBE)
    (tmp_path / "nvidia-modprobe").chmod(0o755)

    for command in get_values(DEVICE_UNIT, "Exec(?:Condition|Start)"):
        assert not set(command) & set("$%\\")  # systemd would expand these, unlike shlex
        arguments = shlex.split(command.replace("/proc/driver/nvidia", f"{tmp_path}/proc"))
        subprocess.run(arguments, env={"PATH": f"{tmp_path}:{os.defpath}", "ROOT": str(tmp_path)}, check=True)

    expected = {"nvidiactl", "nvidia0", "nvidia2", "nvidia11", "nvidia-uvm", "nvidia-uvm-tools"}
    assert {node.name for node in (tmp_path / "dev").iterdir()} == expected


def test_device_unit_is_skipped_on_a_host_without_the_driver(tmp_path):
    (condition,) = get_values(DEVICE_UNIT, "ExecCondition")
    # systemd skips a unit whose condition exits with 1 to 254, and fails it on 255.
    assert 1 <= subprocess.run(shlex.split(condition), env={"PATH": str(tmp_path)}).returncode <= 254


def test_health_check_timeout_equals_the_watchdog_timeout():
    assert f"\nWatchdogSec={STALL_TIMEOUT_S}\n" in UNIT


def test_sample_configuration_shows_the_actual_defaults(tmp_path):
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^#(?=\w)", "", (SYSTEMD_DIRECTORY / "simref.toml").read_text()))
    uncommented = load_config(tmp_path / "all.toml", {})
    sample = load_config(SYSTEMD_DIRECTORY / "simref.toml", {})

    differing_keys = {key for key in Config.__struct_fields__ if getattr(uncommented, key) != getattr(sample, key)}
    assert differing_keys == {
        *("precision", "false_alarm_rate", "shadow", "routes", "pixels_mb"),
        *("klarf_directory", "klarf_version", "class_numbers", "secret_key", "client_keys"),
    }
    assert sample.backend == "tensorrt"
