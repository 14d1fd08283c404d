import torch

from boxwright.nn.anchor_points import PyramidLevel, create_cell_boxes
from boxwright.nn.task_aligned_assigner import assign_targets
from support.networks import create_targets


def test_assign_targets_gives_every_object_distinct_cells():
    levels = [PyramidLevel(16, 16, 8), PyramidLevel(8, 8, 16), PyramidLevel(4, 4, 32)]
    cell_boxes = create_cell_boxes(levels, 4, torch.device("cpu"))
    targets = create_targets([[0, 0, 128, 128], [63, 63, 65, 65], [10, 90, 40, 120]])
    assignment = assign_targets(cell_boxes[None], torch.zeros(1, len(cell_boxes), 1), cell_boxes, levels, targets)
    assert set(assignment.gt_indices.tolist()) == {0, 1, 2}
    assert len(assignment.cell_indices.unique()) == len(assignment.cell_indices)
