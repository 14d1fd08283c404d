"""The stages that several families share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from boxwright.analysis.stages.trace import PredictionTrace, create_scored_layer
from boxwright.artifacts.tensor_names import CANDIDATE_SCORES
from boxwright.images.decoding import Pixels
from boxwright.images.drawing import draw_instance_masks
from boxwright.inference.detections import Detections
from boxwright.inference.postprocessing import PostprocessConfig, select_detections
from boxwright.report.plots import Heatmap
from boxwright.report.stage_page import BoxLayer, Frame, Panel, Stage

SCORE_THRESHOLDS = (0.01, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9)  # the slider's positions, besides the model's own
IOU_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
MIN_LEGEND_SCORE = 0.1
MAX_LEGEND_CLASSES = 20


def create_detection_layer(detections: Detections) -> BoxLayer:
    return create_scored_layer(detections.boxes, detections.scores, detections.labels, detections.classes)


def describe_input(trace: PredictionTrace) -> Stage:
    view_pixels = trace.preprocessed.view.pixels
    panels = [
        Panel(pixels, [Frame(f"{name}: {pixels.shape[0]}×{pixels.shape[1]}")])
        for name, pixels in (("Image", trace.pixels), ("Resized", view_pixels))
    ]
    description = "The image is resized for the network, and padded if necessary. Sizes are height×width."
    return Stage("input", "Input", description, panels)


def describe_score_maps(pixels: Pixels, heatmaps: Sequence[Heatmap], class_names: Sequence[str]) -> Stage:
    panels = []
    for heatmap in heatmaps:
        row_count, column_count = heatmap.scores.shape[:2]
        class_scores = heatmap.scores.max((0, 1))
        best_class = f"{class_names[int(class_scores.argmax())]} {class_scores.max():.2f}"
        caption = f"{heatmap.title}, {row_count}×{column_count} cells: {best_class}"
        panels.append(Panel(pixels, [Frame(caption)], heatmap=heatmap))
    description = (
        "Each cell has the color of its highest-scoring class, and that score as its opacity. "
        "A caption gives the highest score of its map."
    )
    return Stage("score-maps", "Score maps", description, panels, "small", create_legend(heatmaps, class_names))


def create_legend(heatmaps: Sequence[Heatmap], class_names: Sequence[str]) -> dict[int, str]:
    """Return the names of the classes that are visible in `heatmaps`, by descending score."""
    class_scores = np.zeros(len(class_names), np.float32)
    for heatmap in heatmaps:
        np.maximum.at(class_scores, heatmap.scores.argmax(2), heatmap.scores.max(2))
    labels = np.argsort(-class_scores)[:MAX_LEGEND_CLASSES].tolist()
    return {label: class_names[label] for label in labels if class_scores[label] >= MIN_LEGEND_SCORE}


def describe_box_regression(
    trace: PredictionTrace, reference_boxes: NDArray[np.floating], reference_name: str
) -> Stage:
    """`reference_boxes` holds the window or proposal of each candidate, in pixels of the image."""
    indices = trace.example_indices
    references = BoxLayer(reference_boxes[indices], "dashed")
    panels = [
        Panel(trace.pixels, [Frame(f"The highest-scoring {reference_name}s", [references])]),
        Panel(trace.pixels, [Frame("Their predicted boxes", [references, trace.create_candidate_layer(indices)])]),
    ]
    description = f"Four predicted deltas move and resize each {reference_name} (dashed) to fit its object."
    return Stage("box-regression", "Box regression", description, panels)


def describe_suppression(trace: PredictionTrace) -> Stage:
    """Show the boxes before and after NMS. Each frame comes from the detector's own postprocessing."""
    detector = trace.detector
    config = PostprocessConfig.from_arguments(detector.card, merge=detector.merge)
    unsuppressed_config = replace(config, iou_threshold=1, merges_boxes=False)

    def select(frame_config: PostprocessConfig) -> Detections:
        return select_detections(trace.tensors, trace.preprocessed, frame_config, detector.classes)

    def create_threshold_frame(score: float | None) -> Frame:
        boxes = select(replace(unsuppressed_config, score_thresholds=detector.resolve_score_thresholds(score)))
        threshold_text = "the model's score threshold" if score is None else f"a score of {score:g}"
        caption = f"Before NMS: {_format_box_count(len(boxes), config)} at {threshold_text}"
        return Frame(caption, [create_detection_layer(boxes)._replace(style="thin")])

    def create_nms_frame(iou: float) -> Frame:
        detections = select(replace(config, iou_threshold=iou))
        caption = f"After {'box merging' if detector.merge else 'NMS'} at IoU {iou:g}: {detections.summary()}"
        return Frame(caption, [create_detection_layer(detections)])

    default_index = int(np.searchsorted(SCORE_THRESHOLDS, detector.card.score))
    scores: list[float | None] = [score for score in SCORE_THRESHOLDS if score != detector.card.score]
    scores.insert(default_index, None)
    ious = sorted({*IOU_THRESHOLDS, config.iou_threshold})
    panels = [
        Panel(trace.pixels, list(map(create_threshold_frame, scores)), default_index, "Score threshold"),
        Panel(trace.pixels, list(map(create_nms_frame, ious)), ious.index(config.iou_threshold), "IoU threshold"),
    ]
    description = (
        f"Candidates: {len(trace.tensors[CANDIDATE_SCORES]):,}. Those below the score threshold are dropped. NMS then "
        "keeps the best box, removes those of its class whose IoU with it exceeds the IoU threshold, and repeats."
    )
    return Stage("nms", "Non-maximum suppression", description, panels)


def _format_box_count(box_count: int, config: PostprocessConfig) -> str:
    if box_count >= config.max_detections:
        return f"at least {box_count:,} boxes"
    return "1 box" if box_count == 1 else f"{box_count:,} boxes"


def describe_detections(pixels: Pixels, detections: Detections) -> Stage:
    description = "The result of predict, with the model's own thresholds."
    if detections.roi_masks is not None:
        pixels = draw_instance_masks(pixels, detections.object_map())
        description += " The mask head predicts a small mask for each box, which is resized to that box."
    panel = Panel(pixels, [Frame(detections.summary(), [create_detection_layer(detections)])])
    return Stage("detections", "Detections", description, [panel])


def describe_tiles(pixels: Pixels, windows: NDArray[np.int64], shown_index: int) -> Stage:
    boxes = windows.astype(np.float64)
    layers = [BoxLayer(boxes, "grid"), BoxLayer(boxes[[shown_index]])]
    description = (
        "This model runs on overlapping tiles and on the whole image, and merges their detections. "
        "The stages up to NMS show the highlighted tile."
    )
    return Stage("tiles", "Tiles", description, [Panel(pixels, [Frame(f"Network inputs: {len(windows)}", layers)])])


def describe_receptive_field(pixels: Pixels, box: Sequence[float], caption: str) -> Stage:
    description = "The pixels that can affect one cell of one layer, clipped to the image."
    left, top, right, bottom = box
    is_whole_image = (bottom - top, right - left) == pixels.shape[:2]
    extent = "the whole image" if is_whole_image else f"{bottom - top:.0f}×{right - left:.0f} px"
    panel = Panel(pixels, [Frame(f"{caption}: {extent}", [BoxLayer(np.array([box]))])])
    return Stage("receptive-field", "Receptive field", description, [panel])
