import io
import json
from xml.etree import ElementTree

import onnx
import pytest
from PIL import Image

from boxwright import BoxwrightError
from boxwright.output_files import require_replaceable, write_output_file


def encode_image(image_format):
    buffer = io.BytesIO()
    Image.linear_gradient("L").save(buffer, image_format)
    return buffer.getvalue()


def read_pixels(content):
    Image.open(io.BytesIO(content)).verify()
    return Image.open(io.BytesIO(content)).tobytes()


def read_onnx_graph(content):
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model)
    return model.graph


ONNX_MODEL = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])).SerializeToString()
# The content of each format, and an independent reader of it.
FORMATS = {
    "png": (encode_image("PNG"), read_pixels),
    "jpeg": (encode_image("JPEG"), read_pixels),
    "pdf": (encode_image("PDF"), lambda content: content[: content.rindex(b"%%EOF")]),
    "svg": (b"<svg><g/></svg>", lambda content: ElementTree.tostring(ElementTree.fromstring(content))),
    "json": (b'[{"score": 1}]', json.loads),
    "onnx": (ONNX_MODEL, read_onnx_graph),
}


@pytest.fixture(params=FORMATS)
def file_format(request):
    return request.param


@pytest.fixture
def output_path(file_format, tmp_path):
    write_output_file(tmp_path / "output", FORMATS[file_format][0], "out")
    return tmp_path / "output"


def test_write_output_file_keeps_format_readable(file_format, output_path):
    content, read_content = FORMATS[file_format]
    assert read_content(output_path.read_bytes()) == read_content(content)


def test_write_output_file_leaves_no_other_file(output_path):
    assert list(output_path.parent.iterdir()) == [output_path]


def test_write_output_file_replaces_moved_output(output_path):
    moved_path = output_path.rename(output_path.with_name("moved"))
    write_output_file(moved_path, b"[2]", "out")
    assert json.loads(moved_path.read_bytes()) == [2]


def test_require_replaceable_rejects_edited_output(output_path):
    content = bytearray(output_path.read_bytes())
    content[9] ^= 1
    output_path.write_bytes(content)
    with pytest.raises(BoxwrightError, match="would replace"):
        require_replaceable(output_path, "out")


def test_require_replaceable_rejects_output_of_other_parameter(output_path):
    with pytest.raises(BoxwrightError, match="choose another save_results"):
        require_replaceable(output_path, "save_results")


def test_write_output_file_refuses_user_file(file_format, tmp_path):
    (tmp_path / "user").write_bytes(FORMATS[file_format][0])
    with pytest.raises(BoxwrightError, match="would replace"):
        write_output_file(tmp_path / "user", b"[]", "out")


@pytest.mark.parametrize("existing_content", [b"", b"[1]"])
def test_write_output_file_replaces_empty_or_identical_file(tmp_path, existing_content):
    (tmp_path / "results.json").write_bytes(existing_content)
    write_output_file(tmp_path / "results.json", b"[1]", "out")
    assert (tmp_path / "results.json").stat().st_size > 3


def test_write_output_file_keeps_symlink(tmp_path):
    (tmp_path / "latest.json").symlink_to("results.json")
    write_output_file(tmp_path / "latest.json", b"[1]", "out")
    assert json.loads((tmp_path / "results.json").read_bytes()) == [1]
