"""Importing an Ultralytics ONNX export, YOLOv8 to YOLO26, without PyTorch.

The network is cut at the last convolutions of its head. That removes the anchor grid, which fixes the input size, and
any top-k or NMS, which fix the thresholds.
"""

import logging
import math
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import version_converter

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.artifacts.tensor_names import IMAGE
from boxwright.errors import BoxwrightError
from boxwright.geometry import convert, threshold
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.images.decoding import Pixels
from boxwright.images.transforms import round_up_to_multiple
from boxwright.importers.class_names import create_classes
from boxwright.importers.verification import (
    COMPARED_DETECTION_COUNT,
    ImportedModel,
    create_archive,
    generate_sample_images,
)
from boxwright.importers.yolo_decoding import LOGIT_MARGIN, MIN_DECODED_SCORE, create_decode_graph
from boxwright.importers.yolo_head import (
    UnrecognizedHeadError,
    find_decoded_output,
    find_head_levels,
    list_learned_convolutions,
    read_thresholds,
)
from boxwright.importers.yolo_metadata import YoloMetadata, read_yolo_export
from boxwright.importers.yolo_rewriting import (
    LUMA_WEIGHTS,
    convert_to_float32,
    make_spatial_axes_dynamic,
    remove_batch_axis,
    replace_input,
    replace_splits_by_convolutions,
)
from boxwright.onnx_graphs.graph_editing import (
    OPSET,
    create_model,
    create_probe_session,
    describe_graph,
    extract_subgraph,
    rename_tensors,
)

log = logging.getLogger(__name__)


def import_yolo_export(path: Path) -> ImportedModel:
    """Convert the ONNX file at `path` to a float32 model."""
    model, metadata, source = read_yolo_export(path)
    convert_to_float32(model.graph)
    batch_size, channel_count, static_height, _ = _get_input_shape(model)
    if channel_count not in (1, 3):
        raise BoxwrightError(f"{path} takes {channel_count} channels. Only RGB and grayscale models can be imported.")
    height, width = (round_up_to_multiple(length, metadata.stride) for length in metadata.imgsz)
    try:
        predict_with_source = _create_source_predictor(model)
        conv_names = [node.output[0] for node in list_learned_convolutions(model.graph)]
        example_inputs = _create_source_inputs(model, np.zeros((height, width, 3), np.uint8))
        conv_outputs = create_probe_session(model, conv_names)(example_inputs)
        conv_shapes = {name: output.shape for name, output in conv_outputs.items()}
        levels = find_head_levels(model.graph, conv_shapes, height, len(metadata.names))
    except UnrecognizedHeadError as error:
        raise BoxwrightError(
            f"{path} does not have the detection head of YOLOv8 to YOLO26 with {len(metadata.names)} classes."
        ) from error

    decode_graph = create_decode_graph(levels, len(metadata.names))
    head_names = [name for level in levels for name in (level.box_output, level.class_output)]
    network = _cut_network(model, dict(zip(head_names, decode_graph.input, strict=True)))
    if batch_size > 1:
        remove_batch_axis(network, batch_size)
    replace_input(network, channel_count)
    views = PreprocessConfig(max(height, width), metadata.stride)
    sample_images = generate_sample_images()
    if static_height:
        sample_images = [cv2.resize(image, (width, height)) for image in sample_images]
        dynamic_network = onnx.GraphProto()
        dynamic_network.CopyFrom(network)
        if make_spatial_axes_dynamic(dynamic_network, conv_shapes) and _accepts_other_size(dynamic_network, metadata):
            network = dynamic_network
        else:
            log.info("%s accepts only %dx%d px. An export with dynamic=True would be faster.", path, width, height)
            views = _create_fixed_size_config(width, height)

    replace_splits_by_convolutions(network)
    score_threshold, iou_threshold = read_thresholds(model.graph)
    card = ModelCard(
        family="ultralytics",
        backbone=Path(source.name).stem,
        classes=create_classes(metadata.names),
        views=views,
        score=score_threshold,
        iou=iou_threshold,
        source=source,
    )
    graphs = {describe_graph("network", network): network, describe_graph("decode", decode_graph): decode_graph}
    return ImportedModel(create_archive(card, graphs), predict_with_source, sample_images)


def _get_input_shape(model: onnx.ModelProto) -> list[int]:
    """Return (B, C, H, W), with 0 for a dynamic axis."""
    return [axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim]


def _create_source_inputs(model: onnx.ModelProto, pixels: Pixels) -> dict[str, NDArray[np.float32]]:
    batch_size, channel_count, _, _ = _get_input_shape(model)
    channels = pixels @ np.array(LUMA_WEIGHTS)[:, None] if channel_count == 1 else pixels
    image = (channels.transpose(2, 0, 1) / 255).astype(np.float32)
    return {model.graph.input[0].name: np.stack([image] * max(batch_size, 1))}


def _create_source_predictor(model: onnx.ModelProto) -> Callable[[Pixels], ScoredBoxes]:
    """Read the source's boxes and scores before its NMS, whose score threshold could leave nothing to compare."""
    decoded_output = find_decoded_output(model.graph)
    session = create_probe_session(model, [decoded_output.name])

    def predict(pixels: Pixels) -> ScoredBoxes:
        rows = session(_create_source_inputs(model, pixels))[decoded_output.name][0].T
        boxes = rows[:, :4] if decoded_output.has_corners else convert(rows[:, :4], "cxcywh", "xyxy")
        scores = rows[:, 4:]
        # Only scores well inside the range that the decode graph keeps are compared.
        min_score = min(2 * MIN_DECODED_SCORE, float(scores.max()) * math.exp(-LOGIT_MARGIN / 2))
        return threshold(boxes, scores, min_score, COMPARED_DETECTION_COUNT)

    return predict


def _cut_network(model: onnx.ModelProto, outputs: dict[str, onnx.ValueInfoProto]) -> onnx.GraphProto:
    """Return the graph up to the keys of `outputs`, which take its values' names and shapes, in `OPSET`."""
    declarations = [onnx.ValueInfoProto(name=name, type=info.type) for name, info in outputs.items()]
    for declaration in declarations:
        declaration.type.tensor_type.shape.dim[0].Clear()  # The source may be batched.
    graph = extract_subgraph(model.graph, model.graph.input, declarations)
    cut_model = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    network = version_converter.convert_version(cut_model, OPSET).graph
    rename_tensors(network, {name: info.name for name, info in outputs.items()})
    network.ClearField("value_info")  # The converter infers the shapes at the exported size.
    network.ClearField("output")
    network.output.extend(outputs.values())
    return network


def _accepts_other_size(network: onnx.GraphProto, metadata: YoloMetadata) -> bool:
    pixels = np.zeros((1, 3 * metadata.stride, 5 * metadata.stride, 3), np.uint8)
    try:
        create_probe_session(create_model(network), [info.name for info in network.output])({IMAGE: pixels})
    except Exception:  # ONNX Runtime's exceptions have no narrower base class.
        return False
    return True


def _create_fixed_size_config(width: int, height: int) -> PreprocessConfig:
    if width == height:  # Format 1 can express a square.
        return PreprocessConfig(width, multiple=width, fixed=True)
    return PreprocessConfig(max(width, height), multiple=1, fixed=True, shape=(width, height))
