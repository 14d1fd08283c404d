"""Properties of the losses of every family."""

from dataclasses import replace

import pytest
import torch

from boxwright.models import FAMILIES
from boxwright.nn.head_outputs import map_outputs
from support.networks import build_untrained_network, create_spec, create_targets

WHOLE_IMAGE = [-90.0, -90, 220, 188]


def get_class_logit_layers(head):
    return [head.roi.classes] if hasattr(head, "roi") else head.get_class_specific_layers()


def run_untrained_head(family, class_biases=(0.0, 0.0)):
    """Return a head and its outputs for one image. `class_biases` is added to the class logits."""
    network = build_untrained_network(create_spec(family))
    with torch.no_grad():
        for layer in get_class_logit_layers(network.head):
            layer.bias += torch.tensor(class_biases)
    outputs = network(torch.randint(256, (2, 96, 128, 3), dtype=torch.uint8))  # Batch normalization needs two images.
    return network.head, map_outputs(lambda tensor: tensor[:1] if tensor.ndim > 1 else tensor, outputs)


def compute_losses(head, outputs, targets):
    torch.manual_seed(0)
    return head.compute_losses(outputs, targets)


def compute_total_loss(head, outputs, targets):
    return sum(compute_losses(head, outputs, targets).values())


def mark_unlabeled(targets, label):
    return replace(
        targets,
        unlabeled_boxes=torch.tensor([WHOLE_IMAGE]),
        unlabeled_labels=torch.tensor([label]),
        unlabeled_batch_indices=torch.tensor([0]),
    )


def has_finite_gradients(head):
    return all(parameter.grad.isfinite().all() for parameter in head.parameters() if parameter.grad is not None)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_penalize_background_with_finite_gradients(family):
    head, outputs = run_untrained_head(family)
    loss = compute_total_loss(head, outputs, create_targets([]))
    loss.backward()
    assert loss > 0
    assert has_finite_gradients(head)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_are_finite_for_subpixel_object(family):
    assert compute_total_loss(*run_untrained_head(family), create_targets([50, 50, 50.5, 50.5])).isfinite()


@pytest.mark.parametrize("family", ["yolo", "faster-rcnn", "fast-rcnn", "overfeat", "sliding-window", "localizer"])
def test_losses_are_zero_inside_crowd(family):
    head, outputs = run_untrained_head(family, class_biases=(0.0, -100.0))  # YOLO ignores only the crowd's class.
    loss = compute_total_loss(head, outputs, create_targets(WHOLE_IMAGE, is_ignored=True))
    assert loss.item() == pytest.approx(0, abs=1e-6)


def test_grid_loss_ignores_center_cell_of_crowd():
    head, outputs = run_untrained_head("yolo-grid")
    crowd_loss = compute_total_loss(head, outputs, create_targets(WHOLE_IMAGE, is_ignored=True))
    assert 0 < crowd_loss < compute_total_loss(head, outputs, create_targets([]))


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_do_not_penalize_predictions_of_unlabeled_class(family):
    head, outputs = run_untrained_head(family, class_biases=(-20.0, 20.0))
    targets = create_targets([])
    loss = compute_total_loss(head, outputs, mark_unlabeled(targets, 1))
    loss.backward()
    assert compute_total_loss(head, outputs, targets) > 0.1
    assert loss < 1e-4
    assert has_finite_gradients(head)


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_penalize_labeled_class_beside_unlabeled_class(family):
    head, outputs = run_untrained_head(family, class_biases=(20.0, -20.0))
    targets = create_targets([])
    expected = compute_losses(head, outputs, targets)
    actual = compute_losses(head, outputs, mark_unlabeled(targets, 1))
    for name in expected.keys() - {"rating"}:  # The refiner is class-agnostic, and ignores unmatched boxes there.
        torch.testing.assert_close(actual[name], expected[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_train_annotated_object_inside_unlabeled_region(family):
    head, outputs = run_untrained_head(family)
    targets = mark_unlabeled(create_targets([16, 4, 104, 92], [1]), 1)
    biases = [layer.bias for layer in get_class_logit_layers(head)]
    gradient = sum(torch.autograd.grad(compute_losses(head, outputs, targets)["class"], biases))
    assert gradient[1] < 0
