"""The optimizers and the learning rate schedule: Muon for convolution weights, AdamW for the other parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MOMENTUM = 0.9
ADAM_BETA2 = 0.99
WEIGHT_DECAY = 0.02
MAX_MUON_RANK = 256  # Orthogonalization is quadratic in a matrix's shorter side; beyond this it costs too much.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATION_COUNT = 5
ADAM_UPDATE_RMS = 0.2
INITIAL_LR_MULTIPLIER = 0.1
WARMUP_FRACTION = 0.03
DECAY_START_FRACTION = 0.4


def compute_lr_multiplier(progress: float) -> float:
    """Return the warmup-stable-decay schedule at `progress`, the completed fraction of a stage."""
    warmup_multiplier = INITIAL_LR_MULTIPLIER + progress / WARMUP_FRACTION
    decay_multiplier = (1 - progress) / (1 - DECAY_START_FRACTION)
    return min(warmup_multiplier, 1.0, decay_multiplier)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` (B, M, N) close to 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    result = (matrices.mT if is_tall else matrices) / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram = result @ result.mT
        result = result.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.mT if is_tall else result


class Muon(Optimizer):
    """Nesterov momentum with orthogonalized updates (Jordan et al., "Muon", 2024).

    `torch.optim.Muon` accepts no convolution weights and always iterates in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, parameter_groups: list[dict[str, Any]], bfloat16: bool) -> None:
        super().__init__(parameter_groups, {})
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            directions_by_shape = defaultdict(list)  # The matrices are small, so those of one shape are batched.
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                gradient = weight.grad.flatten(1)
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(gradient))
                velocity.lerp_(gradient, 1 - MOMENTUM)
                directions_by_shape[gradient.shape].append((weight, gradient.lerp(velocity, MOMENTUM)))
            for shape, pairs in directions_by_shape.items():
                weights, directions = zip(*pairs, strict=True)
                updates = orthogonalize_matrices(torch.stack(directions).to(self._dtype))
                # Scaled to the magnitude of an AdamW update, so that both optimizers use one learning rate.
                scale = ADAM_UPDATE_RMS * math.sqrt(max(shape))
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
                    weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * scale)


def _uses_muon(layer: nn.Module) -> bool:
    # A convolution with a bias is followed by no normalization, which would absorb the size of Muon's updates.
    is_normalized_conv = isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.bias is None
    return is_normalized_conv and min(layer.get_parameter("weight").flatten(1).shape) <= MAX_MUON_RANK


def build_optimizers(modules_with_lr: Iterable[tuple[nn.Module, float]], bfloat16: bool) -> list[Optimizer]:
    """Return Muon and AdamW for the trainable parameters of (module, peak learning rate) pairs."""
    muon_groups = []
    adam_groups = []
    for module, base_lr in modules_with_lr:
        muon_weights = {layer.weight for layer in module.modules() if _uses_muon(layer)}
        muon_parameters = []
        decayed_parameters = []
        undecayed_parameters = []
        for parameter in module.parameters():
            if not parameter.requires_grad:
                continue
            if parameter in muon_weights:
                muon_parameters.append(parameter)
            elif parameter.ndim > 1:
                decayed_parameters.append(parameter)
            else:
                undecayed_parameters.append(parameter)
        rates = {"lr": base_lr, "base_lr": base_lr}
        muon_groups.append({"params": muon_parameters, **rates})
        adam_groups.append({"params": decayed_parameters, "weight_decay": WEIGHT_DECAY, **rates})
        adam_groups.append({"params": undecayed_parameters, "weight_decay": 0.0, **rates})
    return [Muon(muon_groups, bfloat16), torch.optim.AdamW(adam_groups, betas=(MOMENTUM, ADAM_BETA2), fused=True)]


def flatten_optimizer_states(optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the optimizers' tensors under the keys `optimizer/<optimizer index>/<parameter index>/<name>`."""
    return {
        f"optimizer/{optimizer_index}/{parameter_index}/{name}": tensor
        for optimizer_index, optimizer in enumerate(optimizers)
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items()
        for name, tensor in parameter_state.items()
    }


def load_optimizer_states(optimizers: Sequence[Optimizer], tensors: Mapping[str, Tensor]) -> None:
    """Restore the result of `flatten_optimizer_states`. Other keys of `tensors` are ignored."""
    for optimizer_index, optimizer in enumerate(optimizers):
        prefix = f"optimizer/{optimizer_index}/"
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if not key.startswith(prefix):
                continue
            index, name = key.removeprefix(prefix).split("/")
            parameter = parameters[int(index)]
            if tensor.shape == parameter.shape:  # Fused AdamW assumes the parameter's memory layout.
                tensor = torch.empty_like(parameter).copy_(tensor)
            state.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
