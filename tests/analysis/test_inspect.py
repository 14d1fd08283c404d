import json
from unittest.mock import Mock

import pytest
import timm
import torch
from PIL import Image
from torch import nn

import boxwright
from boxwright.analysis.layer_summary import summarize_layers
from boxwright.report import plots
from support.shapes import draw_shapes


class BranchingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pool = nn.Conv2d(3, 2, (5, 3), 2, 1), nn.AvgPool2d(3, 2)
        self.wide, self.last = nn.Conv2d(2, 2, 3, padding=2, dilation=2), nn.Conv2d(2, 2, 3)

    def forward(self, image):
        pooled = self.pool(self.first(nn.functional.pad(image, (3, 0, 1, 0))))
        return self.last(pooled + self.wide(pooled))


def build_linear_resnet():
    """Max pooling and ReLU would zero the gradient in parts of the receptive field."""
    network = timm.create_model("resnet18", act_layer=nn.Identity, zero_init_last=False)
    network.maxpool = nn.AvgPool2d(3, 2, 1)
    return nn.Sequential(*list(network.children())[:6]).eval()


@pytest.mark.parametrize("build", [BranchingNetwork, build_linear_resnet])
def test_receptive_fields_match_gradient_support(build):
    network = build().double()
    image = torch.randn(1, 3, 160, 176, dtype=torch.float64)
    outputs = {}
    summaries, _ = summarize_layers(network, image)
    for summary in summaries:
        network.get_submodule(summary.name).register_forward_hook(
            lambda _, __, out, summary=summary: outputs.update({summary: out})
        )
    network(image.requires_grad_())
    assert len(outputs) >= 4
    for summary, output in outputs.items():
        cell = summary.output_shape[1] // 2, summary.output_shape[2] // 2
        (gradient,) = torch.autograd.grad(output[0, 0][cell], image, retain_graph=True)
        ys, xs = gradient[0].any(0).nonzero().T
        assert summary.compute_receptive_box(*cell) == (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)


@pytest.mark.parametrize("input_size", [5, 12])
def test_summarize_layers_counts_parameters_and_flops(input_size):
    with torch.device("meta"):
        head = nn.Sequential(nn.Conv2d(256, 4096, 5), nn.Conv2d(4096, 4096, 1), nn.Conv2d(4096, 21, 1))
        summaries, flops = summarize_layers(head, torch.zeros(1, 256, input_size, input_size))
    assert round(sum(summary.parameter_count for summary in summaries) / 1e6, 1) == 43.1
    assert summaries[0].fully_connected_parameter_count == (256 * input_size**2 + 1) * 4096
    assert flops == sum(summary.flops for summary in summaries) == 2 * (input_size - 4) ** 2 * 4096 * (6400 + 4096 + 21)


@pytest.mark.slow
def test_inspect_command_matches_overfeat_paper(run_cli):
    result = json.loads(run_cli("inspect", "overfeat-accurate", "--size", "281x317", "--json").stdout)
    last = result["layers"][-1]
    assert last["output"] == [1000, 6, 9]
    assert last["stride"] == [12, 12]
    assert result["parameters"] // 10**6 == 144  # as in the paper


def test_inspect_matches_published_vgg16_figures():
    result = boxwright.inspect("vgg16")
    pooling_layers = [layer for layer in result["layers"] if layer["kind"] == "MaxPool2d"]
    assert pooling_layers[-1]["receptive_field"] == [212, 212]
    assert result["parameters"] == 138_357_544
    assert result["flops"] == pytest.approx(2 * 15.47e9, rel=0.01)


def test_inspect_reports_global_receptive_field_after_attention():
    layers = boxwright.inspect("vit_tiny_patch16_224")["layers"]
    assert layers[0]["receptive_field"] == [16, 16]
    assert layers[-2]["receptive_field"] is None


def test_inspect_rejects_other_size_for_fixed_size_network():
    with pytest.raises(boxwright.BoxwrightError, match="default size is 224×224"):
        boxwright.inspect("vit_tiny_patch16_224", size=300)


def test_inspect_rejects_cell_outside_feature_map(tmp_path):
    with pytest.raises(boxwright.BoxwrightError, match=r"cell \(0, 999\) is outside features.0"):
        boxwright.inspect(
            "unpadded", image=draw_shapes(1)[0], out=tmp_path / "a.png", layer="features.0", cell=(0, 999)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "layer", "expected_patch", "expected_panel_count"),
    [
        ("voc-fast", "backbone.body.conv_stem", [19.5, 9.5, 21, 11], 1 + 3 * 3),  # three classes at three strides
        ("overfeat-fast", "features.0", [40, 20, 45.5, 25.5], 1),
    ],
)
def test_inspect_draws_receptive_field_in_image_pixels(
    tmp_path, monkeypatch, network, layer, expected_patch, expected_panel_count
):
    encode_figure = Mock(wraps=plots.encode_figure)
    monkeypatch.setattr(plots, "encode_figure", encode_figure)
    path = tmp_path / "a.png"
    result = boxwright.inspect(network, size=512, image=draw_shapes(1)[0], out=path, layer=layer, cell=(10, 20))
    figure = encode_figure.call_args.args[0]
    assert result["patch"] == expected_patch
    assert sum(bool(axes.images) for axes in figure.axes) == expected_panel_count
    assert Image.open(path).format == "PNG"
