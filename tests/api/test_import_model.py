import zipfile

import pytest

import boxwright
from boxwright import BoxwrightError
from boxwright.evaluation.precision_parity import PrecisionParity
from boxwright.importers import precisions
from boxwright.training.distillation.teacher import Teacher
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.initialization import load_initial_checkpoint
from support.shapes import write_shapes
from support.yolo_exports import write_yolo_export


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("import") / "data", range(4))


@pytest.fixture(scope="module")
def source_path(data_directory):
    names = dict(enumerate(boxwright.read_dataset(data_directory).names))
    return write_yolo_export(data_directory.with_name("yolo.onnx"), class_count=len(names), names=names)


@pytest.fixture(scope="module")
def model_path(source_path):
    return boxwright.import_model(source_path, source_path.with_suffix(".boxwright"))


def test_import_enables_int8_only_with_calibration(model_path, source_path, data_directory, tmp_path):
    calibrated_path = boxwright.import_model(source_path, tmp_path / "a.boxwright", calibrate=data_directory)
    assert "int8" in boxwright.load(calibrated_path).card.graphs[0].precisions
    assert "int8" not in boxwright.load(model_path).card.graphs[0].precisions


def test_import_disables_precision_that_fails_parity(source_path, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(precisions, "measure_precision_parity", lambda *_: PrecisionParity(0.5, 0.2))
    path = boxwright.import_model(source_path, tmp_path / "a.boxwright", calibrate=data_directory)
    assert {graph.precisions for graph in boxwright.load(path).card.graphs} == {("float32",)}
    assert not [name for name in zipfile.ZipFile(path).namelist() if "int8" in name]


def test_imported_model_reproduces_its_own_labels(model_path, data_directory, tmp_path):
    boxwright.label(data_directory, model=model_path, to="coco", out=tmp_path / "labels")
    assert boxwright.evaluate(tmp_path / "labels", model_path, split="all")["AP50"] > 0.9


def test_imported_model_exports(model_path, data_directory, tmp_path):
    image_path = data_directory / "shapes0.jpg"
    exported = boxwright.load(boxwright.export(model_path, tmp_path / "a.onnx"))
    expected = boxwright.load(model_path, precision="float32")(image_path)
    assert exported(image_path).scores == pytest.approx(expected.scores, abs=1e-4)


def test_imported_model_teaches(model_path, data_directory):
    teacher = Teacher(str(model_path), DistributedContext())
    samples = teacher.generate_pseudo_labels(str(data_directory), teacher.card.names, [], lambda: False)
    assert len(samples[0].sample.boxes)


@pytest.mark.parametrize("function", [boxwright.inspect, load_initial_checkpoint])
def test_imported_model_is_refused_where_pytorch_network_is_needed(model_path, function):
    with pytest.raises(BoxwrightError, match=r"imported from yolo\.onnx"):
        function(str(model_path))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("best.pt", r"is a pickle.*\n.*yolo export model=\S*best\.pt\S* format=onnx"),
        ("weights.pth", "is a pickle"),
        ("model.engine", "cannot be imported"),
        ("model.onnx", "is not an ONNX file"),
    ],
)
def test_import_refuses_file(tmp_path, name, message):
    (tmp_path / name).write_text("other content")
    with pytest.raises(BoxwrightError, match=message):
        boxwright.import_model(tmp_path / name, tmp_path / "a.boxwright")


def test_import_refuses_other_output_suffix(source_path, tmp_path):
    with pytest.raises(BoxwrightError, match=r"must end in \.boxwright"):
        boxwright.import_model(source_path, tmp_path / "a.onnx")
