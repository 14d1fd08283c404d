"""The plots of `inspect` and `compare`."""

import io
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from numpy.typing import NDArray
from PIL import Image

from boxwright.filesystem import escape_surrogates
from boxwright.images.decoding import Pixels

MAX_PLOTTED_CLASSES = 3
MAX_PLOTTED_LEVELS = 8
PANEL_INCHES = 2.2
THUMBNAIL_SIZE = 500
TEXT_STYLE: dict[str, Any] = {"parse_math": False, "fontsize": 9}  # A class name may contain dollar signs.


class Heatmap(NamedTuple):
    """A score map, and the box that it spans in the original image."""

    title: str
    scores: NDArray[np.float32]  # (rows, columns, C)
    extent: tuple[float, float, float, float]


def encode_figure(figure: Figure, suffix: str) -> bytes:
    """Render `figure` in the format of a file suffix such as ".png"."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Matplotlib warns about each glyph that its font lacks.
        figure.savefig(buffer, format=suffix.removeprefix(".").lower(), dpi=110)
    return buffer.getvalue()


def _create_image_grid(row_count: int, column_count: int, image_shape: Sequence[int]) -> tuple[Figure, Any]:
    panel_height = PANEL_INCHES * float(np.clip(image_shape[0] / image_shape[1], 0.3, 2)) + 0.25
    if column_count == 1:  # A single column is drawn at twice the size.
        panel_height *= 2
    figure = Figure((PANEL_INCHES * max(column_count, 2), panel_height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    return figure, axes


def plot_score_maps(
    pixels: Pixels,
    receptive_field: Sequence[float],
    caption: str,
    heatmaps: Sequence[Heatmap],
    class_names: Sequence[str],
) -> Figure:
    """Plot the `receptive_field` box on the image, then one column per level and one row per high-scoring class."""
    heatmaps = sorted(heatmaps, key=lambda heatmap: -heatmap.scores.max())[:MAX_PLOTTED_LEVELS]
    heatmaps.sort(key=lambda heatmap: -heatmap.scores.size)
    labels = []
    if heatmaps:
        class_scores = np.stack([heatmap.scores.max((0, 1)) for heatmap in heatmaps]).max(0)
        labels = np.argsort(-class_scores)[:MAX_PLOTTED_CLASSES].tolist()
    figure, axes = _create_image_grid(max(len(labels), 1), 1 + len(heatmaps), pixels.shape)
    height, width = pixels.shape[:2]
    thumbnail = np.asarray(Image.fromarray(pixels).reduce(max(max(width, height) // THUMBNAIL_SIZE, 1)))
    image_extent = (0, width, height, 0)

    left, top, right, bottom = receptive_field
    axes[0, 0].imshow(thumbnail, extent=image_extent)
    axes[0, 0].add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="yellow", linewidth=3))
    axes[0, 0].set_title(escape_surrogates(caption), **TEXT_STYLE)
    for row, label in zip(axes, labels, strict=False):
        row[1].set_ylabel(class_names[label], **TEXT_STYLE)
        for axis, heatmap in zip(row[1:], heatmaps, strict=True):
            left, top, right, bottom = heatmap.extent
            scores = heatmap.scores[..., label]
            axis.imshow(thumbnail.mean(2), cmap="gray", extent=image_extent)
            axis.imshow(scores, "inferno", vmin=0, vmax=1, alpha=0.7, extent=(left, right, bottom, top))
            axis.set(xlim=image_extent[:2], ylim=image_extent[2:])
            axis.set_title(f"{heatmap.title}: max {scores.max():.2f}", **TEXT_STYLE)
    return figure


def plot_accuracy_against_latency(results: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot each family's `voc_11_point` against its `milliseconds`."""
    figure = Figure((7, 4.2), layout="constrained")
    axis = figure.subplots()
    for result, marker in zip(results, cycle("osD^vPX*")):
        axis.scatter(result["milliseconds"], result["voc_11_point"] or 0, s=70, marker=marker, label=result["family"])
    figure.legend(loc="outside right upper", frameon=False)
    axis.set(xscale="log", xlabel="Latency from file to boxes (ms)", ylabel="11-point mAP", ylim=(0, 1.05))
    axis.xaxis.set(
        major_formatter=ScalarFormatter(), minor_formatter=NullFormatter(), major_locator=LogLocator(subs=(1, 2, 5))
    )
    latencies = [result["milliseconds"] for result in results]
    axis.set_xlim(min(latencies) / 2, max(latencies) * 2)
    axis.grid(alpha=0.3)
    return figure


def plot_detection_gallery(images_by_title: Mapping[str, Sequence[Image.Image]]) -> Figure:
    """Plot one row of images for each title."""
    first_row = next(iter(images_by_title.values()))
    figure, axes = _create_image_grid(len(images_by_title), len(first_row), first_row[0].size[::-1])
    figure.set_size_inches(1.6 * figure.get_size_inches())
    for row, (title, images) in zip(axes, images_by_title.items(), strict=True):
        row[0].set_ylabel(title, **TEXT_STYLE)
        for axis, image in zip(row, images, strict=True):
            axis.imshow(image)
    return figure
