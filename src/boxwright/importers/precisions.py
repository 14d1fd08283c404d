"""Allowing an imported model the reduced precisions in which its detections match float32's."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from boxwright.artifacts.card import Precision
from boxwright.artifacts.model_file import ModelArchive
from boxwright.evaluation.precision_parity import measure_precision_parity
from boxwright.evaluation.runner import DEFAULT_MAX_DETECTIONS, EVALUATION_SCORE_THRESHOLD
from boxwright.images.decoding import Pixels, decode_image
from boxwright.importers.verification import generate_sample_images
from boxwright.inference.backends.selection import list_backends
from boxwright.inference.detections import Detections
from boxwright.inference.loading import create_detector
from boxwright.onnx_graphs.precisions import add_int8_graph, set_precisions
from boxwright.subsampling import subsample_evenly

log = logging.getLogger(__name__)

PARITY_IMAGE_COUNT = 48  # With 16, the score shift of one model varies by half from one sample of images to another.


def enable_reduced_precisions(model: ModelArchive, image_paths: Sequence[Path]) -> ModelArchive:
    """Allow each precision that passes the parity check, and record the measurements in the card.

    Half of `image_paths` calibrate int8, and the check uses the other half. Without any, only bfloat16 is checked, on
    generated images, because their activation ranges are not those of real ones.
    """
    checked_paths = subsample_evenly(image_paths[1::2] or image_paths, PARITY_IMAGE_COUNT)
    input_size = model.card.views.size
    images = [decode_image(path, input_size).pixels for path in checked_paths] or generate_sample_images()

    def detect(archive: ModelArchive, images: Sequence[Pixels] = images) -> list[Detections]:
        detector = create_detector(archive)
        return [detector(image, score=EVALUATION_SCORE_THRESHOLD, limit=DEFAULT_MAX_DETECTIONS) for image in images]

    available_precisions = {backend.precision for backend in list_backends(model.card.graphs[0])}
    precisions: list[Precision] = ["bfloat16", "int8"] if image_paths else ["bfloat16"]
    reference = detect(model)
    inherent_score_shift = 0.0
    if image_paths:
        # In a head without NMS, neighboring cells compete for an object, so any small change of input moves its scores.
        translated = detect(model, [np.pad(image, ((1, 0), (1, 0), (0, 0)), "edge")[:-1, :-1] for image in images])
        inherent_score_shift = measure_precision_parity(reference, translated, model.card.score).score_shift
        log.info("In float32, moving an image by one pixel shifts the scores by %.3f.", inherent_score_shift)
    parity_records = {}
    for precision in precisions:
        if precision not in available_precisions:
            continue
        candidate = _add_int8(model, image_paths[::2]) if precision == "int8" else _add_bfloat16(model)
        parity = measure_precision_parity(reference, detect(set_precisions(candidate, [precision])), model.card.score)
        is_enabled = parity.is_within_tolerance(inherent_score_shift)
        parity_records[precision] = parity._asdict()
        log.info(
            "%s is %s: against float32, the boxes have a mean IoU of %.3f and the scores shift by %.3f.",
            precision,
            "enabled" if is_enabled else "disabled",
            parity.mean_iou,
            parity.score_shift,
        )
        if is_enabled:
            model = candidate
    about = {**model.card.about, "agreement_with_float32": parity_records}
    return ModelArchive(replace(model.card, about=about), model.graphs)


def _add_bfloat16(model: ModelArchive) -> ModelArchive:
    """Allow bfloat16 in all graphs but the last, which computes the boxes."""
    *network_graphs, decode_graph = model.card.graphs
    graphs = (replace(graph, precisions=(*graph.precisions, "bfloat16")) for graph in network_graphs)
    return ModelArchive(replace(model.card, graphs=(*graphs, decode_graph)), model.graphs)


def _add_int8(model: ModelArchive, calibration_paths: Sequence[Path]) -> ModelArchive:
    return set_precisions(add_int8_graph(model, calibration_paths), [*model.card.graphs[0].precisions, "int8"])
