import pytest

from simref.core.errors import FrameError, SimrefError
from simref.io.discovery import find_images, pair_files
from simref.io.image_files import read_frame


def create_empty_file(directory, relative_path):
    path = directory / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_find_images_sorts_deduplicates_and_skips_sidecar_and_hidden_files(tmp_path):
    images = [create_empty_file(tmp_path, name) for name in ("a/1 [µ]#2.TIF", "a/b/2.Jpeg", "c.bmp")]
    for name in "a/1.txt", "a/1.tif.hdr", "a/._1.tif", ".cache/3.png":
        create_empty_file(tmp_path, name)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images([images[2], tmp_path, str(tmp_path / "a" / "b")]) == images
    assert len(find_images([tmp_path, tmp_path / "a" / ".." / "c.bmp"])) == 3
    assert find_images([tmp_path / "a/1.txt"]) == [tmp_path / "a/1.txt"]


def test_find_images_rejects_empty_directory_and_missing_path(tmp_path):
    with pytest.raises(SimrefError, match="no images"):
        find_images([tmp_path])
    with pytest.raises(SimrefError, match="does not exist"):
        find_images([create_empty_file(tmp_path, "frame.tif"), tmp_path / "typo"])


def test_pair_files_matches_by_relative_path_then_by_unique_stem(tmp_path):
    names = ("x/1.tif", "y/1.tif", "x/2.tif", "x/3.tif", "y/3.tif", "x/4.tif", "x/5.tif", "x/6.v2.tif")
    files = [create_empty_file(tmp_path / "frames", name) for name in names]
    for name in "x/1.png", "y/1.png", "2.png", "3.png", "p/4.png", "q/4.png", "x/6.v1.png", "x/6.v2.png":
        create_empty_file(tmp_path / "masks", name)
    pairs = pair_files(files, tmp_path / "frames", tmp_path / "masks")
    expected = {files[0]: "x/1.png", files[1]: "y/1.png", files[2]: "2.png", files[7]: "x/6.v2.png"}
    assert pairs == {file: tmp_path / "masks" / name for file, name in expected.items()}
    assert pair_files(files[2:3], files[2:3], tmp_path / "masks") == {files[2]: tmp_path / "masks/2.png"}


@pytest.mark.parametrize(("has_mount_point", "expected_message"), [(False, "cannot be reached"), (True, "is an empty")])
def test_find_images_lists_link_to_unmounted_directory_as_unreadable_file(tmp_path, has_mount_point, expected_message):
    frame, link = create_empty_file(tmp_path, "lot/W01/1.tif"), tmp_path / "lot/W02.v1"
    link.symlink_to(tmp_path / "mount")
    (tmp_path / "lot/notes.txt").symlink_to("missing.txt")
    (tmp_path / "lot/W03").mkdir()
    if has_mount_point:
        (tmp_path / "mount").mkdir()
    assert find_images(tmp_path / "lot") == [frame, link]
    with pytest.raises(FrameError, match=f"W02.v1: it is a link to .*mount, which {expected_message}"):
        read_frame(link)
