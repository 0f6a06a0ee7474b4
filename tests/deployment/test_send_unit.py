import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from simref.cli.context_options import pop_context_sources
from simref.cli.send import send

SYSTEMD_DIRECTORY = Path(__file__).parents[2] / "systemd"
UNIT = (SYSTEMD_DIRECTORY / "simref-send@.service").read_text()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_send_unit_is_valid_and_its_exposure_is_at_most_2_5(tmp_path):
    unit = tmp_path / "simref-send@sem1.service"
    unit.write_text(UNIT.replace("/opt/simref/bin/simref", shutil.which("true")))
    subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit], check=True)
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=25", unit], check=True)


def test_send_unit_and_its_sample_configuration_make_a_valid_command(tmp_path):
    variables = dict(word.split("=", 1) for word in shlex.split((SYSTEMD_DIRECTORY / "send.conf").read_text(), True))
    (command,) = re.findall(r"(?m)^ExecStart=\S+ send (.*)$", UNIT)
    command = command.replace("${DIRECTORY}", str(tmp_path)).replace("$OPTIONS", variables["OPTIONS"])
    values = send.make_context("send", shlex.split(command)).params
    assert values["watch"] and values["paths"] == (tmp_path,) and pop_context_sources(values).stage_map
