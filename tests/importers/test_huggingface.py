import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import boxwright
from boxwright import BoxwrightError
from boxwright.images.decoding import DecodedImage
from boxwright.importers import huggingface, huggingface_files
from boxwright.inference.loading import create_detector
from boxwright.inference.preprocessing import select_input_builder
from support.photos import get_photo_path
from support.transformers_models import create_processor, write_transformers_detector

PADDED = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}, "do_pad": True}


@pytest.fixture(scope="module")
def saved_yolos(tmp_path_factory):
    return write_transformers_detector(tmp_path_factory.mktemp("yolos"), "yolos")


@pytest.fixture
def directory(saved_yolos, tmp_path):
    return shutil.copytree(saved_yolos, tmp_path / "detector")


def import_directory(directory):
    return boxwright.import_model(directory, directory.with_suffix(".boxwright"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "size", "processor_options"),
    [
        ("detr", (96, 144), {}),
        ("detr", (96, 72), PADDED),
        ("deformable_detr", (144, 96), {}),
        ("yolos", (96, 144), {}),
        ("rt_detr", (128, 128), {}),
        ("d_fine", (128, 128), {}),
        ("rf_detr", (128, 128), {}),
    ],
)
def test_imported_detector_matches_transformers(tmp_path, model_type, size, processor_options):
    write_transformers_detector(tmp_path, model_type, **processor_options)
    detector = create_detector(huggingface.import_transformers_detector(tmp_path, None).archive)
    image = Image.open(get_photo_path("astronaut.png")).resize(size)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    inputs = processor(image, return_tensors="pt")
    with torch.no_grad():
        outputs = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path)(**inputs)
    result = processor.post_process_object_detection(outputs, 0, [inputs["pixel_values"].shape[2:]])[0]
    is_named = result["labels"] > 0
    assert is_named.any()

    boxes, scores = detector.candidates(image)
    expected_boxes = boxwright.geometry.clip(result["boxes"][is_named].numpy(), size)
    box_errors = np.abs(boxes[:, None] - expected_boxes).max(2)
    score_errors = np.abs(scores[:, result["labels"][is_named].numpy() - 1] - result["scores"][is_named].numpy())
    assert ((box_errors < 0.05) & (score_errors < 1e-3)).any(0).all()


@pytest.mark.parametrize("size", [(640, 480), (427, 640), (500, 333), (1000, 200), (50, 50)])
@pytest.mark.parametrize("model_type", ["detr", "yolos", "rt_detr"])
def test_view_has_size_of_processor_output(model_type, size):
    processor = create_processor(model_type)
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    config = huggingface.read_preprocess_config(processor, model_type)
    view = select_input_builder(config).create_view(DecodedImage(pixels, size), config.size)
    assert view.pixels.shape[:2] == processor(pixels, return_tensors="pt")["pixel_values"].shape[2:]


@pytest.mark.slow
def test_hub_import_records_source_and_survives_export(directory, monkeypatch):
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    snapshot = directory.rename(directory.with_name("0123abcd"))
    monkeypatch.setattr(huggingface_files, "snapshot_download", lambda *args, **kwargs: snapshot)
    model_path = boxwright.import_model("someone/yolos", snapshot.with_suffix(".boxwright"))
    card = boxwright.load(boxwright.export(model_path, snapshot.with_suffix(".onnx"))).card
    assert (card.source.name, card.source.revision, card.source.license) == ("someone/yolos", "0123abcd", "apache-2.0")
    assert card.names == ["cat", "dog", "bird"]
    assert card.format_version == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoModel": "custom.Model"}}, "needs remote code"),
        ({"model_type": "detr", "architectures": ["DetrForSegmentation"]}, "a segmentation model"),
        ({"model_type": "owlv2", "architectures": ["Owlv2ForObjectDetection"]}, "Owlv2ForObjectDetection"),
    ],
)
def test_import_refuses_config(directory, changes, message):
    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    with pytest.raises(BoxwrightError, match=message):
        import_directory(directory)


def test_import_refuses_pickled_weights(directory):
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(BoxwrightError, match=r"has no model\.safetensors"):
        import_directory(directory)


def test_import_refuses_incomplete_weights(directory):
    tensors = load_file(directory / "model.safetensors")
    save_file(
        {key: value.clone() for key, value in tensors.items() if "bbox" not in key}, directory / "model.safetensors"
    )
    with pytest.raises(BoxwrightError, match="incomplete"):
        import_directory(directory)


def test_import_names_operator_that_cannot_be_exported(directory, monkeypatch, capfd):
    monkeypatch.setattr(torch.Tensor, "softmax", lambda tensor, _: tensor.lgamma())
    with pytest.raises(BoxwrightError, match=r"cannot be exported to ONNX.*lgamma"):
        import_directory(directory)
    assert not capfd.readouterr().out
