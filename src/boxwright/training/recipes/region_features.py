"""Extraction of the trained network's region features, for the linear stages."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from boxwright.artifacts.tensor_names import CROPS, IMAGE, REGIONS
from boxwright.images.transforms import letterbox_image
from boxwright.inference.preprocessing import select_input_builder
from boxwright.nn.network import Network
from boxwright.nn.roi_heads import ExternalProposalHead
from boxwright.progress import open_progress_bar
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.loaders.sample import TrainingSample

type Boxes = NDArray[np.float32]
type RegionSampler = Callable[[TrainingSample, int, Generator], Boxes]  # returns about that many regions of an image

EXTRACTION_FRACTION = 0.8  # of a stage; fitting takes the rest
MIN_REGIONS_PER_IMAGE = 8
DEFAULT_REGIONS_PER_IMAGE = 48
MAX_FEATURE_BYTES = 600_000_000
CHECKPOINT_INTERVAL_SECONDS = 60.0
CHECKPOINT_KEYS = ("vectors", "regions", "counts")  # of the fields of `RegionFeatures`


class RegionFeatures(NamedTuple):
    features: NDArray[np.float32]  # (N, D)
    boxes: Boxes  # (N, 4), in image pixels
    counts_per_image: NDArray[np.int64]  # for the first training images, as many as there was time for

    def group_by_image(
        self, samples: Sequence[TrainingSample]
    ) -> Iterator[tuple[TrainingSample, NDArray[np.int64], Boxes]]:
        """Yield each processed sample with the indices and the boxes of its regions."""
        indices_per_image = np.split(np.arange(len(self.boxes)), self.counts_per_image.cumsum()[:-1])
        for sample, indices in zip(samples, indices_per_image, strict=False):
            yield sample, indices, self.boxes[indices]


def get_proposal_head(network: Network) -> ExternalProposalHead:
    """Return the head of a family whose recipe has linear stages."""
    return cast(ExternalProposalHead, network.head)


@torch.no_grad()
def compute_region_features(
    context: TrainingContext, network: Network, sample: TrainingSample, boxes: Boxes, layer_index: int
) -> Tensor:
    """Return the (len(boxes), D) activations of the RoI head's layer `layer_index`."""
    head = get_proposal_head(network)
    config = context.card.views
    chunks = [torch.zeros(0, head.roi.widths[layer_index])]
    if len(boxes):
        view = letterbox_image(sample.decode_image(config.size), config.size, config.multiple)
        view = view._replace(proposals=view.placement.to_view(boxes))
        for model_input in select_input_builder(config).build_inputs(view):
            inputs = model_input.tensors
            images = torch.tensor(inputs[CROPS if config.crop else IMAGE], device=context.device)
            proposals = torch.tensor(inputs[REGIONS], device=context.device)
            chunks.append(head.predict_regions(network(images), proposals).layer_features[layer_index].cpu())
    return torch.cat(chunks)


def extract_region_features(
    context: TrainingContext, state: TrainingState, sample_regions: RegionSampler, layer_index: int
) -> RegionFeatures:
    """Extract as many region features as the stage's deadline and `MAX_FEATURE_BYTES` allow. It is resumable."""
    network = state.network.to(context.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    progress = state.progress
    stage = context.plan.stages[progress.stage_index]
    samples = context.train_samples
    timer = context.timer
    start_seconds = timer.elapsed_seconds
    deadline_seconds = None
    if stage.deadline_seconds:
        deadline_seconds = start_seconds + EXTRACTION_FRACTION * (stage.deadline_seconds - start_seconds)
    max_region_count = MAX_FEATURE_BYTES // (4 * get_proposal_head(network).roi.widths[layer_index])

    chunks: list[tuple[Tensor, ...]] = []  # each holds the fields of `RegionFeatures`
    resumed_region_count = 0
    if progress.step:
        chunks.append(tuple(state.resumed_tensors[key] for key in CHECKPOINT_KEYS))
        resumed_region_count = len(chunks[0][0])
    region_count = resumed_region_count

    def merge_chunks() -> dict[str, Tensor]:
        chunks[:] = [tuple(torch.cat(column) for column in zip(*chunks, strict=True))]
        return dict(zip(CHECKPOINT_KEYS, chunks[0], strict=True))

    def compute_region_quota() -> int:
        remaining_image_count = len(samples) - progress.step
        quota = DEFAULT_REGIONS_PER_IMAGE
        if deadline_seconds and region_count > resumed_region_count:
            seconds_per_region = (timer.elapsed_seconds - start_seconds) / (region_count - resumed_region_count)
            seconds_per_image = (deadline_seconds - timer.elapsed_seconds) / remaining_image_count
            quota = round(seconds_per_image / max(seconds_per_region, 1e-6))
        memory_quota = (max_region_count - region_count) // remaining_image_count
        return max(min(quota, memory_quota), MIN_REGIONS_PER_IMAGE)

    title = f"Extracting region features for the {stage.name}"
    with open_progress_bar(title, progress.step / len(samples)) as update_progress_bar:
        while progress.step < len(samples) and region_count < max_region_count:
            if chunks and deadline_seconds and timer.elapsed_seconds > deadline_seconds:
                break
            sample = samples[progress.step]
            rng = np.random.default_rng([context.config.seed, progress.step])
            boxes = sample_regions(sample, compute_region_quota(), rng)
            features = compute_region_features(context, network, sample, boxes, layer_index)
            chunks.append((features, torch.from_numpy(boxes), torch.tensor([len(boxes)])))
            region_count += len(boxes)
            progress.step += 1
            update_progress_bar(progress.step / len(samples), "")
            state.save_checkpoint_if_due(context, CHECKPOINT_INTERVAL_SECONDS, merge_chunks)
    progress.history.append({"stage": stage.name, "pictures": progress.step, "regions": region_count})
    return RegionFeatures(*(column.numpy() for column in merge_chunks().values()))
