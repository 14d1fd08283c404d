"""Merging a model's graphs into one standard ONNX graph, from a uint8 RGB image to final boxes."""

import base64
from collections.abc import Collection, Iterable, Mapping

import msgspec
import onnx
from msgspec.structs import replace
from onnx import compose, helper
from onnx.external_data_helper import load_external_data_for_model

from boxwright.artifacts.card import GraphSpec, ModelCard
from boxwright.artifacts.hub import download_verified_weights
from boxwright.artifacts.model_file import (
    CARD_METADATA_KEY,
    ModelArchive,
    get_graph_member_name,
    get_graph_metadata_key,
)
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES, CROPS, IMAGE, MASKS, REGIONS
from boxwright.inference.backends.batching import list_batchable_graphs, make_first_axis_dynamic
from boxwright.onnx_graphs.batch_loop import create_batch_loop
from boxwright.onnx_graphs.processing_graphs import (
    PADDED_IMAGE,
    create_nms_graph,
    create_padding_graph,
    create_voting_graph,
)
from boxwright.onnx_graphs.value_info import strip_axis_names


def build_standalone_graph(model: ModelArchive, *, dynamic_batch: bool = False) -> bytes:
    """Return a serialized ONNX model that runs padding, the network, NMS and any mask head.

    The inputs of NMS and of the mask head are outputs too, and the metadata holds the card and the mask head's graph,
    so that Boxwright can load the file and run it with other thresholds.

    With `dynamic_batch`, the network runs on a whole batch, and box decoding and NMS loop over its images.
    """
    card = model.card
    onnx_models = {graph: _load_with_weights(model, graph) for graph in card.graphs}
    pre_nms_graphs = [graph for graph in card.graphs if not graph.after_nms]
    post_nms_graphs = [graph for graph in card.graphs if graph.after_nms]
    padding_graph = create_padding_graph(card.views.multiple, card.views.window)
    nms_graph = create_nms_graph(card.get_score_thresholds(), card.iou)

    def scope_model_graph(graph: GraphSpec) -> onnx.GraphProto:
        return _prefix_internal_names(onnx_models[graph].graph, graph.name, {IMAGE: PADDED_IMAGE})

    batchable_graphs = list_batchable_graphs(card)
    network_subgraphs = [
        _prefix_internal_names(padding_graph, padding_graph.name, {}),
        *map(scope_model_graph, batchable_graphs),
    ]
    per_image_subgraphs = [
        *map(scope_model_graph, pre_nms_graphs[len(batchable_graphs) :]),
        *_scope_suppression_graphs(nms_graph, card),
        *map(scope_model_graph, post_nms_graphs),
    ]
    all_inputs = [info for onnx_model in onnx_models.values() for info in onnx_model.graph.input]
    all_outputs = [info for onnx_model in onnx_models.values() for info in onnx_model.graph.output]
    post_nms_input_names = {info.name for graph in post_nms_graphs for info in onnx_models[graph].graph.input}
    pre_nms_outputs = _select_value_infos(all_outputs, {*pre_nms_graphs[-1].outputs, *post_nms_input_names})
    inputs = [*padding_graph.input, *_select_value_infos(all_inputs, {CROPS, REGIONS})]
    outputs = [*nms_graph.output, *_select_value_infos(all_outputs, {MASKS}), *pre_nms_outputs]
    if dynamic_batch:
        loop_graph = create_batch_loop(per_image_subgraphs, all_inputs, outputs)
        per_image_subgraphs = [loop_graph]
        outputs += loop_graph.output
        make_first_axis_dynamic([*inputs, *outputs])
    subgraphs = [*network_subgraphs, *per_image_subgraphs]
    merged_graph = helper.make_graph(
        nodes=[node for subgraph in subgraphs for node in subgraph.node],
        name="boxwright",
        inputs=inputs,
        outputs=outputs,
        initializer=[tensor for subgraph in subgraphs for tensor in subgraph.initializer],
    )
    primary_graph = card.graphs[0]
    merged_model = helper.make_model(
        merged_graph,
        opset_imports=onnx_models[primary_graph].opset_import,
        ir_version=onnx_models[primary_graph].ir_version,
        producer_name="boxwright",
    )

    exported_graph = GraphSpec(
        "exported",
        tuple(info.name for info in merged_graph.input),
        tuple(info.name for info in pre_nms_outputs),
        transformer=primary_graph.transformer,
    )
    # The merged graph treats each input as a whole image, so it cannot run crop by crop.
    exported_card = replace(card, graphs=(exported_graph, *post_nms_graphs), views=replace(card.views, crop_stride=0))
    metadata = {CARD_METADATA_KEY: msgspec.json.encode(exported_card).decode()}
    for graph in post_nms_graphs:
        metadata[get_graph_metadata_key(graph.name)] = base64.b64encode(onnx_models[graph].SerializeToString()).decode()
    helper.set_model_props(merged_model, metadata)
    return merged_model.SerializeToString()


def _scope_suppression_graphs(nms_graph: onnx.GraphProto, card: ModelCard) -> list[onnx.GraphProto]:
    """Return NMS, or for a model with box voting: NMS, voting, and NMS again."""
    if not card.voting_iou:
        return [_prefix_internal_names(nms_graph, nms_graph.name, {})]
    voting_graph = create_voting_graph(card.voting_iou, len(card.classes))
    kept_names = {info.name: f"kept_{info.name}" for info in nms_graph.output}
    voted_names = {CANDIDATE_BOXES: "voted_boxes", CANDIDATE_SCORES: "voted_scores"}
    return [
        _prefix_internal_names(nms_graph, "first_nms", kept_names),
        _prefix_internal_names(voting_graph, voting_graph.name, kept_names),
        _prefix_internal_names(nms_graph, nms_graph.name, voted_names),
    ]


def _load_with_weights(model: ModelArchive, graph: GraphSpec) -> onnx.ModelProto:
    """Parse one of the model's graphs, and embed any weights that it stores externally."""
    onnx_model = onnx.load_from_string(model.graphs[get_graph_member_name(graph.name)])
    if graph.weights:
        load_external_data_for_model(onnx_model, str(download_verified_weights(graph.weights).parent))
    return onnx_model


def _select_value_infos(infos: Iterable[onnx.ValueInfoProto], names: Collection[str]) -> list[onnx.ValueInfoProto]:
    """Return one declaration for each of `names` that occurs in `infos`."""
    infos_by_name = {info.name: info for info in infos if info.name in names}
    return [strip_axis_names(info) for info in infos_by_name.values()]


def _prefix_internal_names(graph: onnx.GraphProto, scope: str, renamed_inputs: Mapping[str, str]) -> onnx.GraphProto:
    """Prefix all names with `scope`, except those of inputs and outputs, which connect the subgraphs."""
    prefixed_graph = compose.add_prefix_graph(graph, f"{scope}/")
    external_names = {
        f"{scope}/{info.name}": renamed_inputs.get(info.name, info.name) for info in (*graph.input, *graph.output)
    }
    for node in prefixed_graph.node:
        node.input[:] = [external_names.get(name, name) for name in node.input]
        node.output[:] = [external_names.get(name, name) for name in node.output]
    return prefixed_graph
