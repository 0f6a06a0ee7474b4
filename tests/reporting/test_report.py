import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest
from classified_outcomes import generate_patterned_wafer, make_classified_outcome
from factories import WAFER_CONTEXT, make_outcome

from simref.core.result import Result
from simref.reporting import report, report_charts
from simref.reporting.writer import write_output

BOX = (10, 20, 4, 6)
MARKUP = '</script><img src=x id="injected"><!--'
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    # Without these flags, Chromium connects to external hosts at startup.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
)


@pytest.fixture
def chromium_command(tmp_path):
    """The command line of a headless Chromium with an empty profile. Chromium is optional, except in CI."""
    executable = shutil.which("chromium")
    if executable is None:
        if os.environ.get("CI"):
            pytest.fail("chromium is not on PATH, but CI is set; install it so that the browser test runs")
        pytest.skip("chromium is not on PATH")
    command = [executable, *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root with its sandbox enabled
    return command


def render_report(tmp_path, outcomes):
    write_output(tmp_path, outcomes)
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def parse_table_rows(html):
    return json.loads(re.search(r'id="rows">(.*?)</script>', html)[1])


def test_report_sorts_by_score_with_uninspected_frames_above_clean_ones(tmp_path):
    error_outcome = Result(verdict="error", source="sem", run="r", seq=4, reason="truncated"), None
    scored_outcomes = [
        make_outcome([BOX] if score > 1 else [], frame_id=str(score), score=score) for score in (0.9, 2.0, 5.0)
    ]
    html = render_report(tmp_path, [*scored_outcomes, error_outcome])
    assert re.findall("<h3>(.*)</h3>", html) == ["5.0", "2.0"]
    assert [row[0] for row in parse_table_rows(html)] == ["5.0", "2.0", "sem/r/4", "0.9"]


def test_report_references_no_external_resource(tmp_path):
    links = re.findall(r'(?:src|href)="([^"]*)"', render_report(tmp_path, [make_outcome([BOX], context=WAFER_CONTEXT)]))
    assert {link.split(",")[0] for link in links if not link.startswith("#")} == {"data:image/jpeg;base64"}


def test_report_keeps_the_highest_scores_and_states_the_truncation(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_FRAME_CARDS", 2)
    monkeypatch.setattr(report, "MAX_TABLE_ROWS", 3)
    html = render_report(tmp_path, [make_outcome([BOX], frame_id=str(score), score=score) for score in (3, 9, 2, 8, 4)])
    assert re.findall("<h3>(.*)</h3>", html) == ["9", "8"]
    assert [row[0] for row in parse_table_rows(html)] == ["9", "8", "4"]
    assert "The highest-scoring 3 of 5" in html


def test_wafer_map_has_y_up_and_marks_uninspected_dies(tmp_path):
    blurred = Result(verdict="uninspectable", context=WAFER_CONTEXT | {"die_x": 1}), None
    html = render_report(
        tmp_path,
        [make_outcome([BOX], context=WAFER_CONTEXT | {"die_y": 2}), make_outcome(context=WAFER_CONTEXT), blurred],
    )
    dies = re.findall(r'<rect x="(.*?)" y="(.*?)".*? data-location=".*?"(?: class="(\w+)")?', html)
    assert dies == [("0", "-2", "defective"), ("0", "0", ""), ("1", "0", "uninspected")]


@pytest.mark.parametrize("context", [None, {"lot": "a"}, {"die_x": "left", "die_y": [1]}])
def test_wafer_map_is_omitted_without_die_indices(tmp_path, context):
    assert "<svg" not in render_report(tmp_path, [make_outcome([BOX], context=context)])


def test_report_escapes_names_and_context(tmp_path):
    html = render_report(
        tmp_path,
        [make_outcome([BOX], frame_id=MARKUP, reason=MARKUP, context=WAFER_CONTEXT | {"lot": MARKUP, MARKUP: 1})],
    )
    assert "<img src=x" not in html
    assert parse_table_rows(html)[0][0] == MARKUP


def test_clicking_a_die_filters_the_frame_table_in_a_browser(tmp_path, chromium_command):
    outcomes = [
        make_outcome(frame_id=f"{MARKUP}{index}", context=WAFER_CONTEXT | {"die_x": index % 2}) for index in range(4)
    ]
    click_script = "document.querySelectorAll('rect')[1].dispatchEvent(new MouseEvent('click', {bubbles: true}))"
    page_path = tmp_path / "clicked.html"
    page_path.write_text(f"{render_report(tmp_path, outcomes)}<script>{click_script}</script>", encoding="utf-8")

    command = [*chromium_command, "--dump-dom", page_path]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert browser.returncode == 0, browser.stderr
    frame_names = [unescape(name) for name in re.findall(r'<tr><td class="">(.*?)</td>', browser.stdout)]
    assert frame_names == [f"{MARKUP}1", f"{MARKUP}3"]


def test_report_states_that_it_is_incomplete_and_names_the_wafers(tmp_path):
    outcomes = [make_outcome(context=WAFER_CONTEXT | {"wafer": run}, source="sem", run=run) for run in ("W1", "W2")]
    assert "ncomplete" not in render_report(tmp_path, outcomes)
    html = render_report(tmp_path, [*outcomes, (Result(verdict="missed", source="sem", run="W2", count=176), None)])
    assert "This output is incomplete.</b> 176 of 178 frames" in html
    assert re.findall("<li>(.*)</li>", html) == ["L1 W2 M1: up to 176 of them"]
    assert re.findall(r"<h3>(.*)</h3>\s*<p.*>Incomplete: up to 176", html) == ["L1 W2 M1"]


def test_report_shows_each_set_of_settings_with_its_period(tmp_path):
    outcomes = [
        make_outcome(
            recipe={"name": "m1", "sha256": "a" * 64},
            settings={"false_alarm_rate": rate, "min_defect_px": 3},
            time=f"2026-03-01T0{hour}:00:00.000+00:00",
        )
        for rate, hour in [(0.01, 6), (0.01, 7), (0.2, 8)]
    ]
    html = render_report(tmp_path, outcomes)
    assert "false_alarm_rate 0.01, min_defect_px 3: 2 frames, 2026-03-01 06:00:00 UTC to 2026-03-01 07:00:00" in html
    assert "false_alarm_rate 0.2, min_defect_px 3: 1 frame, 2026-03-01 08:00:00 UTC" in html
    assert parse_table_rows(html)[0][-1] == "2026-03-01 06:00:00 UTC"


def parse_pareto_rows(html):
    return re.findall(r'<td>([^<]*)</td><td class="number">(\d+)</td>\s*<td.*?</td><td class="number">(.*?)%', html)


def test_report_has_a_pareto_chart_and_counts_nuisances_apart(tmp_path, monkeypatch):
    outcomes = [
        make_classified_outcome(["particle", MARKUP, "bridge"], ["grain"]),
        make_classified_outcome(["bridge", "bridge", "particle", "unknown", "bridge"]),
        make_classified_outcome([], ["grain"]),
    ]
    monkeypatch.setattr(report_charts, "MAX_PARETO_BARS", 3)
    html = render_report(tmp_path, outcomes)
    assert parse_pareto_rows(html) == [
        ("bridge", "4", "50.0"),
        ("particle", "2", "75.0"),
        ("2 other classes", "2", "100.0"),
        ("grain", "2", "100.0"),
    ]
    assert "<b>8</b>defects" in html and "<b>2</b>nuisances" in html and "<img src=x" not in html
    assert html.count("grain</b> 90%, nuisance") == 2
    assert parse_table_rows(html)[-1][1:5] == ["clean", 0.5, 0, "grain"]
    assert 'id="classes"' not in render_report(tmp_path, [make_outcome([BOX])])


def test_report_names_repeaters_and_clusters(tmp_path):
    html = render_report(tmp_path, generate_patterned_wafer())
    assert "Repeater in 8 dies, at (50.53, 99.47) µm" in html and "Cluster of 10 defects" in html
    assert (html.count('<circle class="repeater"'), html.count('<path class="cluster"')) == (8, 1)
    assert "No repeater or cluster" in render_report(tmp_path, [make_outcome([BOX], context=WAFER_CONTEXT)])


@pytest.mark.parametrize(("pixel_size_nm", "unit"), [(10.0, "mm²"), (None, "frame")])
def test_report_names_an_excursion_among_wafers_that_have_only_names(tmp_path, pixel_size_nm, unit):
    outcomes = [
        make_outcome([BOX] * defect_count, context={"wafer_id": index, "step": "M1"}, pixel_size_nm=pixel_size_nm)
        for index, defect_count in enumerate([2, 3, 2, 1, 3, 2, 30, 2])
    ]
    html = render_report(tmp_path, outcomes)
    assert re.findall(r">([^<]*)</a></td><td>Excursion", html) == ["6 M1"]
    assert f"defects per {unit}" in html and html.count('class="excursion"') == 1


def test_report_compares_a_wafer_only_with_those_of_its_device(tmp_path):
    outcomes = [
        make_outcome([BOX] * (30 if device == "dense" else 2), context={"wafer": index, "step": "M1", "device": device})
        for index, device in enumerate(["sparse"] * 6 + ["dense"] * 2)
    ]
    html = render_report(tmp_path, outcomes)
    assert "<b>M1 dense</b>" in html and 'class="excursion"' not in html
