import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from boxwright import BoxwrightError, Detections
from boxwright.training.distillation import teacher as teacher_module
from boxwright.training.distillation.teacher import Teacher
from boxwright.training.distributed.process_group import SINGLE_PROCESS
from support.shapes import HEIGHT, WIDTH, draw_shapes


@pytest.fixture
def teacher(monkeypatch):
    """A teacher that always detects a cat and a bus above its score threshold, and a dog below it."""
    teacher = Teacher("voc-fast", SINGLE_PROCESS)
    names = tuple(teacher.card.names)
    detections = Detections(
        boxes=np.float32([[0, 0, 10, 10], [10, 10, 20, 20], [20, 20, 30, 30]]),
        scores=np.float32([0.99, 0.98, 0.9 * teacher.card.score]),
        labels=np.array([names.index(name) for name in ("cat", "bus", "dog")]),
        classes=names,
        width=WIDTH,
        height=HEIGHT,
    )
    detector = SimpleNamespace(stream=lambda paths, score: [detections] * len(paths))
    monkeypatch.setattr(teacher_module, "create_detector", lambda *_: detector)
    return teacher


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "unlabeled"
    directory.mkdir()
    for seed in range(2):
        draw_shapes(seed)[0].save(directory / f"image{seed}.jpg")
    return directory


def test_pseudo_labels_keep_only_student_classes(teacher, image_directory):
    sample, _ = teacher.generate_pseudo_labels(image_directory, ["dog", "cat"], [], lambda: False)
    assert sample.labels.tolist() == [1, 0]
    assert sample.boxes[:, 0].tolist() == [0, 20]


def test_pseudo_labels_ignore_low_confidence_detections(teacher, image_directory):
    sample, _ = teacher.generate_pseudo_labels(image_directory, ["dog", "cat"], [], lambda: False)
    assert sample.ignore.tolist() == [False, True]
    assert sample.sample.crowd.tolist() == [False, False]


def test_pseudo_labels_skip_duplicates_of_labeled_images(teacher, image_directory, tmp_path):
    labeled_path = tmp_path / "labeled.jpg"
    shutil.copy(image_directory / "image0.jpg", labeled_path)
    samples = teacher.generate_pseudo_labels(image_directory, ["cat"], [labeled_path], lambda: False)
    assert [sample.path.name for sample in samples] == ["image1.jpg"]


def test_pseudo_labels_stop_at_deadline(teacher, image_directory):
    assert len(teacher.generate_pseudo_labels(image_directory, ["cat"], [], lambda: True)) == 1


def test_pseudo_labels_reject_class_unknown_to_teacher(teacher, image_directory):
    with pytest.raises(BoxwrightError, match="teacher='voc-fast' cannot label okapi"):
        teacher.generate_pseudo_labels(image_directory, ["cat", "okapi"], [], lambda: False)
