"""The programs that `test_distributed.py` runs in two processes under torchrun."""

import copy
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import boxwright
from boxwright.cli import main
from boxwright.models import FAMILIES, build_network
from boxwright.training import builder, loop
from boxwright.training import step as step_module
from boxwright.training.config import AUGMENTATIONS, TrainingConfig
from boxwright.training.distillation.feature_distillation import DISTILLATION_CHANNELS
from boxwright.training.distributed.environment import is_main_process
from boxwright.training.distributed.global_batch import all_gather_targets
from boxwright.training.distributed.process_group import SINGLE_PROCESS, init_distributed
from boxwright.training.features.cache import FeatureCache
from boxwright.training.initialization import create_model_spec
from boxwright.training.loaders.cached_views import extract_views
from boxwright.training.loaders.feature_loader import FeatureLoader
from boxwright.training.loaders.image_loader import ImageLoader
from boxwright.training.loaders.region_targets import attach_mask_targets
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.step import TrainingStep
from support.white_boxes import FEATURE_STRIDE, PoolingExtractor, mark_unlabeled

CPU = torch.device("cpu")
BATCH_SIZE = 5  # The ranks' slices differ in size.
PROPOSALS = np.float32([[0, 0, 90, 90], [80, 0, 170, 96], [0, 90, 256, 192]])


def run_training_step(network, samples, distributed, distills):
    """Return the losses, the gradients and the batch norm statistics of one step."""
    loader = ImageLoader(
        samples,
        input_size=128,
        canvas_size=(128, 96),
        batch_size=BATCH_SIZE,
        augmentations=AUGMENTATIONS,
        seed=0,
        distributed=distributed,
    )
    batch = loader.load_batch(0, 0)
    torch.manual_seed(0)
    if distills:
        teacher_features = torch.rand(BATCH_SIZE, DISTILLATION_CHANNELS, 6, 8)
        batch = replace(batch, teacher_features=teacher_features[distributed.get_local_slice(BATCH_SIZE)])
    losses = TrainingStep(network, CPU, 0, distills=distills, distributed=distributed).run_step(batch, 0, 0)
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
    statistics = [values for name, values in network.named_buffers() if "running" in name]
    return torch.tensor(list(losses.values())), torch.cat(gradients), torch.cat(statistics)


def measure_step_difference(family, classes, samples, distributed):
    """Return the largest relative difference between a distributed step and that of a single process."""
    options = {"masks": True} if family == "faster-rcnn" else {}
    torch.manual_seed(0)
    network = build_network(create_model_spec(TrainingConfig(family=family, preset="fast", options=options), classes))
    network.backbone.unfreeze_layers()
    distills = family == "yolo"
    expected_tensors = run_training_step(copy.deepcopy(network), samples, SINGLE_PROCESS, distills)
    actual_tensors = run_training_step(network, samples, distributed, distills)
    return max(
        float((actual - expected).norm() / expected.norm())
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True)
    )


def measure_local_step_difference(classes, samples, distributed):
    """Return the relative difference between the gradient of a per-rank step and the mean of independent steps'."""
    loader = ImageLoader(
        samples, input_size=64, canvas_size=(64, 64), batch_size=6, augmentations=(), seed=0, distributed=distributed
    )
    batch = loader.load_batch(0, 0)
    gradients = []
    for group in (SINGLE_PROCESS, distributed):
        torch.manual_seed(0)
        network = build_network(create_model_spec(TrainingConfig(preset="fast"), classes), pretrained=False)
        TrainingStep(network, CPU, 0, distributed=group, uses_global_batch=False).run_step(batch, 0, 0)
        gradients.append(network.head.refiner.profile.weight.grad)
    expected = torch.tensor(distributed.all_gather_objects(gradients[0].tolist())).mean(0)
    return float((gradients[1] - expected).norm() / expected.norm())


def load_feature_batch(samples, distributed):
    """Return this rank's features and the global targets of a batch of cached views, as lists."""
    views = extract_views(
        FeatureCache(PoolingExtractor()),
        samples,
        view_count=15,
        input_size=64,
        size_divisor=FEATURE_STRIDE,
        augmentations=AUGMENTATIONS,
        distributed=distributed,
    )
    loader = FeatureLoader(
        views, samples, size_divisor=FEATURE_STRIDE, batch_size=BATCH_SIZE, seed=0, distributed=distributed
    )
    batch = all_gather_targets(loader.load_batch(0, 0), distributed)
    return {
        "features": [view for views in distributed.all_gather_objects(batch.features[0].tolist()) for view in views],
        "targets": {name: tensor.tolist() for name, tensor in vars(batch.targets).items()},
    }


def raise_on_main_process(distributed):
    """Return the message of the error that this rank receives."""

    def raise_error():
        raise boxwright.BoxwrightError("failed on rank 0")

    try:
        distributed.run_on_main_and_broadcast(raise_error)
    except boxwright.BoxwrightError as error:
        return str(error)
    return None


def run_collectives(data_directory):
    """Print the results of distributed operations as JSON."""
    step_module.MAX_GRADIENT_NORM = 1e9  # Clipping would hide a wrong gradient scale.
    torch.nn.functional.relu = torch.nn.functional.silu  # At ReLU's kink, a rounding error changes the gradient.
    distributed = init_distributed(CPU)
    # Separate cache directories simulate separate machines.
    os.environ["BOXWRIGHT_CACHE"] = str(Path(os.environ["BOXWRIGHT_CACHE"], f"rank{distributed.rank}"))
    dataset = boxwright.read_dataset(data_directory)
    samples = attach_mask_targets([TrainingSample.from_sample(sample) for sample in dataset.samples])
    samples = [replace(sample, proposals=PROPOSALS) for sample in samples]
    samples[::2] = [mark_unlabeled(sample, (2,)) for sample in samples[::2]]
    results = {
        "step_differences": {
            family: measure_step_difference(family, dataset.classes, samples, distributed) for family in FAMILIES
        },
        "local_step_difference": measure_local_step_difference(dataset.classes, samples, distributed),
        "distributed_feature_batch": load_feature_batch(samples, distributed),
        "single_process_feature_batch": load_feature_batch(samples, SINGLE_PROCESS),
        "squares": distributed.map_sharded(range(9), lambda shard: (n * n for n in shard), lambda index: index == 3),
        "errors": distributed.all_gather_objects(raise_on_main_process(distributed)),
        "is_main_process": distributed.all_gather_objects(is_main_process()),
    }
    if distributed.is_main_process:
        print(json.dumps(results))


def run_cli_with_crash():
    """Run the command line, in which rank 1 exits at its third step on the first attempt."""
    run_step = TrainingStep.run_step
    is_crashing_process = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    def run_step_or_exit(self, batch, step, progress):
        if is_crashing_process and step == 2:
            os._exit(9)
        return run_step(self, batch, step, progress)

    TrainingStep.run_step = run_step_or_exit
    loop.CHECKPOINT_INTERVAL_SECONDS = 0
    builder.has_fast_bfloat16 = lambda device: False
    main()


if __name__ == "__main__":
    if sys.argv[1] == "collectives":
        run_collectives(sys.argv[2])
    else:
        run_cli_with_crash()
