"""`on_progress`, and the options that steer a run."""

import pytest

import boxwright
from boxwright.training.planning.plan import HEAD_STAGE, RIDGE_STAGE
from boxwright.training.stages import run_stages
from support.shapes import write_shapes
from support.training_launchers import SHORT_TRAINING_OPTIONS, read_metric_rows
from support.training_runs import build_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32_training")]


def create_stopping_callback(events, last_step):
    def record_event(event):
        events.append(event)
        if event.step == last_step:
            raise boxwright.StopTraining

    return record_event


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), range(6))


@pytest.fixture(scope="module")
def stopped_run(dataset, tmp_path_factory):
    """Return the detector and the events of a run on two datasets that is stopped after two steps of one image."""
    directory = tmp_path_factory.mktemp("stopped")
    datasets = [dataset, write_shapes(directory / "second", range(6, 9))]
    events = []
    options = SHORT_TRAINING_OPTIONS | {"epochs": 2, "batch_size": 1, "augmentations": (), "learning_rate": 0.02}
    return boxwright.train(
        datasets, directory / "run", on_progress=create_stopping_callback(events, 2), **options
    ), events


def test_on_progress_receives_each_step_and_the_final_metrics(stopped_run):
    detector, events = stopped_run
    expected = [(boxwright.StepEvent, 1), (boxwright.StepEvent, 2), (boxwright.ValidationEvent, 2)]
    assert [(type(event), event.step) for event in events] == expected
    assert {"box_loss", "class_loss"} < events[0].metrics.keys()
    assert events[-1].metrics["AP50"] == detector.card.about["scores"]["AP50"]


def test_stopped_run_says_that_it_was_stopped(stopped_run):
    assert "on_progress stopped training after 2 steps." in stopped_run[0].card.about["doubts"]


def test_learning_rate_sets_the_peak_of_the_schedule(stopped_run):
    assert stopped_run[1][1].metrics["learning_rate"] == 0.02


def test_card_counts_only_the_images_that_were_used(stopped_run):
    assert stopped_run[0].card.about["pictures"] == 2


def test_card_names_every_dataset(stopped_run, dataset):
    assert stopped_run[0].card.about["data"] == f"{dataset.name}, second"


def test_stop_within_a_fold_keeps_the_previous_folds_head(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("boxwright.training.planning.budget.MIN_FOLD_STEP_COUNT", 1)
    callback = create_stopping_callback([], 4)  # Each fold has three steps.
    recipe, context, state = build_run(dataset, tmp_path, callback, preset="accurate", epochs=5, batch_size=2)
    run_stages(recipe, context, state)
    expected = state.get_retained_tensors("fold-0-head")
    assert all(tensor.equal(expected[name]) for name, tensor in state.network.head.state_dict().items())
    assert HEAD_STAGE not in {row["stage"] for row in read_metric_rows(tmp_path)}


def test_stopped_run_still_fits_its_linear_stage(dataset, tmp_path):
    options = {"family": "fast-rcnn", "options": {"joint": False}, "epochs": None, "minutes": 1}
    run_stages(*build_run(dataset, tmp_path, create_stopping_callback([], 1), **options))
    assert read_metric_rows(tmp_path)[-1]["stage"] == RIDGE_STAGE
