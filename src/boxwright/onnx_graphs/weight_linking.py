"""Replacing a graph's weights by references into the published file that they came from."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from boxwright.artifacts.card import HubFile
from boxwright.artifacts.hub import download_verified_weights
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name

MIN_LINKED_BYTES = 1024  # A reference to a smaller tensor saves nothing.
SAFETENSORS_LENGTH_BYTES = 8

type Matrix = NDArray[np.float32]


class LowRankUpdate(NamedTuple):
    """A weight that equals `published + up @ down`."""

    merged: Matrix
    published: Matrix
    up: Matrix
    down: Matrix


class _WeightSource(NamedTuple):
    offset: int  # in the published file
    shape: tuple[int, ...]
    update: LowRankUpdate | None = None
    is_transposed: bool = False


def link_published_weights(
    model: ModelArchive, weights: HubFile, updates: Sequence[LowRankUpdate] = ()
) -> ModelArchive:
    """Return `model` with the weights of its first graph read from the safetensors file `weights` where possible.

    The exporter transposes weights, adapters change them, and the quantizer rounds them. Added nodes repeat those
    steps, and a runtime folds them into constants when it loads the graph.
    """
    graph, *other_graphs = model.card.graphs
    float32_model = onnx.load_from_string(model.graphs[get_graph_member_name(graph.name)])
    sources = _find_weight_sources(float32_model, weights, updates)
    graphs = dict(model.graphs)
    for member_name in {get_graph_member_name(graph.name, precision) for precision in graph.precisions}:
        graphs[member_name] = _link_graph(graphs[member_name], sources, weights.filename)
    return ModelArchive(replace(model.card, graphs=(replace(graph, weights=weights), *other_graphs)), graphs)


def _index_published_tensors(content: bytes) -> dict[bytes, int]:
    """Map the content of each tensor of a safetensors file to its offset."""
    data_offset = SAFETENSORS_LENGTH_BYTES + int.from_bytes(content[:SAFETENSORS_LENGTH_BYTES], "little")
    header = json.loads(content[SAFETENSORS_LENGTH_BYTES:data_offset])
    ranges = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
    return {content[data_offset + start : data_offset + end]: data_offset + start for start, end in ranges}


def _find_weight_sources(
    float32_model: onnx.ModelProto, weights: HubFile, updates: Sequence[LowRankUpdate]
) -> dict[str, _WeightSource]:
    published_content = download_verified_weights(weights).read_bytes()
    offsets = _index_published_tensors(published_content)
    updates_by_content = {update.merged.tobytes(): update for update in updates}
    sources = {}
    for tensor in float32_model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.nbytes < MIN_LINKED_BYTES:
            continue
        for is_transposed, candidate in ((False, values), (True, values.T)):
            content = candidate.tobytes()
            update = None if content in offsets else updates_by_content.get(content)
            offset = offsets.get(update.published.tobytes() if update else content)
            if offset is not None:
                sources[tensor.name] = _WeightSource(offset, candidate.shape, update, is_transposed)
                break
        else:  # The exporter folds a slice of a tensor, such as the position embeddings, into a constant.
            offset = published_content.find(values.tobytes())
            if offset >= 0:
                sources[tensor.name] = _WeightSource(offset, values.shape)
    return sources


def _link_graph(content: bytes, sources: dict[str, _WeightSource], filename: str) -> bytes:
    model = onnx.load_from_string(content)
    nodes: list[onnx.NodeProto] = []
    for tensor in list(model.graph.initializer):
        name = tensor.name
        float32_name = name.removesuffix("_quantized")
        source = sources.get(float32_name)
        if source is None:
            continue
        steps: list[tuple[str, list[str], dict[str, Any]]] = []  # operator, further inputs, attributes
        if source.update:
            factor_names = [f"{name}/up", f"{name}/down"]
            factors = (source.update.up, source.update.down)
            model.graph.initializer.extend(map(numpy_helper.from_array, factors, factor_names, strict=True))
            nodes.append(helper.make_node("MatMul", factor_names, [f"{name}/update"]))
            steps.append(("Add", [f"{name}/update"], {}))
        if source.is_transposed:
            steps.append(("Transpose", [], {}))
        if name != float32_name:
            steps += [("Div", [f"{float32_name}_scale"], {}), ("Round", [], {}), ("Cast", [], {"to": TensorProto.INT8})]

        value_names = [*(f"{name}/{index}" for index in range(len(steps))), name]
        for index, (operator, inputs, attributes) in enumerate(steps):
            nodes.append(
                helper.make_node(operator, [value_names[index], *inputs], [value_names[index + 1]], **attributes)
            )
        tensor.CopyFrom(_create_external_tensor(value_names[0], source, filename))
    nodes += model.graph.node
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _create_external_tensor(name: str, source: _WeightSource, filename: str) -> TensorProto:
    tensor = TensorProto(name=name, dims=source.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    byte_count = np.dtype(np.float32).itemsize * int(np.prod(source.shape))
    for key, value in {"location": filename, "offset": source.offset, "length": byte_count}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
