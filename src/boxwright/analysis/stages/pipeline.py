"""The stages of a detector of any family, in the order in which they run."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from boxwright.analysis.stages.common import describe_detections, describe_input, describe_suppression, describe_tiles
from boxwright.analysis.stages.trace import PredictionTrace
from boxwright.geometry import covered_share
from boxwright.geometry.tiles import compute_tile_windows
from boxwright.images.decoding import DecodedImage
from boxwright.images.sources import ImageSource
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.report.stage_page import Stage


def describe_prediction(
    detector: Detector,
    source: ImageSource,
    image: DecodedImage,
    long_side: int | None,
    describe_network: Callable[[PredictionTrace], list[Stage]] | None = None,
) -> list[Stage]:
    """Return the stages from `source`, whose full-size decoding is `image`, to its detections.

    `describe_network` returns the stages between the input and NMS, which depend on the family.
    """
    stages = []
    detections = None
    shown_image = image
    if tile_size := detector.card.views.tile:
        detections = detector(source, size=long_side)
        windows = compute_tile_windows(image.size, tile_size)
        tile_index = _select_tile(windows, detections)
        stages.append(describe_tiles(image.pixels, windows, tile_index))
        shown_image = image.crop_to_window(windows[tile_index].tolist())
        preprocessed = detector.preprocess_decoded(shown_image, detector.resolve_input_size(long_side))
    else:
        preprocessed = detector.preprocess(source, long_side)

    trace = PredictionTrace(detector, shown_image.pixels, preprocessed, detector.run_graphs(preprocessed.view))
    if detections is None:
        detections = detector.postprocess(preprocessed, trace.tensors)
    stages.append(describe_input(trace))
    if describe_network:
        stages += describe_network(trace)
    return [*stages, describe_suppression(trace), describe_detections(image.pixels, detections)]


def _select_tile(windows: NDArray[np.int64], detections: Detections) -> int:
    """Return the index of the first window that contains the best detection, or 0 if there is none."""
    return int(covered_share(detections.boxes[0], windows).argmax()) if len(detections) else 0
