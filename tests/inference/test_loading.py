import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import boxwright
from boxwright.artifacts.bundled import resolve_model_path
from boxwright.artifacts.model_file import ModelArchive, write_model
from boxwright.inference.loading import create_detector, read_model, resolve_detector
from support.photos import get_photo_path

CAT_PATH = get_photo_path("chelsea.png")
MODEL_PATH = resolve_model_path("voc-fast")


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(precision="float32", threads=1, levels=(0, 4095)).replace_card(score=0.05)


def test_detector_pickle_keeps_options_without_weights(detector):
    content = pickle.dumps(detector)
    assert len(content) < MODEL_PATH.stat().st_size / 10
    assert pickle.loads(content).card == detector.card


def test_detector_pickle_survives_change_of_directory(tmp_path, monkeypatch):
    shutil.copy(MODEL_PATH, tmp_path)
    monkeypatch.chdir(tmp_path)
    content = pickle.dumps(boxwright.load("."))
    monkeypatch.chdir(tmp_path.parent)
    assert "cat" in pickle.loads(pickle.dumps(pickle.loads(content)))(CAT_PATH).names


def test_detector_pickle_rejects_replaced_model_file(tmp_path):
    shutil.copy(MODEL_PATH, tmp_path)
    content = pickle.dumps(boxwright.load(tmp_path))
    model = read_model(MODEL_PATH)
    write_model(tmp_path / MODEL_PATH.name, ModelArchive(replace(model.card, about={}), model.graphs))
    with pytest.raises(boxwright.BoxwrightError, match="has changed"):
        pickle.loads(content)


def test_detector_pickle_needs_model_file():
    with pytest.raises(boxwright.BoxwrightError, match="loaded from a model file"):
        pickle.dumps(create_detector(read_model(MODEL_PATH)))


@pytest.mark.slow
def test_detector_runs_in_process_pool(detector):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        (detections,) = executor.map(detector, [CAT_PATH])
    assert "cat" in detections.names
    np.testing.assert_allclose(detections.boxes, detector(CAT_PATH).boxes, atol=0.01)


def test_resolve_detector_applies_options_to_a_copy(detector):
    resolved = resolve_detector(detector, tile=256, page=2, threads=None, merge=False)
    assert (resolved.card.views.tile, resolved.card.imaging.page, resolved.card.imaging.levels) == (256, 2, (0, 4095))
    assert detector.card.views.tile == 0


def test_resolve_detector_rejects_session_option_for_loaded_detector(detector):
    with pytest.raises(boxwright.BoxwrightError, match=r"threads=2.*load\(\)"):
        resolve_detector(detector, threads=2)
