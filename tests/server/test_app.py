import io
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import boxwright
from boxwright.server.app import MAX_PENDING_REQUESTS
from boxwright.server.uploads import MAX_UPLOAD_BYTES
from support.photos import get_photo_path

pytestmark = pytest.mark.slow

PHOTO_PATHS = [get_photo_path(name) for name in ("chelsea.png", "astronaut.png", "motorcycle_left.png")]
PHOTO_CONTENT = PHOTO_PATHS[0].read_bytes()


@pytest.fixture(scope="module")
def client():
    """A client of a server on loopback. In float32, results do not depend on how requests shared the threads."""
    command = [sys.executable, "-m", "boxwright", "serve", "--precision", "float32", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                yield client
        finally:
            process.kill()


def approximate_detections(detections):
    assert detections
    return [
        {
            "label": item["label"],
            "score": pytest.approx(item["score"], abs=1e-3),
            "box": pytest.approx(item["box"], abs=0.1),
        }
        for item in detections
    ]


def encode_png(size):
    buffer = io.BytesIO()
    Image.new("1", size).save(buffer, "PNG")
    return buffer.getvalue()


def wait_until_pending(client, expected_count):
    deadline = time.monotonic() + 20
    while client.get("/health").json()["waiting"] != expected_count:
        assert time.monotonic() < deadline


def test_detect_endpoint_matches_detector_for_concurrent_clients(client):
    def post_file(path):
        return client.post("/detect?score=0.2", files={"image": (path.name, path.read_bytes())}).json()

    paths = PHOTO_PATHS * 4
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(post_file, paths))
    detector = boxwright.load(precision="float32")
    for response, path in zip(responses, paths, strict=True):
        expected = detector(path, score=0.2).to_json()
        assert response == {
            **expected,
            "image": path.name,
            "detections": approximate_detections(expected["detections"]),
        }


def test_detect_endpoint_accepts_heic_as_request_body(client):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.open(PHOTO_PATHS[0])).save(buffer, quality=80, enc_params={"preset": "ultrafast"})
    assert client.post("/detect", content=buffer.getvalue()).json()["detections"][0]["label"] == "cat"


def test_detect_endpoint_filters_classes(client):
    response = client.post("/detect?score=0&classes=dog&classes=0", content=PHOTO_CONTENT)
    assert {item["label"] for item in response.json()["detections"]} == {"dog", "aeroplane"}


@pytest.mark.parametrize(
    ("expected_status", "create_request"),
    [
        pytest.param(400, lambda: {"content": b"not an image"}, id="text"),
        pytest.param(400, lambda: {"content": bytes(PHOTO_PATHS[0])}, id="path-in-body"),
        pytest.param(400, lambda: {"files": {"file": (None, str(PHOTO_PATHS[0]))}}, id="path-in-form"),
        pytest.param(400, lambda: {"content": PHOTO_CONTENT[:9000]}, id="truncated"),
        pytest.param(400, lambda: {"content": PHOTO_CONTENT, "headers": {"host": "elsewhere.example"}}, id="host"),
        pytest.param(400, lambda: {"content": PHOTO_CONTENT, "params": {"classes": "unicorn"}}, id="class"),
        pytest.param(413, lambda: {"content": encode_png((12_000, 12_000))}, id="pixels"),
        pytest.param(413, lambda: {"content": bytes(MAX_UPLOAD_BYTES + 1)}, id="bytes"),
        pytest.param(413, lambda: {"content": iter([bytes(2**20)] * (MAX_UPLOAD_BYTES // 2**20 + 1))}, id="chunked"),
        pytest.param(422, lambda: {"content": PHOTO_CONTENT, "params": {"score": 2}}, id="score"),
    ],
)
def test_detect_endpoint_rejects_invalid_request(client, expected_status, create_request):
    assert client.post("/detect", **create_request()).status_code == expected_status


def test_detect_endpoint_returns_503_only_while_queue_is_full(client):
    with ExitStack() as stack:
        for _ in range(MAX_PENDING_REQUESTS):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
            connection.sendall(b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        wait_until_pending(client, MAX_PENDING_REQUESTS)
        assert client.post("/detect", content=encode_png((8, 8))).status_code == 503
    wait_until_pending(client, 0)
    assert client.post("/detect", content=PHOTO_CONTENT).status_code == 200


def test_openapi_schema_lists_routes(client):
    assert set(client.get("/openapi.json").json()["paths"]) == {"/detect", "/health"}


def test_detect_endpoint_takes_parameters_as_form_fields(client):
    fields = {"score": "0", "iou": "0.2", "classes": ["dog", "0"]}
    expected = client.post("/detect", params=fields, content=PHOTO_CONTENT).json()["detections"]
    response = client.post("/detect?score=1", data={**fields, "page": ""}, files={"file": PHOTO_CONTENT})
    assert response.json()["detections"] == approximate_detections(expected)


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [({"score": "2"}, 422), ({"iou": "nan"}, 422), ({"channels": "a"}, 422), ({"scroe": "0.5"}, 400)],
)
def test_detect_endpoint_rejects_invalid_form_field(client, fields, expected_status):
    response = client.post("/detect", data=fields, files={"file": PHOTO_CONTENT})
    assert response.status_code == expected_status
    assert next(iter(fields)) in response.text


def test_detect_endpoint_advises_parameter_that_client_can_send(client):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.zeros((8, 8, 5), np.uint8), photometric="minisblack", planarconfig="contig")
    files = {"file": ("bands.tif", buffer.getvalue())}
    expected = "bands.tif has 5 channels. Choose one or three, as in channels=3,2,1."
    assert client.post("/detect", files=files).json()["detail"] == expected
    assert client.post("/detect?channels=3,2,1", files=files).status_code == 200


def test_docs_page_describes_detect_endpoint(client):
    assert "/detect" in client.get("/docs").text
