import logging

import pytest

from boxwright.training.diagnostics import log_skipped_validation_images


@pytest.mark.parametrize(("evaluated_count", "expected"), [(16, ["84 of the 100 validation images"]), (100, [])])
def test_skipped_validation_images_are_counted(caplog, evaluated_count, expected):
    caplog.set_level(logging.INFO, "boxwright")
    log_skipped_validation_images(evaluated_count, 100)
    assert [message.partition(" are not used")[0] for message in caplog.messages] == expected
