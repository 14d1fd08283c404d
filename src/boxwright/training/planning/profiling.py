"""Latency measurements of a network on this machine, for the planners."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import torch

from boxwright.concurrency import map_with_prefetch
from boxwright.nn.mask_head import MASKS_PER_IMAGE
from boxwright.nn.network import Network
from boxwright.nn.roi_heads import RoiHead
from boxwright.nn.targets import Targets
from boxwright.training.features.extractor import FrozenBackbone
from boxwright.training.loaders.batch import Batch
from boxwright.training.loaders.feature_loader import CROP_FRACTION
from boxwright.training.loaders.image_loader import ImageLoader
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.input_size import compute_canvas_size
from boxwright.training.step import TrainingStep

PROFILE_SIZE = 320
PROFILE_BATCH_SIZE = 8
PROFILE_PIXEL_COUNT = 150_000
PREDICTION_COST_FACTOR = 0.25  # an exported network's prediction, relative to a training step
FINE_TUNING_COST_FACTOR = 4.0  # a float32 training step, relative to reduced-precision feature extraction on a CPU
EXPORTED_COST_FACTOR = 0.8  # an exported network's prediction, relative to a forward pass in PyTorch
MIN_AREA_COST_FRACTION = 0.1  # of a RoI head's step, in case timing noise hides the effect of the input size
TRANSFORMER_ATTENTION_FRACTION = 0.2
IMAGE_OVERHEAD_SECONDS = 0.004  # decoding, NMS and evaluation, at PROFILE_SIZE


@dataclass(frozen=True, kw_only=True)
class LatencyProfile:
    """Seconds per image, with a long side of `PROFILE_SIZE`."""

    network_step: float
    prediction: float
    head_step: float = 0.0  # on cached features
    region_step: float = 0.0  # added to both steps on a frozen backbone: the RoI head, whose cost is size-independent
    cpu_prediction: float = 0.0  # measured where training uses an accelerator, since validation runs on the CPU
    attention_fraction: float = 0.0  # of the backbone's time; it grows with the square of the image area

    def scale_to(self, size: float) -> LatencyProfile:
        """Extrapolate the latencies to the long side `size`."""
        area_ratio = (size / PROFILE_SIZE) ** 2
        backbone_ratio = area_ratio * (1 + self.attention_fraction * (area_ratio - 1))
        return LatencyProfile(
            network_step=self.network_step * backbone_ratio,
            prediction=self.prediction * backbone_ratio,
            head_step=self.head_step * area_ratio,
            region_step=self.region_step,
            cpu_prediction=self.cpu_prediction * backbone_ratio,
        )


class PixelLatency(NamedTuple):
    """Seconds per input pixel."""

    network_step: float
    prediction: float


def measure_min_latency(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the seconds of the fastest of `repeat_count` calls, which excludes the warm-up."""
    latencies = []
    for _ in range(repeat_count):
        start_time = perf_counter()
        function()
        latencies.append(perf_counter() - start_time)
    return min(latencies)


def repeat_objects(targets: Targets, min_count: int) -> Targets:
    """Repeat the objects of `targets`, if it has any, until there are at least `min_count`."""
    object_count = len(targets.boxes)
    indices = torch.arange(object_count).repeat(math.ceil(min_count / max(object_count, 1)))
    names = ("batch_indices", "boxes", "labels", "is_ignored", "masks", "mask_boxes")
    return replace(targets, **{name: getattr(targets, name)[indices] for name in names})


@dataclass(frozen=True, kw_only=True)
class Profiler:
    """Times copies of `network`, so its weights do not change."""

    network: Network
    frozen_backbone: FrozenBackbone | None
    device: torch.device
    bfloat16: bool
    world_size: int

    def measure_pixel_latency(self, size: int) -> PixelLatency:
        """Time the network on square inputs of `size` pixels."""
        image_count = max(PROFILE_PIXEL_COUNT // size**2, 2)
        images = torch.randint(256, (image_count, size, size, 3), dtype=torch.uint8)
        no_indices = torch.zeros(0, dtype=torch.int64)
        targets = Targets(
            batch_indices=no_indices, boxes=torch.zeros(0, 4), labels=no_indices, is_ignored=no_indices.bool()
        )
        batch = Batch(images=images, targets=targets)
        pixel_count = image_count * size**2
        return PixelLatency(
            network_step=self._time_step(copy.deepcopy(self.network), batch) / pixel_count,
            prediction=self._time_cpu_prediction(images) / pixel_count,
        )

    def measure_image_latency(self, samples: Sequence[TrainingSample]) -> LatencyProfile:
        """Time the network on one batch of `samples`."""
        backbone = self.network.backbone
        size = backbone.size_divisor if backbone.has_fixed_size else PROFILE_SIZE
        area_ratio = (PROFILE_SIZE / size) ** 2
        batch = self._load_batch(samples, size)
        cpu_prediction = 0.0
        if self.device.type != "cpu":
            cpu_prediction = self._time_cpu_prediction(batch.images[:1]) * area_ratio

        if self.frozen_backbone is None:
            network_step = self._time_step(copy.deepcopy(self.network), batch) * area_ratio / PROFILE_BATCH_SIZE
            return LatencyProfile(
                network_step=network_step,
                prediction=network_step * PREDICTION_COST_FACTOR + IMAGE_OVERHEAD_SECONDS,
                cpu_prediction=cpu_prediction,
            )

        extractor = self.frozen_backbone.extractor
        images = list(batch.images.numpy()[: 2 * extractor.workers])
        # The first inference must not race with another one: the runtimes initialize lazily.
        feature_maps = [
            torch.from_numpy(feature_map).float().repeat(PROFILE_BATCH_SIZE, 1, 1, 1).permute(0, 3, 1, 2)
            for feature_map in extractor(images[0]).features
        ]
        extraction = measure_min_latency(lambda: list(map_with_prefetch(extractor, images, extractor.workers)))
        extraction *= area_ratio / len(images) / self.world_size
        head_step, region_step = self._time_head_step(samples, size, replace(batch, features=feature_maps))
        head_step *= area_ratio * CROP_FRACTION**2
        has_global_attention = backbone.is_transformer and not backbone.has_fixed_size
        return LatencyProfile(
            network_step=FINE_TUNING_COST_FACTOR * extraction + head_step,
            prediction=extraction + IMAGE_OVERHEAD_SECONDS,
            head_step=head_step,
            region_step=region_step,
            cpu_prediction=cpu_prediction,
            attention_fraction=TRANSFORMER_ATTENTION_FRACTION if has_global_attention else 0.0,
        )

    def _load_batch(self, samples: Sequence[TrainingSample], size: int) -> Batch:
        loader = ImageLoader(
            samples,
            input_size=size,
            canvas_size=compute_canvas_size(samples, size, self.network.backbone.size_divisor),
            batch_size=PROFILE_BATCH_SIZE,
            augmentations=(),
            seed=0,
        )
        batch = loader.load_batch(0, 0)
        if not self.network.head.export_spec.has_masks:
            return batch
        # An untrained network has about one positive per object, whereas a trained one fills the mask head's batch.
        return replace(batch, targets=repeat_objects(batch.targets, MASKS_PER_IMAGE * PROFILE_BATCH_SIZE))

    def _time_head_step(self, samples: Sequence[TrainingSample], size: int, batch: Batch) -> tuple[float, float]:
        """Return the seconds per image that are proportional to the area, and those that are spent on regions."""
        backbone = self.network.backbone
        head_only = Network(backbone, copy.deepcopy(self.network.head))
        seconds = self._time_step(head_only, batch) / PROFILE_BATCH_SIZE
        if backbone.has_fixed_size or not any(isinstance(module, RoiHead) for module in head_only.head.modules()):
            return seconds, 0.0
        small_batch = self._load_batch(samples, size // 2)
        height, width = small_batch.images.shape[1:3]
        levels = zip(batch.features or (), backbone.strides, strict=True)
        features = [level[..., : height // stride, : width // stride] for level, stride in levels]
        small_seconds = self._time_step(head_only, replace(small_batch, features=features)) / PROFILE_BATCH_SIZE
        area_seconds = (seconds - small_seconds) / (1 - 1 / 2**2)
        area_seconds = min(max(area_seconds, MIN_AREA_COST_FRACTION * seconds), seconds)
        return area_seconds, seconds - area_seconds

    def _time_step(self, network: Network, batch: Batch) -> float:
        training_step = TrainingStep(network, self.device, head_lr=0, bfloat16=self.bfloat16)
        return measure_min_latency(lambda: training_step.run_step(batch, 0, 0)) / self.world_size

    @torch.no_grad()
    def _time_cpu_prediction(self, images: torch.Tensor) -> float:
        network = copy.deepcopy(self.network).to("cpu", memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        return EXPORTED_COST_FACTOR * measure_min_latency(lambda: network(images), repeat_count=2)
