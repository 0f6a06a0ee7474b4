"""Finds lines of printed text in a binary mask.

Debris and layout can also be distinct shapes on a common baseline, so glyphs are matched against character templates.
"""

import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_GLYPH_PX = 5
MIN_GLYPH_COUNT = 6  # in a line
MAX_GLYPH_GAP = 0.6  # between the glyphs of a word, as a fraction of their height
MAX_MATCHED_GLYPH_COUNT = 128
MIN_DISTINCT_GLYPH_COUNT = 5
MIN_CORRELATION = 0.75  # between a glyph and a template
MIN_RECOGNISED_FRACTION = 0.3  # of the glyphs
MIN_ALIGNED_FRACTION = 0.6  # of the glyphs, with one of two heights
MIN_REPEATED_GLYPH_COUNT = 2
MIN_WEAK_CORRELATION = 0.68
MIN_WEAK_DISTINCT_COUNT = 4
MIN_WEAK_FRACTION = 0.25  # the smallest shapes have few possible heights, so they align by chance
MIN_TYPESET_SCORE = 1.1  # the aligned fraction plus the fraction that matches a template weakly
ITALIC_SLANT = 0.22  # columns per row
SLANT_UPSAMPLING = 4
MIN_SOLID_FRACTION = 0.3  # of the text pixels; the rest are anti-aliased edges
DESCRIPTOR_SIDE_PX = 12
# Characters that are a plain stroke, a cross or a single bend are omitted, because debris and layout match them.
TEMPLATE_CHARACTERS = "".join(sorted(set(string.ascii_letters + string.digits) - set("IJLijlrtf")))
ARC_CHARACTERS = "0CDGOQUcnou"  # these count as one character, because rings and their fragments match them all
TEMPLATE_WEIGHTS = (300, 450, 650)
TEMPLATE_SIZE_PX = 32


@dataclass(frozen=True, slots=True, eq=False)
class TextBlock:
    glyphs: np.ndarray  # the labels of its components
    top: int
    glyph_height: int
    is_legible: bool  # False for distinct shapes in a line that are neither recognised as characters nor set like text


class Components:
    """The connected components of a mask. The arrays are indexed by label, and label 0 is the background."""

    def __init__(self, mask: np.ndarray) -> None:
        _, self.labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
        self.x, self.y, self.width, self.height, self.area = stats.T

    def get_window(self, label: int) -> tuple[slice, slice]:
        x, y = self.x[label], self.y[label]
        return slice(y, y + self.height[label]), slice(x, x + self.width[label])

    def get_shape(self, label: int) -> np.ndarray:
        return np.asarray(self.labels[self.get_window(label)] == label)

    def find_lines(self, min_glyph_count: int = MIN_GLYPH_COUNT) -> list[np.ndarray]:
        """Return the labels of each set of glyph-sized components that are closely spaced on a common baseline."""
        x, width, height, bottom = self.x, self.width, self.height, self.y + self.height
        glyphs = np.flatnonzero((height >= MIN_GLYPH_PX) & (width <= 3 * height) & (self.area >= height))
        glyphs = glyphs[glyphs > 0]
        glyphs = glyphs[np.argsort(x[glyphs])]
        lines = []
        for baseline in np.unique(bottom[glyphs]):
            line = glyphs[np.abs(bottom[glyphs] - baseline) <= 1]
            if len(line) < min_glyph_count:
                continue
            is_adjacent = x[line[1:]] - (x + width)[line[:-1]] <= MAX_GLYPH_GAP * height[line[1:]]
            line = line[np.r_[is_adjacent, False] | np.r_[False, is_adjacent]]
            if len(line) >= min_glyph_count:
                lines.append(line)
        return lines

    def is_legible(self, glyphs: np.ndarray, min_distinct_count: int = MIN_DISTINCT_GLYPH_COUNT) -> bool:
        """Return whether enough of `glyphs` are characters, of which `min_distinct_count` or more differ."""
        return any(
            fraction >= MIN_RECOGNISED_FRACTION and distinct_count >= min_distinct_count
            for fraction, distinct_count in self._recognise_glyphs(glyphs, MIN_CORRELATION)
        )

    def is_typeset(self, glyphs: np.ndarray) -> bool:
        """Return whether `glyphs` are set like text, for fonts that are too small or too unlike the templates.

        Most glyphs have the x-height or the cap height, and a repeated character has the same pixels. Debris has
        neither property, so a weaker match with the templates is then enough.
        """
        aligned_fraction = np.sort(np.bincount(self.height[glyphs]))[-2:].sum() / len(glyphs)
        if aligned_fraction < MIN_ALIGNED_FRACTION:
            return False
        shapes = [self.get_shape(label) for label in glyphs[:MAX_MATCHED_GLYPH_COUNT]]
        shape_counts = Counter((shape.shape, shape.tobytes()) for shape in shapes if not _is_convex(shape))
        return sum(count > 1 for count in shape_counts.values()) >= MIN_REPEATED_GLYPH_COUNT or any(
            fraction >= max(MIN_WEAK_FRACTION, MIN_TYPESET_SCORE - aligned_fraction)
            and distinct_count >= MIN_WEAK_DISTINCT_COUNT
            for fraction, distinct_count in self._recognise_glyphs(glyphs, MIN_WEAK_CORRELATION)
        )

    def _recognise_glyphs(self, glyphs: np.ndarray, min_correlation: float) -> Iterator[tuple[float, int]]:
        """Yield the fraction of `glyphs` that match a template, and their distinct count: upright, then as italics."""
        characters, templates = _render_templates()
        shapes = [self.get_shape(label) for label in glyphs[:MAX_MATCHED_GLYPH_COUNT]]
        for upright_shapes in shapes, map(_remove_slant, shapes):
            correlations = np.array([_compute_descriptor(shape) for shape in upright_shapes]) @ templates.T
            recognised = characters[correlations.argmax(axis=1)[correlations.max(axis=1) >= min_correlation]]
            yield len(recognised) / len(shapes), len(set(recognised))


def count_strokes(text_mask: np.ndarray) -> np.ndarray:
    """Return the number of runs in each row of `text_mask`."""
    return count_true(text_mask[..., 1:] > text_mask[..., :-1])


def count_true(mask: np.ndarray) -> np.ndarray:
    """Count along the last axis, several times faster than `np.count_nonzero` does."""
    return np.asarray(np.bitwise_count(np.packbits(mask, -1)).sum(-1, np.int32))


def is_solid(text_contrasts: np.ndarray, contrast: float) -> bool:
    """Return whether the text pixels have one level, apart from anti-aliased edges. `contrast` sets the tolerance."""
    return bool((text_contrasts >= np.percentile(text_contrasts, 98) - contrast / 64).mean() >= MIN_SOLID_FRACTION)


def find_text(components: Components, allow_illegible: bool = True) -> TextBlock | None:
    """Return the extent of the text among `components`, or None if they have no line of distinct shapes."""
    lines = components.find_lines()
    if not lines:
        return None
    glyphs = np.unique(np.concatenate(lines))
    is_legible = components.is_legible(glyphs)
    if not is_legible and len(lines) > 1 and (legible_lines := [line for line in lines if components.is_legible(line)]):
        glyphs, is_legible = np.concatenate(legible_lines), True
    if not is_legible:
        if not (allow_illegible and _has_distinct_shapes(list(map(components.get_shape, glyphs[:64])))):
            return None
        is_legible = components.is_typeset(glyphs)
    return TextBlock(
        glyphs, int(components.y[glyphs].min()), int(np.percentile(components.height[glyphs], 75)), is_legible
    )


def _has_distinct_shapes(shapes: list[np.ndarray]) -> bool:
    """Return whether enough `shapes` are distinct and non-convex. Contacts or line ends are convex, or identical."""
    templates: list[np.ndarray] = []
    for shape in shapes:
        if _is_convex(shape):
            continue
        descriptor = cv2.resize(shape.astype(np.float32), (5, 5), interpolation=cv2.INTER_AREA)
        if all(np.abs(descriptor - template).mean() > 0.18 for template in templates):
            templates.append(descriptor)
    return len(templates) >= MIN_DISTINCT_GLYPH_COUNT


def _is_convex(shape: np.ndarray) -> bool:
    return bool(np.count_nonzero(shape) > 0.9 * cv2.contourArea(cv2.convexHull(np.argwhere(shape).astype(np.int32))))


def _remove_slant(shape: np.ndarray) -> np.ndarray:
    """Return `shape` sheared upright from italics. It is enlarged first, so that thin strokes stay whole."""
    scale = SLANT_UPSAMPLING if len(shape) < TEMPLATE_SIZE_PX else 1
    enlarged = shape.repeat(scale, axis=0).repeat(scale, axis=1).view(np.uint8)
    height, width = enlarged.shape
    shear = np.array([[1, ITALIC_SLANT, 0], [0, 1, 0]])
    upright = cv2.warpAffine(enlarged, shear, (width + int(ITALIC_SLANT * height) + 2, height))
    x, y, width, height = cv2.boundingRect(upright)
    return np.asarray(upright[y : y + height, x : x + width]) if width else shape


def _compute_descriptor(shape: np.ndarray) -> np.ndarray:
    """Return a unit vector that describes the strokes of `shape`, whatever its size. It is zero for a filled box."""
    resized = cv2.resize(shape.astype(np.float32), (DESCRIPTOR_SIDE_PX,) * 2, interpolation=cv2.INTER_AREA)
    # The band-pass filter tolerates a change of font, and removes the outline that a solid particle would share.
    descriptor = (cv2.GaussianBlur(resized, (0, 0), 0.8) - cv2.GaussianBlur(resized, (0, 0), 3)).ravel()
    descriptor -= descriptor.mean()
    return np.asarray(descriptor / max(float(np.linalg.norm(descriptor)), 1e-3))


@cache
def _render_templates() -> tuple[np.ndarray, np.ndarray]:
    """Return the character class and the descriptor of each template, drawn in OpenCV's and Pillow's built-in fonts."""
    fonts = [(cv2.FontFace(name), weight) for name in ("sans", "italic") for weight in TEMPLATE_WEIGHTS]
    serif_font = ImageFont.load_default_imagefont()
    character_classes, descriptors = [], []
    for character in TEMPLATE_CHARACTERS:
        serif_image = Image.new("L", (TEMPLATE_SIZE_PX,) * 2)
        ImageDraw.Draw(serif_image).text((8, 8), character, 255, serif_font)
        canvases = np.zeros((len(fonts), 2 * TEMPLATE_SIZE_PX, 2 * TEMPLATE_SIZE_PX), np.uint8)
        for canvas, (font, weight) in zip(canvases, fonts, strict=True):
            cv2.putText(canvas, character, (8, 3 * TEMPLATE_SIZE_PX // 2), (255,), font, TEMPLATE_SIZE_PX, weight)
        for image in (np.asarray(serif_image), *canvases):
            mask = image > 127
            x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
            character_classes.append("o" if character in ARC_CHARACTERS else character.lower())
            descriptors.append(_compute_descriptor(mask[y : y + height, x : x + width]))
    return np.array(character_classes), np.array(descriptors)
