"""Parts of a training run, for tests that need no exported model."""

from pathlib import Path

import torch

import boxwright
from boxwright.data.dataset import ObjectClass, Sample
from boxwright.models import build_network, get_family
from boxwright.training.builder import RunBuilder
from boxwright.training.config import TrainingConfig
from boxwright.training.distributed.process_group import SINGLE_PROCESS
from boxwright.training.initialization import create_model_spec
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.budget import PlanRequest
from boxwright.training.planning.profiling import LatencyProfile, PixelLatency
from boxwright.training.recipes import RECIPES
from boxwright.training.run_directory import RunDirectory
from boxwright.training.timer import BudgetTimer

PLANNING_START_SECONDS = 10.0


def build_run(data, output_directory, on_progress=None, **options):
    """Return the recipe, context and state of a new run. By default it has one epoch at 64 px."""
    output_directory.mkdir(parents=True, exist_ok=True)
    builder = RunBuilder(
        dataset=boxwright.read_dataset(data),
        run_directory=RunDirectory(output_directory),
        resumed_manifest=None,
        device=torch.device("cpu"),
        distributed=SINGLE_PROCESS,
        timer=BudgetTimer(),
        on_progress=on_progress,
    )
    return builder.build_run(TrainingConfig(**{"preset": "fast", "epochs": 1, "size": 64} | options))


def build_recipe(family, **options):
    """Return a family's recipe and its randomly initialized `fast` network."""
    config = TrainingConfig(family=family, preset="fast", options=options)
    network = build_network(create_model_spec(config, [ObjectClass("object", 0)]), pretrained=False)
    return RECIPES[get_family(family).recipe](network.head), network


def create_sample(boxes, size=(1024, 768), labels=None):
    labels = [0] * len(boxes) if labels is None else labels
    return TrainingSample.from_sample(Sample.from_boxes(Path("image.jpg"), size, boxes, labels))


class FixedProfiler:
    def __init__(self, caches_features, slowdown):
        self.caches_features = caches_features
        self.slowdown = slowdown

    def measure_image_latency(self, samples):
        if self.caches_features:
            return LatencyProfile(network_step=0.3, prediction=0.07, head_step=0.01, attention_fraction=0.2)
        return LatencyProfile(network_step=0.03 * self.slowdown, prediction=0.01 * self.slowdown)

    def measure_pixel_latency(self, size):
        return PixelLatency(network_step=2e-7 * self.slowdown, prediction=4e-8 * self.slowdown)


class StoppedTimer:
    elapsed_seconds = PLANNING_START_SECONDS


def create_plan_request(network, *, object_size=30, caches_features=False, slowdown=1, request_fields=None, **options):
    """Return a request for 400 training and 100 validation images, with fixed latencies."""
    config = TrainingConfig(**options)
    return PlanRequest(
        config=config,
        samples=[create_sample([[0, 0, object_size, object_size]])] * 400,
        val_count=100,
        backbone=network.backbone,
        profiler=FixedProfiler(caches_features, slowdown) if config.minutes else None,
        timer=StoppedTimer(),
        caches_features=caches_features,
        **request_fields or {},
    )
