import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import boxwright


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


class SmallClassifier(nn.Module):
    def __init__(self, kernel_size, map_size):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, kernel_size)
        self.norm = nn.BatchNorm1d(40)
        self.first = nn.Linear(16 * map_size**2, 40)
        self.second = nn.Linear(40, 40)
        self.out = nn.Linear(40, 4)
        self.norm.running_mean.normal_()

    def forward(self, image):
        features = F.max_pool2d(F.relu(self.conv(image)), 2)
        hidden = self.norm(self.first(features.view(features.size(0), -1))).relu()
        return F.softmax(self.out(F.relu(self.second(hidden))), dim=-1)


@pytest.mark.parametrize(("input_size", "kernel_size", "map_size"), [(14, 5, 5), (6, 3, 2)])
@torch.no_grad()
def test_to_convolutional_cells_equal_crop_outputs(input_size, kernel_size, map_size):
    classifier = SmallClassifier(kernel_size, map_size).eval()
    image = torch.randn(1, 3, input_size + 2, input_size + 2)
    converted = boxwright.to_convolutional(classifier, input_size)
    score_map = converted(image)
    assert score_map.shape == (1, 4, 2, 2)
    assert count_parameters(converted) == count_parameters(classifier)
    assert [layer.kernel_size[0] for layer in converted.modules() if isinstance(layer, nn.Conv2d)] == [
        kernel_size,
        map_size,
        1,
        1,
    ]
    for row in range(2):
        for column in range(2):
            crop = image[..., 2 * row :, 2 * column :][..., :input_size, :input_size]
            torch.testing.assert_close(score_map[..., row, column], classifier(crop))


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(torchvision.models.vgg16, marks=pytest.mark.extended),
        torchvision.models.alexnet,
        lambda: timm.create_model("resnet18"),
    ],
)
@pytest.mark.slow
@torch.no_grad()
def test_to_convolutional_preserves_standard_classifiers(build):
    classifier = build().eval()
    image = torch.randn(1, 3, 224, 224)
    converted = boxwright.to_convolutional(classifier, 224)
    assert count_parameters(converted) == count_parameters(classifier)
    assert not any(isinstance(module, nn.Linear) for module in converted.modules())
    torch.testing.assert_close(converted(image)[..., 0, 0], classifier(image), atol=1e-4, rtol=1e-4)
    assert converted.to("meta")(torch.zeros(1, 3, 256, 288, device="meta")).shape == (1, 1000, 2, 3)


@torch.no_grad()
def test_to_convolutional_converts_timm_linear():
    classifier = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), timm.layers.Linear(64, 8))
    image = torch.randn(1, 3, 6, 6)
    torch.testing.assert_close(boxwright.to_convolutional(classifier, 6)(image)[..., 0, 0], classifier(image))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Flatten(), nn.Linear(64, 8), nn.LayerNorm(8)], r"'3' \(LayerNorm\)"),
        ([nn.Linear(4, 4), nn.Flatten()], r"'1' \(Linear\)"),
        ([nn.AdaptiveAvgPool2d(3), nn.Flatten()], r"'1' \(AdaptiveAvgPool2d\)"),
        ([nn.Flatten(), nn.Linear(100, 8)], r"'2' \(Linear\).*3×6×6"),
    ],
)
def test_to_convolutional_names_unsupported_layer(layers, message):
    with pytest.raises(boxwright.BoxwrightError, match=message):
        boxwright.to_convolutional(nn.Sequential(nn.Conv2d(3, 4, 3), *layers), 6)
