"""One gradient step: forward pass, losses, backward pass, gradient clipping, optimizers and EMA."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from boxwright.nn.network import Network
from boxwright.training.devices.cpu_depthwise import CpuDepthwiseMode
from boxwright.training.distillation.feature_distillation import FeatureDistillationLoss
from boxwright.training.distributed.global_batch import all_gather_outputs, all_gather_targets
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.distributed.sync_batch_norm import SyncBatchNormMode
from boxwright.training.ema import ModelEma
from boxwright.training.loaders.batch import Batch
from boxwright.training.optimizer import (
    build_optimizers,
    compute_lr_multiplier,
    flatten_optimizer_states,
    load_optimizer_states,
)

MAX_GRADIENT_NORM = 5.0
DISTILLATION_LOSS_WEIGHT = 3.0

type ContextFactory = Callable[[], AbstractContextManager[object]]


@contextmanager
def _enter_contexts(factories: Iterable[ContextFactory]) -> Iterator[None]:
    with ExitStack() as stack:
        for create_context in factories:
            stack.enter_context(create_context())
        yield


class LossModule(nn.Module):
    """Computes all losses in one `forward`, so that DistributedDataParallel sees every use of a parameter."""

    def __init__(self, network: Network, distills: bool, forward_contexts: list[ContextFactory]) -> None:
        super().__init__()
        # These two attribute names are checkpoint keys.
        self.network = network
        self.hint_loss = FeatureDistillationLoss(network.backbone.channels) if distills else nn.Identity()
        self._forward_contexts = forward_contexts

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        head = self.network.head
        with _enter_contexts(self._forward_contexts):
            feature_maps = batch.features or self.network.backbone(batch.images)
            head_outputs = head(batch.images, *feature_maps)
        head_outputs = all_gather_outputs(head_outputs, batch.batch_sizes_per_rank)
        with _enter_contexts(self._forward_contexts if head.has_region_layers else ()):
            losses = head.compute_losses(head_outputs, batch.targets)
        if batch.teacher_features is not None:
            errors = self.hint_loss([feature_map.float() for feature_map in feature_maps], batch.teacher_features)
            total_error, cell_count = all_gather_outputs(errors, batch.batch_sizes_per_rank).sum(0)
            losses["hint"] = DISTILLATION_LOSS_WEIGHT * total_error / cell_count.clamp(min=1)
        return losses


class TrainingStep:
    """Trains, in place, the parameters of `network` that require gradients.

    With `uses_global_batch`, by default on a CPU, a distributed step equals that of one process. Otherwise each rank
    normalizes and computes the losses over its own images, so that all the work divides between the ranks.
    """

    def __init__(
        self,
        network: Network,
        device: torch.device,
        head_lr: float,
        backbone_lr: float = 0.0,
        *,
        bfloat16: bool = False,
        distills: bool = False,
        distributed: DistributedContext = SINGLE_PROCESS,
        uses_global_batch: bool | None = None,
    ) -> None:
        self._device = device
        if uses_global_batch is None:
            uses_global_batch = device.type == "cpu"
        self._batch_group = distributed if uses_global_batch else SINGLE_PROCESS
        forward_contexts: list[ContextFactory] = [partial(torch.autocast, device.type, torch.bfloat16, bfloat16)]
        if device.type == "cpu":
            forward_contexts.append(CpuDepthwiseMode)
        if self._batch_group.world_size > 1:
            forward_contexts.append(SyncBatchNormMode)

        module = LossModule(network, distills, forward_contexts)
        module.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._loss_module: nn.Module = module
        if distributed.is_distributed:  # A layer is unused if a later stage fits it, or if a batch has no positives.
            self._loss_module = DistributedDataParallel(module, find_unused_parameters=True)
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._optimizers = build_optimizers(
            [(network.head, head_lr), (module.hint_loss, head_lr), (network.backbone, backbone_lr)], bfloat16
        )
        self.ema = ModelEma(module)

    def run_step(self, batch: Batch, step: int, progress: float) -> dict[str, float] | None:
        """Train on `batch` and return its losses. If the gradient is not finite, skip the update and return None.

        `progress` is the completed fraction of the stage, which sets the learning rate.
        """
        losses = self._loss_module(all_gather_targets(batch, self._batch_group).to(self._device))
        loss_values = torch.stack(list(losses.values()))
        self._loss_module.zero_grad()
        loss_values.sum().backward()
        gradient_norm = nn.utils.clip_grad_norm_(
            self._parameters, MAX_GRADIENT_NORM, foreach=self._device.type != "mps"
        )
        # Reading a value waits for the device, so all are read at once.
        *loss_floats, norm_float = torch.cat([loss_values.detach(), gradient_norm[None]]).tolist()
        if not math.isfinite(norm_float):
            self.ema.repair_nonfinite_values()  # The forward pass has already updated the batch norm statistics.
            return None
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["base_lr"] * compute_lr_multiplier(progress)
            optimizer.step()
        self.ema.update_average(step)
        return dict(zip(losses, loss_floats, strict=True))

    def get_head_learning_rate(self) -> float:
        """Return the head's learning rate in the latest update."""
        return float(self._optimizers[0].param_groups[0]["lr"])

    def state_dict(self) -> dict[str, Tensor]:
        return self.ema.state_dict() | flatten_optimizer_states(self._optimizers)

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.ema.load_state_dict(tensors)
        load_optimizer_states(self._optimizers, tensors)
