"""Every recipe's planner, with fixed latencies."""

from functools import cache
from itertools import pairwise

import pytest

from boxwright.models import FAMILIES
from boxwright.training.recipes import RECIPES, full_image
from support.training_runs import PLANNING_START_SECONDS, build_recipe, build_run, create_plan_request

get_recipe = cache(build_recipe)


def create_plan(family, family_options=None, **options):
    recipe, network = get_recipe(family, **family_options or {})
    return recipe.create_plan(create_plan_request(network, **options))


def get_stage_names(plan):
    return [stage.name for stage in plan.stages]


def test_recipe_table_matches_the_families():
    assert RECIPES.keys() == {family.recipe for family in FAMILIES.values()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("minutes", [2, 5, 60])
def test_timed_plan_uses_most_of_its_budget(family, minutes):
    plan = create_plan(family, minutes=minutes)
    assert 0.65 * 60 * minutes < plan.stages[-1].deadline_seconds < 60 * minutes


@pytest.mark.parametrize(("family", "caches_features"), [("rcnn", False), ("yolo", True)])
def test_timed_plan_has_increasing_deadlines(family, caches_features):
    plan = create_plan(family, minutes=2000, caches_features=caches_features)
    deadlines = [PLANNING_START_SECONDS, *(stage.deadline_seconds for stage in plan.stages)]
    assert len(deadlines) > 2
    assert all(earlier < later for earlier, later in pairwise(deadlines))


@pytest.mark.parametrize("family", FAMILIES)
def test_epoch_plan_has_an_exact_step_count(family):
    stage = create_plan(family, epochs=3, batch_size=16).stages[0]
    assert (stage.step_count, stage.deadline_seconds) == (3 * 400 / 16, None)


@pytest.mark.parametrize("caches_features", [True, False])
def test_input_size_grows_with_the_budget(caches_features):
    sizes = [create_plan("yolo", minutes=minutes, caches_features=caches_features).size for minutes in (2, 30)]
    assert sizes[0] < sizes[1]


def test_trained_head_trades_epochs_for_input_size():
    plans = [create_plan("yolo", minutes=2, request_fields={"has_trained_head": value}) for value in (False, True)]
    assert [plan.size for plan in plans] == [320, 640]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"warm_start": False}, False), ({"family": "faster-rcnn"}, False)]
)
def test_head_is_trained_only_in_a_warm_start_of_its_family(shapes_dataset, tmp_path, monkeypatch, options, expected):
    requests = []
    create_full_image_plan = full_image.create_full_image_plan

    def record_request(request, **arguments):
        requests.append(request)
        return create_full_image_plan(request, **arguments)

    monkeypatch.setattr(full_image, "create_full_image_plan", record_request)
    build_run(shapes_dataset, tmp_path, **options)
    assert [request.has_trained_head for request in requests] == [expected]


@pytest.mark.parametrize("caches_features", [True, False])
def test_input_size_is_larger_for_small_objects(caches_features):
    plans = [create_plan("yolo", minutes=30, object_size=size, caches_features=caches_features) for size in (400, 30)]
    assert plans[0].size < plans[1].size


@pytest.mark.parametrize(
    ("minutes", "has_accelerator", "expected"),
    [(5, False, ["head"]), (2000, False, ["head", "network"]), (5, True, ["head", "network"])],
)
def test_backbone_is_fine_tuned_with_a_long_budget_or_an_accelerator(minutes, has_accelerator, expected):
    request_fields = {"has_accelerator": has_accelerator}
    plan = create_plan("yolo", minutes=minutes, caches_features=True, request_fields=request_fields)
    assert get_stage_names(plan) == expected


@pytest.mark.parametrize(("cache_budget_bytes", "expected"), [(1e12, 800), (2e8, 0)])
def test_cached_view_count_is_limited_by_disk_space(cache_budget_bytes, expected):
    request_fields = {"cache_budget_bytes": cache_budget_bytes}
    plan = create_plan("yolo", epochs=20, caches_features=True, request_fields=request_fields)
    assert plan.cached_view_count == expected


@pytest.mark.parametrize(("minutes", "is_cached"), [(1, True), (30, False)])
def test_features_are_recomputed_if_the_budget_covers_far_more_than_the_cache(minutes, is_cached):
    request_fields = {"cache_budget_bytes": 1.2e8}
    plan = create_plan("yolo", minutes=minutes, size=320, caches_features=True, request_fields=request_fields)
    assert (plan.cached_view_count > 0) == is_cached


@pytest.mark.parametrize(("family", "expected"), [("yolo", (416, 320)), ("yolo-grid", (640, 480))])
def test_canvas_is_cropped_for_small_objects_except_on_a_fixed_grid(family, expected):
    assert create_plan(family, epochs=1, size=640).canvas == expected


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("rcnn", {}, ["network", "svms", "boxes"]),
        ("rcnn", {"finetune": "none"}, ["svms", "boxes"]),
        ("rcnn", {"finetune": "truth", "classifier": "softmax", "regression": "false"}, ["network"]),
        ("fast-rcnn", {}, ["network"]),
        ("fast-rcnn", {"joint": False}, ["network", "boxes"]),
    ],
)
def test_family_options_select_the_stages(family, options, expected):
    assert get_stage_names(create_plan(family, options, epochs=1)) == expected


@pytest.mark.parametrize(("minutes", "slowdown", "expected"), [(60, 0.1, (224, 2000)), (5, 30, (96, 200))])
def test_rcnn_crop_size_and_proposal_count_follow_the_latency(minutes, slowdown, expected):
    plan = create_plan("rcnn", minutes=minutes, slowdown=slowdown, object_size=300)
    assert (plan.crop_size, plan.proposal_count) == expected


@pytest.mark.parametrize(("slowdown", "expected"), [(0.1, 100), (1000, 8)])
def test_window_validation_count_follows_the_latency(slowdown, expected):
    assert create_plan("sliding-window", minutes=5, slowdown=slowdown, object_size=300).val_count == expected


@pytest.mark.parametrize(("family", "expected"), [("rcnn", [500, 1000]), ("fast-rcnn", [1000, 2000])])
def test_small_objects_get_more_proposals(family, expected):
    assert [create_plan(family, epochs=1, object_size=size).proposal_count for size in (300, 30)] == expected
