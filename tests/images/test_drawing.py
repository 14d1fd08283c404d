import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import deltaE_cie76, rgb2lab

from boxwright.geometry import iou
from boxwright.images import text
from boxwright.images.colors import PALETTE_SIZE, get_class_color
from boxwright.images.drawing import draw_boxes, place_captions


def write_font(path, character):
    """Write a font whose only glyph is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 800), (800, 800), (800, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.save(path)


@pytest.fixture
def font_directory(tmp_path, monkeypatch):
    def clear_caches():
        for function in (text._list_system_fonts, text._find_font, text._warn_of_missing_font):
            function.cache_clear()

    monkeypatch.setattr(text, "FONT_DIRECTORIES", [str(tmp_path)])
    clear_caches()
    yield tmp_path
    clear_caches()


def test_render_text_uses_an_installed_font_for_each_script(font_directory):
    write_font(font_directory / "chinese.ttf", "猫")
    write_font(font_directory / "thai.ttf", "ก")
    (font_directory / "damaged.ttf").write_bytes(b"not a font")
    assert np.count_nonzero(np.asarray(text.render_text("猫ก", 20)) == 255) == 2 * 16**2


def test_render_text_writes_code_point_without_a_font(font_directory, caplog):
    assert text.render_text("猫", 20).getbbox()[2] == text.render_text("\\u732b", 20).getbbox()[2]
    assert "Install a font" in caplog.text


def test_class_colors_are_unique():
    assert len({get_class_color(label) for label in range(PALETTE_SIZE)}) == PALETTE_SIZE


def test_class_colors_of_neighboring_labels_differ_clearly():
    lab = rgb2lab(np.uint8([get_class_color(label) for label in range(80)]))
    assert min(deltaE_cie76(lab[offset:], lab[:-offset]).min() for offset in range(1, 5)) > 40


def test_class_colors_of_twenty_labels_all_differ():
    lab = rgb2lab(np.uint8([get_class_color(label) for label in range(20)]))
    assert deltaE_cie76(lab[:, None], lab[None])[np.triu_indices(20, 1)].min() > 25


@given(st.lists(st.tuples(*[st.integers(0, 100)] * 4), min_size=1, max_size=20), st.integers(1, 4))
def test_place_captions_keeps_captions_apart_and_inside_the_image(rectangles, gap):
    boxes = np.float32([[x, y, x + width, y + height] for x, y, width, height in rectangles])
    positions = place_captions(boxes, [(40, 12)] * len(boxes), (200, 200), gap)
    captions = np.float32([[left, top, left + 40, top + 12] for left, top in filter(None, positions)])
    assert positions[0] is not None
    assert 0 <= captions.min() <= captions.max() <= 200
    assert np.count_nonzero(iou(captions[:, None], captions[None])) == len(captions)


def test_place_captions_finds_room_for_identical_boxes():
    assert None not in place_captions(np.float32([[50, 50, 150, 150]] * 4), [(40, 12)] * 4, (200, 200), 1)


def test_draw_boxes_outlines_box_without_modifying_its_input():
    pixels = np.zeros((100, 100, 3), np.uint8)
    drawing = draw_boxes(pixels, np.float32([[0, 0, 60, 80]]), [1], ["고양이\n\udce9 0.90"])
    assert drawing.getpixel((60, 50)) == get_class_color(1)
    assert not pixels.any()
