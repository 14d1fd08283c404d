"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

WINDOW_FRACTION = 0.03  # The average spans about this fraction of the steps so far.


class ModelEma:
    """Averages the trainable parameters and the batch norm statistics of `model`."""

    def __init__(self, model: nn.Module) -> None:
        self._model_state = {
            name: tensor.detach()
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or name.endswith(("running_mean", "running_var"))
        }
        self._ema_state = {name: tensor.clone() for name, tensor in self._model_state.items()}

    def update_average(self, step: int) -> None:
        """Move the average toward the model's weights. At step 0 it becomes equal to them."""
        weight = 1 / (1 + WINDOW_FRACTION * step)
        torch._foreach_lerp_(list(self._ema_state.values()), list(self._model_state.values()), weight)

    def repair_nonfinite_values(self) -> None:
        """Replace each NaN or infinite value of the model by its average."""
        for name, tensor in self._model_state.items():
            tensor.copy_(torch.where(tensor.isfinite(), tensor, self._ema_state[name]))

    def get_average(self) -> Mapping[str, Tensor]:
        """Return the averaged tensors, which later updates change in place."""
        return self._ema_state

    def copy_to_model(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Replace the model's weights by their average, or by `weights`, which have the keys of `get_average`."""
        for name, tensor in self._model_state.items():
            tensor.copy_((weights or self._ema_state)[name])

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Give the model the averaged weights within the block."""
        live_weights = {name: tensor.clone() for name, tensor in self._model_state.items()}
        self.copy_to_model()
        yield
        self.copy_to_model(live_weights)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the model's weights under `live/` and their average under `average/`."""
        tensors = {f"live/{name}": tensor for name, tensor in self._model_state.items()}
        return tensors | {f"average/{name}": tensor for name, tensor in self._ema_state.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(tensors[key])
