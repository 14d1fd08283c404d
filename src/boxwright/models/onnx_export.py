"""Exporting a PyTorch network as named ONNX graphs."""

import io
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from boxwright.artifacts.card import GraphSpec, ModelCard, PreprocessConfig
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name
from boxwright.artifacts.tensor_names import (
    BOXES,
    CANDIDATE_BOXES,
    CANDIDATE_SCORES,
    CROPS,
    IMAGE,
    LABELS,
    MASKS,
    REGIONS,
)
from boxwright.errors import BoxwrightError
from boxwright.images.transforms import round_up_to_multiple
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.head_outputs import flatten_outputs, unflatten_outputs
from boxwright.nn.network import Head, Network
from boxwright.onnx_graphs.graph_editing import OPSET
from boxwright.onnx_graphs.value_info import strip_axis_names
from boxwright.onnx_graphs.weight_linking import link_published_weights

BACKBONE_GRAPH_NAME = "backbone"
MIN_EXAMPLE_SIZE = 96  # the size of a sliding window


class ExportSubgraph(NamedTuple):
    """A module that is exported as one graph. Its nested outputs are flattened to `graph.outputs`."""

    graph: GraphSpec
    module: nn.Module
    is_batched: bool = False  # The graph has a dynamic batch axis.

    @torch.no_grad()
    def run(self, inputs: Iterable[Tensor]) -> dict[str, Tensor]:
        """Run the module in evaluation mode, and return its outputs by tensor name."""
        return dict(zip(self.graph.outputs, flatten_outputs(self.module.eval()(*inputs)), strict=True))


class _FlatInputModule(nn.Module):
    """Wraps a head whose outputs arrive as flat graph inputs, in the structure of `example_outputs`."""

    def __init__(self, head: Head, example_outputs: object) -> None:
        super().__init__()
        self.head = head
        self.example_outputs = example_outputs


class _BoxDecoder(_FlatInputModule):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.head.export_spec.takes_proposals:
            *tensors, proposals = inputs
            decoded = self.head.decode_proposals(unflatten_outputs(tensors, self.example_outputs), proposals)
        else:
            decoded = self.head.decode_outputs(unflatten_outputs(inputs, self.example_outputs))
        return tuple(tensor[0] for tensor in decoded)


class _MaskDecoder(_FlatInputModule):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *tensors, boxes, labels = inputs
        # A dummy box is appended, because ONNX runtimes fail on empty batches.
        boxes = torch.cat([boxes, boxes.new_ones(1, 4)])
        labels = torch.cat([labels, labels.new_zeros(1)])
        return (self.head.predict_masks(unflatten_outputs(tensors, self.example_outputs), boxes, labels)[:-1],)


def create_example_image(backbone: Backbone) -> Tensor:
    """Return a small uint8 (1, H, W, 3) image for tracing, which is not square unless the backbone requires it."""
    divisor = backbone.size_divisor
    height = round_up_to_multiple(max(backbone.min_input_size, MIN_EXAMPLE_SIZE), divisor)
    shape = (divisor, divisor) if backbone.has_fixed_size else (height, height + 2 * divisor)
    return torch.zeros(1, *shape, 3, dtype=torch.uint8, device=next(backbone.parameters()).device)


def create_example_inputs(backbone: Backbone, config: PreprocessConfig) -> dict[str, Tensor]:
    """Return an example of every tensor that the host may supply, by name."""
    boxes = torch.tensor([[0.0, 0, 9, 9]] * 3)
    return {
        IMAGE: create_example_image(backbone),
        CROPS: torch.zeros(len(boxes), config.crop, config.crop, 3, dtype=torch.uint8),
        REGIONS: boxes,
        BOXES: boxes,
        LABELS: torch.zeros(len(boxes), dtype=torch.int64),
    }


def create_backbone_subgraph(backbone: Backbone) -> ExportSubgraph:
    """Return the subgraph from the image to the backbone's feature maps."""
    feature_names = tuple(f"features{level}" for level in range(len(backbone.strides)))
    graph = GraphSpec(BACKBONE_GRAPH_NAME, (IMAGE,), feature_names, transformer=backbone.is_transformer)
    return ExportSubgraph(graph, backbone.merge_adapters())


def partition_network(network: Network, separate_backbone: bool) -> list[ExportSubgraph]:
    """Split a network into subgraphs, in execution order. Decoding is separate, so that it stays in float32."""
    head = network.head
    spec = head.export_spec
    with torch.no_grad():
        example_outputs = network.eval()(create_example_image(network.backbone))
    output_names = tuple(f"raw{index}" for index in range(len(flatten_outputs(example_outputs))))
    if separate_backbone:
        backbone_subgraph = create_backbone_subgraph(network.backbone)
        head_graph = GraphSpec("head", (IMAGE, *backbone_subgraph.graph.outputs), output_names)
        subgraphs = [backbone_subgraph, ExportSubgraph(head_graph, head)]
    else:
        subgraphs = [ExportSubgraph(GraphSpec("network", (spec.input_name,), output_names), network, spec.is_batched)]
    decoder_inputs = (*output_names, REGIONS) if spec.takes_proposals else output_names
    decoder_graph = GraphSpec("decode", decoder_inputs, (CANDIDATE_BOXES, CANDIDATE_SCORES, *spec.extra_output_names))
    subgraphs.append(ExportSubgraph(decoder_graph, _BoxDecoder(head, example_outputs), spec.is_batched))
    if spec.has_masks:
        mask_graph = GraphSpec("masks", (*output_names, BOXES, LABELS), (MASKS,), after_nms=True)
        subgraphs.append(ExportSubgraph(mask_graph, _MaskDecoder(head, example_outputs)))
    return subgraphs


def trace_subgraph(subgraph: ExportSubgraph, examples: Sequence[Tensor], *, fixed_size: bool = False) -> bytes:
    """Return the serialized ONNX model. Its input sizes are dynamic, except for images and maps if `fixed_size`."""
    graph = subgraph.graph
    dynamic_axes = {
        name: {axis: f"{name}_{axis}" for axis in _get_dynamic_axes(name, example, subgraph.is_batched)}
        for name, example in zip(graph.inputs, examples, strict=True)
        if not (fixed_size and example.ndim == 4)
    }
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            # The TorchScript exporter takes a second, whereas the dynamo exporter takes much of a short time budget.
            torch.onnx.export(
                subgraph.module.eval(),
                tuple(examples),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_axes=dynamic_axes,
            )
        except RuntimeError as error:
            raise BoxwrightError(
                f"The graph '{graph.name}' cannot be exported: {str(error).splitlines()[0]} Choose another backbone."
            ) from error
    model = onnx.load_from_string(buffer.getvalue())
    for value_info in model.graph.output:
        value_info.CopyFrom(strip_axis_names(value_info))
    return model.SerializeToString()


def _get_dynamic_axes(name: str, example: Tensor, is_batched: bool) -> tuple[int, ...]:
    """Return the spatial axes of an image or feature map, or the first axis of crops, boxes and labels."""
    if name == CROPS or example.ndim != 4:
        return (0,)
    spatial_axes = (1, 2) if name == IMAGE else (2, 3)
    return (0, *spatial_axes) if is_batched else spatial_axes


def trace_subgraphs(
    subgraphs: Sequence[ExportSubgraph], examples: dict[str, Tensor], *, fixed_size: bool = False, skip: str = ""
) -> dict[str, bytes]:
    """Return the ONNX models by graph name, except the one named `skip`. `examples` holds the host's inputs."""
    models = {}
    tensors = dict(examples)
    for subgraph in subgraphs:
        inputs = [tensors[name] for name in subgraph.graph.inputs]
        if subgraph.graph.name != skip:
            models[subgraph.graph.name] = trace_subgraph(subgraph, inputs, fixed_size=fixed_size)
        tensors |= subgraph.run(inputs)
    return models


def export_network(
    network: Network, card: ModelCard, *, separate_backbone: bool, backbone_graphs: dict[str, bytes] | None = None
) -> ModelArchive:
    """Export a network in float32. `backbone_graphs` are the archive members of an already traced backbone."""
    subgraphs = partition_network(network.cpu(), separate_backbone)
    examples = create_example_inputs(network.backbone, card.views)
    skipped_name = BACKBONE_GRAPH_NAME if backbone_graphs else ""
    models = trace_subgraphs(subgraphs, examples, fixed_size=card.views.fixed, skip=skipped_name)
    members = {get_graph_member_name(name): content for name, content in models.items()} | (backbone_graphs or {})
    return ModelArchive(replace(card, graphs=tuple(subgraph.graph for subgraph in subgraphs)), members)


def link_backbone_weights(model: ModelArchive, backbone: Backbone) -> ModelArchive:
    """Return `model` without its copy of the backbone's weights, if those are still a pinned file on the hub."""
    if not (backbone.has_unmodified_weights and backbone.published_weights):
        return model
    return link_published_weights(model, backbone.published_weights, backbone.list_low_rank_updates())
