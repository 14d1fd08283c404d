"""TIFF variants. tifffile and imagecodecs write them, and the expected pixels come from the source arrays."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from boxwright import BoxwrightError
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.decoding import decode_image, read_image_header, sample_intensities

RGB = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
GRAY = RGB[..., 0]
INFRARED = np.random.default_rng(1).integers(0, 200, GRAY.shape, np.uint8)
GRADIENT = np.dstack([*np.indices((32, 48)) * 4, np.full((32, 48), 200), np.full((32, 48), 90)]).astype(np.uint8)
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "float16", "float32", "float64"]


def convert_samples(pixels, dtype):
    """Map 0 to 255 onto the default range of `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return (pixels / 255).astype(dtype)
    values = pixels.astype(int) * (1 if dtype.itemsize == 1 else 257)
    return (values + (np.iinfo(dtype).min if dtype.itemsize <= 2 else 0)).astype(dtype)


@pytest.fixture
def write_tiff(tmp_path):
    def write(values, photometric="rgb", **options):
        if values.ndim == 3 and options.setdefault("planarconfig", "contig") == "separate":
            values = values.transpose(2, 0, 1)
        tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric, **options)
        return tmp_path / "a.tif"

    return write


def assert_decodes_to(path, expected, tolerance=0, **options):
    image = decode_image(path, options=DecodeOptions(**options))
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    assert image.size == read_image_header(path).size == expected.shape[1::-1]
    np.testing.assert_allclose(image.pixels.astype(int), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])  # GDAL writes three 16-bit bands as MinIsBlack.
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_tiff_decodes_three_bands_of_any_type(write_tiff, dtype, photometric, planarconfig):
    assert_decodes_to(write_tiff(convert_samples(RGB, dtype), photometric, planarconfig=planarconfig), RGB)


@pytest.mark.parametrize("compression", ["lzw", "zlib", "zstd", "lzma"])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 8}, {"tile": (16, 32)}], ids=["strips", "tiles"])
@pytest.mark.parametrize(("planarconfig", "byteorder"), [("contig", ">"), ("separate", "<")])
def test_tiff_decodes_compression_with_predictor(write_tiff, compression, dtype, layout, planarconfig, byteorder):
    options = {"compression": compression, "predictor": True, "planarconfig": planarconfig, "byteorder": byteorder}
    assert_decodes_to(write_tiff(convert_samples(RGB, dtype), **options, **layout), RGB)


@pytest.mark.parametrize("compression", ["packbits", "lerc", "jpeg2000", "png"])
def test_tiff_decodes_other_lossless_compression(write_tiff, compression):
    assert_decodes_to(write_tiff(convert_samples(GRAY, "uint16"), "minisblack", compression=compression), GRAY)


@pytest.mark.parametrize(
    ("band_count", "options"),
    [
        (3, {"compression": "jpeg"}),
        (3, {"compression": "jpeg", "tile": (16, 16), "bigtiff": True, "byteorder": ">"}),
        (3, {"compression": "jpeg", "planarconfig": "separate", "rowsperstrip": 16}),
        (4, {"compression": "jpeg", "photometric": "minisblack", "extrasamples": [0, 0, 0], "tile": (16, 16)}),
        (3, {"compression": "webp", "tile": (16, 16)}),
        (3, {"compression": "webp", "rowsperstrip": 16}),
    ],
)
def test_tiff_decodes_lossy_compression(write_tiff, band_count, options):
    assert_decodes_to(write_tiff(GRADIENT[..., :band_count], **options), GRADIENT[..., :3], tolerance=12)


def test_tiff_decodes_in_several_chunks(write_tiff, monkeypatch):
    monkeypatch.setattr("boxwright.images.tiff_codecs.SAMPLE_CHUNK_SIZE", 1000)
    monkeypatch.setattr("boxwright.images.rasters.SAMPLE_CHUNK_SIZE", 1000)
    assert_decodes_to(write_tiff(convert_samples(RGB, "uint16"), compression="lzw", rowsperstrip=5), RGB)


@pytest.mark.parametrize("byteorder", "<>")
def test_tiff_decodes_bigtiff(write_tiff, byteorder):
    assert_decodes_to(write_tiff(RGB, bigtiff=True, byteorder=byteorder), RGB)


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_tiff_scales_packed_samples_by_their_bit_depth(write_tiff, bit_depth):
    values = (RGB / 255 * (2**bit_depth - 1)).round().astype(np.uint16)
    assert_decodes_to(write_tiff(values, bitspersample=bit_depth), RGB)


def test_tiff_without_imagecodecs_decodes_lzw_and_names_missing_codec(write_tiff, tmp_path):
    write_tiff(convert_samples(RGB, "float32"), compression="lzw", predictor=True).rename(tmp_path / "lzw.tif")
    write_tiff(GRAY, "minisblack", compression="lerc")
    script = """
import sys
sys.modules["imagecodecs"] = None
from boxwright.images.decoding import decode_image
print(decode_image("lzw.tif").pixels.sum())
decode_image("a.tif")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == str(RGB.sum())
    assert "LERC compression needs another codec (pip install imagecodecs)" in result.stderr


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
def test_tiff_inverts_min_is_white(write_tiff, dtype):
    assert_decodes_to(write_tiff(convert_samples(255 - GRAY, dtype), "miniswhite"), GRAY)


def test_tiff_applies_levels_to_stored_values_before_inverting(write_tiff):
    assert_decodes_to(write_tiff(GRAY.astype(np.uint16) * 16, "miniswhite"), 255 - GRAY, levels=(0, 4080))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("extra_sample", ["unspecified", "unassalpha"])
def test_tiff_ignores_infrared_band_even_if_tagged_as_alpha(write_tiff, dtype, extra_sample):
    assert_decodes_to(write_tiff(convert_samples(np.dstack([RGB, INFRARED]), dtype), extrasamples=[extra_sample]), RGB)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(("photometric", "color"), [("rgb", RGB), ("minisblack", GRAY[..., None])])
@pytest.mark.parametrize("extra_sample", ["unassalpha", "assocalpha"])
def test_tiff_composites_alpha_on_white(write_tiff, dtype, photometric, color, extra_sample):
    alpha = np.full((*GRAY.shape, 1), 255, np.uint8)
    alpha[:5] = 0
    alpha[5:8] = 128
    premultiplied = (color * (alpha / 255)).round().astype(np.uint8)
    values = np.dstack([premultiplied if extra_sample == "assocalpha" else color, alpha])
    path = write_tiff(convert_samples(values, dtype), photometric, extrasamples=[extra_sample])
    assert_decodes_to(path, premultiplied + (255 - alpha), tolerance=1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_tiff_maps_two_channels_to_red_and_green(write_tiff, dtype):
    assert_decodes_to(write_tiff(convert_samples(RGB[..., :2], dtype), "minisblack"), RGB * [1, 1, 0])


@pytest.mark.parametrize(("channel_count", "channels"), [(2, (2,)), (3, (3, 2, 1)), (4, (4, 1, 2)), (6, (5, 2, 1))])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_tiff_selects_channels(write_tiff, channel_count, channels, planarconfig):
    pixels = np.dstack([RGB, 255 - RGB])[..., :channel_count]
    path = write_tiff(convert_samples(pixels, "uint16"), "minisblack", planarconfig=planarconfig, compression="lzw")
    assert_decodes_to(path, pixels[..., np.subtract(channels, 1)], channels=channels)


def test_tiff_ignores_channels_option_for_plain_rgb(write_tiff):
    assert_decodes_to(write_tiff(RGB), RGB, channels=(5, 2, 1))


@pytest.mark.parametrize(("channels", "message"), [(None, "6 channels.*channels="), ((7,), "only 6 channels")])
def test_tiff_rejects_missing_or_invalid_channels(write_tiff, channels, message):
    with pytest.raises(BoxwrightError, match=message):
        decode_image(write_tiff(np.dstack([RGB, RGB]), "minisblack"), options=DecodeOptions(channels=channels))


@pytest.mark.parametrize("flavor", ["imagej", "ome"])
def test_tiff_combines_pages_declared_as_channels(tmp_path, flavor):
    values = convert_samples(RGB, "uint16").transpose(2, 0, 1)
    options = {flavor: True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    assert_decodes_to(tmp_path / "a.tif", RGB)
    assert_decodes_to(tmp_path / "a.tif", RGB[..., 1], channels=(2,))
    assert_decodes_to(tmp_path / "a.tif", RGB[..., 2], page=3)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_tiff_selects_page(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", convert_samples(np.stack([INFRARED, GRAY]), dtype), photometric="minisblack")
    assert_decodes_to(tmp_path / "a.tif", GRAY, page=2)


@pytest.mark.parametrize(("page", "message"), [(None, "2 pages.*page"), (3, "page=3.*only 2 pages")])
def test_tiff_rejects_missing_or_invalid_page(tmp_path, page, message):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY, GRAY]), photometric="minisblack")
    with pytest.raises(BoxwrightError, match=message):
        decode_image(tmp_path / "a.tif", options=DecodeOptions(page=page))


def test_tiff_skips_overviews(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB, photometric="rgb")
        writer.write(RGB[::2, ::2], photometric="rgb", subfiletype=1)
    assert_decodes_to(tmp_path / "a.tif", RGB)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_tiff_applies_palette(write_tiff, dtype):
    colors = np.random.default_rng(2).integers(0, 256, (np.iinfo(dtype).max + 1, 3), np.uint16)
    indices = convert_samples(GRAY, dtype)
    assert_decodes_to(write_tiff(indices, "palette", colormap=colors.T * 257), colors[indices])


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_tiff_converts_cmyk(write_tiff, dtype, planarconfig):
    cmyk = convert_samples(np.dstack([255 - RGB, np.zeros_like(GRAY)]), dtype)
    assert_decodes_to(write_tiff(cmyk, "separated", planarconfig=planarconfig), RGB)


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiff_converts_ycbcr(write_tiff, compression):
    ycbcr = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    assert_decodes_to(write_tiff(ycbcr, "ycbcr", compression=compression), RGB, tolerance=3)


@pytest.mark.parametrize(("dtype", "nodata"), [("float32", np.nan), ("float32", -3.4028235e38), ("uint16", 65535)])
def test_tiff_treats_nodata_as_black_and_excludes_it_from_statistics(write_tiff, dtype, nodata):
    values = GRAY.astype(dtype)
    values[:5] = nodata
    path = write_tiff(values, "minisblack", extratags=[(42113, "s", 0, repr(nodata))])
    assert_decodes_to(path, GRAY * (np.arange(len(GRAY)) >= 5)[:, None], levels=(0, 255))
    np.testing.assert_array_equal(sample_intensities(path, DecodeOptions()), GRAY[5:].ravel())


def test_tiff_fills_missing_tiles_of_sparse_file(tmp_path):
    tiles = iter([np.full((16, 16), 65535, np.uint16), None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(16, 32), dtype="uint16", tile=(16, 16), compression="lzw")
    assert_decodes_to(tmp_path / "a.tif", np.repeat([[255, 0]] * 16, 16, 1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orients_16_bit_samples_like_pillow(write_tiff, orientation):
    expected = Image.fromarray(RGB)
    expected.getexif()[274] = orientation
    path = write_tiff(convert_samples(RGB, "uint16"), extratags=[(274, "H", 1, orientation)])
    assert_decodes_to(path, np.asarray(ImageOps.exif_transpose(expected)))


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (GRAY.astype(np.complex64), {"photometric": "minisblack"}, "COMPLEX"),
        (RGB.astype(np.uint16), {"photometric": "cielab"}, "CIELAB"),
        (GRAY.astype(np.uint16), {"photometric": "cfa"}, "CFA"),
        (np.stack([RGB, RGB]), {"volumetric": True}, "volume of 2 slices"),
    ],
)
def test_tiff_names_unsupported_samples(write_tiff, values, options, cause):
    with pytest.raises(BoxwrightError, match=cause):
        decode_image(write_tiff(values, **options))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_tiff_rejects_truncated_file(write_tiff, compression):
    path = write_tiff(convert_samples(RGB, "uint16"), compression=compression)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(BoxwrightError, match=r"a\.tif.*truncated"):
        decode_image(path)
