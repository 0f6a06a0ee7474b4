"""The review database and a journal share a small tmpfs."""

import os
import shutil
from contextlib import closing

import numpy as np
import pytest
from mounts import mount_tmpfs
from review_factory import ReviewProcess, append_to_journal, make_site, query_database, synchronise_service

from simref.core.frame import Frame
from simref.review.ingest import sources
from simref.review.service import ReviewService, ReviewSettings
from simref.review.store.disk_space import MIN_FREE_BYTES

MB = 2**20
BOX = (20, 30, 6, 4)


@pytest.fixture
def disk(tmp_path):
    with mount_tmpfs(tmp_path / "disk", MIN_FREE_BYTES + 64 * MB) as directory:
        yield directory


def leave_spare_bytes(disk, byte_count):
    """Resize a file so that `byte_count` bytes are free above the floor."""
    with (disk / "filler").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - MIN_FREE_BYTES - byte_count)


def test_import_pauses_above_the_floor_and_resumes_without_loss(disk, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_LENGTH", 8)
    append_to_journal(disk / "state", *(make_site(x, context={"note": "x" * 200_000}) for x in range(60)))
    with closing(ReviewService(ReviewSettings(sources=[disk / "state"], database_directory=disk / "db"))) as service:
        leave_spare_bytes(disk, 10 * MB)
        synchronise_service(service)

        [(frame_count,)] = query_database(service, "SELECT count(*) FROM frames")
        assert 0 < frame_count < 60 and "disk is full" in service.follower.states[0].error
        assert shutil.disk_usage(disk).free >= MIN_FREE_BYTES

        append_to_journal(disk / "state", make_site(60))
        (disk / "filler").unlink()
        synchronise_service(service)
        assert query_database(service, "SELECT inspected_count FROM wafers") == [(61,)]
        assert service.follower.states[0].error is None


def test_judgements_and_downloads_are_refused_at_the_floor(disk):
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1000), np.uint8)
    append_to_journal(disk / "state", *((Frame(noise), make_site(x, [BOX], shape=noise.shape)[1]) for x in range(6)))
    judgement = {"reviewer": "reviewer1", "defect_ids": [1, 2, 3, 4, 5, 6], "class_name": "nuisance"}
    with closing(ReviewProcess(disk / "db", disk / "state")) as app:
        app.wait_for_defects(6)
        for path, body in ("/api/judge", judgement), ("/recipes/1/labels", None):
            leave_spare_bytes(disk, 4 * MB)
            reply = app.send_request(path, body)
            assert reply.status == 400 and "must stay free for a daemon" in reply.text
            assert shutil.disk_usage(disk).free >= MIN_FREE_BYTES
            assert bool(app.send_request("/api/defect-ids?status=reviewed").json["ids"]) == (body is None)

            (disk / "filler").unlink()
            assert app.send_request(path, body).status == 200
