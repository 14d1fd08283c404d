"""The models that come with the package."""

import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

import boxwright
from boxwright.artifacts.bundled import MODEL_NAMES, resolve_model_path
from boxwright.data.class_synonyms import find_equivalent_class
from boxwright.data.dataset import ObjectClass
from boxwright.geometry import iou
from boxwright.inference.backends.selection import list_installed_runtimes
from boxwright.inference.loading import read_model
from boxwright.models.checkpoint import restore_network
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import (
    create_model_spec,
    find_warm_start_checkpoint,
    load_initial_checkpoint,
    rescale_conv_weights,
)
from support.photos import get_photo_path
from support.shapes import CLASS_NAMES, write_shapes

CAT_PATH = get_photo_path("chelsea.png")
# Model-labelled and approximate, so each is matched at an IoU of 0.5.
MAIN_OBJECTS = {
    "astronaut.png": ("person", [20, 15, 365, 512]),
    "chelsea.png": ("cat", [0, 0, 410, 300]),
    "motorcycle_left.png": ("motorbike", [115, 75, 690, 450]),
}


@pytest.fixture(scope="module")
def default_card():
    return boxwright.load().card


def compute_scores(network, pixels):
    with torch.no_grad():
        _, scores = network.head.decode_outputs(network(torch.tensor(pixels)[None]))
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("runtime", list_installed_runtimes())
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_model_detects_main_object(name, runtime):
    detector = boxwright.load(name, runtime=runtime)
    for file_name, (class_name, box) in MAIN_OBJECTS.items():
        detections = detector(get_photo_path(file_name))
        is_class = detections.names == find_equivalent_class(class_name, detector.classes)
        assert iou(detections.boxes[is_class], np.float32(box)).max() > 0.5, file_name


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_weights_match_bundled_graphs(name):
    detector = boxwright.load(name, precision="float32")
    network = restore_network(load_initial_checkpoint(name)).eval()
    view = detector.preprocess(CAT_PATH).view
    expected = detector.run_graphs(view)["candidate_scores"].max()
    assert compute_scores(network, view.pixels).max() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_card_records_provenance(name):
    assert {"data", "terms", "command", "scores"} <= set(read_model(resolve_model_path(name)).card.about)


@pytest.mark.slow
@pytest.mark.parametrize("precision_arguments", [(), ("--precision", "int8")])
def test_default_model_survives_tiny_feature_maps(run_cli, precision_arguments):
    assert run_cli("predict", CAT_PATH, "--size", 64, *precision_arguments).returncode == 0


@pytest.mark.slow
def test_default_model_works_offline(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path))
    result = run_cli("predict", CAT_PATH)
    assert "cat" in result.stdout
    assert "voc-fast" in result.stderr


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_bundled_model_file_is_small(name):
    assert resolve_model_path(name).stat().st_size <= 6e6


@pytest.mark.slow
def test_export_inlines_hub_weights(tmp_path):
    path = boxwright.export("voc-accurate", tmp_path / "model.onnx")
    assert path.stat().st_size > 80e6
    assert boxwright.load(path)(CAT_PATH).names[0] == "cat"


def test_resolve_model_path_prefers_local_run_to_bundled_name(tmp_path, monkeypatch):
    bundled_path = resolve_model_path("voc-fast")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "voc-fast").mkdir()
    assert resolve_model_path("voc-fast") == bundled_path
    shutil.copy(bundled_path, tmp_path / "voc-fast")
    assert resolve_model_path("voc-fast").absolute() == tmp_path / "voc-fast" / "model.boxwright"


def test_load_without_argument_ignores_local_run_of_default_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "voc-fast").mkdir()
    (tmp_path / "voc-fast" / "model.boxwright").touch()
    assert "cat" in boxwright.load().classes


def test_warm_start_takes_bundled_weights_but_not_classes(trained_run_directory):
    card = boxwright.load(trained_run_directory).card
    assert card.about["started_from"] == "coco-fast"
    assert card.names == CLASS_NAMES


@pytest.mark.slow
def test_start_from_bundled_model_keeps_its_classes(default_card, tmp_path):
    dataset_directory = write_shapes(tmp_path / "data", range(4))
    detector = boxwright.train(dataset_directory, tmp_path / "run", start_from="voc-fast", epochs=1, size=64)
    assert detector.classes == (*default_card.names, *CLASS_NAMES)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"warm_start": False}, False), ({"pretrained": False}, False)]
)
def test_warm_start_follows_training_options(default_card, options, expected):
    assert bool(find_warm_start_checkpoint(TrainingConfig(**options), default_card, ["new"])) == expected


def test_warm_start_skips_model_trained_on_the_same_images(default_card):
    assert not find_warm_start_checkpoint(TrainingConfig(), default_card, ["new", default_card.exposure.trained_on[0]])


def test_warm_start_skips_model_with_other_backbone(default_card):
    assert not find_warm_start_checkpoint(TrainingConfig(), replace(default_card, backbone="resnet18"), ["new"])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_rescale_conv_weights_preserves_bundled_outputs(name):
    network = restore_network(load_initial_checkpoint(name)).eval()
    pixels = np.array(Image.open(CAT_PATH))[:288, :448]
    weight = network.head.class_towers[0][1].weight
    initial_norm = weight.norm()
    expected = compute_scores(network, pixels)
    rescale_conv_weights(network.head)
    assert weight.norm() < 0.8 * initial_norm
    torch.testing.assert_close(compute_scores(network, pixels), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("family", "preset", "path", "source_path"),
    [
        ("faster-rcnn", "fast", "head.maps.pyramid", "head.pyramid"),
        ("fast-rcnn", "accurate", "head.maps.pyramid", "head.pyramid"),
        ("yolo-grid", "accurate", "head.near", "head.pyramid.levels.tokens.1"),
        ("yolo-grid", "fast", "backbone", "backbone"),
        ("overfeat", "fast", "backbone", "backbone"),
    ],
)
def test_warm_start_gives_other_families_the_modules_that_fit(family, preset, path, source_path):
    config = TrainingConfig(family=family, preset=preset)
    spec = create_model_spec(config, [ObjectClass("platelet", 1)])
    checkpoint = find_warm_start_checkpoint(config, spec, ())
    for name, tensor in restore_network(checkpoint, spec).get_submodule(path).state_dict().items():
        assert tensor.equal(checkpoint.tensors[f"network/{source_path}.{name}"].to(tensor))


def test_warm_start_matches_classes_by_synonym():
    config = TrainingConfig(preset="fast")
    spec = create_model_spec(config, [ObjectClass("Pedestrians", 1), ObjectClass("platelet", 2)])
    names = find_warm_start_checkpoint(config, spec, ()).card.names
    assert [name for name in spec.names if name in names] == ["Pedestrians"]
