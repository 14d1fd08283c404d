"""The gradient loop, which every gradient stage of every family runs."""

import logging
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from itertools import count, starmap
from statistics import fmean

import torch

from boxwright.concurrency import map_with_prefetch
from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.progress import open_progress_bar
from boxwright.training.context import TrainingContext, TrainingProgress, TrainingState
from boxwright.training.events import StepEvent
from boxwright.training.loaders.batch import Batch, BatchLoader
from boxwright.training.planning.plan import StagePlan
from boxwright.training.step import TrainingStep
from boxwright.training.validation import ValidationCurve

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 20.0
METRIC_ROWS_PER_STAGE = 50
MAX_CONSECUTIVE_NONFINITE_STEPS = 5
PREFETCH_BATCH_COUNTS = {"cuda": 3, "mps": 3}  # by device type; a CPU has no idle cores to prefetch on


def run_training_loop(
    context: TrainingContext,
    state: TrainingState,
    training_step: TrainingStep,
    loader: BatchLoader,
    curve: ValidationCurve,
) -> None:
    """Run the current stage until it ends or is stopped, and leave the EMA weights in the network.

    With a deadline, the schedule follows the elapsed time, so that it completes even if the machine slows down.
    """
    progress = state.progress
    stage = context.plan.stages[progress.stage_index]
    if progress.step:
        training_step.load_state_dict(state.resumed_tensors)
    start_seconds = context.timer.elapsed_seconds
    start_fraction = progress.stage_fraction
    stage_seconds = _compute_stage_seconds(context, progress)
    nonfinite_step_count = 0
    recent_losses: dict[str, list[float]] = defaultdict(list)

    def compute_timed_fraction() -> float:
        available_seconds = max(stage_seconds - curve.point_seconds, 1e-6)
        used_fraction = (context.timer.elapsed_seconds - start_seconds) / available_seconds
        return min(start_fraction + (1 - start_fraction) * used_fraction, 1.0)

    with (
        open_progress_bar(f"Training the {stage.name}", start_fraction) as update_progress_bar,
        closing(_generate_batches(loader, stage, progress, context.device)) as batches,
    ):
        while progress.stage_fraction < 1 and not progress.is_stopped:
            batch = next(batches)
            # Seeding each step spares the checkpoint a generator state.
            torch.default_generator.manual_seed(hash((context.config.seed, progress.step)) % 2**63)
            losses = training_step.run_step(batch, progress.step, progress.stage_fraction)
            if losses is None:
                nonfinite_step_count += 1
                _report_nonfinite_step(context, batch, progress.step, nonfinite_step_count)
            else:
                nonfinite_step_count = 0
                for name, loss in losses.items():
                    recent_losses[name].append(loss)

            previous_fraction = progress.stage_fraction
            progress.step += 1
            progress.trained_image_count += context.plan.batch_size
            if stage.deadline_seconds:
                progress.stage_fraction = context.distributed.run_on_main_and_broadcast(compute_timed_fraction)
            else:
                progress.stage_fraction = progress.step / stage.step_count
            _record_used_samples(context, progress, batch)

            epoch = state.compute_epoch(context)
            learning_rate = float(f"{training_step.get_head_learning_rate():.3g}")
            mean_losses = {name: fmean(values) for name, values in recent_losses.items()}
            update_progress_bar(progress.stage_fraction, f"epoch {epoch:.1f}  loss {sum(mean_losses.values()):.3f}")
            if int(progress.stage_fraction * METRIC_ROWS_PER_STAGE) > int(previous_fraction * METRIC_ROWS_PER_STAGE):
                progress.history.append(
                    {
                        "stage": stage.name,
                        "step": progress.step,
                        **state.get_row_fields(context),
                        "learning_rate": learning_rate,
                        **{f"{name}_loss": round(loss, 4) for name, loss in mean_losses.items()},
                    }
                )
                recent_losses.clear()
            step_metrics = {f"{name}_loss": loss for name, loss in (losses or {}).items()}
            step_metrics["learning_rate"] = learning_rate
            state.send_event(
                context, StepEvent, stage=stage.name, metrics=step_metrics, stage_fraction=progress.stage_fraction
            )
            curve.add_point_if_due(training_step.ema, previous_fraction)
            state.save_checkpoint_if_due(context, CHECKPOINT_INTERVAL_SECONDS, training_step.state_dict)
    training_step.ema.copy_to_model()


def _compute_stage_seconds(context: TrainingContext, progress: TrainingProgress) -> float:
    """Return the time for the rest of the current stage: its share of what remains until its deadline."""
    stage, *later_stages = context.plan.stages[progress.stage_index :]
    if not stage.deadline_seconds or progress.stage_fraction == 1:
        return 0.0
    step_count = stage.step_count * (1 - progress.stage_fraction)
    later_step_count = sum(
        later.step_count for later in later_stages if later.deadline_seconds == stage.deadline_seconds
    )
    return (stage.deadline_seconds - context.timer.elapsed_seconds) * step_count / (step_count + later_step_count)


def _record_used_samples(context: TrainingContext, progress: TrainingProgress, batch: Batch) -> None:
    used_indices = progress.used_sample_indices
    if used_indices is not None and len(used_indices) < len(context.train_samples):
        used_indices.update(*context.distributed.all_gather_objects(list(batch.sample_indices)))


def _report_nonfinite_step(context: TrainingContext, batch: Batch, step: int, consecutive_count: int) -> None:
    image_paths = format_truncated_list([context.train_samples[index].path for index in batch.sample_indices], 8)
    if consecutive_count == MAX_CONSECUTIVE_NONFINITE_STEPS:
        raise BoxwrightError(
            f"Training stopped at step {step}: the gradient norm was NaN or infinite for {consecutive_count} "
            f"consecutive steps. Check the annotations of {image_paths}."
        )
    log.warning("Skipped step %d, whose gradient norm was NaN or infinite, on %s", step, image_paths)


def _generate_batches(
    loader: BatchLoader, stage: StagePlan, progress: TrainingProgress, device: torch.device
) -> Generator[Batch]:
    # The fraction is read on the training thread, so that every rank uses the same value for a step.
    requests = (
        (step, progress.stage_fraction if stage.deadline_seconds else step / stage.step_count)
        for step in count(progress.step)
    )
    if device.type in PREFETCH_BATCH_COUNTS:

        def load_batch(request: tuple[int, float]) -> Batch:
            batch = loader.load_batch(*request)
            return batch.pin_memory() if device.type == "cuda" else batch

        yield from map_with_prefetch(load_batch, requests, PREFETCH_BATCH_COUNTS[device.type])
    else:
        yield from starmap(loader.load_batch, requests)
