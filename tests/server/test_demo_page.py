import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import tifffile
import uvicorn
from PIL import ExifTags, Image
from playwright.sync_api import expect
from pycocotools import mask

import boxwright
from boxwright.geometry import iou
from boxwright.images.colors import get_class_color
from boxwright.server.app import create_app
from support.photos import get_photo_path

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

# For each EXIF orientation, the transposition that it undoes.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(precision="float32").replace_card(thresholds={"cat": 0.215})


@pytest.fixture(scope="module")
def server_url(detector):
    server = uvicorn.Server(uvicorn.Config(create_app(detector), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        executor.submit(server.run, [listener])
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True


@pytest.fixture(scope="module")
def photo():
    """A cat in the top left corner, so that any rotation or flip moves it."""
    image = Image.new("RGB", (400, 300), "gray")
    image.paste(Image.open(get_photo_path("chelsea.png")).resize((300, 200)), (10, 10))
    return image


@pytest.fixture
def demo_page(browser_page, server_url):
    browser_page.set_viewport_size({"width": 1280, "height": 800})
    browser_page.goto(server_url)
    return browser_page


@pytest.fixture
def result_page(demo_page, photo):
    upload_and_wait(demo_page, "<b>.png", encode_photo(photo, "PNG"))
    return demo_page


def encode_photo(photo, image_format, orientation=None, **options):
    if orientation:
        photo = photo.transpose(STORED_TRANSPOSITIONS[orientation])
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif.tobytes()
    buffer = io.BytesIO()
    if image_format == "HEIC":
        pillow_heif.from_pillow(photo).save(buffer, quality=80, enc_params={"preset": "ultrafast"}, **options)
    else:
        photo.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_16_bit_tiff(photo):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.asarray(photo).astype(np.uint16) * 257, photometric="rgb")
    return buffer.getvalue()


def upload_file(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def upload_and_wait(page, name, content):
    upload_file(page, name, content)
    expect(page.locator("#status")).to_contain_text(f"{name}:")


def download_result(page):
    with page.expect_download() as download:
        page.click("#save-json")
    return json.loads(download.value.path().read_text())


def read_canvas(page):
    data_url = page.evaluate("canvas.toDataURL('image/jpeg', 0.95)")
    return Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))


def test_demo_page_draws_boxes_on_upright_image_in_every_format(demo_page, photo, detector, subtests):
    files = {f"plain.{suffix}": encode_photo(photo, suffix.upper()) for suffix in ("bmp", "gif", "ppm", "tiff")}
    files |= {
        "rotated.jpg": encode_photo(photo, "JPEG", 6),
        "rotated.png": encode_photo(photo, "PNG", 8),
        "rotated.webp": encode_photo(photo, "WEBP", 6),
        "flipped.webp": encode_photo(photo, "WEBP", 2),
        "rotated.tiff": encode_photo(photo, "TIFF", 3),
        "rotated.avif": encode_photo(photo, "AVIF", 6, speed=10),
        "rotated.heic": encode_photo(photo, "HEIC", 8),
        "16-bit.tiff": encode_16_bit_tiff(photo),
    }
    expected_box = detector(photo, classes=["cat"]).boxes[0]
    expected_color = get_class_color(detector.classes.index("cat"))
    for name, content in files.items():
        with subtests.test(name):
            upload_and_wait(demo_page, name, content)
            box = demo_page.evaluate("filterDetections().find(({ label }) => label === 'cat').box")
            canvas = read_canvas(demo_page)
            right_edge = np.array([box[2], (box[1] + box[3]) / 2]) * canvas.width / photo.width
            differences = np.asarray(canvas.resize(photo.size), int) - np.asarray(photo)
            assert iou(box, expected_box) > 0.8
            assert np.abs(differences).mean() < 8
            assert canvas.getpixel(tuple(right_edge.astype(int))) == pytest.approx(expected_color, abs=50)


def test_demo_page_downloads_detections_at_model_thresholds(result_page, photo, detector):
    result = download_result(result_page)
    assert result["image"] == "<b>.png"
    assert [item["score"] for item in result["detections"]] == pytest.approx(detector(photo).scores, abs=1e-3)


def test_demo_page_follows_sliders(result_page):
    default_count = len(download_result(result_page)["detections"])
    result_page.fill("#iou", "1")
    assert len(download_result(result_page)["detections"]) > default_count
    result_page.fill("#score", "1")
    assert download_result(result_page)["detections"] == []


def test_demo_page_shows_only_score_thresholds_in_use(result_page):
    assert result_page.inner_text("#score + output") == "per class"
    assert "cat (score ≥ 0.215)" in result_page.inner_text("#status")
    result_page.fill("#score", "0.1")
    assert result_page.inner_text("#score + output") == "0.10"
    result_page.click("#reset")
    assert result_page.inner_text("#score + output") == "per class"


def test_demo_page_detects_again_when_same_file_is_chosen(demo_page, photo, tmp_path):
    photo.save(tmp_path / "photo.png")
    demo_page.set_input_files("#file", tmp_path / "photo.png")
    expect(demo_page.locator("#status")).to_contain_text("cat")
    assert demo_page.input_value("#file") == ""
    Image.new("RGB", (50, 40)).save(tmp_path / "photo.png")
    demo_page.set_input_files("#file", tmp_path / "photo.png")
    assert download_result(demo_page)["width"] == 50


def test_demo_page_disables_downloads_during_request(result_page, photo):
    result_page.route("**/detect", lambda route: None)  # The request stays pending.
    upload_file(result_page, "second.png", encode_photo(photo, "PNG"))
    assert result_page.is_disabled("#save-json")
    assert result_page.is_disabled("#save-image")
    assert result_page.is_hidden("#canvas")


def test_demo_page_error_names_file(demo_page):
    upload_file(demo_page, "notes.jpg", b"not an image")
    expect(demo_page.locator(".error")).to_contain_text("notes.jpg is not an image")
    demo_page.route("**/detect", lambda route: route.abort())
    upload_file(demo_page, "offline.jpg", b"not sent")
    expect(demo_page.locator(".error")).to_contain_text("offline.jpg: The upload failed")


def test_demo_page_selects_page_of_tiff(demo_page, photo):
    content = encode_photo(Image.new("RGB", (8, 8)), "TIFF", save_all=True, append_images=[photo.copy()])
    upload_file(demo_page, "stack.tif", content)
    expect(demo_page.locator(".error")).to_contain_text("stack.tif has 2 pages")
    demo_page.fill("[name=page]", "2")
    demo_page.press("[name=page]", "Enter")
    expect(demo_page.locator("#status")).to_contain_text("cat")


def test_demo_page_keeps_controls_and_image_in_view(demo_page, photo):
    upload_and_wait(demo_page, "portrait.png", encode_photo(photo.resize((300, 500)), "PNG"))
    assert demo_page.evaluate("document.documentElement.scrollHeight") <= 800
    demo_page.set_viewport_size({"width": 375, "height": 700})
    expect(demo_page.locator("#save-image")).to_be_in_viewport(ratio=1)
    assert demo_page.evaluate("document.documentElement.scrollWidth") <= 375


def test_demo_page_decodes_pycocotools_rle(demo_page):
    run_lengths = [3, 700, 41, 2, 1500, 30, 4, 720]
    pixels = np.repeat([0, 1] * 4, run_lengths).reshape(60, 50).T
    rle = mask.encode(np.asfortranarray(pixels, np.uint8))
    assert demo_page.evaluate("decodeRunLengths", rle["counts"].decode()) == run_lengths
