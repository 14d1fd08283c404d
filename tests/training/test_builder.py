import os
import shutil
import sys

import pytest

import boxwright
from boxwright.artifacts.bundled import MODELS_DIRECTORY
from boxwright.data.dataset import ObjectClass
from boxwright.models.checkpoint import restore_network
from boxwright.training import builder
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import create_model_spec, load_initial_checkpoint
from support.shapes import CLASS_NAMES, SMALL_SIZE_RANGE, write_shapes
from support.training_runs import FixedProfiler, build_run


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), range(6))


@pytest.fixture(scope="module")
def initial_checkpoint():
    return load_initial_checkpoint("voc-fast")


def test_start_from_appends_new_classes(initial_checkpoint):
    spec = create_model_spec(TrainingConfig(), [ObjectClass("star", 0), ObjectClass("cat", 1)], initial_checkpoint.card)
    assert spec.names == [*initial_checkpoint.card.names, "star"]


def test_start_from_keeps_the_weights_of_inherited_classes(initial_checkpoint):
    spec = create_model_spec(TrainingConfig(), [ObjectClass("star", 0)], initial_checkpoint.card)
    old_layers = restore_network(initial_checkpoint).head.get_class_specific_layers()
    new_layers = restore_network(initial_checkpoint, spec).head.get_class_specific_layers()
    assert old_layers
    for old_layer, new_layer in zip(old_layers, new_layers, strict=True):
        assert new_layer.weight[:-1].equal(old_layer.weight)


def test_card_stores_the_planned_options(tmp_path):
    data = write_shapes(tmp_path / "data", range(6), size_range=SMALL_SIZE_RANGE)
    _, context, _ = build_run(data, tmp_path / "run", family="yolo-grid")
    assert context.card.options["grid"] > 7


@pytest.mark.parametrize(("slowdown", "expected"), [(0.01, True), (10_000, False)])
def test_slow_model_has_no_validation_curve(shapes_dataset, tmp_path, monkeypatch, slowdown, expected):
    monkeypatch.setattr(builder, "Profiler", lambda **_: FixedProfiler(caches_features=False, slowdown=slowdown))
    _, context, _ = build_run(shapes_dataset, tmp_path, family="overfeat", epochs=None, minutes=3)
    assert context.plan.has_validation_curve == expected


def test_start_from_rejects_another_architecture(initial_checkpoint):
    with pytest.raises(boxwright.BoxwrightError, match="Omit preset='accurate'"):
        create_model_spec(TrainingConfig(start_from="voc-fast", preset="accurate"), [], initial_checkpoint.card)


def test_start_from_warns_of_absent_classes(small_dataset, tmp_path, caplog):
    _, context, _ = build_run(small_dataset, tmp_path, start_from="voc-fast")
    assert context.card.names[-3:] == CLASS_NAMES
    assert "The new data has no aeroplane" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"masks": True}, "faster-rcnn"),
        ({"family": "rcnn", "options": {"crops": 64}}, "no option 'crops'"),
        ({"family": "rcnn", "options": {"crop": "large"}}, "crop"),
        ({"family": "faster-rcnn", "masks": True}, "masks.*polygons"),
        ({"minutes": 1}, "minutes=1 and epochs=1"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"unlabelled": "images"}, "unlabelled='images' needs a teacher"),
    ],
)
def test_train_names_an_invalid_option(small_dataset, tmp_path, arguments, message):
    with pytest.raises(boxwright.BoxwrightError, match=message):
        boxwright.train(small_dataset, tmp_path, preset="fast", epochs=1, **arguments)


def test_train_names_itself_for_an_unknown_keyword(tmp_path):
    with pytest.raises(TypeError, match=r"^train\(\) got .* 'epoch'\. Did you mean 'epochs'"):
        boxwright.train("data", tmp_path, epoch=3)


def test_train_refuses_to_write_into_its_data(small_dataset):
    with pytest.raises(boxwright.BoxwrightError, match="into the input"):
        boxwright.train(small_dataset, small_dataset / "run")
    assert not (small_dataset / "run").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that accepts any bytes in a name")
def test_manifest_stores_paths_that_are_not_utf8(small_dataset, tmp_path):
    model_path = shutil.copytree(MODELS_DIRECTORY / "voc-fast", tmp_path / os.fsdecode(b"mod\xe8le"))
    _, context, _ = build_run(small_dataset, tmp_path / "run", start_from=str(model_path))
    assert context.run_directory.read_manifest().config.start_from == str(model_path)
