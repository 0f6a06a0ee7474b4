import csv
import io
import re
import time
from contextlib import closing
from zipfile import ZipFile

import imagecodecs
import pytest
from daemon_process import wait_until
from factories import make_inspected_frame
from klarf_reader.klarf import Klarf
from review_factory import ReviewProcess, append_to_journal, make_site, make_uninspected

from simref.core.result import number_defects
from simref.journal.writer import Journal

BOX = (20, 30, 6, 4)
MARKUP = "<img src=x onerror=alert(1)>'\"</script>"
LIST_PAGES = ["/", "/wafers", "/stack", "/patterns", "/defects", "/frames", "/history", "/tune", "/improve"]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """Wafer 1 has a repeater of defects 1 to 4, and defect 5. The other wafers have unusual names and context."""
    directory = tmp_path_factory.mktemp("app")
    frame, result = make_inspected_frame([BOX], pixel_size_nm=None)
    unplaced = result.copy_with(defects=number_defects(result.defects))
    names = dict.fromkeys(("lot", "wafer", "step", MARKUP), MARKUP)
    append_to_journal(
        directory / "state",
        *(make_site(x, [BOX] if x < 4 else []) for x in range(6)),
        make_site(6, [(200, 100, 30, 30)], score=3.0),
        make_uninspected("uninspectable", context=make_site(7)[1].context),
        make_site(0, [BOX], names, frame_id=MARKUP, recipe={"name": MARKUP, "sha256": MARKUP}, reason=MARKUP),
        (frame, unplaced),
        (frame, unplaced.copy_with(context={"wafer": "dies only", "die_x": 3, "die_y": -2})),
        make_uninspected("missed", count=3),
    )
    append_to_journal(directory / "state", make_site(0, [BOX], {"wafer": "preview"}, run="other"), with_pixels=False)
    with closing(ReviewProcess(directory / "db", directory / "state")) as process:
        process.wait_for_defects(4, "pattern=1")
        assert process.send_request("/api/classes", {"name": MARKUP}).status == 200
        judge(process, [6], MARKUP, MARKUP)
        judge(process, [5], "nuisance")
        yield process


def judge(app, defect_ids, class_name, reviewer="reviewer1"):
    reply = app.send_request("/api/judge", {"reviewer": reviewer, "defect_ids": defect_ids, "class_name": class_name})
    assert reply.status == 200, reply.text


def test_every_link_and_image_opens_and_text_stays_text(app):
    pending, seen = ["/"], set()
    while pending:
        reply = app.send_request(path := pending.pop())
        assert reply.status == 200, path
        if reply.headers.get_content_type() == "text/html":
            assert "<img src=x" not in reply.text and "'\"</script>" not in reply.text, path
            links = {link.replace("&amp;", "&") for link in re.findall(r'(?:href|src)="([^"#]+)', reply.text)}
            assert all(link.startswith("/") for link in links), path
            pending += links - seen
            seen |= links
    assert seen >= {*LIST_PAGES, "/wafers/1/klarf", "/wafers/1?stack=die", "/frames/8", "/defects/9/thumbnail"}


def test_pages_open_when_there_are_no_results(tmp_path):
    Journal(tmp_path / "state").close()
    with closing(ReviewProcess(tmp_path / "db", tmp_path / "state")) as app:
        assert {app.send_request(path).status for path in LIST_PAGES} == {200}


@pytest.mark.parametrize(
    ("query", "expected_ids"),
    [
        ("wafer=1", [5, 4, 3, 2, 1]),
        ("lot=L1&step=M1&show=defects&search=w1", [4, 3, 2, 1]),
        ("wafer=1&die_x=2&die_y=0", [3]),
        ("status=reviewed&sort=size", [5, 6]),
        ("class=nuisance", [5]),
        ("min_score=2.5", []),
        ("search=%25", []),
    ],
)
def test_gallery_filters_select_their_defects(app, query, expected_ids):
    assert app.send_request(f"/api/defect-ids?{query}").json["ids"] == expected_ids


def test_order_by_similarity_starts_with_the_example_and_ends_with_the_least_similar(app):
    ids = app.wait_for_defects(5, "wafer=1&sort=similarity&like=2")

    assert (ids[0], ids[-1]) == (2, 5)


@pytest.mark.parametrize(
    ("query", "expected_ids"),
    [
        ("verdict=uninspected", [12, 8]),
        ("wafer=1&verdict=clean", [6, 5]),
        ("before=3", [2, 1]),
        ("verdict=missed", [12]),
    ],
)
def test_frame_filters_select_their_frames(app, query, expected_ids):
    assert list(map(int, re.findall(r'href="/frames/(\d+)', app.send_request(f"/frames?{query}").text))) == expected_ids


def test_map_places_defects_in_millimetres_from_the_wafer_centre(app):
    assert 'd="M0.10023 -0.09968h0M1.10023 -0.09968h0' in app.send_request("/wafers/1").text
    assert f'd="{"M0.10023 -0.09968h0" * 4}"' in app.send_request("/wafers/1?stack=die").text


def test_klarf_has_the_reviewed_classes_and_cluster_numbers(app, tmp_path):
    reply = app.send_request("/wafers/1/klarf")

    assert reply.headers.get_filename() == "L1_W1_M1_incomplete.zip"
    ZipFile(io.BytesIO(reply.body)).extractall(tmp_path)
    [wafer] = Klarf.load_from_file(str(tmp_path / "L1_W1_M1_incomplete.klarf")).wafers
    records = [(defect.x_index, defect.class_number, defect.cluster_number) for defect in wafer.defects]
    assert [record for record in records if record[1] == 0] == [(x, 0, 1) for x in range(4)]
    assert (7, 255, 0) in records and (tmp_path / "L1_W1_M1_incomplete.klarf.tif").exists()


def test_csv_has_the_reviewed_classes(app):
    rows = csv.DictReader(app.send_request("/wafers/1/csv").body.decode("utf-8-sig").splitlines())

    assert [(row["class"], row["nuisance"]) for row in rows] == [("", "no")] * 4 + [("nuisance", "yes")]


def test_every_step_of_the_slider_opens_when_the_recipes_directory_is_unknown(app):
    values = re.findall(r'data-value="([^"]+)"', app.send_request("/tune?recipe=1").text)

    replies = {value: app.send_request(f"/recipes/1/changes?value={value}") for value in values}

    assert {reply.status for reply in replies.values()} == {200}
    assert "No verdict changes" in replies["1"].text and "Frames lost" in replies["2.5"].text


def test_frame_without_stored_pixels_shows_the_journals_preview(app):
    assert "Preview only" in app.send_request("/defects/9").text
    assert app.send_request("/defects/9/image?layer=difference").headers.get_content_type() == "image/png"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/wafers/999", None, 404, "no wafer 999"),
        (f"/frames/{10**30}", None, 404, "no frame"),
        ("/nowhere", None, 404, "Not Found"),
        ("/defects?sort=colour", None, 400, "sort"),
        (f"/frames?die_x={10**30}", None, 400, "die_x|out of range"),
        ("/tune?value=nan", None, 400, "value"),
        ("/frames/1/image?box=900&box=0&box=5&box=5", None, 400, "outside the frame"),
        ("/wafers/3/klarf", None, 400, "wafer location"),
        ("/api/defect-ids?sort=similarity", None, 400, "needs an example"),
        ("/api/judge", b"{", 400, "invalid"),
        ("/api/undo", {"reviewer": "reviewer1", "action_id": 99}, 404, "no action 99"),
        ("/api/updates", {"reviewer": "reviewer1", "recipe_id": 1}, 400, "pass --recipe"),
    ],
)
def test_invalid_request_gets_an_error_that_names_the_cause(app, path, body, status, message):
    reply = app.send_request(path, body)

    assert reply.status == status and re.search(message, reply.text)


def test_oversized_request_is_refused_before_it_is_read(app):
    headers = {"Authorization": f"Bearer {app.token}", "Content-Length": str(2**30)}

    assert app.send_request("/api/judge", b"", headers).status == 413


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}])
@pytest.mark.parametrize("path", ["/", "/?token=wrong", "/defects/1/thumbnail", "/api/defect-ids", "/wafers/1/csv"])
def test_request_without_the_token_is_refused(app, path, headers):
    reply = app.send_request(path, headers=headers)

    assert reply.status == 401 and "W1" not in reply.text and "Set-Cookie" not in reply.headers


def test_token_in_a_url_becomes_a_cookie_and_the_filter_is_kept(app):
    reply = app.send_request(f"/defects?lot=L1&token={app.token}", headers={})

    assert (reply.status, reply.headers["Location"]) == (303, "/defects?lot=L1")
    assert "HttpOnly" in reply.headers["Set-Cookie"] and "SameSite=lax" in reply.headers["Set-Cookie"]
    page = app.send_request("/", headers={"Cookie": reply.headers["Set-Cookie"].partition(";")[0]})
    assert page.status == 200 and page.headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_request_for_another_host_name_is_refused(app):
    assert app.send_request("/", headers={"Authorization": f"Bearer {app.token}", "Host": "other.test"}).status == 400


@pytest.mark.parametrize("origin", [None, "null", "http://other.test", "http://127.0.0.1:1"])
def test_write_from_another_origin_is_refused(app, origin):
    cookie = app.send_request(f"/?token={app.token}").headers["Set-Cookie"].partition(";")[0]
    headers = {"Cookie": cookie} | ({"Origin": origin} if origin else {})

    assert app.send_request("/api/classes", {"name": "pit"}, headers).status == 403
    assert 'data-class="pit"' not in app.send_request("/defects").text


def test_acknowledged_judgement_and_its_pixels_survive_a_kill_and_the_loss_of_the_journal(tmp_path):
    append_to_journal(tmp_path / "state", make_site(0, [BOX]), start_time=time.time() - 60)
    with closing(ReviewProcess(tmp_path / "db", tmp_path / "state")) as first_app:
        first_app.wait_for_defects(1)
        image = first_app.send_request("/frames/1/image").body
        judge(first_app, [1], "nuisance")
    (tmp_path / "state").rename(tmp_path / "gone")
    Journal(tmp_path / "state").close()

    with closing(ReviewProcess(tmp_path / "db", tmp_path / "state")) as app:
        [defect] = app.send_request("/api/defects?id=1").json
        assert (defect["class_name"], defect["reviewer"], app.token) == ("nuisance", "reviewer1", first_app.token)
        assert app.send_request("/frames/1/image").body == image
        (tmp_path / "state" / "journal.sqlite").unlink()
        wait_until(lambda: "the journal is missing" in app.send_request("/wafers").text, "the warning")


def test_thumbnail_shows_its_own_defect_when_a_review_has_reordered_them(tmp_path):
    frame, result = make_site(0, [(20, 30, 40, 40), (200, 150, 4, 4)])
    append_to_journal(tmp_path / "state", (frame, result.copy_with(defects=result.defects[::-1])))
    with closing(ReviewProcess(tmp_path / "db", tmp_path / "state")) as process:
        replies = [
            process.send_request(f"/defects/{index}/thumbnail") for index in process.wait_for_defects(2, "sort=size")
        ]

    large_area, small_area = ((imagecodecs.jpeg8_decode(reply.body) > 128).sum() for reply in replies)
    assert large_area > 10 * small_area
