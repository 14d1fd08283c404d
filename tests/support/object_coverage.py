"""Which objects a planned detector can represent, without training. `benchmarks/object_coverage.py` prints it."""

import math
from typing import NamedTuple

import numpy as np
import torch

from boxwright.data.dataset import ObjectClass
from boxwright.geometry import area, centres, iou
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.models import build_network, get_family, get_preset
from boxwright.nn.network import Network
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import create_model_spec
from boxwright.training.planning.budget import PlanRequest
from boxwright.training.planning.plan import TrainingPlan
from boxwright.training.recipes import RECIPES
from boxwright.training.recipes.architecture import find_cell_collisions, plan_architecture
from boxwright.training.timer import BudgetTimer

MIN_IOU = 0.5


class PlannedDetector(NamedTuple):
    family: str
    preset: str
    network: Network  # on the meta device
    plan: TrainingPlan


def plan_detector(samples, family, **options):
    """Plan a run with a budget in epochs, which does not depend on the machine."""
    config = TrainingConfig(family=family, epochs=1, **options)
    config = plan_architecture(config, samples)
    spec = create_model_spec(config, [ObjectClass("object", 0)])
    with torch.device("meta"):
        network = build_network(spec, pretrained=False)
    request = PlanRequest(
        config=config,
        samples=samples,
        val_count=0,
        backbone=network.backbone,
        profiler=None,
        timer=BudgetTimer(),
        caches_features=get_preset(family, spec.preset).is_frozen,
    )
    plan = RECIPES[get_family(family).recipe](network.head).create_plan(request)
    return PlannedDetector(family, spec.preset, network, plan)


def compute_class_coverage(detector, samples):
    """Return the fraction of each class's objects that have their own cell, or a window or anchor at `MIN_IOU`."""
    is_covered = np.concatenate([_find_covered_objects(detector, sample) for sample in samples])
    labels = np.concatenate([sample.labels for sample in samples])
    return {label: is_covered[labels == label].mean() for label in np.unique(labels).tolist()}


def count_input_pixels(plan, image_size):
    """Return the pixels that the network reads for one image, over all pyramid levels."""
    largest_level_pixels = math.prod(image_size) * (plan.size / max(image_size)) ** 2
    return len(plan.aspects) * largest_level_pixels * sum(scale**2 for scale in plan.pyramid or (1,))


def _find_covered_objects(detector, sample):
    head = detector.network.head
    if detector.family == "yolo-grid":
        return ~find_cell_collisions(sample, head.options.grid)
    scale = detector.plan.size / max(sample.size)
    boxes = scale * sample.boxes
    if detector.family == "faster-rcnn":
        return _compute_best_anchor_ious(boxes, head) >= MIN_IOU
    if detector.family == "overfeat":  # Its regressor supplies the aspect ratio.
        boxes = build_boxes_from_centers(centres(boxes), np.sqrt(area(boxes))[:, None])
    return _compute_best_window_ious(boxes, scale * np.array(sample.size), head, detector.plan) >= MIN_IOU


def _compute_best_window_ious(boxes, image_size, head, plan):
    ious = []
    for level_scale in plan.pyramid:
        for aspect_ratio in plan.aspects:
            scales = level_scale * np.array([aspect_ratio**0.5, aspect_ratio**-0.5])
            level_boxes = boxes * np.tile(scales, 2)
            last_cell = np.ceil((scales * image_size - 2 * head.first_center) / head.stride).clip(min=0)
            cells = np.round((centres(level_boxes) - head.first_center) / head.stride).clip(0, last_cell)
            window_size = np.full(2, head.windows.object_size)
            windows = build_boxes_from_centers(head.first_center + head.stride * cells, window_size)
            ious.append(iou(level_boxes, windows))
    return np.max(ious, axis=0)


def _compute_best_anchor_ious(boxes, head):
    strides = head.proposer.strides
    ious = []
    for stride in strides:
        points = (np.floor(centres(boxes) / stride) + 0.5) * stride
        shapes = head.proposer.anchor_shapes.numpy() * stride / strides[0]
        ious.append(iou(boxes[:, None], build_boxes_from_centers(points[:, None], shapes)).max(1))
    return np.max(ious, axis=0)
