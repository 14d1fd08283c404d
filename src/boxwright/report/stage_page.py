"""The page of `inspect`: a sequence of stages, each drawn as images with boxes and score maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.geometry import convert
from boxwright.images.colors import get_class_color
from boxwright.images.decoding import Pixels
from boxwright.images.drawing import encode_image, place_captions
from boxwright.images.transforms import compute_scaled_size, resize_pixels
from boxwright.report.plots import Heatmap
from boxwright.report.rendering import format_data_url, render_template

MAX_EMBEDDED_IMAGE_SIZE = 1100
MAX_DRAWN_BOXES = 1000  # of one layer
MAX_DRAWN_CAPTIONS = 40  # of one layer
CANVAS_SIZE = 400  # the long side of a panel, in SVG units
CAPTION_CHARACTER_WIDTH = 8  # in SVG units, at the font size of stages.css
CAPTION_HEIGHT = 16
MAX_CAPTION_LENGTH = 28


class BoxLayer(NamedTuple):
    """Boxes in one style, by descending priority. `labels` select class colors; `descriptions` are tooltips."""

    boxes: NDArray[np.floating]  # (N, 4)
    style: Literal["bold", "thin", "dashed", "grid"] = "bold"  # Bold boxes also show their descriptions as captions.
    labels: Sequence[int] = ()
    descriptions: Sequence[str] = ()


class Frame(NamedTuple):
    """One state of a panel."""

    caption: str
    layers: Sequence[BoxLayer] = ()


@dataclass(frozen=True, eq=False)
class Panel:
    """An image with overlays in its pixel coordinates. With several frames, a slider selects one."""

    pixels: Pixels
    frames: Sequence[Frame]
    initial_frame_index: int = 0
    slider_label: str = ""
    heatmap: Heatmap | None = None
    width_fraction: float = 1.0  # of its column


@dataclass(frozen=True)
class Stage:
    """A section of the page. `name` is its HTML id, and `table` starts with the header row."""

    name: str
    title: str
    description: str
    panels: Sequence[Panel]
    panel_size: Literal["tiny", "small", "large", "full"] = "large"
    legend: Mapping[int, str] = field(default_factory=dict)  # class names by label
    table: Sequence[Sequence[str]] = ()


def render_stage_page(title: str, subtitle: str, stages: Sequence[Stage], layers: Sequence[Mapping[str, Any]]) -> bytes:
    """Render one self-contained HTML page. `layers` are the JSON objects of the network's layer table."""
    # An image that several panels share is embedded once.
    images = {id(panel.pixels): panel.pixels for stage in stages for panel in stage.panels}
    image_indices = {key: index for index, key in enumerate(images)}
    return render_template(
        "stages.html",
        title=title,
        subtitle=subtitle,
        stages=stages,
        layers=layers,
        image_urls=[_encode_pixels(pixels) for pixels in images.values()],
        lay_out_panel=lambda panel: _lay_out_panel(panel) | {"image_index": image_indices[id(panel.pixels)]},
        format_class_color=_format_class_color,
    )


def _encode_data_url(pixels: Pixels, image_format: str) -> str:
    content = encode_image(Image.fromarray(pixels), f".{image_format}")
    return format_data_url(content, image_format)


def _encode_pixels(pixels: Pixels) -> str:
    height, width = pixels.shape[:2]
    if max(height, width) > MAX_EMBEDDED_IMAGE_SIZE:
        pixels = resize_pixels(pixels, compute_scaled_size((width, height), MAX_EMBEDDED_IMAGE_SIZE))
    return _encode_data_url(pixels, "jpeg")


def _encode_heatmap(heatmap: Heatmap) -> str:
    """Encode each cell with the color of its highest-scoring class, and that score as its opacity."""
    palette = np.array([get_class_color(label) for label in range(heatmap.scores.shape[2])], np.uint8)
    opacities = (255 * heatmap.scores.max(2).clip(0, 1)).astype(np.uint8)
    return _encode_data_url(np.dstack([palette[heatmap.scores.argmax(2)], opacities]), "png")


def _format_class_color(label: int) -> str:
    return f"#{bytes(get_class_color(label)).hex()}"


def _lay_out_panel(panel: Panel) -> dict[str, Any]:
    """Return the panel's geometry in SVG units."""
    height, width = panel.pixels.shape[:2]
    canvas_size = compute_scaled_size((width, height), CANVAS_SIZE)
    scale = np.tile(np.divide(canvas_size, (width, height)), 2)
    heatmap = None
    if panel.heatmap:
        xywh = convert(panel.heatmap.extent * scale, "xyxy", "xywh")
        heatmap = {"url": _encode_heatmap(panel.heatmap), "xywh": xywh.round(2).tolist()}
    frames = [[_lay_out_layer(layer, scale, canvas_size) for layer in frame.layers] for frame in panel.frames]
    return {"size": canvas_size, "heatmap": heatmap, "frames": frames}


def _lay_out_layer(layer: BoxLayer, scale: NDArray[np.float64], canvas_size: tuple[int, int]) -> dict[str, Any]:
    boxes = layer.boxes[:MAX_DRAWN_BOXES] * scale
    rectangles = [
        {
            "xywh": xywh,
            "color": _format_class_color(layer.labels[index]) if layer.labels else None,
            "description": layer.descriptions[index] if layer.descriptions else None,
        }
        for index, xywh in enumerate(convert(boxes, "xyxy", "xywh").round(1).tolist())
    ]
    captions = []
    if layer.style == "bold":
        texts = [_shorten_caption(text) for text in layer.descriptions[:MAX_DRAWN_CAPTIONS]]
        sizes = [(CAPTION_CHARACTER_WIDTH * len(text), CAPTION_HEIGHT) for text in texts]
        positions = place_captions(boxes[: len(texts)], sizes, canvas_size, 1)
        for text, position, rectangle in zip(texts, positions, rectangles, strict=False):
            if position is not None:
                captions.append({"text": text, "position": position, "color": rectangle["color"]})
    return {"style": layer.style, "rectangles": rectangles, "captions": captions}


def _shorten_caption(text: str) -> str:
    """Elide the middle of a long caption, since its score is at the end."""
    half_length = MAX_CAPTION_LENGTH // 2
    return text if len(text) <= MAX_CAPTION_LENGTH else f"{text[:half_length]}…{text[-half_length:]}"
