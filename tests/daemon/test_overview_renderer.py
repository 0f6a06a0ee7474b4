import numpy as np
from fake_inspector import CLASSIFIED, NUISANCE, Inspector, make_frame

from simref.client import Sender
from simref.core.frame import Frame
from simref.daemon import overview_renderer
from simref.journal.reader import read_journals
from simref.reporting.thumbnails import render_close_ups, render_thumbnails


def read_thumbnails(daemon):
    return [thumbnails for _, thumbnails in read_journals([daemon.state])]


def test_daemon_adds_overviews_to_the_journal_when_idle_and_before_it_stops(start_daemon, recipe_directory):
    daemon, inspector = start_daemon(), Inspector(recipe_directory, "auto", None, None)
    images = [make_frame(instruction, side) for side in range(32, 132) for instruction in (CLASSIFIED, NUISANCE)]
    expected = [render_thumbnails(Frame(image), inspector.inspect_pixels(image)) for image in images]

    with Sender(daemon.frames, timeout=60) as sender:
        sender.send(images[0])
        daemon.wait_until(lambda: read_thumbnails(daemon) == expected[:1], "the overview")
        for image in images[1:]:
            sender.send(image)
    daemon.wait_until(lambda: daemon.get_metric("simref_frames_total") == len(images), "the verdicts")

    assert daemon.stop() == 0
    assert all(thumbnails.overview for thumbnails in expected)
    assert read_thumbnails(daemon) == expected


def test_add_overview_renders_at_once_while_its_queue_is_full(recipe_directory, monkeypatch):
    monkeypatch.setattr(overview_renderer, "QUEUE_BYTES", 1)
    renderer, frame = overview_renderer.OverviewRenderer(), Frame(np.full((64, 64), CLASSIFIED, np.uint8))
    result = Inspector(recipe_directory, "auto", None, None).inspect_pixels(frame.pixels)
    close_ups = render_close_ups(frame, result)

    first_thumbnails, callback = renderer.add_overview(close_ups, frame, result)

    assert first_thumbnails == close_ups and callback
    assert renderer.add_overview(close_ups, frame, result) == (render_thumbnails(frame, result), None)
