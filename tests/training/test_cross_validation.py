"""Runs with too few images to hold any out."""

import json
from itertools import count

import pytest
import torch

import boxwright
from boxwright.data.duplicates import compute_content_hash
from boxwright.training import stages
from boxwright.training.features.extractor import FeatureExtractor
from support.shapes import write_shapes
from support.training_launchers import load_weights, read_metric_rows, train_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32_training")]

IMAGE_COUNT = 9
OPTIONS = {"epochs": 5, "size": 96, "batch_size": 3, "device": "cpu"}  # 3 steps in each fold, then 6


@pytest.fixture(scope="module", autouse=True)
def short_folds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("boxwright.training.planning.budget.MIN_FOLD_STEP_COUNT", 1)
        yield


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("few"), range(IMAGE_COUNT))


@pytest.fixture(scope="module")
def observed_run(dataset, tmp_path_factory):
    """Return a run's directory, the image names of each stage's views, and the number of backbone calls."""
    directory = tmp_path_factory.mktemp("cross-validated")
    names_per_stage = []
    call_counter = count()
    create_loader = stages.FeatureLoader
    extract_features = FeatureExtractor.__call__

    def record_views(views, samples, **options):
        names_per_stage.append({samples[view.sample_index].path.name for view in views})
        return create_loader(views, samples, **options)

    def count_call(self, pixels):
        next(call_counter)
        return extract_features(self, pixels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(stages, "FeatureLoader", record_views)
        patch.setattr(FeatureExtractor, "__call__", count_call)
        boxwright.train(dataset, directory, **OPTIONS)
    return directory, names_per_stage, next(call_counter)


@pytest.fixture(scope="module")
def run_directory(observed_run):
    return observed_run[0]


def test_each_fold_excludes_its_images_and_the_final_head_none(observed_run):
    directory, names_per_stage, _ = observed_run
    split = json.loads((directory / "split.json").read_text())
    folds = dict(zip(split["train"], split["folds"], strict=True))
    expected = [{name for name, fold in folds.items() if fold != excluded} for excluded in (0, 1, 2, None)]
    assert names_per_stage == expected


def test_folds_predict_from_the_cached_training_features(observed_run):
    assert observed_run[2] == IMAGE_COUNT


def test_card_describes_the_cross_validated_run(run_directory, dataset):
    card = boxwright.load(run_directory).card
    assert card.about["scores"]["split"] == "cross-validation"
    assert card.about["scores"]["images"] == IMAGE_COUNT
    assert card.about["pictures"] == IMAGE_COUNT
    assert card.about["epochs"] == OPTIONS["epochs"]
    assert set(card.exposure.trained_on) >= {compute_content_hash(path) for path in dataset.glob("*.jpg")}
    assert card.exposure.held_out == ()


def test_metrics_file_has_a_validation_point_for_each_fold(run_directory):
    assert [row["fold"] for row in read_metric_rows(run_directory) if row["stage"] == "validation-curve"] == [1, 2, 3]


def test_evaluate_reports_that_every_image_was_trained_on(run_directory, dataset):
    assert boxwright.evaluate(dataset, run_directory)["trained_on_images"] == IMAGE_COUNT


def test_choose_thresholds_refuses_the_training_images(run_directory, dataset):
    with pytest.raises(boxwright.BoxwrightError, match=f"trained on all {IMAGE_COUNT} images"):
        boxwright.choose_thresholds(dataset, run_directory)


def test_complete_run_accepts_its_own_data_on_resume(run_directory, dataset):
    assert boxwright.train(dataset, run_directory, resume=True).card.about["pictures"] == IMAGE_COUNT


@pytest.mark.extended
def test_run_interrupted_in_a_fold_resumes_to_the_same_result(run_directory, dataset, tmp_path):
    step_counter = count()
    train_until(lambda *_: next(step_counter) == 4, dataset, tmp_path, **OPTIONS)
    card = boxwright.train(dataset, tmp_path, resume=True, device="cpu").card
    torch.testing.assert_close(load_weights(tmp_path), load_weights(run_directory), rtol=0, atol=0)
    assert card.about["scores"] == boxwright.load(run_directory).card.about["scores"]
