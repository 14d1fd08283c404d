import pytest

import boxwright
from support.output_files import SAVED_RUN_DIRECTORY


@pytest.fixture(scope="session")
def detector():
    return boxwright.load(SAVED_RUN_DIRECTORY, precision="float32", threads=1)


@pytest.fixture
def predict_all(detector, tmp_path):
    """Run `predict` to completion, by default into `tmp_path / "out"`."""

    def run_predict(sources, **options):
        return list(boxwright.predict(sources, detector, **{"out": tmp_path / "out", **options}))

    return run_predict


@pytest.fixture
def interrupt_predict(detector, tmp_path):
    """Run `predict` into `tmp_path / "out"`, and interrupt it after `result_count` results."""

    def run_predict(sources, result_count, **options):
        results = boxwright.predict(sources, detector, out=tmp_path / "out", **options)
        for _ in range(result_count):
            next(results)
        results.close()

    return run_predict
