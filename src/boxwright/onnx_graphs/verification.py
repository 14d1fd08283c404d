"""Checking an exported graph against the model that it was built from."""

import logging
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from boxwright.artifacts.model_file import ModelArchive
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES, IMAGE
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.evaluation.precision_parity import measure_precision_parity
from boxwright.evaluation.runner import DEFAULT_MAX_DETECTIONS, EVALUATION_SCORE_THRESHOLD
from boxwright.images.decoding import Pixels
from boxwright.inference.detector import Detector
from boxwright.inference.loading import create_detector

log = logging.getLogger(__name__)

BOX_TOLERANCE = 0.1  # in pixels
SCORE_TOLERANCE = 1e-3
RELATIVE_TOLERANCE = 1e-4
PARITY_IMAGE_COUNT = 16


def verify_float32_export(source_model: ModelArchive, exported_model: ModelArchive) -> None:
    """Raise unless both models give the same candidate boxes and scores on a generated image."""
    reference = _create_onnxruntime_detector(source_model)
    view = reference.preprocess(_generate_image(seed=0)).view
    expected = reference.run_graphs(view)
    actual = _create_onnxruntime_detector(exported_model).run_graphs(view)
    for name, tolerance in ((CANDIDATE_BOXES, BOX_TOLERANCE), (CANDIDATE_SCORES, SCORE_TOLERANCE)):
        if not np.allclose(expected[name], actual[name], rtol=RELATIVE_TOLERANCE, atol=tolerance):
            raise BoxwrightError(
                f"The exported graph's {name} differ from the model's by up to "
                f"{np.abs(expected[name] - actual[name]).max():g}, over the tolerance of {tolerance:g}. "
                "Nothing was written."
            )
    log.info("Verified: boxes are within %g px of the model's, and scores within %g.", BOX_TOLERANCE, SCORE_TOLERANCE)


def verify_batched_export(exported_model: ModelArchive) -> None:
    """Raise unless a batch of two generated images gives the same candidate scores as each image alone."""
    detector = _create_onnxruntime_detector(exported_model)
    images = np.stack([detector.preprocess(_generate_image(seed)).view.pixels for seed in range(2)])
    message = (
        f"This model does not support {format_parameter('dynamic_batch', True)}: its graph has a fixed batch size."
    )
    with detector.session_pool.acquire_sessions() as sessions:
        session = sessions[exported_model.card.graphs[0].name]
        expected = np.concatenate([session({IMAGE: image[None]})[CANDIDATE_SCORES] for image in images])
        try:
            actual = session({IMAGE: images})[CANDIDATE_SCORES]
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise BoxwrightError(message) from error
    if actual.shape != expected.shape or not np.allclose(expected, actual, atol=SCORE_TOLERANCE):
        raise BoxwrightError(message)


def _generate_image(seed: int) -> Pixels:
    noise = np.random.default_rng(seed).integers(0, 256, (9, 13, 3), np.uint8)
    return cv2.resize(noise, (416, 288))


def report_int8_parity(source_model: ModelArchive, exported_model: ModelArchive, image_paths: Sequence[Path]) -> None:
    """Log how far the quantized export's detections are from float32's on the last images; warn if that is too far."""
    image_paths = image_paths[-PARITY_IMAGE_COUNT:]
    reference, candidate = (
        list(
            _create_onnxruntime_detector(model).stream(
                image_paths, score=EVALUATION_SCORE_THRESHOLD, limit=DEFAULT_MAX_DETECTIONS
            )
        )
        for model in (source_model, exported_model)
    )
    parity = measure_precision_parity(reference, candidate, source_model.card.score)
    message = (
        f"Against float32, the int8 boxes have a mean IoU of {parity.mean_iou:.3f} "
        f"and the scores shift by {parity.score_shift:.3f}."
    )
    if parity.is_within_tolerance():
        log.info(message)
    else:
        log.warning("%s Evaluate the export before you rely on it.", message)


def _create_onnxruntime_detector(model: ModelArchive) -> Detector:
    """Run the graphs as stored. Both sides use one runtime, so that proposals with nearly equal scores sort alike."""
    return create_detector(model, runtime="onnxruntime", precision="float32")
