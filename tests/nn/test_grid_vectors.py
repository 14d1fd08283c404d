import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boxwright.nn.grid_vectors import grid_boxes, grid_losses, grid_target


def test_grid_target_encodes_largest_object_of_cell():
    boxes = torch.tensor([[0.0, 0, 10, 10], [20, 10, 120, 40]])
    target = grid_target(boxes, torch.tensor([0, 2]), (200, 100), 1, 3)
    assert target.flatten().tolist() == pytest.approx([1, 0.35, 0.25, 0.3, 0.5, 0, 0, 1])


def test_grid_target_is_zero_without_objects():
    assert grid_target(torch.zeros(0, 4), torch.zeros(0).long(), (200, 100), 1, 3).equal(torch.zeros(1, 1, 8))


@given(st.sampled_from([1, 3, 7, 19]), st.integers(0, 250), st.integers(0, 150), st.integers(1, 50), st.integers(1, 50))
def test_grid_boxes_inverts_grid_target(grid_size, x, y, width, height):
    box = torch.tensor([[x, y, x + width, y + height]], dtype=torch.float32)
    target = grid_target(box, torch.tensor([1]), (300, 200), grid_size, 2)
    ((row, column),) = target[..., 0].nonzero().tolist()
    assert column - 1e-4 <= (x + width / 2) / 300 * grid_size <= column + 1 + 1e-4
    assert row - 1e-4 <= (y + height / 2) / 200 * grid_size <= row + 1 + 1e-4
    actual = grid_boxes(target[:, :, None, :5])[row, column] * torch.tensor([300, 200, 300, 200])
    torch.testing.assert_close(actual, box, atol=1e-3, rtol=0)


@pytest.mark.parametrize("loss", ["logistic", "squared"])
def test_grid_losses_regress_only_responsible_box(loss):
    target = grid_target(torch.tensor([[0.0, 0, 40, 40]]), torch.tensor([1]), (100, 100), 2, 3)[None]
    vectors = torch.tensor([[0, 0.9, 0.9, 0.1, 0.1], [0, 0.5, 0.5, 0.3, 0.3]]).repeat(1, 2, 2, 1, 1).requires_grad_()
    logits = torch.zeros(1, 2, 2, 3, requires_grad=True)
    sum(grid_losses(vectors, logits, target, loss).values()).backward()
    assert vectors.grad[..., 1:].any(-1).nonzero().tolist() == [[0, 0, 0, 1]]
    assert logits.grad.any(-1).nonzero().tolist() == [[0, 0, 0]]
    assert (vectors.grad[..., 0] < 0).nonzero().tolist() == [[0, 0, 0, 1]]
    assert vectors.grad[..., 0].all()


def test_grid_losses_sum_squared_errors():
    target = torch.tensor([1, 0.5, 0.5, 0.2, 0.2, 0, 1]).view(1, 1, 1, 7)
    vectors = torch.tensor([0, 0.4, 0.5, 0.2, 0.5]).view(1, 1, 1, 1, 5)
    losses = grid_losses(vectors, torch.zeros(1, 1, 1, 2), target, "squared")
    actual = {name: float(loss) for name, loss in losses.items()}
    assert actual == pytest.approx({"object": 0.25, "box": 0.1, "class": 0.5})
