from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from simref.core.errors import FrameError
from simref.core.frame import FileImageArea, Frame, RecipeImageArea
from simref.io.databar import detect_image_areas, find_image_area
from simref.io.discovery import find_images
from simref.io.image_files import read_frame
from simref.simulator.sem import LAYERS, Simulator

HEIGHT, WIDTH, BAR_TOP = 420, 512, 384


def generate_noise(level=110):
    return np.random.default_rng(0).normal(level, 8, (HEIGHT, WIDTH)).clip(0, 255).astype(np.uint8)


def draw_bar(image, background_level=0, text_level=255, bottom=HEIGHT):
    image[BAR_TOP:bottom] = background_level
    cv2.putText(
        image, "SU8200 0.5kV 1.8mm x120k SE(U)", (8, BAR_TOP + 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, text_level, 1
    )
    return image


def find_image_height(pixels):
    x, y, width, height = find_image_area(Frame(pixels))
    assert (x, y, width) == (0, 0, pixels.shape[1])
    return height


def test_find_image_area_prefers_metadata_to_detection():
    assert find_image_area(Frame(draw_bar(generate_noise()), image_area=(0, 0, WIDTH, HEIGHT))) == (0, 0, WIDTH, HEIGHT)


@pytest.mark.parametrize(("background_level", "text_level"), [(0, 255), (255, 0), (50, 230)])
def test_find_image_area_detects_bar_at_any_levels_bit_depth_and_encoding(background_level, text_level):
    image = draw_bar(generate_noise(), background_level, text_level)
    lossy = cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 75])[1], cv2.IMREAD_GRAYSCALE)
    for pixels in image, lossy, image.astype(np.uint16) * 16, np.dstack([image] * 3):
        assert find_image_height(pixels) == BAR_TOP


def test_find_image_area_excludes_bordered_bar_and_strip_below_it():
    image = draw_bar(generate_noise(60), 255, 0, bottom=HEIGHT - 6)
    cv2.rectangle(image, (2, BAR_TOP), (WIDTH - 3, HEIGHT - 6), 0)
    assert find_image_height(image) == BAR_TOP


def test_find_image_area_keeps_black_region_adjacent_to_bar():
    image = generate_noise()
    image[300:] = 0
    assert BAR_TOP <= find_image_height(draw_bar(image)) <= BAR_TOP + 12


@pytest.mark.parametrize("level", [0, 30, 255])
def test_find_image_area_keeps_uniform_band_without_text(level):
    image = generate_noise()
    image[BAR_TOP:] = level
    assert find_image_height(image) == HEIGHT


def test_find_image_area_keeps_black_band_with_particles_or_rings():
    rng = np.random.default_rng(0)
    particles, rings = generate_noise(), generate_noise()
    particles[BAR_TOP:] = rings[BAR_TOP:] = 0
    for x in range(10, WIDTH, 18):
        cv2.circle(particles, (x, int(rng.integers(BAR_TOP + 12, HEIGHT - 8))), int(rng.integers(3, 7)), 255, -1)
        cv2.circle(rings, (x, BAR_TOP + 18), 6, 255, 2)
    assert find_image_height(particles) == find_image_height(rings) == HEIGHT


def test_find_image_area_keeps_text_in_binarised_scan():
    binarised = np.zeros((HEIGHT, WIDTH), np.uint8)
    binarised[:, np.arange(WIDTH) % 40 < 12] = 255
    assert find_image_height(draw_bar(binarised)) == HEIGHT


def test_find_image_area_keeps_noisy_text_on_wafer():
    shapes = np.zeros((HEIGHT, WIDTH), np.uint8)
    shapes[:, np.arange(WIDTH) % 40 < 12] = 255
    assert find_image_height(np.where(draw_bar(shapes) > 127, generate_noise(150), 0)) == HEIGHT


@pytest.mark.parametrize("layer", LAYERS)
def test_find_image_area_keeps_layout_on_clipped_background(layer):
    pixels = Simulator(layer).generate_frame(0, (384, 384)).pixels
    clipped = cv2.subtract(pixels, np.full_like(pixels, pixels.mean()))
    for rotation_count in range(4):
        assert find_image_height(np.rot90(clipped, rotation_count)) == 384


def test_find_image_area_keeps_all_rows_of_real_frames_without_bar(shared_data):
    directories = [shared_data / name for name in ("sem_wafer", "sem_holes", "sem_lines", "toothbrush", "pcb")]
    frames = {path: read_frame(path).pixels for path in find_images(directories)}
    assert [path for path, pixels in frames.items() if find_image_height(pixels) != len(pixels)] == []


def draw_text(image, origin, level=255, size_px=16, weight=400, text="5.0kV 8.1mm x20.0k SE(U)"):
    cv2.putText(image, text, origin, (level,), cv2.FontFace("sans"), size_px, weight)
    return image


def generate_wafer(layer="lines"):
    return Simulator(layer).generate_frame(0, (HEIGHT, WIDTH)).pixels.copy()


def generate_debris_mask(seed):
    """Return a band with a closely spaced row of distinct, irregular shapes on one baseline."""
    rng, mask = np.random.default_rng(seed), np.zeros((HEIGHT - BAR_TOP, WIDTH), np.uint8)
    for x in range(8, WIDTH - 24, 17):
        points = rng.integers(0, 15, (7, 2), np.int32)
        points += np.array([x, 28 - points[:, 1].max()], np.int32)
        if seed % 2:
            cv2.fillPoly(mask, [points], 1)
        else:
            cv2.polylines(mask, [points[:5]], False, 1, 2)
    return mask > 0


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_saturated", [False, True])
def test_find_image_area_keeps_row_of_debris_on_black_band_or_on_wafer(seed, is_saturated):
    debris = 255 if is_saturated else generate_noise(200)[BAR_TOP:]
    for background in 0, generate_noise()[BAR_TOP:]:
        image = generate_noise()
        image[BAR_TOP:] = np.where(generate_debris_mask(seed), debris, background)
        assert find_image_height(image) == HEIGHT


def test_find_image_area_excludes_every_row_of_ruled_table():
    image = generate_wafer()
    image[330:] = 96
    for top in 330, 360, 390:
        draw_text(image, (8, top + 20))
    image[360, :400] = image[390, :400] = image[330:, 250] = 170
    assert find_image_height(image) == 330


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("background_level", "text_level"), [(0, 255), (255, 0), (70, 255)])
@pytest.mark.parametrize("columns", [slice(30, 450), slice(290, WIDTH)])
def test_find_image_area_excludes_rows_from_inset_bar(layer, background_level, text_level, columns):
    image = generate_wafer(layer)
    image[365:398, columns] = background_level
    draw_text(image, (columns.start + 4, 386), text_level)
    assert find_image_height(image) == find_image_height(image.astype(np.uint16) * 257) == 365


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("level", "size_px", "weight"), [(255, 16, 400), (255, 26, 600), (0, 22, 500)])
def test_find_image_area_excludes_rows_from_caption_on_image(layer, level, size_px, weight):
    wafer = generate_wafer(layer)
    image = draw_text(wafer.copy(), (8, 410), level, size_px, weight)
    top = np.flatnonzero((image != wafer).any(axis=1))[0]
    assert top - 4 <= find_image_height(image) <= top


@pytest.mark.parametrize("scale", [np.s_[372:384, 330:500:20], np.s_[372:376, 330:500]], ids=["ticks", "bar"])
def test_find_image_area_excludes_scale_above_caption(scale):
    image = draw_text(generate_wafer(), (8, 410), size_px=22)
    image[scale] = 255
    assert 368 <= find_image_height(image) <= 372


def test_find_image_area_keeps_saturated_particle_above_caption():
    image = draw_text(generate_wafer(), (8, 410), size_px=22)
    cv2.circle(image, (400, 372), 8, 255, -1)
    assert 385 < find_image_height(image) < 396


def test_find_image_area_keeps_noisy_lettering_on_wafer():
    lettering = draw_text(np.zeros((HEIGHT, WIDTH), np.uint8), (8, 410), size_px=26, weight=600) > 127
    assert find_image_height(np.where(lettering, generate_noise(200), generate_noise(80))) == HEIGHT


def test_find_image_area_ranks_recipe_area_between_explicit_area_and_metadata():
    recipe_area = RecipeImageArea((8, 16, 400, 300), ((HEIGHT, WIDTH),))
    pixels, box = draw_bar(generate_noise()), (0, 0, WIDTH, 400)
    assert find_image_area(Frame(pixels), recipe_area) == recipe_area.box
    assert find_image_area(Frame(pixels, image_area=FileImageArea(*box)), recipe_area) == recipe_area.box
    assert find_image_area(Frame(pixels, image_area=box), recipe_area) == box
    assert find_image_area(Frame(pixels[:300, :400]), recipe_area) == (0, 0, 400, 300)
    with pytest.raises(FrameError, match="is for frames of 512×420 px"):
        find_image_area(Frame(np.tile(pixels, (2, 2))), recipe_area)


@pytest.mark.parametrize(
    "box", [(0, 0, WIDTH, HEIGHT + 1), (1, 0, WIDTH, 9), (-1, 0, 9, 9), (0, 0, 0, 9), (0, 0, 9.5, 9)]
)
def test_frame_rejects_invalid_image_area(box):
    with pytest.raises(FrameError, match="image_area"):
        Frame(generate_noise(), image_area=box)


@pytest.mark.parametrize(
    "font_name", ["DejaVuSerif", "DejaVuSerif-Italic", "DejaVuSans-Oblique", "STIXGeneral", "STIXGeneralItalic"]
)
@pytest.mark.parametrize("size_px", [11, 12, 16])
def test_find_image_area_detects_bar_in_small_serif_or_italic_text(font_name, size_px):
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{font_name}.ttf"), size_px)
    for text in "SU8200 0.5kV 1.8mm x120k SE(U)", "EHT = 5.00 kV   WD = 4.1 mm   Signal A = InLens   Mag = 50.00 KX":
        for background_level, text_level in (0, 255), (255, 0):
            image = Image.fromarray(generate_noise())
            image.paste(background_level, (0, BAR_TOP, WIDTH, HEIGHT))
            ImageDraw.Draw(image).text((8, BAR_TOP + 9), text, text_level, font)
            assert find_image_height(np.asarray(image)) == BAR_TOP


@pytest.mark.parametrize("side_px", [7, 9])
def test_find_image_area_keeps_row_of_small_debris_that_has_few_heights(side_px):
    for seed in range(30):
        rng, image = np.random.default_rng(seed), generate_noise()
        image[BAR_TOP:] = 0
        for x in range(8, 250, side_px + 2):
            points = rng.integers(0, side_px, (5, 2), np.int32)
            points += np.array([x, BAR_TOP + 28 - points[:, 1].max()], np.int32)
            cv2.polylines(image, [points], False, 255)
        assert find_image_height(image) == HEIGHT, seed


def test_detect_image_areas_gives_each_image_of_a_mixed_batch_its_own_area():
    caption_image = draw_text(generate_wafer("lines"), (8, 410), 255, 22, 500)
    images = [generate_noise(), draw_bar(generate_noise()), caption_image, generate_noise()[:100], generate_noise() * 0]
    images += [image.astype(np.uint16) * 257 for image in images] + [np.dstack([caption_image] * 3)]

    areas = detect_image_areas(images)

    assert areas == [find_image_area(Frame(image)) for image in images]
    assert [area[3] < len(image) for area, image in zip(areas[:5], images, strict=False)] == [0, 1, 1, 0, 0]
