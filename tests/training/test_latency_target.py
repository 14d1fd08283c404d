"""`train(latency=...)`. A model of the latency replaces the clock, so that no test depends on the machine's speed."""

import pytest

import boxwright
from boxwright.models import PRESETS
from boxwright.nn.backbones import dinov2_pruned
from boxwright.training import latency_target
from boxwright.training.config import TrainingConfig
from boxwright.training.distillation.teacher_run import TEACHER_DIRECTORY
from boxwright.training.latency_target import plan_for_latency
from support.shapes import write_shapes
from support.training_launchers import read_metric_rows, train_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32_training")]

FAST = PRESETS["fast"].backbone
ACCURATE = PRESETS["accurate"].backbone
PRUNED = dinov2_pruned.NAME
MILLISECONDS_PER_PIXEL = {FAST: 0.01, PRUNED: 0.1, ACCURATE: 0.15}  # of the input size


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("latency"), range(8))


@pytest.fixture
def modeled_latency(monkeypatch):
    """A model takes the time in `MILLISECONDS_PER_PIXEL`. Training multiplies that by `slowdown`."""
    factors = {"slowdown": 1}

    def fit_input_size(model, image_paths, limit, *, is_size_explicit):
        card = model.card
        milliseconds_per_pixel = MILLISECONDS_PER_PIXEL[card.backbone] * (factors["slowdown"] if card.graphs else 1)
        sizes = latency_target.list_input_sizes(card.views.size)
        return latency_target.find_max_input_size(lambda size: size * milliseconds_per_pixel, limit, sizes)

    def create_probe(spec, views, dataset, image_paths):
        card = latency_target.ModelCard(**vars(spec), views=views)
        return latency_target.ModelArchive(card, {})

    monkeypatch.setattr(latency_target, "_fit_input_size", fit_input_size)
    monkeypatch.setattr(latency_target, "_export_untrained_model", create_probe)
    return factors


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"latency": 1.5}, ("fast", FAST, 128)),
        ({"latency": 12}, ("fast", FAST, 256)),  # `accurate` fits only at 96 px, which is too small for the objects.
        ({"latency": 25}, ("accurate", PRUNED, 224)),
        ({"latency": 47}, ("accurate", PRUNED, 320)),  # With all tokens, the input would be smaller.
        ({"latency": 100}, ("accurate", ACCURATE, 320)),
        ({"latency": 12, "preset": "accurate"}, ("accurate", PRUNED, 96)),
        ({"latency": 25, "backbone": ACCURATE}, ("accurate", ACCURATE, 128)),
        ({"latency": 25, "preset": "fast"}, ("fast", FAST, 256)),
        ({"latency": 25, "start_from": "voc-fast"}, ("fast", FAST, 256)),
    ],
)
def test_plan_selects_the_most_accurate_network_within_the_latency(data_directory, modeled_latency, options, expected):
    assert plan_for_latency(boxwright.read_dataset(data_directory), TrainingConfig(**options))[:3] == expected


def test_unreachable_latency_is_refused_with_the_lowest_one(data_directory, tmp_path):
    with pytest.raises(
        boxwright.BoxwrightError, match=r"lowest reachable latency is \d+\.\d ms, with preset fast at 96"
    ):
        boxwright.train(data_directory, tmp_path, latency=0.01)
    assert not (tmp_path / "run.json").exists()


def test_latency_is_refused_for_another_family(data_directory, tmp_path):
    with pytest.raises(boxwright.BoxwrightError, match="latency is for the family yolo, not rcnn"):
        boxwright.train(data_directory, tmp_path, latency=10, family="rcnn")


def test_latency_run_distills_resumes_and_reduces_a_slow_model(data_directory, modeled_latency, tmp_path):
    train_until(lambda step, _: step == 1, data_directory, tmp_path, latency=1.5, epochs=2, device="cpu")
    modeled_latency["slowdown"] = 1.5
    card = boxwright.train(data_directory, tmp_path, resume=True, device="cpu").card
    assert (card.preset, card.views.size) == ("fast", 96)
    assert card.about["latency"] == {"limit": 1.5, "milliseconds": 1.44}
    assert "hint_loss" in read_metric_rows(tmp_path)[0]


@pytest.mark.extended
def test_latency_run_trains_the_planned_backbone(data_directory, modeled_latency, tmp_path):
    card = boxwright.train(data_directory, tmp_path, latency=12, preset="accurate", epochs=1, device="cpu").card
    assert (card.backbone, card.views.size) == (PRUNED, 96)


@pytest.mark.extended
def test_latency_run_trains_a_teacher_for_unlabeled_images(data_directory, modeled_latency, tmp_path, caplog):
    caplog.set_level("INFO", "boxwright")
    unlabeled_directory = write_shapes(tmp_path / "unlabeled", range(100, 102))
    run_directory = tmp_path / "run"
    options = {"latency": 1.5, "epochs": 1, "unlabelled": unlabeled_directory, "device": "cpu"}
    train_until(lambda *_: True, data_directory, run_directory, **options)
    assert not (run_directory / "run.json").exists()
    card = boxwright.train(data_directory, run_directory, resume=True, device="cpu").card
    assert (card.preset, card.views.size) == ("fast", 128)
    assert "The teacher labeled 2 of the 2 images" in caplog.text
    assert not (run_directory / TEACHER_DIRECTORY).exists()
