import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import fake_inspector
import pytest
from daemon_process import Daemon, fetch_url, find_free_port, wait_until

from simref.client import Sender

ROOT = Path(__file__).parents[2]
MONITORING_DIRECTORY = ROOT / "monitoring"
RULES = (MONITORING_DIRECTORY / "simref.rules.yml").read_text()


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}, from Debian's prometheus package")


@require_program("promtool")
def test_alert_rules_pass_their_promtool_unit_tests():
    subprocess.run(["promtool", "test", "rules", MONITORING_DIRECTORY / "simref.rules.test.yml"], check=True)


def test_every_alert_has_a_unit_test_and_a_documented_remedy():
    for alert in re.findall(r"- alert: (\w+)", RULES):
        assert f"alertname: {alert}\n" in (MONITORING_DIRECTORY / "simref.rules.test.yml").read_text()
        assert f"| `{alert}` |" in (ROOT / "docs" / "operations.md").read_text()


@require_program("prometheus")
@require_program("promtool")
def test_prometheus_finds_data_for_every_panel_and_rule(tmp_path):
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    pending_queries = {target["expr"] for panel in panels for target in panel["targets"]}
    pending_queries |= set(re.findall(r"\b(?:simref[_:]|process_)[\w:]+", RULES))
    address = f"127.0.0.1:{find_free_port()}"

    def has_data(query):
        for variable, value in {"$instance": ".*", "$__rate_interval": "1m", "$__range": "1h"}.items():
            query = query.replace(variable, value)
        status, body = fetch_url(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        assert status in (0, 200, 503), body
        return status == 200 and any(series["value"][1] != "NaN" for series in json.loads(body)["data"]["result"])

    recipe = fake_inspector.make_recipe(tmp_path / "m1")
    daemon = Daemon(
        tmp_path, fake_inspector.COMMAND, recipes=[recipe], shadow=recipe, klarf_directory=tmp_path / "klarf"
    )
    config = (MONITORING_DIRECTORY / "prometheus.yml").read_text().replace("15s", "1s")
    (tmp_path / "prometheus.yml").write_text(config.replace("127.0.0.1:9555", daemon.settings["metrics"]))
    (tmp_path / "simref.rules.yml").write_text(RULES)
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=db",
        f"--web.listen-address={address}",
    ]
    with daemon, Sender(daemon.frames, timeout=60) as sender, subprocess.Popen(command, cwd=tmp_path) as prometheus:

        def poll_pending_queries():
            sender.send(fake_inspector.make_frame(sender.count % 2))
            pending_queries.difference_update([query for query in pending_queries if has_data(query)])
            return not pending_queries

        try:
            wait_until(poll_pending_queries, pending_queries)
        finally:
            prometheus.kill()
        subprocess.run(["promtool", "check", "metrics"], input=daemon.fetch("/metrics")[1], text=True, check=True)
