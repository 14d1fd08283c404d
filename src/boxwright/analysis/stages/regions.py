"""The stages of the families that classify region proposals."""

import numpy as np
from numpy.typing import NDArray

from boxwright.analysis.stages.common import describe_box_regression
from boxwright.analysis.stages.trace import PredictionTrace, create_grid_layer
from boxwright.artifacts.tensor_names import PROPOSALS
from boxwright.geometry import anchors_at, centres
from boxwright.images.crops import warp_regions
from boxwright.images.decoding import DecodedImage
from boxwright.models.fast_rcnn import FastRcnnHead
from boxwright.models.faster_rcnn import FasterRcnnHead
from boxwright.models.rcnn import RcnnHead
from boxwright.nn.rpn import RegionProposalNetwork
from boxwright.report.stage_page import MAX_DRAWN_BOXES, BoxLayer, Frame, Panel, Stage

PROPOSAL_COUNTS = (3, 10, 30, 100, 300, MAX_DRAWN_BOXES)  # the slider's positions
INITIAL_PROPOSAL_COUNT = 30
CROP_COUNT = 12


def describe_region_stages(trace: PredictionTrace, head: RcnnHead | FastRcnnHead | FasterRcnnHead) -> list[Stage]:
    """Return the stages from the proposals to the regressed boxes."""
    view = trace.preprocessed.view
    view_proposals = trace.tensors[PROPOSALS] if view.proposals is None else view.proposals
    proposals = trace.preprocessed.map_to_image(view_proposals)
    if isinstance(head, FasterRcnnHead):
        stages = [
            _describe_anchors(trace, head.proposer),
            _describe_proposals(trace, proposals, "The region proposal network"),
        ]
    else:
        stages = [_describe_search(trace), _describe_proposals(trace, proposals, "Selective search")]
    if isinstance(head, RcnnHead):
        stages.append(_describe_crops(trace, view_proposals))
        if not head.options.regression:
            return stages
    else:
        stages.append(_describe_pooling(trace, proposals, head.options.grid))
    return [*stages, describe_box_regression(trace, proposals, "proposal")]


def _describe_search(trace: PredictionTrace) -> Stage:
    from boxwright.proposals.visualization import draw_hierarchy  # It needs the `regions` extra.

    mode = trace.detector.card.views.search
    assert mode is not None
    drawing = draw_hierarchy(DecodedImage(trace.pixels, trace.preprocessed.size), mode)
    description = (
        "The image is segmented, and the two most similar adjacent regions are merged repeatedly. "
        "The bounding box of every region is a proposal."
    )
    frame = Frame(f"One hierarchy of the mode {mode}, from fine to coarse: its regions above, their boxes below")
    return Stage("selective-search", "Selective search", description, [Panel(np.asarray(drawing), [frame])], "full")


def _describe_anchors(trace: PredictionTrace, network: RegionProposalNetwork) -> Stage:
    """Show each level's anchors at the cell that contains the center of the best candidate."""
    view = trace.preprocessed.view
    center = centres(view.placement.to_view(trace.candidates.boxes[trace.example_indices[:1]]))
    panels = []
    for stride in network.strides:
        row_count, column_count = np.ceil(np.divide(view.pixels.shape[:2], stride)).astype(int).tolist()
        lines = create_grid_layer((0, 0, column_count * stride, row_count * stride), row_count, column_count)
        shapes = network.anchor_shapes.numpy() * (stride / network.strides[0])
        anchors = anchors_at((center // stride + 0.5) * stride, shapes)
        caption = f"Stride {stride}: {row_count}×{column_count} cells with {len(shapes)} anchors each"
        panels.append(Panel(view.pixels, [Frame(caption, [lines, BoxLayer(anchors, "thin")])]))
    description = (
        "Every cell of a level has the same anchors; those of one cell are drawn. "
        "The region proposal network predicts an objectness score and four box deltas for each."
    )
    return Stage("anchors", "Anchors", description, panels, "small")


def _describe_proposals(trace: PredictionTrace, proposals: NDArray[np.float32], source_name: str) -> Stage:
    counts = sorted({min(count, len(proposals)) for count in PROPOSAL_COUNTS})
    frames = [
        Frame(f"The first {count:,} of {len(proposals):,}", [BoxLayer(proposals[:count], "thin")]) for count in counts
    ]
    panel = Panel(trace.pixels, frames, counts.index(min(INITIAL_PROPOSAL_COUNT, len(proposals))), "Proposals")
    description = f"{source_name} ranks boxes that may contain an object of any class. Only these are classified."
    return Stage("proposals", "Proposals", description, [panel])


def _describe_crops(trace: PredictionTrace, view_proposals: NDArray[np.float32]) -> Stage:
    config = trace.detector.card.views
    ranked_indices = dict.fromkeys([*trace.example_indices.tolist(), *range(len(view_proposals))])
    indices = np.array(list(ranked_indices)[:CROP_COUNT])
    crops = warp_regions(trace.preprocessed.view.pixels, view_proposals[indices], config.crop, config.context)
    captions = trace.create_candidate_layer(indices).descriptions
    panels = [Panel(crop, [Frame(caption)]) for crop, caption in zip(crops, captions, strict=True)]
    description = (
        f"Each proposal is warped to {config.crop}×{config.crop} px, with some context, and runs through the whole "
        "network. These are the highest-scoring crops, then the first proposals, each with its best class."
    )
    return Stage("crops", "Warped crops", description, panels, "tiny")


def _describe_pooling(trace: PredictionTrace, proposals: NDArray[np.float32], grid_size: int) -> Stage:
    boxes = proposals[trace.example_indices]
    layers = [create_grid_layer(box, grid_size, grid_size)._replace(style="thin") for box in boxes.tolist()]
    description = (
        f"The backbone runs once. Each proposal is divided into {grid_size}×{grid_size} bins, and each bin pools the "
        "features under it, so that a region of any size gives a vector of one length."
    )
    frame = Frame("The bins of the highest-scoring proposals", layers)
    return Stage("roi-pooling", "RoI pooling", description, [Panel(trace.pixels, [frame])])
