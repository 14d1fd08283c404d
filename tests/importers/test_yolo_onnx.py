import hashlib
import logging
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import boxwright
from boxwright import BoxwrightError
from boxwright.importers import yolo_decoding, yolo_onnx
from support.yolo_exports import write_yolo_export


def import_export(directory, **options):
    source_path = write_yolo_export(directory / "yolo.onnx", **options)
    return boxwright.load(boxwright.import_model(source_path, directory / "yolo.boxwright"), precision="float32")


def create_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def run_source(path, image):
    """Return the (N, 4) center-size boxes and (N, C) scores of an export without NMS."""
    batch = image.transpose(2, 0, 1)[None].astype(np.float32) / 255
    rows = onnxruntime.InferenceSession(path).run(None, {"images": batch})[0][0].T
    return rows[:, :4], rows[:, 4:]


@pytest.mark.parametrize(
    "options",
    [{}, {"bin_count": 1}, {"bin_count": 1, "class_count": 4}, {"batch_size": 2}, {"selection": "nms"}],
    ids=str,
)
def test_static_export_matches_export_at_other_size(tmp_path, options):
    detector = import_export(tmp_path, **options)
    image = create_image(48, 96)
    head_options = {key: value for key, value in options.items() if key.endswith("count")}
    reference_path = write_yolo_export(tmp_path / "wide.onnx", size=(48, 96), **head_options)
    centered_boxes, expected_scores = run_source(reference_path, image)
    expected_boxes = boxwright.geometry.clip(boxwright.geometry.convert(centered_boxes, "cxcywh", "xyxy"), (96, 48))
    boxes, scores = detector.candidates(image, size=96)
    np.testing.assert_allclose(boxes, expected_boxes, atol=0.01)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


@pytest.mark.parametrize("options", [{"dtype": np.float16}, {"channel_count": 1}], ids=["float16", "grayscale"])
def test_import_accepts_other_input_types(tmp_path, options):
    assert len(import_export(tmp_path, **options)(create_image(30, 50)))


@pytest.mark.parametrize(("selection", "expected"), [(None, (0.25, 0.7)), ("nms", (0.4, 0.45)), ("top-k", (0.25, 1))])
def test_card_has_thresholds_of_source(tmp_path, selection, expected):
    card = import_export(tmp_path, selection=selection).card
    assert (card.score, card.iou) == expected


def test_card_and_log_name_source(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "boxwright"):
        card = import_export(tmp_path, names={0: "cat", 1: "crane", 2: "crane"}).card
    assert card.names == ["cat", "crane (1)", "crane (2)"]
    assert card.source.revision == "sha256:" + hashlib.sha256((tmp_path / "yolo.onnx").read_bytes()).hexdigest()
    assert card.source.license == "AGPL-3.0"
    assert card.format_version == 1
    assert "License: AGPL-3.0" in caplog.text


def test_export_with_ambiguous_reshape_keeps_its_size(tmp_path):
    # The attention block has 10 channels and 2 × 5 cells.
    detector = import_export(tmp_path, size=(32, 80))
    assert detector.preprocess(create_image(100, 50)).view.pixels.shape == (32, 80, 3)
    assert detector.card.format_version == 2
    assert len(detector(create_image(100, 50)))


def test_decode_graph_skips_cells_below_minimum_score():
    graph = yolo_decoding.create_decode_graph([yolo_decoding.HeadLevel(8, "", "", 4)], class_count=1)
    session = onnxruntime.InferenceSession(yolo_onnx.create_model(graph).SerializeToString())
    logits = np.full((1, 1, 2, 3), -10, np.float32)
    logits[0, 0, 1, 2] = 0
    boxes, scores = session.run(None, {"box_outputs0": np.ones((1, 4, 2, 3), np.float32), "class_logits0": logits})
    assert boxes.tolist() == [[12, 4, 28, 20]]
    assert scores.tolist() == [[0.5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "pose"}, "a pose model"),
        ({"task": "segment"}, "a segmentation model"),
        ({"task": "obb"}, "an oriented-box"),
        ({"head": "RTDETRDecoder"}, "an RT-DETR model"),
        ({"names": None}, "lacks valid Ultralytics metadata"),
        ({"imgsz": "[640,"}, "lacks valid Ultralytics metadata"),
        ({"names": {0: "cat"}}, "does not have the detection head"),
        ({"channel_count": 5}, "takes 5 channels"),
    ],
)
def test_import_refuses_unsupported_export(tmp_path, options, message):
    with pytest.raises(BoxwrightError, match=message):
        import_export(tmp_path, **options)


def test_import_writes_nothing_if_result_differs_from_source(tmp_path):
    source_path = write_yolo_export(tmp_path / "yolo.onnx")
    model = onnx.load(source_path)
    divisor_name = next(node.input[1] for node in model.graph.node if node.op_type == "Div")
    divisor = next(tensor for tensor in model.graph.initializer if tensor.name == divisor_name)
    divisor.raw_data = np.float32(3).tobytes()
    onnx.save(model, source_path)
    with pytest.raises(BoxwrightError, match="reproduces only 0"):
        boxwright.import_model(source_path, tmp_path / "yolo.boxwright")
    assert not (tmp_path / "yolo.boxwright").exists()


@pytest.mark.slow
def test_import_needs_no_pytorch(tmp_path):
    write_yolo_export(tmp_path / "yolo.onnx")
    code = (
        "import sys, boxwright; boxwright.import_model('yolo.onnx', 'a.boxwright'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "a.boxwright").exists()
