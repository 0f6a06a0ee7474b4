"""The pages in Chromium, following a real daemon."""

import io
import re
import sys
from contextlib import closing
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
from browser import CHROMIUM_PATH, LAPTOP_VIEWPORT, launch_browser
from daemon_process import TIMEOUT_S, Daemon
from factories import WAFER_CONTEXT
from playwright.sync_api import expect
from review_factory import ReviewProcess, append_to_journal, make_site

from simref.client import Sender
from simref.simulator.sem import Simulator

pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="needs Chromium")
expect.set_options(timeout=1000 * TIMEOUT_S)

# At the lowest priority, an update would hardly run on a loaded machine.
PROGRAM = sys.executable, "-c", "import simref.cli, simref.review.updates as m; m.NICENESS = 0; simref.cli.main()"
SIMULATOR = Simulator("lines", 0)
CONTEXT = WAFER_CONTEXT | {"die_pitch_x_um": 20_000, "die_pitch_y_um": 20_000}


def send_wafer(daemon, wafer, die_count, defective_count):
    """The defective dies have a particle at one position."""
    with Sender(daemon.frames, timeout=TIMEOUT_S) as sender:
        for die_x in range(die_count):
            pixels = SIMULATOR.generate_frame(0, (192, 192), die=die_x).pixels
            if die_x < defective_count:
                pixels[np.hypot(*np.ogrid[-80:112, -100:92]) < 10] = 255
            sender.send(pixels, pixel_size_nm=10, context=CONTEXT | {"wafer": wafer, "die_x": die_x})


@pytest.fixture(scope="module")
def line(tmp_path_factory, recipe_path):
    """Wafer W1 has defects 1 to 4 in frames 1 to 4, and two clean frames."""
    directory = tmp_path_factory.mktemp("line")
    settings = {"recipes": [str(recipe_path)], "backend": "openvino", "precision": "fp32", "false_alarm_rate": 1e-5}
    with (
        Daemon(directory, **settings) as daemon,
        closing(ReviewProcess(directory / "db", daemon.state, program=PROGRAM)) as app,
    ):
        send_wafer(daemon, "W1", die_count=6, defective_count=4)
        app.wait_for_defects(4, "pattern=1")
        yield SimpleNamespace(daemon=daemon, app=app)


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page in a new profile. A script error or a CSP violation fails the test."""
    contexts, errors = [], []

    def open_new_page(app, path, reviewer="reviewer1"):
        contexts.append(context := browser.new_context(viewport=LAPTOP_VIEWPORT))
        context.set_default_timeout(1000 * TIMEOUT_S)
        if reviewer:
            context.add_init_script(f"localStorage.setItem('simref-reviewer', '{reviewer}')")
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(f"{app.origin}{path}{'&' if '?' in path else '?'}token={app.token}")
        return page

    yield open_new_page
    for context in contexts:
        context.close()
    assert errors == []


def read_defect(app, defect_id):
    return app.send_request(f"/api/defects?id={defect_id}").json[0]


def read_canvas(page, index=0):
    return page.locator("canvas").nth(index).evaluate("(canvas) => canvas.toDataURL()")


def test_live_page_shows_a_new_wafer_and_a_failed_frame_without_a_reload(line, open_page):
    page = open_page(line.app, "/")
    expect(page.locator(".source")).to_contain_text("serving")
    expect(page.locator(".findings")).to_contain_text("Repeater in 4 dies")
    page.evaluate("window.isSamePage = true")

    send_wafer(line.daemon, "W2", die_count=2, defective_count=1)
    with Sender(line.daemon.frames, timeout=TIMEOUT_S) as sender:
        sender.send(np.zeros((192, 192), np.uint8), context=CONTEXT | {"wafer": "W2", "die_x": 5})

    expect(page.locator(".wafer-cards a").first).to_contain_text(re.compile(r"W2\s+1 defect.*\s+Incomplete"))
    expect(page.locator(".statistic.warn")).to_contain_text("1 uninspectable")
    expect(page.locator(".defect-strip img")).to_have_count(5)
    assert page.evaluate("window.isSamePage")


def test_link_asks_a_colleague_for_the_token_and_then_opens_its_filter(line, open_page):
    page = open_page(line.app, "/")
    page.context.clear_cookies()

    page.goto(f"{line.app.origin}/defects?wafer=1&die_x=2")
    page.get_by_label("Token").fill(line.app.token)
    page.get_by_role("button", name="Sign in").click()

    expect(page.locator(".tile")).to_have_count(1)
    page.get_by_label("Sort").select_option("score")
    expect(page).to_have_url(re.compile(r"/defects\?wafer=1&die_x=2&sort=score(#\d+)?$"))


def test_map_zooms_and_a_click_opens_the_defect_under_the_pointer(line, open_page):
    page = open_page(line.app, "/wafers/1")
    expect(page.locator(".scale-bar")).to_have_text("50 mm")
    script = "(map) => { const { x, y } = new DOMPoint(40.1, -0.1).matrixTransform(map.getScreenCTM()); return [x, y] }"
    position = page.locator("#map").evaluate(script)

    page.mouse.move(*position)
    page.mouse.wheel(0, -600)
    expect(page.locator(".scale-bar")).to_have_text("20 mm")
    page.mouse.click(*position)

    expect(page.locator("#defect-details")).to_contain_text("(2, 0) at 101.0")


def test_keys_judge_the_selection_a_colleague_sees_it_and_undo_restores_it(line, open_page):
    page = open_page(line.app, "/defects?wafer=1", reviewer=None)
    colleague = open_page(line.app, "/defects?wafer=1", reviewer="reviewer2")
    expect(page.locator(".tile img[src]")).to_have_count(4)

    page.keyboard.press("Shift+ArrowRight")
    page.keyboard.press("n")
    page.locator("[name=reviewer]").fill("reviewer1")
    page.keyboard.press("Enter")
    expect(page.locator(".tile.is-nuisance")).to_have_count(2)
    page.keyboard.press("d")

    expect(colleague.locator(".tile.is-reviewed")).to_have_count(3)
    colleague.keyboard.press("d")
    expect(colleague.locator("#toast")).to_contain_text("replaces the judgement of reviewer1")
    page.keyboard.press("u")
    page.keyboard.press("Control+z")
    expect(page.locator(".tile.is-reviewed")).to_have_count(1)

    page.get_by_role("link", name="History").click()
    expect(page.locator("tr.undone")).to_have_count(2)
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("tr.undone")).to_have_count(3)
    assert line.app.send_request("/api/defect-ids?wafer=1&status=reviewed").json["ids"] == []


def test_viewer_zooms_pans_and_blinks(line, open_page):
    page = open_page(line.app, "/defects/1")
    expect(page.locator("#panels figure")).to_have_count(4)
    # The scale bar is 200 nm, or 20 px, wide at the scale at which the panel shows 110 px.
    expect(page.locator(".scale-bar").first).to_have_text("200 nm")
    panel, bar = (page.locator(selector).first.bounding_box() for selector in ("#panels figure", ".scale-bar"))
    assert bar["width"] == pytest.approx(20 * panel["height"] / 110, abs=1)
    page.wait_for_function(
        "() => { const canvas = document.querySelectorAll('canvas')[3];"
        " const [red, green] = canvas.getContext('2d').getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data;"
        " return red > 2 * green }"
    )

    page.mouse.move(200, 200)
    position = page.locator("#pointer-position").inner_text()
    page.mouse.down()
    page.mouse.move(260, 230)
    page.mouse.up()
    page.mouse.move(200, 200)
    expect(page.locator("#pointer-position")).not_to_have_text(position)
    page.keyboard.press("f")
    expect(page.locator(".scale-bar").last).to_have_text("500 nm")

    frame_image = read_canvas(page)
    page.keyboard.press("b")
    page.wait_for_function(
        "() => { const [first, second] = document.querySelectorAll('canvas');"
        " return first.toDataURL() === second.toDataURL() }"
    )
    page.keyboard.press("b")
    assert read_canvas(page) == frame_image


def test_slider_shows_the_frames_that_a_rate_gains_and_names_the_setting(line, open_page):
    page = open_page(line.app, "/tune")
    expect(page.locator("#setting")).to_have_text("false_alarm_rate = 0.00001")
    expect(page.locator("#changed-frames")).to_contain_text("No verdict changes")

    page.get_by_role("slider").press("End")

    expect(page.locator("#setting")).to_have_text("false_alarm_rate = 0.2")
    expect(page).to_have_url(re.compile("value=0.2$"))
    gained_count = int(page.locator("[data-field=gained]").inner_text())
    expect(page.locator("#changed-frames a")).to_have_count(gained_count)


@pytest.mark.timeout(6 * TIMEOUT_S)
def test_painted_miss_and_new_classes_become_labels_and_a_new_recipe(line, open_page):
    page = open_page(line.app, "/frames/2")
    page.get_by_role("button", name="New class").click()
    page.locator("[name=className]").fill("stain")
    page.keyboard.press("Enter")
    expect(page.locator("[data-class=stain]")).to_be_visible()
    page.wait_for_load_state()

    page.keyboard.press("p")
    panel = page.locator("#panels figure").first.bounding_box()
    scale, centre = panel["height"] / 192, (panel["x"] + panel["width"] / 2, panel["y"] + panel["height"] / 2)
    page.mouse.move(centre[0] - 50 * scale, centre[1] + 50 * scale)
    page.mouse.down()
    page.mouse.move(centre[0] - 30 * scale, centre[1] + 50 * scale)
    page.mouse.up()
    page.keyboard.press("1")
    expect(page.locator("#defect-list button")).to_have_count(2)
    [painted_id] = line.app.wait_for_defects(1, "show=painted")
    assert read_defect(line.app, painted_id)["box"] == pytest.approx([40, 140, 33, 13], abs=2)
    line.app.send_request("/api/classes", {"name": "particle"})
    line.app.send_request("/api/judge", {"reviewer": "reviewer1", "defect_ids": [1, 2, 3, 4], "class_name": "particle"})

    page.get_by_role("link", name="Improve").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download labels").click()
    assert sum(name.endswith(".tif") for name in ZipFile(download.value.path()).namelist()) == 4
    page.get_by_label("Retrain detection").uncheck()
    page.get_by_role("button", name="Start the update").click()

    expect(page.locator("h1 .badge")).to_have_text(re.compile("Finished|Failed"), timeout=4000 * TIMEOUT_S)
    assert page.locator("h1 .badge").inner_text() == "Finished", page.locator("pre").last.inner_text()
    expect(page.locator(".notice").first).to_contain_text("The new recipe may replace the old one")
    assert "sandbox" in line.app.send_request("/updates/1/comparison").headers["Content-Security-Policy"]
    recipe_archive = ZipFile(io.BytesIO(line.app.send_request("/updates/1/recipe").body))
    assert b'"particle"' in recipe_archive.read("lines-r1/recipe.json")


def test_running_update_can_be_cancelled_and_excludes_a_second(line, open_page):
    line.app.send_request("/api/judge", {"reviewer": "reviewer1", "defect_ids": [1], "class_name": None})
    page = open_page(line.app, "/improve")
    page.get_by_role("button", name="Start the update").click()
    expect(page.locator("h1 .badge")).to_have_text("Running")

    assert "still running" in line.app.send_request("/api/updates", {"reviewer": "reviewer2", "recipe_id": 1}).text
    page.get_by_role("button", name="Cancel").click()

    expect(page.locator("h1 .badge")).to_have_text("Cancelled")


def test_long_gallery_has_few_elements_and_reports_a_judgement_that_was_not_saved(tmp_path, open_page):
    boxes = [(x, y, 3, 3) for x in range(0, 300, 6) for y in range(0, 200, 10)]
    append_to_journal(tmp_path / "state", make_site(0, boxes), with_pixels=False)
    with closing(ReviewProcess(tmp_path / "db", tmp_path / "state")) as app:
        app.wait_for_defects(1000)
        page = open_page(app, "/defects")
        expect(page.locator("#gallery-count")).to_have_text("1,000 detections · 1 selected")

        page.keyboard.press("End")

        expect(page.locator("#defect-1000 img[src]")).to_be_in_viewport()
        assert page.locator(".tile").count() < 100
    page.keyboard.press("n")
    expect(page.locator("#toast")).to_contain_text("Not saved: the review server is not answering")
    expect(page.locator("#offline-banner")).to_be_visible()
