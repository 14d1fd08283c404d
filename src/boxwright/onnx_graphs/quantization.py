"""Post-training int8 quantization of float32 graphs."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from boxwright.artifacts.card import GraphSpec, ModelCard
from boxwright.artifacts.tensor_names import IMAGE
from boxwright.images.decoding import decode_image
from boxwright.inference.backends.base import Tensors
from boxwright.inference.preprocessing import select_input_builder
from boxwright.onnx_graphs.conv_quantization import quantize_convolutions
from boxwright.subsampling import subsample_evenly

CALIBRATION_IMAGE_COUNT = 16
MAX_LEVEL_CROP_SIZE = 384  # in pixels; calibrating on whole pyramid levels would take much of a short time budget


def load_calibration_inputs(card: ModelCard, image_paths: Sequence[Path]) -> Iterator[Tensors]:
    """Yield the model's input tensors for an evenly spaced subset of the images."""
    input_builder = select_input_builder(card.views)
    input_size = card.views.size
    for path in subsample_evenly(image_paths, CALIBRATION_IMAGE_COUNT):
        image = decode_image(path, input_builder.get_decode_size(input_size), card.imaging)
        tensors = next(input_builder.build_inputs(input_builder.create_view(image, input_size))).tensors
        yield {IMAGE: _crop_center(tensors[IMAGE])} if card.views.pyramid else tensors


def _crop_center(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    top, left = (max(length - MAX_LEVEL_CROP_SIZE, 0) // 2 for length in images.shape[1:3])
    return np.ascontiguousarray(images[:, top : top + MAX_LEVEL_CROP_SIZE, left : left + MAX_LEVEL_CROP_SIZE])


def quantize_graph(graph: GraphSpec, content: bytes, calibration_inputs: Iterable[Tensors] = ()) -> bytes:
    """Return the int8 version of the serialized float32 graph `content`.

    A transformer is quantized dynamically. A convolutional graph is quantized statically, with activation ranges
    measured on `calibration_inputs`.
    """
    model = onnx.load_from_string(content)
    if graph.transformer:
        return _quantize_transformer(model)
    quantize_convolutions(model, graph, calibration_inputs)
    return model.SerializeToString()


def _quantize_transformer(model: onnx.ModelProto) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    matmul_names = [node.name for node in model.graph.node if node.op_type == "MatMul"]
    with _suppress_quantizer_logging(), tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "int8.onnx")
        quantize_dynamic(
            model,
            output_path,
            op_types_to_quantize=["MatMul"],
            # In DINOv2, the first of twelve blocks causes about a third of the quantization error.
            nodes_to_exclude=matmul_names[: len(matmul_names) // 9],
            per_channel=True,
            reduce_range=True,  # 7-bit weights; see `conv_quantization.MAX_DENSE_WEIGHT`.
        )
        return output_path.read_bytes()


@contextmanager
def _suppress_quantizer_logging() -> Iterator[None]:
    """Drop ONNX Runtime's messages to the root logger, and keep it from installing a handler there."""
    root_logger = logging.getLogger()
    null_handler = logging.NullHandler()

    def is_from_other_library(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname

    root_logger.addHandler(null_handler)
    root_logger.addFilter(is_from_other_library)
    try:
        yield
    finally:
        root_logger.removeFilter(is_from_other_library)
        root_logger.removeHandler(null_handler)
