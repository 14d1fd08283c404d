"""Checking an imported model against its source."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import onnx
from msgspec.structs import replace

from boxwright.artifacts.card import GraphSpec, ModelCard
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES
from boxwright.errors import BoxwrightError
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.images.decoding import Pixels
from boxwright.inference.backends.base import Tensors
from boxwright.inference.loading import create_detector
from boxwright.onnx_graphs.graph_editing import create_model

log = logging.getLogger(__name__)

BOX_TOLERANCE = 0.5  # in pixels of the network's input
RELATIVE_SCORE_TOLERANCE = 0.02
COMPARED_DETECTION_COUNT = 50
# A two-stage DETR selects its queries by top-k, where rounding can exchange two of nearly equal score.
MIN_MATCHED_FRACTION = 0.9
SAMPLE_IMAGE_SIZES = ((640, 480), (427, 640), (640, 360), (512, 512))  # (width, height)
SHAPES_PER_SAMPLE_IMAGE = 10


class ImportedModel(NamedTuple):
    """A converted model, and the source's own prediction to verify it against."""

    archive: ModelArchive
    # From the pixels of a view to the source's best detections in it, by descending score
    predict_with_source: Callable[[Pixels], ScoredBoxes]
    sample_images: Sequence[Pixels]  # whose views the source accepts


def create_archive(card: ModelCard, graphs: Mapping[GraphSpec, onnx.GraphProto]) -> ModelArchive:
    """Return a float32 model that runs `graphs` in order."""
    members = {
        get_graph_member_name(spec.name): create_model(graph).SerializeToString() for spec, graph in graphs.items()
    }
    return ModelArchive(replace(card, graphs=tuple(graphs)), members)


def generate_sample_images() -> list[Pixels]:
    """Return images of textured ellipses and rectangles, in which detectors find objects of various sizes."""
    generator = np.random.default_rng(0)
    images = []
    for width, height in SAMPLE_IMAGE_SIZES:
        image = cv2.resize(generator.integers(60, 200, (3, 3, 3), np.uint8), (width, height))
        for index in range(SHAPES_PER_SAMPLE_IMAGE):
            center = generator.integers((40, 40), (width - 40, height - 40))
            radii = generator.integers(15, 80, 2)
            color = generator.integers(0, 256, 3).tolist()
            if index % 3:
                cv2.ellipse(image, center.tolist(), radii.tolist(), 0, 0, 360, color, cv2.FILLED, cv2.LINE_AA)
            else:
                cv2.rectangle(image, (center - radii).tolist(), (center + radii).tolist(), color, cv2.FILLED)
        images.append((image + generator.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8))
    return images


def verify_import(model: ImportedModel) -> None:
    """Raise unless the converted model, in float32, reproduces the source's best detections in each sample image."""
    card = model.archive.card
    assert card.source
    detector = create_detector(model.archive, precision="float32")
    for image in model.sample_images:
        view = detector.preprocess(image).view
        prefix = f"{card.source.name} cannot be imported: at {view.pixels.shape[1]}x{view.pixels.shape[0]} px,"
        expected = model.predict_with_source(view.pixels)
        try:
            candidates = detector.run_graphs(view)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
            raise BoxwrightError(f"{prefix} its converted graph fails to run. Nothing was written.") from error
        compared_count = min(len(expected.scores), COMPARED_DETECTION_COUNT)
        matched_count = sum(_has_match(expected, index, candidates) for index in range(compared_count))
        if not compared_count or matched_count < MIN_MATCHED_FRACTION * compared_count:
            raise BoxwrightError(
                f"{prefix} its converted graph reproduces only {matched_count} of its {compared_count} best "
                "detections. Nothing was written."
            )
    log.info(
        "Verified: boxes are within %g px of the source's, and scores within %g%%.",
        BOX_TOLERANCE,
        100 * RELATIVE_SCORE_TOLERANCE,
    )


def _has_match(expected: ScoredBoxes, index: int, candidates: Tensors) -> bool:
    box_errors = np.abs(candidates[CANDIDATE_BOXES] - expected.boxes[index]).max(1)
    score_errors = np.abs(candidates[CANDIDATE_SCORES][:, expected.labels[index]] - expected.scores[index])
    is_score_close = score_errors <= RELATIVE_SCORE_TOLERANCE * expected.scores[index]
    return bool((is_score_close & (box_errors <= BOX_TOLERANCE)).any())
