"""The choice of DINOv2 with token pruning, for a time budget that limits the input size."""

import logging
import math
from collections.abc import Sequence

import torch

from boxwright.errors import format_parameter
from boxwright.inference.backends.selection import has_bfloat16
from boxwright.models import ModelSpec
from boxwright.nn.backbones import dinov2, dinov2_pruned
from boxwright.training.config import TrainingConfig
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.input_size import compute_canvas_size, select_input_size
from boxwright.training.planning.object_statistics import ObjectStatistics
from boxwright.training.planning.plan import HEAD_STAGE

log = logging.getLogger(__name__)

# The pixels of one view of every image, per minute of the budget, above which the budget limits the input size.
MAX_UNPRUNED_PIXELS_PER_MINUTE = 25_000_000


def select_token_pruning(
    config: TrainingConfig, spec: ModelSpec, samples: Sequence[TrainingSample], device: torch.device
) -> str | None:
    """Return the pruned backbone if the time that it saves would buy a larger input, and otherwise `config.backbone`.

    At equal cost a larger input gains more accuracy than pruning loses. That was measured for YOLO in int8, so other
    families and processors with bfloat16 keep every token.
    """
    is_default_network = (spec.family, spec.backbone) == ("yolo", dinov2.WEIGHTS.repository)
    is_explicit = config.backbone or config.start_from or config.size
    if is_explicit or not (is_default_network and config.minutes) or device.type != "cpu" or has_bfloat16():
        return config.backbone
    required_size = select_input_size(ObjectStatistics.from_samples(samples, config.tile or 0), HEAD_STAGE)
    pixel_count = len(samples) * math.prod(compute_canvas_size(samples, required_size, dinov2.STRIDE))
    if pixel_count <= MAX_UNPRUNED_PIXELS_PER_MINUTE * config.minutes:
        return None
    log.info(
        "Pruning tokens, to afford a larger input in the time. %s disables this.",
        format_parameter("backbone", spec.backbone),
    )
    return dinov2_pruned.NAME
