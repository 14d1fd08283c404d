"""The precisions of a model's first graph, which does nearly all the work."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from boxwright.artifacts.card import Precision
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name
from boxwright.onnx_graphs.quantization import load_calibration_inputs, quantize_graph


def add_int8_graph(model: ModelArchive, calibration_paths: Sequence[Path]) -> ModelArchive:
    """Quantize the first graph, unless `model` has that version of it. The card does not allow int8 yet."""
    graph = model.card.graphs[0]
    member_name = get_graph_member_name(graph.name, "int8")
    if member_name in model.graphs:
        return model
    calibration_inputs = load_calibration_inputs(model.card, calibration_paths)
    content = quantize_graph(graph, model.graphs[get_graph_member_name(graph.name)], calibration_inputs)
    return ModelArchive(model.card, {**model.graphs, member_name: content})


def set_precisions(model: ModelArchive, precisions: Sequence[Precision]) -> ModelArchive:
    """Allow the first graph only `precisions`, and drop its int8 version if that is not among them."""
    first_graph, *other_graphs = model.card.graphs
    graphs = dict(model.graphs)
    if "int8" not in precisions:
        graphs.pop(get_graph_member_name(first_graph.name, "int8"), None)
    card = replace(model.card, graphs=(replace(first_graph, precisions=tuple(precisions)), *other_graphs))
    return ModelArchive(card, graphs)
