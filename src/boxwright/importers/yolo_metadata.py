"""Opening an Ultralytics ONNX export: its metadata, and the exports that are refused."""

import ast
import hashlib
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from msgspec import Meta, Struct

from boxwright.artifacts.card import InputLength, ModelSource
from boxwright.artifacts.model_file import CARD_METADATA_KEY, MAX_MEMBER_BYTES
from boxwright.errors import BoxwrightError, TooLargeError
from boxwright.filesystem import escape_surrogates

TASK_DESCRIPTIONS = {
    "pose": "a pose",
    "segment": "a segmentation",
    "obb": "an oriented-box (OBB)",
    "classify": "a classification",
    "semantic": "a semantic segmentation",
}
UNSUPPORTED_HEADS = {"RTDETRDecoder": "an RT-DETR", "WorldDetect": "a YOLO-World"}
QUANTIZED_OPERATORS = {"DequantizeLinear", "ConvInteger", "QLinearConv"}


class YoloMetadata(Struct, frozen=True):
    """The metadata that Ultralytics stores in an export, as Python literals."""

    names: Annotated[dict[int, str], Meta(min_length=1)]
    imgsz: tuple[InputLength, InputLength]  # (height, width)
    stride: InputLength  # of the coarsest level


class YoloExport(NamedTuple):
    model: onnx.ModelProto
    metadata: YoloMetadata
    source: ModelSource


def read_yolo_export(path: Path) -> YoloExport:
    """Read an ONNX file, and raise unless it is a floating-point Ultralytics detector."""
    if path.stat().st_size > MAX_MEMBER_BYTES:
        raise TooLargeError(f"{path} is over the limit of {MAX_MEMBER_BYTES // 2**30} GiB.")
    content = path.read_bytes()
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise BoxwrightError(f"{path} is not an ONNX file, or is damaged. Export it again.") from error
    properties = {entry.key: entry.value for entry in model.metadata_props}
    _require_supported_graph(path, model.graph, properties)
    try:
        literals = {key: ast.literal_eval(properties[key]) for key in YoloMetadata.__struct_fields__}
        metadata = msgspec.convert(literals, YoloMetadata)
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        raise BoxwrightError(
            f"{path} lacks valid Ultralytics metadata (names, imgsz and stride). "
            "Export it with: yolo export model=WEIGHTS.pt format=onnx"
        ) from error
    revision = f"sha256:{hashlib.sha256(content).hexdigest()}"
    source = ModelSource(escape_surrogates(path.name), revision, properties.get("license", "unknown"))
    return YoloExport(model, metadata, source)


def _require_supported_graph(path: Path, graph: onnx.GraphProto, properties: dict[str, str]) -> None:
    if CARD_METADATA_KEY in properties:
        raise BoxwrightError(f"{path} is already a Boxwright model. Use it as it is.")
    task = properties.get("task", "detect")
    if task != "detect":
        description = TASK_DESCRIPTIONS.get(task, f"a {task!r}")
        raise BoxwrightError(f"{path} is {description} model. Only detection models (task=detect) can be imported.")
    if properties.get("head") in UNSUPPORTED_HEADS:
        raise BoxwrightError(
            f"{path} is {UNSUPPORTED_HEADS[properties['head']]} model. "
            "Of Ultralytics' exports, only those of YOLOv8 to YOLO26 can be imported."
        )
    if any(node.op_type in QUANTIZED_OPERATORS for node in graph.node):
        raise BoxwrightError(f"{path} is quantized. Export it in float32; the import quantizes it.")
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in graph.initializer):
        raise BoxwrightError(f"{path} keeps its weights in another file. Save it as a single ONNX file.")
