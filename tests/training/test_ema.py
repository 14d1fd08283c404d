import pytest
import torch
from torch import nn

from boxwright.training.ema import ModelEma


def test_model_ema_weights_a_step_by_its_index():
    model = nn.BatchNorm1d(1)
    ema = ModelEma(model)
    model.weight.data.fill_(5)
    ema.update_average(step=100)
    ema.copy_to_model()
    assert model.weight.item() == pytest.approx(1 + (5 - 1) / 4)


def test_model_ema_repairs_only_nonfinite_values():
    model = nn.BatchNorm1d(2)
    ema = ModelEma(model)
    model.running_var.copy_(torch.tensor([torch.nan, 3]))
    ema.repair_nonfinite_values()
    assert model.running_var.tolist() == [1, 3]


def test_model_ema_state_omits_frozen_parameters():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    assert list(ModelEma(model).state_dict()) == ["live/weight", "average/weight"]
