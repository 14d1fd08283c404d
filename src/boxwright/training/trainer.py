"""One run from start to end: lock the run directory, build the run, train, and save the model."""

import logging
from contextlib import ExitStack
from pathlib import Path

import torch
from msgspec.structs import replace

from boxwright.artifacts.card import MAX_INPUT_SIZE
from boxwright.data.dataset import Dataset
from boxwright.data.splits import select_training_split
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import require_outside_inputs
from boxwright.inference.loading import read_model
from boxwright.models import PRESETS
from boxwright.nn.backbones import download_backbone_weights
from boxwright.training.builder import RunBuilder
from boxwright.training.config import TrainingConfig
from boxwright.training.context import TrainingContext
from boxwright.training.data_preparation import require_same_data
from boxwright.training.devices.cpu_allocator import retain_freed_memory
from boxwright.training.devices.selection import select_device
from boxwright.training.distillation.teacher_run import TeacherRun, create_teacher_config
from boxwright.training.distributed.process_group import DistributedContext, init_distributed
from boxwright.training.events import ProgressCallback, TrainingEvent
from boxwright.training.finalization import finalize_run
from boxwright.training.latency_target import LatencyPlan, plan_for_latency
from boxwright.training.planning.budget import compute_default_minutes
from boxwright.training.run_directory import RunDirectory, RunManifest, quote_config, unquote_config
from boxwright.training.stages import run_stages
from boxwright.training.timer import BudgetTimer

log = logging.getLogger(__name__)

FEATURE_TEACHER_NAME = "coco-accurate"


def run_training(
    dataset: Dataset,
    output_directory: Path,
    config: TrainingConfig,
    timer: BudgetTimer,
    *,
    device: str | None,
    resume: bool,
    overwrite: bool,
    on_progress: ProgressCallback | None = None,
) -> None:
    """Train into `output_directory`. A complete run there stays untouched until the new one is complete."""
    torch_device = select_device(device)
    distributed = init_distributed(torch_device)
    require_outside_inputs(output_directory, dataset.input_paths)
    output_run = RunDirectory(output_directory)
    with ExitStack() as stack:
        distributed.run_on_main_and_broadcast(lambda: stack.enter_context(output_run.lock()))
        manifest, is_staged = distributed.run_on_main_and_broadcast(
            lambda: _select_run(output_run, config, distributed, resume=resume, overwrite=overwrite),
            tuple[RunManifest | None, bool],
        )
        run_directory = output_run.open_staging_directory() if is_staged else output_run
        if manifest and run_directory.is_complete:
            require_same_data(dataset, manifest, read_model(run_directory.model_path).card)
            log.info("%s is already complete.", output_directory)
            return
        distributed.run_on_main_and_broadcast(output_run.require_replaceable)

        retain_freed_memory()
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())
        has_callback = distributed.run_on_main_and_broadcast(lambda: on_progress is not None)
        teacher_run = TeacherRun(run_directory)
        max_input_size = MAX_INPUT_SIZE
        if manifest:
            config = manifest.config
        else:
            config = distributed.run_on_main_and_broadcast(
                lambda: quote_config(_select_config(teacher_run, config, resume=resume)), TrainingConfig
            )
            config = unquote_config(config)
            if config.latency:
                config, max_input_size = _prepare_latency_run(dataset, config, teacher_run, timer, device, distributed)
        builder = RunBuilder(
            dataset=dataset,
            run_directory=run_directory,
            resumed_manifest=manifest,
            device=torch_device,
            distributed=distributed,
            timer=timer,
            on_progress=(on_progress or _ignore_event) if has_callback else None,
            max_input_size=max_input_size,
        )
        recipe, context, state = builder.build_run(config)
        _log_plan(context)
        try:
            run_stages(recipe, context, state)
            finalize_run(context, state, report_title=output_directory.resolve().name)
            distributed.run_on_main_and_broadcast(teacher_run.remove_directory)
            distributed.run_on_main_and_broadcast(output_run.publish_staged_run)
        except KeyboardInterrupt:
            if is_staged:
                log.info("The previous model in %s is unchanged.", output_directory)
            log.info(
                "Stopped. To continue from the last checkpoint, repeat the command with %s.",
                format_parameter("resume", True),
            )
            raise


def _select_config(teacher_run: TeacherRun, config: TrainingConfig, *, resume: bool) -> TrainingConfig:
    """Return the options of a run without a manifest: the stored ones, if it was interrupted in its teacher's run."""
    if not (resume and teacher_run.is_started):
        teacher_run.remove_directory()
        return config
    stored_config = teacher_run.read_student_config()
    _require_same_config(config, stored_config, teacher_run.directory.path.parent)
    return stored_config


def _prepare_latency_run(
    dataset: Dataset,
    config: TrainingConfig,
    teacher_run: TeacherRun,
    timer: BudgetTimer,
    device: str | None,
    distributed: DistributedContext,
) -> tuple[TrainingConfig, int]:
    """Return `config` with the network and the teacher for its latency, and the largest input size."""
    plan = distributed.run_on_main_and_broadcast(lambda: plan_for_latency(dataset, config), LatencyPlan)
    teacher = config.teacher
    if config.unlabelled and not teacher:
        if not (config.minutes or config.epochs):
            image_count = len(dataset.split(select_training_split(dataset, config.train_split, config.val_split)))
            config = replace(config, minutes=compute_default_minutes(image_count))
        distributed.run_on_main_and_broadcast(lambda: teacher_run.write_student_config(config))
        log.info("Training a teacher for %s.", format_parameter("unlabelled"))
        teacher_path = teacher_run.directory.path
        teacher_config = create_teacher_config(config)
        planning_seconds = timer.elapsed_seconds
        run_training(dataset, teacher_path, teacher_config, BudgetTimer(), device=device, resume=True, overwrite=False)
        timer.set_elapsed_seconds(planning_seconds + read_model(teacher_run.directory.model_path).card.about["seconds"])
        teacher = str(teacher_path)
    elif not teacher and config.pretrained and not PRESETS[plan.preset].is_frozen:
        # Only the features of its frozen backbone are distilled, which training a teacher would not change.
        download_backbone_weights(PRESETS["accurate"].backbone, timer.pause)
        teacher = FEATURE_TEACHER_NAME
    return replace(config, preset=plan.preset, backbone=plan.backbone, teacher=teacher), plan.max_size


def _ignore_event(event: TrainingEvent) -> None:
    """Stands in on a rank that was given no `on_progress`, which must still take part in the collectives."""


def _select_run(
    output_run: RunDirectory, config: TrainingConfig, distributed: DistributedContext, *, resume: bool, overwrite: bool
) -> tuple[RunManifest | None, bool]:
    """Return the manifest of the run to resume, if any, and whether to train in the staging directory."""
    staged_run = output_run.open_staging_directory()
    latest_run = staged_run if staged_run.is_started else output_run
    if latest_run.is_started and (resume or distributed.is_restarted):
        manifest = latest_run.read_manifest()
        if resume or manifest.launch_id == distributed.launch_id:
            _require_same_config(config, manifest.config, output_run.path)
            return manifest, staged_run.is_started
    output_run.require_replaceable()
    if (output_run.has_run_files or staged_run.is_started) and not overwrite:
        raise BoxwrightError(
            f"{output_run.path} already holds a run. Add {format_parameter('resume', True)} or "
            f"{format_parameter('overwrite', True)}, or choose another {format_parameter('out')}."
        )
    return None, output_run.is_complete or staged_run.is_started


def _require_same_config(config: TrainingConfig, stored_config: TrainingConfig, output_directory: Path) -> None:
    """Raise if `config` sets an option to a value that is neither its default nor the stored one."""
    default_config = TrainingConfig()
    for name in TrainingConfig.__struct_fields__:
        value = getattr(config, name)
        stored_value = getattr(stored_config, name)
        if value not in (getattr(default_config, name), stored_value):
            raise BoxwrightError(
                f"{output_directory} was started with another {name} ({stored_value!r}, not {value!r}), and "
                f"{format_parameter('resume', True)} keeps the stored options. Omit that option, or replace the run "
                f"with {format_parameter('overwrite', True)} and without {format_parameter('resume', True)}."
            )


def _log_plan(context: TrainingContext) -> None:
    card = context.card
    world_size = context.distributed.world_size
    devices = f"{context.device.type}, {world_size} processes" if world_size > 1 else context.device
    log.info(
        "%s, preset %s, on %s (%s): %s.",
        card.family,
        card.preset,
        card.backbone,
        devices,
        context.plan.format_summary(),
    )
