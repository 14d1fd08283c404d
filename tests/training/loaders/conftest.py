import pytest

from support.white_boxes import write_white_box_samples


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_white_box_samples(tmp_path_factory.mktemp("white_boxes"))
