import imagecodecs
import numpy as np
import pytest

from simref import Frame, SimrefError
from simref.calibration.data import dataset as dataset_module
from simref.calibration.data.sources import list_entries
from simref.calibration.data.stored_frames import merge_datasets
from simref.core.frame import RecipeImageArea, compute_pixel_digest


def load_split_dataset(frames):
    return dataset_module.load_dataset(list_entries(frames), np.random.default_rng(0)).split()


def make_noise_frame(*shape):
    return np.random.default_rng(shape).integers(50, 200, shape, np.uint8)


@pytest.mark.parametrize("shapes", [[(64, 64)], [(300, 200), (90, 500)], [(70, 70)] * 9, [(2100, 3100)]])
def test_split_assigns_every_pixel_to_exactly_one_of_train_and_held_out(shapes):
    dataset = load_split_dataset([make_noise_frame(*shape) for shape in shapes])

    use_counts = {f"frame {index}": np.zeros(shape, int) for index, shape in enumerate(shapes)}
    for sample in dataset.train + dataset.held_out:
        (x, y), (height, width, _) = sample.origin, sample.pixels.shape
        use_counts[sample.name][y : y + height, x : x + width] += 1
    assert all((count == 1).all() for count in use_counts.values())
    assert (
        0.2
        < sum(sample.area_px for sample in dataset.held_out) / sum(sample.area_px for sample in dataset.samples)
        <= 0.5
    )


def test_load_dataset_stops_at_max_pixel_values(monkeypatch):
    monkeypatch.setattr(dataset_module, "MAX_PIXEL_VALUES", 200_000)
    dataset = load_split_dataset([make_noise_frame(100, 100)] * 5000)

    assert (dataset.frames_given, sum(sample.area_px for sample in dataset.samples)) == (5000, 200_000)


def test_load_dataset_rejects_mixed_pixel_sizes():
    frames = [Frame(make_noise_frame(99, 99), pixel_size_nm=size_nm) for size_nm in (1.0, 2.0)]
    with pytest.raises(SimrefError, match="frame 0 has 1 nm pixels and frame 1 has 2 nm"):
        load_split_dataset(frames)


def test_load_dataset_rejects_mixed_pixel_heights():
    frames = [Frame(make_noise_frame(99, 99), pixel_size_nm=2.0, pixel_aspect_ratio=ratio) for ratio in (1, 2)]
    assert load_split_dataset(frames[1:]).pixel_aspect_ratio == 2
    with pytest.raises(SimrefError, match="frame 1 has 4 nm high"):
        load_split_dataset(frames)


def test_load_dataset_crops_to_image_area_and_previews_the_crop():
    pixels, box = make_noise_frame(120, 160), (10, 20, 140, 80)
    entries = list_entries([pixels, Frame(pixels, image_area=(0, 0, 160, 110))])
    dataset = dataset_module.load_dataset(entries, np.random.default_rng(0), image_area=box)

    assert dataset.image_area == RecipeImageArea(box, ((120, 160),))
    for sample in dataset.train:
        assert sample.origin == (10, 20)
        np.testing.assert_array_equal((sample.pixels[..., 0] * 255).round(), pixels[20:100, 10:150])
    [preview] = dataset.crop_previews
    assert (preview.image_area, preview.frame_count, preview.is_cropped) == (box, 2, True)
    red, green, _ = imagecodecs.jpeg8_decode(preview.jpeg).astype(int).transpose(2, 0, 1)
    assert (red - green)[104:].mean() > 80
    assert abs((red - green)[30:90, 20:140].mean()) < 2

    with pytest.raises(SimrefError, match=r"cannot calibrate on frame .: image_area .* is not inside"):
        dataset_module.load_dataset(entries, np.random.default_rng(0), image_area=(0, 0, 160, 121))


def test_merged_dataset_has_digests_of_old_and_new_frames():
    old_pixels, new_pixels = make_noise_frame(99, 99), make_noise_frame(99, 100)
    dataset = merge_datasets(load_split_dataset([old_pixels]), load_split_dataset([np.dstack([new_pixels] * 3)]))
    assert dataset.frame_digests == (compute_pixel_digest(old_pixels), compute_pixel_digest(new_pixels))
    assert len(set(dataset.frame_digests)) == 2
