import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import boxwright
from boxwright import BoxwrightError
from boxwright.onnx_graphs import standalone


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("model.bin", {}, r"out='.*model\.bin' must end in \.onnx"),
        ("model.onnx", {"score": 2}, "score=2 is out of range"),
        ("model.onnx", {"iou": -1}, "iou=-1 is out of range"),
        ("model.onnx", {"int8": True}, "int8=True and calibrate"),
        ("model.onnx", {"calibrate": "data"}, "int8=True and calibrate"),
    ],
)
def test_export_rejects_invalid_argument(tmp_path, file_name, options, message):
    with pytest.raises(BoxwrightError, match=message):
        boxwright.export("voc-fast", tmp_path / file_name, **options)


@pytest.mark.slow
def test_export_replaces_earlier_export(tmp_path):
    path = boxwright.export("voc-fast", tmp_path / "model.onnx", score=0.25)
    boxwright.export("voc-fast", path, score=0.75)
    assert boxwright.load(path).card.score == 0.75


def test_export_keeps_foreign_file(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.ModelProto(ir_version=8, producer_name="another tool"), path)
    with pytest.raises(BoxwrightError, match="would replace"):
        boxwright.export("voc-fast", path)
    assert onnx.load(path).producer_name == "another tool"


def test_export_writes_nothing_if_verification_fails(tmp_path, monkeypatch):
    build_standalone_graph = standalone.build_standalone_graph

    def build_corrupted_graph(model, **options):
        onnx_model = onnx.load_from_string(build_standalone_graph(model, **options))
        weight = next(tensor for tensor in onnx_model.graph.initializer if len(tensor.dims) == 4 and tensor.dims[0] > 1)
        weight.CopyFrom(numpy_helper.from_array(np.negative(numpy_helper.to_array(weight)), weight.name))
        return onnx_model.SerializeToString()

    monkeypatch.setattr(standalone, "build_standalone_graph", build_corrupted_graph)
    with pytest.raises(BoxwrightError, match="differ from the model's"):
        boxwright.export("voc-fast", tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
