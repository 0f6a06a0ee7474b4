import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from simref import SimrefError
from simref.calibration.data.dataset import load_dataset
from simref.calibration.data.sources import list_entries
from simref.simulator.dataset import write_dataset
from simref.simulator.sem import Simulator


@pytest.fixture
def data_directory(tmp_path):
    write_dataset(tmp_path, "logic", train=2, good=0, defective=0, shape=(96, 128), labelled=1)
    return tmp_path


def load_samples(data_directory, clean="train", **subdirectories):
    entries = list_entries(
        [data_directory / clean], **{key: data_directory / name for key, name in subdirectories.items()}
    )
    return sorted(load_dataset(entries, np.random.default_rng(0)).train, key=lambda sample: sample.name[-9:])


def make_palette_image(mask):
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


@pytest.mark.parametrize(
    ("suffix", "make_image"),
    [
        (".png", lambda mask: Image.fromarray(mask.astype(np.uint8))),
        (".png", Image.fromarray),
        (".png", make_palette_image),
        (".BMP", lambda mask: Image.fromarray(mask[..., None] * np.array([0, 0, 200], np.uint8))),
        (".tif", lambda mask: Image.fromarray(mask * np.uint16(3))),
    ],
)
def test_load_dataset_reads_the_same_mask_from_every_image_format(data_directory, suffix, make_image):
    path = data_directory / "labelled/masks/t0002.png"
    expected_mask = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) > 0
    path.unlink()
    make_image(expected_mask).save(path.with_suffix(suffix))

    *clean, labelled = load_samples(data_directory, labels="labelled")
    assert expected_mask.any() and np.array_equal(labelled.mask, expected_mask)
    assert [sample.mask for sample in clean] == [None, None]


def test_list_entries_excludes_labels_and_references_inside_the_clean_directory(data_directory):
    samples = load_samples(data_directory, ".", labels="labelled", references="reference")
    assert [sample.mask is not None for sample in samples] == [False, False, True]


def test_load_dataset_registers_a_reference_of_another_bit_depth(data_directory):
    shifted = np.roll(Simulator("logic").generate_frame(0, (96, 128)).pixels, 2, axis=1)
    cv2.imwrite(str(data_directory / "reference/t0000.png"), shifted.astype(np.uint16) << 4)

    sample = load_samples(data_directory, references="reference")[0]
    assert np.isnan(sample.captured_reference[:, -2:]).all()
    assert np.abs(sample.captured_reference - sample.pixels)[:, :-2].mean() < 0.01


def test_list_entries_skips_and_logs_frames_without_a_reference(data_directory, caplog):
    (data_directory / "reference/t0001.png").unlink()
    assert len(load_samples(data_directory, references="reference")) == 1
    assert "t0001.png, have no captured reference" in caplog.text


@pytest.mark.parametrize(
    ("corrupt_dataset", "expected_message"),
    [
        (
            lambda root: (root / "labelled/masks").rename(root / "labelled/truth"),
            "needs the subdirectories images and masks",
        ),
        (lambda root: (root / "labelled/masks/t0002.png").rename(root / "labelled/masks/x.png"), "no mask for"),
        (lambda root: Image.new("L", (9, 9)).save(root / "labelled/masks/t0002.png"), r"its mask .* has \(9, 9\)"),
        (
            lambda root: Image.fromarray(~np.eye(96, 128, dtype=bool)).save(root / "labelled/masks/t0002.png"),
            r"t0002.png marks 99.2% of the frame",
        ),
        (lambda root: (root / "train/more").symlink_to("unmounted"), "is a link to unmounted"),
        (lambda root: (root / "labelled/masks/t0002.png").write_text("?"), "cannot calibrate on"),
        (lambda root: tifffile.imwrite(root / "labelled/images/t0002.png", np.ones((2, 96, 128), np.uint8)), "stack"),
        (lambda root: [p.rename(p.with_stem(f"r{p.stem}")) for p in [*root.glob("reference/*")]], "for any frame"),
    ],
)
def test_invalid_labels_or_references_raise_an_error_that_names_the_cause(
    data_directory, corrupt_dataset, expected_message
):
    corrupt_dataset(data_directory)
    with pytest.raises(SimrefError, match=expected_message):
        load_samples(data_directory, labels="labelled", references="reference")
