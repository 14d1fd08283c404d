"""Training to a latency: the choice of the network before a run, and the check of the exported model after it."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.artifacts.model_file import ModelArchive
from boxwright.data.dataset import Dataset
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.splits import select_training_split
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.evaluation.latency import SizeLatency, find_max_input_size, list_input_sizes, measure_latency
from boxwright.inference.backends.selection import list_backends
from boxwright.inference.loading import create_detector
from boxwright.models import PRESETS, ModelSpec, build_network
from boxwright.models.onnx_export import export_network
from boxwright.nn.backbones import dinov2_pruned
from boxwright.onnx_graphs.precisions import add_int8_graph, set_precisions
from boxwright.subsampling import subsample_evenly
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import DEFAULT_FAMILY, create_model_spec, read_initial_card, select_tile_size
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.input_size import select_input_size
from boxwright.training.planning.object_statistics import ObjectStatistics
from boxwright.training.planning.plan import HEAD_STAGE, NETWORK_STAGE

log = logging.getLogger(__name__)

MEASURED_SAMPLE_COUNT = 1000  # for the object sizes
PROBE_CALIBRATION_IMAGE_COUNT = 2  # Activation ranges do not affect the latency.
DETECTION_COST_FACTOR = 1.1  # A trained model refines and suppresses boxes, of which an untrained one finds none.
# Below this fraction of the input size that the objects need, `accurate` loses more than its backbone gains.
MIN_ACCURATE_SIZE_FRACTION = 0.5
MIN_ACCURATE_COST_FACTOR = 2.0  # `accurate` at that size, relative to `fast` at its own
MIN_UNPRUNED_COST_FACTOR = 1.25  # `accurate` with all tokens, relative to `accurate` with token pruning


class LatencyPlan(NamedTuple):
    preset: str
    backbone: str
    max_size: int  # the largest input size within the limit
    milliseconds: float  # at that size


def plan_for_latency(dataset: Dataset, config: TrainingConfig) -> LatencyPlan:
    """Time untrained networks on the training images, and select the most accurate one within `config.latency`."""
    max_latency = config.latency
    assert max_latency
    initial_card = read_initial_card(config.start_from) if config.start_from else None
    spec = create_model_spec(config, dataset.classes, initial_card)
    if spec.family != DEFAULT_FAMILY:
        raise BoxwrightError(f"{format_parameter('latency')} is for the family {DEFAULT_FAMILY}, not {spec.family}.")
    samples = dataset.split(select_training_split(dataset, config.train_split, config.val_split))
    labeled_samples = subsample_evenly([sample for sample in samples if not sample.crowd.all()], MEASURED_SAMPLE_COUNT)
    training_samples = [TrainingSample.from_sample(sample) for sample in resolve_image_sizes(labeled_samples)]
    if not training_samples:
        raise BoxwrightError(f"The training images of {dataset.source} contain no objects to train on.")
    tile_size = select_tile_size(config, initial_card)
    objects = ObjectStatistics.from_samples(training_samples, tile_size)
    image_paths = [sample.path for sample in training_samples]

    def get_required_size(preset: str) -> int:
        return config.size or select_input_size(objects, HEAD_STAGE if PRESETS[preset].is_frozen else NETWORK_STAGE)

    def plan_network(preset: str, backbone: str) -> LatencyPlan:
        views = PreprocessConfig(size=get_required_size(preset), multiple=1, tile=tile_size)
        probe_spec = dataclasses.replace(spec, preset=preset, backbone=backbone)
        model = _export_untrained_model(probe_spec, views, dataset, image_paths)
        limit = max_latency / DETECTION_COST_FACTOR
        size, milliseconds = _fit_input_size(model, image_paths, limit, is_size_explicit=bool(config.size))
        return LatencyPlan(preset, backbone, size, DETECTION_COST_FACTOR * milliseconds)

    def plan_preset(preset: str) -> LatencyPlan:
        """At equal latency, pruning tokens loses less accuracy than reducing the input size."""
        if preset != "accurate":
            return plan_network(preset, PRESETS[preset].backbone)
        pruned_plan = plan_network(preset, dinov2_pruned.NAME)
        if MIN_UNPRUNED_COST_FACTOR * pruned_plan.milliseconds > max_latency:
            return pruned_plan
        plan = plan_network(preset, PRESETS[preset].backbone)
        return plan if plan.milliseconds <= max_latency and plan.max_size >= pruned_plan.max_size else pruned_plan

    is_backbone_explicit = bool(initial_card or config.backbone)
    plan = plan_network(spec.preset, spec.backbone) if is_backbone_explicit else plan_preset(config.preset or "fast")
    if plan.milliseconds > max_latency:
        raise BoxwrightError(
            f"{format_parameter('latency', config.latency)} is unreachable on this machine. "
            f"The lowest reachable latency is {plan.milliseconds:.1f} ms, with preset {plan.preset} "
            f"at {plan.max_size} px."
        )
    if not (is_backbone_explicit or config.preset) and max_latency >= MIN_ACCURATE_COST_FACTOR * plan.milliseconds:
        accurate_plan = plan_preset("accurate")
        has_enough_pixels = accurate_plan.max_size >= MIN_ACCURATE_SIZE_FRACTION * get_required_size("accurate")
        if accurate_plan.milliseconds <= max_latency and has_enough_pixels:
            plan = accurate_plan
    log.info(
        "For %s: preset %s on %s, which takes about %.1f ms at %d px.",
        format_parameter("latency", config.latency),
        plan.preset,
        plan.backbone,
        plan.milliseconds,
        plan.max_size,
    )
    return plan


def _export_untrained_model(
    spec: ModelSpec, views: PreprocessConfig, dataset: Dataset, image_paths: Sequence[Path]
) -> ModelArchive:
    """Export a network with random weights, in the fastest precision that this machine runs."""
    network = build_network(spec, views.size, pretrained=False)
    backbone = network.backbone
    card = ModelCard(
        family=spec.family,
        classes=spec.classes,
        views=replace(views, multiple=backbone.size_divisor, fixed=backbone.has_fixed_size),
        imaging=dataset.imaging,
    )
    model = export_network(network, card, separate_backbone=PRESETS[spec.preset].is_frozen or backbone.is_transformer)
    precision = list_backends(model.card.graphs[0])[0].precision
    if precision == "int8":
        model = add_int8_graph(model, image_paths[:PROBE_CALIBRATION_IMAGE_COUNT])
    return set_precisions(model, [precision])


def _fit_input_size(
    model: ModelArchive, image_paths: Sequence[Path], limit: float, *, is_size_explicit: bool
) -> SizeLatency:
    views = model.card.views
    sizes = [views.size] if views.fixed or is_size_explicit else list_input_sizes(views.size)
    return find_max_input_size(partial(measure_latency, create_detector(model), image_paths), limit, sizes)


def enforce_latency(model: ModelArchive, image_paths: Sequence[Path], config: TrainingConfig) -> ModelArchive:
    """Time a trained model, reduce its input size if it exceeds `config.latency`, and record the result in its card."""
    assert config.latency
    card = model.card
    size, milliseconds = _fit_input_size(model, image_paths, config.latency, is_size_explicit=bool(config.size))
    if size < card.views.size:
        log.info("The input size is reduced from %d px to %d px, to keep the latency.", card.views.size, size)
    if milliseconds > config.latency:
        log.warning(
            "The model takes %.1f ms, which exceeds %s.", milliseconds, format_parameter("latency", config.latency)
        )
    about = {**card.about, "latency": {"limit": config.latency, "milliseconds": round(milliseconds, 2)}}
    return ModelArchive(replace(card, views=replace(card.views, size=size), about=about), model.graphs)
