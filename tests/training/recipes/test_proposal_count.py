import pytest

from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import create_model_spec
from boxwright.training.recipes.proposal_count import fit_proposal_count
from support.training_runs import create_sample


@pytest.mark.parametrize(("object_count", "tile_size", "expected"), [(20, 0, None), (500, 0, 1500), (500, 256, 384)])
def test_proposal_count_follows_the_densest_view(object_count, tile_size, expected):
    spec = create_model_spec(TrainingConfig(family="faster-rcnn", preset="fast"), [])
    dense_sample = create_sample([[2 * index, 0, 2 * index + 1, 9] for index in range(object_count)])
    samples = [create_sample([[0, 0, 9, 9]]), dense_sample]
    assert fit_proposal_count(spec, samples, tile_size).options["proposals"] == expected
