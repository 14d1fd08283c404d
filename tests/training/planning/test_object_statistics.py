import pytest

from boxwright.training.planning.object_statistics import ObjectStatistics
from support.training_runs import create_sample


def test_select_aspect_ratios_omits_rare_shapes():
    boxes = [[0, 0, 10, 10]] * 10 + [[0, 0, 10, 21]] * 9 + [[0, 0, 40, 10]]
    assert ObjectStatistics.from_samples([create_sample(boxes)]).select_aspect_ratios() == (1.0, 2.0)


@pytest.mark.parametrize(("object_count", "expected"), [(1, 0.5), (5, 0.05)])
def test_small_size_follows_one_of_many_classes_unless_it_has_too_few_objects(object_count, expected):
    boxes = [[0, 0, 500, 500]] * 20 + [[0, 0, 50, 50]] * object_count
    sample = create_sample(boxes, (1000, 800), [*range(20)] + [20] * object_count)
    assert ObjectStatistics.from_samples([sample]).small_size == pytest.approx(expected)
