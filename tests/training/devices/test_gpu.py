import json

import numpy as np
import onnxruntime
import pytest
import torch

import boxwright
from boxwright.models import FAMILIES
from support.shapes import draw_shapes, write_shapes
from support.training_launchers import torchrun, train_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.mark.parametrize(("family", "preset"), [*((family, "fast") for family in FAMILIES), ("yolo", "accurate")])
def test_cuda_model_converges_and_predicts_as_on_cpu(shapes_dataset, tmp_path, family, preset):
    size = {"sliding-window": 576, "overfeat": 320}.get(family, 192)  # A shape must fill a window.
    detector = boxwright.train(
        shapes_dataset, tmp_path, family=family, preset=preset, epochs=40, size=size, device="cuda"
    )
    # The localizer detects only one of an image's shapes.
    assert detector.card.about["scores"]["AP50"] > (0.1 if family == "localizer" else 0.5)
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("training passed; CUDA inference needs onnxruntime-gpu")
    image = draw_shapes(1000)[0]
    cuda_detections, cpu_detections = (
        boxwright.load(tmp_path, device=device, precision="float32")(image, score=0.02)[0] for device in ("cuda", "cpu")
    )
    assert cuda_detections.names == cpu_detections.names
    np.testing.assert_allclose(cuda_detections.boxes, cpu_detections.boxes, atol=1)
    np.testing.assert_allclose(cuda_detections.scores, cpu_detections.scores, atol=0.02)


def test_cuda_mask_training_converges(tmp_path):
    data = write_shapes(tmp_path / "data", range(80), polygons=True)
    options = {"family": "faster-rcnn", "preset": "fast", "masks": True, "epochs": 40, "size": 192}
    detector = boxwright.train(data, tmp_path / "run", device="cuda", **options)
    assert detector.card.about["scores"]["masks"]["AP50"] > 0.5


@pytest.mark.parametrize(("initial_device", "resume_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoint_resumes_across_devices(shapes_dataset, tmp_path, initial_device, resume_device):
    train_until(
        lambda _, progress: progress > 0.5,
        shapes_dataset,
        tmp_path,
        preset="fast",
        epochs=20,
        size=160,
        device=initial_device,
    )
    detector = boxwright.train(shapes_dataset, tmp_path, resume=True, device=resume_device)
    assert detector.card.about["scores"]["AP50"] > 0.7


@pytest.mark.parametrize("process_count", [1, 2])
def test_cuda_training_converges_under_torchrun(shapes_dataset, tmp_path, process_count):
    options = ["--preset", "fast", "--epochs", 20, "--size", 160, "--device", "cuda", "--json"]
    result = torchrun("-m", "boxwright", "train", shapes_dataset, "--out", tmp_path, *options, processes=process_count)
    assert json.loads(result.stdout)["scores"]["AP50"] > 0.7
