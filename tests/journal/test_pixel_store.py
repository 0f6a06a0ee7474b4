import os
import shutil

import numpy as np
import pytest

from simref.core.frame import CareAreas, FileImageArea, Frame
from simref.core.result import Result
from simref.journal.pixel_files import (
    PIXEL_DIRECTORY,
    StoredFrame,
    encode_stored_frame,
    get_pixel_path,
    list_stored_result_seqs,
    read_stored_frame,
)
from simref.journal.pixel_store import BLOCK_BYTES, MIN_FREE_BYTES, PixelStore

RESULT = Result(verdict="defective", result_seq=7, time="2026-03-01T06:00:00.000+00:00")
UNLIMITED_BYTES = 2**40


def store_frame(directory, frame, reference=None, mask=None):
    contents = encode_stored_frame(StoredFrame(frame, reference, mask, "defective"), RESULT)
    assert PixelStore(directory).write_file(RESULT.result_seq, contents, UNLIMITED_BYTES)


def fill_store(directory, result_seqs, max_bytes=UNLIMITED_BYTES):
    store = PixelStore(directory)
    for result_seq in result_seqs:
        assert store.write_file(result_seq, b"x", max_bytes)
    return store


@pytest.mark.parametrize("image_area", [None, (0, 0, 30, 20), FileImageArea(0, 0, 33, 30)])
@pytest.mark.parametrize(("shape", "dtype"), [((41, 33), "u1"), ((41, 33), ">u2"), ((41, 33, 5), "<u2")])
def test_stored_frame_is_read_back_exactly(tmp_path, shape, dtype, image_area):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, np.iinfo(dtype).max, shape).astype(dtype)[::-1]
    reference, mask = rng.integers(0, 256, (2, 33, 41), np.uint8).transpose(0, 2, 1)
    frame = Frame(pixels, 7, 2.5, image_area, CareAreas(ignore=((1, 2, 3, 4),)), pixel_aspect_ratio=1.5)
    store_frame(tmp_path, frame, reference, mask)
    stored = read_stored_frame(tmp_path, RESULT)

    assert all(
        map(
            np.array_equal, (stored.frame.pixels, stored.reference, stored.mask), (pixels, reference, mask), strict=True
        )
    )
    assert stored.frame.pixels.itemsize == pixels.itemsize and type(stored.frame.image_area) is type(image_area)
    for name in "bits", "pixel_size_nm", "image_area", "care", "pixel_aspect_ratio":
        assert getattr(stored.frame, name) == getattr(frame, name)


def test_damaged_file_or_one_of_another_result_is_not_returned(tmp_path):
    store_frame(tmp_path, Frame(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)))
    assert read_stored_frame(tmp_path, RESULT.copy_with(time="2026-03-02T06:00:00.000+00:00")) is None
    path = get_pixel_path(tmp_path, RESULT.result_seq)
    contents = path.read_bytes()
    for damaged in b"", contents[:2000], contents[:2000] + bytes([contents[2000] ^ 1]) + contents[2001:]:
        path.write_bytes(damaged)
        assert read_stored_frame(tmp_path, RESULT) is None


def test_oldest_files_are_deleted_at_the_limit_across_directories_and_restarts(tmp_path):
    fill_store(tmp_path, (9_998, 9_999, 10_000), 3 * BLOCK_BYTES)
    store = fill_store(tmp_path, (90_000, 100_000), 3 * BLOCK_BYTES)
    assert not store.write_file(100_001, bytes(4 * BLOCK_BYTES), 3 * BLOCK_BYTES)

    assert list(list_stored_result_seqs(tmp_path)) == [10_000, 90_000, 100_000]
    assert list(list_stored_result_seqs(tmp_path, after=90_000)) == [100_000]
    assert store.used_bytes == 3 * BLOCK_BYTES and len(list((tmp_path / PIXEL_DIRECTORY).iterdir())) == 3


def test_expired_files_and_those_of_pruned_results_are_deleted(tmp_path):
    store = fill_store(tmp_path, range(1, 5))
    os.utime(get_pixel_path(tmp_path, 1), (50, 50))
    store.prune_files(UNLIMITED_BYTES, cutoff_time=100, pruned_result_seq=0)
    assert list(list_stored_result_seqs(tmp_path)) == [2, 3, 4]
    store.prune_files(UNLIMITED_BYTES, cutoff_time=100, pruned_result_seq=3)
    assert list(list_stored_result_seqs(tmp_path)) == [4]


def test_files_are_deleted_to_leave_disk_space_for_results(tmp_path, monkeypatch):
    store = fill_store(tmp_path, range(1, 5))
    usage = shutil.disk_usage(tmp_path)._replace(total=2**40, free=MIN_FREE_BYTES - 3 * BLOCK_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    store.prune_files(UNLIMITED_BYTES, 0, 0)
    assert list(list_stored_result_seqs(tmp_path)) == [4] and not store.write_file(5, b"x", UNLIMITED_BYTES)


def test_store_recovers_its_size_after_a_user_deletes_files(tmp_path):
    store = fill_store(tmp_path, range(1, 4))
    get_pixel_path(tmp_path, 1).unlink()
    for _ in range(2):
        store.prune_files(UNLIMITED_BYTES, 0, 0)
    assert store.used_bytes == 2 * BLOCK_BYTES
