"""`boxwright.inspect`"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from boxwright.artifacts.bundled import is_bundled_model
from boxwright.artifacts.card import MAX_INPUT_SIZE
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath
from boxwright.geometry import clip
from boxwright.images.decoding import decode_image
from boxwright.images.sources import ImageSource, buffer_source, get_source_name
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.output_files import require_replaceable, write_output_file
from boxwright.validation import require_between, require_extra

if TYPE_CHECKING:
    from boxwright.analysis.inspectors import Inspector
    from boxwright.analysis.layer_summary import LayerSummary
    from boxwright.report.stage_page import Stage

log = logging.getLogger(__name__)

PAGE_SUFFIXES = (".html", ".htm")
OUTPUT_SUFFIXES = (*PAGE_SUFFIXES, ".png", ".jpg", ".svg", ".pdf")


def inspect(
    network: StrPath | Detector,
    *,
    size: int | tuple[int, int] | None = None,
    image: ImageSource | None = None,
    out: StrPath | None = None,
    layer: str | None = None,
    cell: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Summarize the layers of a model, a timm classifier, `overfeat-fast` or `overfeat-accurate`.

    `size` is the input's (height, width). With `image`, only its long side applies, and `out` is written. An .html
    file shows each stage of the prediction; an image or PDF file shows the class score maps. Both show the receptive
    field of `cell` (row, column) of `layer`, by default the center cell of the last feature map.
    """
    require_extra("train", "torch", "timm", "matplotlib")
    if (image is None) != (out is None) or (image is None and (layer or cell)):
        raise BoxwrightError(
            f"A figure needs both {format_parameter('image')} and {format_parameter('out')}, "
            f"and {format_parameter('layer')} and {format_parameter('cell')} apply only to a figure."
        )
    size = (size, size) if isinstance(size, int) else size
    for length in size or ():
        require_between("size", length, 1, MAX_INPUT_SIZE)
    if out is not None:
        _validate_output_path(Path(out), image)
    name = network.name if isinstance(network, Detector) else str(network)
    long_side = max(size) if size else None
    source = None if image is None else buffer_source(image)
    if not isinstance(network, str) or Path(network).exists() or is_bundled_model(network):
        network = resolve_detector(network)
    if isinstance(network, Detector) and network.card.source:
        if source is None or out is None or not _is_page(Path(out)) or layer or cell:
            raise BoxwrightError(
                f"{name} was imported from {network.card.source.name}, so it has ONNX graphs but no layers to inspect. "
                f"Pass only {format_parameter('image')} and an .html file as {format_parameter('out')} "
                "to see its boxes before and after NMS."
            )
        return _inspect_imported_model(network, source, Path(out), long_side)

    inspector = _create_inspector(network)
    if source is None or out is None:
        return _summarize_network(inspector, name, size or inspector.default_size)[0]
    return _inspect_image(inspector, name, source, Path(out), long_side, layer, cell)


def _is_page(output_path: Path) -> bool:
    return output_path.suffix.lower() in PAGE_SUFFIXES


def _validate_output_path(output_path: Path, source: ImageSource | None) -> None:
    parameter = format_parameter("out", output_path)
    if output_path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise BoxwrightError(f"{parameter} must end in one of: {', '.join(OUTPUT_SUFFIXES)}.")
    if isinstance(source, str | Path) and output_path.resolve() == Path(source).resolve():
        raise BoxwrightError(f"{parameter} would replace the input image. Choose another path.")
    require_replaceable(output_path, "out")


def _create_inspector(network: Detector | str) -> Inspector:
    from boxwright.analysis.inspectors import DetectorInspector, OverFeatInspector, TimmInspector
    from boxwright.nn.backbones.plain_cnn import ARCHITECTURES

    if isinstance(network, Detector):
        return DetectorInspector(network)
    return OverFeatInspector(network) if network in ARCHITECTURES else TimmInspector(network)


def _summarize_network(
    inspector: Inspector, name: str, size: tuple[int, int]
) -> tuple[dict[str, Any], list[LayerSummary]]:
    """Return the result of `inspect` for an input of (height, width), and the layer summaries in it."""
    summaries, flops = inspector.summarize(size)
    parameters = list(inspector.module.parameters())
    result = {
        "network": name,
        "size": list(size),
        "parameters": sum(parameter.numel() for parameter in parameters),
        "bytes": sum(parameter.nbytes for parameter in parameters),
        "flops": flops,
        "layers": [summary.to_json() for summary in summaries],
    }
    return result, summaries


def _inspect_image(
    inspector: Inspector,
    name: str,
    source: ImageSource,
    output_path: Path,
    long_side: int | None,
    layer_name: str | None,
    cell: tuple[int, int] | None,
) -> dict[str, Any]:
    """Write the page or the figure, and return the result of `inspect`."""
    from boxwright.analysis.layer_summary import select_cell
    from boxwright.analysis.stages.common import describe_receptive_field
    from boxwright.report.plots import encode_figure, plot_score_maps

    image = decode_image(source, options=inspector.decode_options)
    view = inspector.create_view(image, long_side)
    result, summaries = _summarize_network(inspector, name, (view.pixels.shape[0], view.pixels.shape[1]))
    layer, (row, column) = select_cell(summaries, layer_name, cell)
    receptive_box = view.placement.to_image(np.array(layer.compute_receptive_box(row, column)))
    patch = clip(receptive_box, image.size).round(1).tolist()
    result |= {"layer": layer.name, "cell": [row, column], "patch": patch}
    caption = f"Cell {row}, {column} of {layer.name}"
    if _is_page(output_path):
        stages = inspector.describe_stages(source, image, long_side)
        stages.append(describe_receptive_field(image.pixels, patch, caption))
        return _write_page(output_path, source, stages, result)

    heatmaps = inspector.compute_heatmaps(image, long_side)
    if not heatmaps:
        log.info("This network has no trained score maps, so only the receptive field is drawn.")
    figure = plot_score_maps(image.pixels, patch, caption, heatmaps, inspector.class_names)
    write_output_file(output_path, encode_figure(figure, output_path.suffix), "out")
    return result


def _inspect_imported_model(
    detector: Detector, source: ImageSource, output_path: Path, long_side: int | None
) -> dict[str, Any]:
    from boxwright.analysis.stages.pipeline import describe_prediction

    image = decode_image(source, options=detector.card.imaging)
    stages = describe_prediction(detector, source, image, long_side)
    return _write_page(output_path, source, stages, {"network": detector.name, "layers": []})


def _write_page(output_path: Path, source: ImageSource, stages: list[Stage], result: dict[str, Any]) -> dict[str, Any]:
    """Write the page, and return `result` with the names of the stages."""
    from boxwright.report.stage_page import render_stage_page

    # Only file names are shown, since the page may be shared.
    title = Path(get_source_name(source) or "Image").name
    subtitle = f"The stages of {Path(result['network']).name}"
    write_output_file(output_path, render_stage_page(title, subtitle, stages, result["layers"]), "out")
    return result | {"stages": [stage.name for stage in stages]}
