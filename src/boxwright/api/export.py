"""`boxwright.export`"""

import logging
from pathlib import Path

from msgspec.structs import replace

from boxwright.artifacts.bundled import resolve_model_path
from boxwright.artifacts.card import PreprocessConfig
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name
from boxwright.data.loading import read_dataset
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath
from boxwright.inference.loading import parse_exported_model, read_model
from boxwright.onnx_graphs.verification import report_int8_parity, verify_batched_export, verify_float32_export
from boxwright.output_files import require_replaceable, write_output_file
from boxwright.validation import require_between, require_extra

log = logging.getLogger(__name__)


def export(
    model: StrPath,
    out: StrPath,
    *,
    score: float | None = None,
    iou: float | None = None,
    int8: bool = False,
    calibrate: StrPath | None = None,
    dynamic_batch: bool = False,
) -> Path:
    """Write `model` as one standard ONNX graph, from a uint8 RGB image to final boxes, and return its path.

    The graph is verified against the model first. `score` and `iou` are the thresholds to build into it, by default
    the model's. `int8` needs a dataset to `calibrate` on. With `dynamic_batch`, the graph takes any number of images
    of one size. `out` is replaced only if it is an unmodified export.
    """
    require_extra("export", "onnx", "onnxruntime")
    from boxwright.onnx_graphs.quantization import load_calibration_inputs, quantize_graph
    from boxwright.onnx_graphs.standalone import build_standalone_graph

    require_between("score", score, 0, 1)
    require_between("iou", iou, 0, 1)
    model_path = resolve_model_path(model)
    output_path = Path(out)
    if output_path.suffix.lower() != ".onnx":
        raise BoxwrightError(f"{format_parameter('out', str(out))} must end in .onnx.")
    if model_path.suffix.lower() == ".onnx":
        raise BoxwrightError(f"{model_path} is already an export. Give the run directory or its model file.")
    if int8 != (calibrate is not None):
        raise BoxwrightError(
            f"{format_parameter('int8', True)} and {format_parameter('calibrate')}, the dataset to calibrate on, "
            "must be given together."
        )
    require_replaceable(output_path, "out")

    source_model = read_model(model_path)
    card = source_model.card
    if dynamic_batch and card.views.search:
        raise BoxwrightError(
            f"{format_parameter('dynamic_batch', True)} is not supported for the family {card.family}, "
            "whose graph takes the proposals of one image."
        )
    if iou is not None:
        card = replace(card, iou=iou)
    if score is not None:
        card = replace(card, score=score, thresholds={})
    graphs = dict(source_model.graphs)
    if calibrate is not None:
        image_paths = [sample.path for sample in read_dataset(calibrate).samples]
        primary_graph = card.graphs[0]
        member_name = get_graph_member_name(primary_graph.name)
        calibration_inputs = load_calibration_inputs(card, image_paths)
        graphs[member_name] = quantize_graph(primary_graph, graphs[member_name], calibration_inputs)

    content = build_standalone_graph(ModelArchive(card, graphs), dynamic_batch=dynamic_batch)
    exported_model = parse_exported_model(content, output_path)
    if int8:
        report_int8_parity(source_model, exported_model, image_paths)
    else:
        verify_float32_export(source_model, exported_model)
    if dynamic_batch:
        # Dynamic quantization shares its scales across a batch, so the float32 graph is checked.
        float32_content = build_standalone_graph(source_model, dynamic_batch=True) if int8 else content
        verify_batched_export(parse_exported_model(float32_content, output_path))
    write_output_file(output_path, content, "out")
    _log_host_requirements(card.views)
    return output_path


def _log_host_requirements(config: PreprocessConfig) -> None:
    """Describe the preprocessing that the graph leaves to the program that runs it."""
    if config.shape:
        verbs = {"stretch": "stretch each image to", "fit": "scale each image to fit", "letterbox": "letterbox to"}
        log.info("The host must %s %dx%d px.", verbs[config.resize], *config.shape)
    if config.short_side:
        log.info(
            "The host must scale the short side to %d px, or the long side to %d px if that is smaller.",
            config.short_side,
            config.size,
        )
    if config.search:
        crops_text = f", and those regions warped to {config.crop} px as 'crops'" if config.crop else ""
        log.info("The host must pass the first %d selective search boxes as 'regions'%s.", config.proposals, crops_text)
    if config.tile:
        log.info("The graph processes one tile. The host must split images into overlapping %d px tiles.", config.tile)
    if config.pyramid:
        log.info(
            "The graph processes one pyramid level. The host must run it at long sides of %s px, stretched so that "
            "boxes with height-to-width ratios of %s become square, and merge the results by NMS.",
            ", ".join(str(round(config.size * scale)) for scale in config.pyramid),
            ", ".join(f"{aspect_ratio:g}" for aspect_ratio in config.aspects),
        )
