import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from boxwright import BoxwrightError
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.decoding import decode_image, decode_to_pillow_image, read_image_header
from boxwright.images.discovery import find_images
from boxwright.images.sources import snapshot_source
from support.shapes import draw_shapes

IMAGE = draw_shapes(0)[0].resize((96, 64))
RGB = np.asarray(IMAGE)
GRAY = np.asarray(IMAGE.convert("L"))


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def orient_with_pillow(orientation):
    image = IMAGE.copy()
    image.info["exif"] = create_exif(orientation).tobytes()
    return np.asarray(ImageOps.exif_transpose(image))


def write_png_header(path, width, height):
    def encode_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", b""))
    return path


def save_image(path, image=IMAGE, **options):
    if path.suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, quality=90, **options)
    else:
        image.save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_applies_orientation(tmp_path, orientation, suffix):
    path = save_image(tmp_path / f"a.{suffix}", exif=create_exif(orientation).tobytes())
    expected = orient_with_pillow(orientation)
    image = decode_image(path)
    assert image.size == read_image_header(path).size == expected.shape[1::-1]
    assert np.abs(image.pixels - expected.astype(int)).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_snapshot_of_pillow_image_is_oriented_once(tmp_path, suffix):
    path = save_image(tmp_path / f"a.{suffix}", exif=create_exif(6))
    with Image.open(path) as image:
        snapshot = snapshot_source(image)
    np.testing.assert_array_equal(decode_image(snapshot).pixels, decode_image(path).pixels)


def test_decode_image_identifies_heic_by_content(tmp_path):
    path = save_image(tmp_path / "a.heic").rename(tmp_path / "a.jpg")
    assert decode_image(path).size == IMAGE.size


def test_decode_image_reads_10_bit_heic(tmp_path):
    pillow_heif.from_bytes("RGB;16", IMAGE.size, (RGB * np.uint16(257)).tobytes()).save(tmp_path / "a.heic", quality=90)
    assert np.abs(decode_image(tmp_path / "a.heic").pixels - RGB.astype(int)).mean() < 4


def test_decode_image_reads_primary_image_of_heic(tmp_path):
    container = pillow_heif.from_pillow(Image.new("RGB", (64, 64)))
    container.add_from_pillow(IMAGE)
    container.save(tmp_path / "a.heic", primary_index=1)
    assert decode_image(tmp_path / "a.heic").size == IMAGE.size


@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "heic"])
def test_decode_image_composites_transparency_on_white(tmp_path, suffix):
    path = save_image(tmp_path / f"a.{suffix}", Image.new("RGBA", (64, 64), (9, 9, 9, 0)))
    assert decode_image(path).pixels.min() >= 254


def test_decode_image_reduces_large_jpeg_and_reports_full_size(tmp_path):
    image = decode_image(save_image(tmp_path / "a.jpg", IMAGE.resize((3775, 1571))), 640)
    assert image.size == (3775, 1571)
    assert 640 <= image.pixels.shape[1] < 1280


def test_decode_image_scales_16_bit_gray(tmp_path):
    path = save_image(tmp_path / "a.png", Image.fromarray(np.uint16([[0, 32768, 65535]])))
    assert decode_image(path).pixels[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_decode_image_keeps_low_bits_of_16_bit_color(tmp_path, suffix):
    cv2.imwrite(tmp_path / f"a.{suffix}", np.full((4, 4, 3), (100, 2048, 4095), np.uint16))
    image = decode_image(tmp_path / f"a.{suffix}", options=DecodeOptions(levels=(0, 4095)))
    assert image.pixels[0, 0].tolist() == [255, 128, 6]


@pytest.mark.parametrize("values", [GRAY * np.uint16(16), GRAY.astype(np.float32)], ids=["dark", "clipped"])
def test_decode_image_warns_if_default_range_is_unsuitable(values, caplog):
    decode_image(Image.fromarray(values))
    assert "levels" in caplog.text


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "heic"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.8])
def test_decode_image_names_truncated_file(tmp_path, suffix, fraction):
    path = save_image(tmp_path / f"truncated.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(BoxwrightError, match=path.name):
        decode_image(path)


def test_read_image_header_accepts_large_aerial_image(tmp_path):
    assert read_image_header(write_png_header(tmp_path / "a.png", 20_000, 10_000)).size == (20_000, 10_000)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [25_000, 100_000])
def test_decode_image_rejects_decompression_bomb(tmp_path, size):
    with pytest.raises(BoxwrightError, match="limit of 500 megapixels"):
        decode_image(write_png_header(tmp_path / "a.png", size, size))


def test_decode_image_copies_large_image_in_chunks(monkeypatch):
    monkeypatch.setattr("boxwright.images.decoding.PIXEL_CHUNK_SIZE", 1000)
    np.testing.assert_array_equal(decode_image(IMAGE).pixels, RGB)


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO])
def test_decode_image_accepts_file_content(tmp_path, wrap):
    np.testing.assert_array_equal(decode_image(wrap(save_image(tmp_path / "a.png").read_bytes())).pixels, RGB)


@pytest.mark.parametrize("array", [GRAY, GRAY[..., None], GRAY * np.uint16(257), GRAY / 255])
def test_decode_image_accepts_gray_array(array):
    np.testing.assert_array_equal(decode_image(array).pixels, np.dstack([GRAY] * 3))


@pytest.mark.parametrize("conversion", [cv2.COLOR_RGB2BGR, cv2.COLOR_RGB2BGRA])
def test_decode_image_converts_bgr_array(conversion):
    np.testing.assert_array_equal(decode_image(cv2.cvtColor(RGB, conversion), channel_order="bgr").pixels, RGB)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (RGB.transpose(2, 0, 1), r"shape.*\(3, 64, 96\)"),
        (RGB[:0], r"shape.*\(0, 96, 3\)"),
        (RGB.astype(np.float32), "float32 has no known intensity range"),
        (RGB.astype(np.int64), "int64 has no known intensity range"),
        (io.StringIO("text"), "text mode"),
        (b"text", "not an image"),
        ([RGB], "not list.*stream"),
    ],
)
def test_decode_image_rejects_invalid_source(source, message):
    with pytest.raises(BoxwrightError, match=message):
        decode_image(source)


def test_decode_image_reads_public_samples(shared_data_directory):
    for path in find_images([shared_data_directory / "images"]):
        pixels, (width, height) = decode_image(path, options=DecodeOptions(page=1))
        assert (pixels.shape, pixels.dtype) == ((height, width, 3), np.uint8), path


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("suffix", "mode"), [("jpg", "RGB"), ("jpg", "L"), ("png", "RGBA"), ("tif", "RGB")])
def test_decode_to_pillow_image_equals_decode_image_and_is_oriented_once(tmp_path, suffix, mode, orientation):
    path = tmp_path / f"image.{suffix}"
    IMAGE.convert(mode).save(path, exif=create_exif(orientation))
    image = ImageOps.exif_transpose(decode_to_pillow_image(path))
    np.testing.assert_array_equal(image, decode_image(path).pixels)
