import pytest

from boxwright.training.config import TrainingConfig
from boxwright.training.planning.budget import (
    append_linear_stages,
    can_afford_folds,
    compute_default_minutes,
    reserve_validation_time,
)
from boxwright.training.planning.plan import StagePlan, TrainingPlan

PLAN = TrainingPlan(
    size=64,
    canvas=(64, 64),
    batch_size=8,
    bfloat16=False,
    val_count=1,
    stages=(StagePlan(name="network", step_count=100, deadline_seconds=110.0),),
)


@pytest.mark.parametrize(("image_count", "expected"), [(1, 3), (900, 10), (100_000, 30)])
def test_default_minutes_follow_the_image_count(image_count, expected):
    assert compute_default_minutes(image_count) == expected


@pytest.mark.parametrize(
    ("seconds_per_image", "available_count", "expected"),
    [
        (0.5, 1000, (180, 1000 - (180 + 32) * 0.5)),  # 9% of the time
        (0.5, 10, (10, 1000 - 30 * 0.5)),  # all images
        (10, 1000, (16, 1000 - 48 * 10)),  # the minimum count
        (100, 1000, (16, 250)),  # the minimum training time
    ],
)
def test_reserve_validation_time_returns_count_and_training_seconds(seconds_per_image, available_count, expected):
    assert reserve_validation_time(1000, seconds_per_image, available_count, min_count=16, parity_cost=2) == expected


def test_linear_stages_take_time_from_the_gradient_stage():
    stages = append_linear_stages(PLAN, ["svms", "boxes"], 10).stages
    assert [stage.deadline_seconds for stage in stages] == pytest.approx([68, 98, 110])
    assert [stage.step_count for stage in stages] == [58, 0, 0]


def test_linear_stages_alone_use_the_whole_budget():
    stages = append_linear_stages(PLAN, ["svms", "boxes"], 10, keep_gradient_stages=False).stages
    assert [stage.deadline_seconds for stage in stages] == pytest.approx([10 + 100 * 30 / 42, 110])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"minutes": 2}, True), ({"minutes": 1}, False), ({"epochs": 50}, True), ({"epochs": 30}, False)],
)
def test_folds_need_a_minimum_budget(options, expected):
    assert can_afford_folds(TrainingConfig(**options), 50) == expected
