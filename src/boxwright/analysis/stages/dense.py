"""The stages of the families that score every window or grid cell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.analysis.stages.common import create_legend, describe_box_regression, describe_score_maps
from boxwright.analysis.stages.trace import PredictionTrace, create_grid_layer
from boxwright.artifacts.tensor_names import GRID, IMAGE
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.inference.preprocessing import select_input_builder
from boxwright.nn.windows import WindowHead
from boxwright.report.plots import Heatmap
from boxwright.report.stage_page import BoxLayer, Frame, Panel, Stage

VECTOR_FIELDS = ("p", "x", "y", "h", "w")
MAX_TABLE_CLASSES = 5


def describe_window_stages(trace: PredictionTrace, head: WindowHead, heatmaps: Sequence[Heatmap]) -> list[Stage]:
    """Return the stages of a sliding window or of OverFeat. `heatmaps` holds one score map for each pyramid level."""
    levels = list(select_input_builder(trace.detector.card.views).build_inputs(trace.preprocessed.view))
    max_level_width = max(level.tensors[IMAGE].shape[2] for level in levels)
    panels = []
    reference_boxes = []
    for level, heatmap in zip(levels, heatmaps, strict=True):
        pixels = level.tensors[IMAGE][0]
        centers = _compute_window_centers(head, heatmap)
        best_index = heatmap.scores.max(2).argmax()
        best_window = BoxLayer(build_boxes_from_centers(centers[[best_index]], head.window_size))
        frame = Frame(f"{heatmap.title}, windows: {len(centers):,}", [best_window])
        panels.append(Panel(pixels, [frame], width_fraction=pixels.shape[1] / max_level_width))
        reference_boxes.append(level.map_to_view(build_boxes_from_centers(centers, head.windows.object_size)))
    description = (
        f"One {head.window_size} px window moves over each level in steps of {head.stride} px, so a smaller level "
        "detects larger objects. Each level shows its highest-scoring window."
    )
    stages = [
        Stage("pyramid", "Image pyramid", description, panels, "small"),
        describe_score_maps(trace.pixels, heatmaps, trace.detector.classes),
    ]
    if not head.windows.is_tight:
        windows = trace.preprocessed.map_to_image(np.concatenate(reference_boxes))
        stages.append(describe_box_regression(trace, windows, "window"))
    return stages


def _compute_window_centers(head: WindowHead, heatmap: Heatmap) -> NDArray[np.float64]:
    """Return the (x, y) center of each cell's window in pixels of its level, in row-major order."""
    rows, columns = np.indices(heatmap.scores.shape[:2]).reshape(2, -1)
    return head.first_center + head.stride * np.column_stack([columns, rows]).astype(np.float64)


def describe_grid(trace: PredictionTrace, heatmap: Heatmap) -> Stage:
    """Return the stage of grid YOLO or the localizer: the cells, and the vectors of the highest-scoring ones."""
    class_names = trace.detector.classes
    grid = trace.tensors[GRID]
    grid_size = len(grid)
    box_vectors = grid[..., : -len(class_names)].reshape(grid_size, grid_size, -1, len(VECTOR_FIELDS))
    class_probabilities = grid[..., -len(class_names) :]
    rows, columns, box_indices = np.unravel_index(trace.example_indices, box_vectors.shape[:3])
    table_labels = np.sort(np.argsort(-class_probabilities[rows, columns].max(0))[:MAX_TABLE_CLASSES])
    table = [["Row, column", *VECTOR_FIELDS, *(class_names[label] for label in table_labels)]]
    for row, column, box_index in zip(rows, columns, box_indices, strict=True):
        values = [*box_vectors[row, column, box_index], *class_probabilities[row, column, table_labels]]
        table.append([f"{row}, {column}", *(f"{value:.2f}" for value in values)])

    lines = create_grid_layer(heatmap.extent, grid_size, grid_size)
    boxes = trace.create_candidate_layer(trace.example_indices)
    panels = [
        Panel(
            trace.pixels,
            [Frame(f"The score of each cell of the {grid_size}×{grid_size} grid", [lines])],
            heatmap=heatmap,
        ),
        Panel(trace.pixels, [Frame("The boxes of the vectors in the table", [lines, boxes])]),
    ]
    description = (
        "The cell that contains an object's center predicts its vector: the objectness p, the center x and y as "
        "fractions of the cell, h and w as fractions of the network input, and the class probabilities."
    )
    return Stage("grid", "Grid cells", description, panels, legend=create_legend([heatmap], class_names), table=table)
