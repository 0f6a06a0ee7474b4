import pytest

from simref.core.errors import FrameError
from simref.io.completeness import check_tiff_tags, has_unwritten_tail
from simref.io.discovery import find_images


def test_real_instrument_files_are_whole_but_not_their_preallocated_halves(shared_data, tmp_path):
    for path in find_images(shared_data / "vendor"):
        check_tiff_tags(path)
        assert not has_unwritten_tail(path), path
        data = path.read_bytes()
        (tmp_path / "half").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
        assert has_unwritten_tail(tmp_path / "half"), path


def test_check_tiff_tags_detects_real_file_that_is_truncated_after_its_pixels(shared_data, tmp_path):
    (tmp_path / "a.tif").write_bytes((shared_data / "vendor/fei_16bit.tif").read_bytes()[:-100])
    with pytest.raises(FrameError, match="truncated within tag"):
        check_tiff_tags(tmp_path / "a.tif")
