"""`boxwright.predict`"""

import os
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath, require_outside_inputs, to_path_list
from boxwright.images.decoding import ChannelOrder
from boxwright.images.discovery import find_images, is_image
from boxwright.images.sources import ImageSource, is_single_source
from boxwright.images.video import MAX_STRIDE, is_video
from boxwright.images.video_live import DEFAULT_READ_TIMEOUT, DEFAULT_RECONNECT_TIMEOUT, LiveSource, parse_live_source
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.inference.outputs.prediction_writer import save_predictions
from boxwright.inference.pipeline import FilePipeline, detect_live_frames
from boxwright.inference.postprocessing import ClassSelection
from boxwright.validation import require_between

MAX_SHARD_COUNT = 1_000_000


def predict(
    sources: ImageSource | Iterable[ImageSource] | int,
    model: StrPath | Detector | None = None,
    *,
    score: float | None = None,
    iou: float | None = None,
    size: int | None = None,
    tile: int | None = None,
    classes: ClassSelection | None = None,
    class_agnostic: bool = False,
    stride: int = 1,
    read_timeout: float = DEFAULT_READ_TIMEOUT,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    shard: tuple[int, int] | None = None,
    out: StrPath | None = None,
    draw: bool = True,
    crops: bool = False,
    csv: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision: str | None = None,
    merge: bool = False,
    crop_by_crop: bool = False,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
    channel_order: ChannelOrder = "rgb",
    on_error: Callable[[BoxwrightError], None] | None = None,
) -> Generator[Detections]:
    """Yield the detections of each image or video frame. No image is read or written until the result is iterated.

    `sources` are paths of images, videos and directories; or one camera index or stream URL; or, without `out`, any
    images that a `Detector` takes. The keywords are the options of `boxwright predict`, and `shard` is (I, N).
    `channel_order` and `on_error` are those of `Detector.stream`.
    """
    require_between("stride", stride, 1, MAX_STRIDE)
    for parameter, is_requested in {"crops": crops, "csv": csv}.items():
        if is_requested and out is None:
            raise BoxwrightError(
                f"{format_parameter(parameter, True)} needs a directory: add {format_parameter('out')}."
            )
    detector = resolve_detector(
        model,
        tile=tile,
        threads=threads,
        device=device,
        runtime=runtime,
        precision=precision,
        merge=merge,
        crop_by_crop=crop_by_crop,
        page=page,
        channels=channels,
        levels=levels,
    )
    # These calls also validate their arguments before anything is written.
    is_selected = np.isfinite(detector.resolve_score_thresholds(score, classes))
    selected_classes = [name for name, is_kept in zip(detector.classes, is_selected, strict=True) if is_kept]
    detector.resolve_input_size(size)
    require_between("iou", iou, 0, 1)
    options: dict[str, Any] = {
        "score": score,
        "iou": iou,
        "size": size,
        "classes": None if classes is None else sorted(selected_classes),
        "class_agnostic": class_agnostic,
    }

    source_iterable, are_paths = _inspect_sources(sources)
    if are_paths:
        source_iterable = list(source_iterable)
    pipeline = FilePipeline(detector=detector, options=options, stride=stride, on_error=on_error)
    output_options: dict[str, Any] = {"draw": draw, "crops": crops, "csv": csv, "overwrite": overwrite}
    live_source = _find_live_source(source_iterable, read_timeout, reconnect_timeout)
    if live_source is not None:
        if shard is not None:
            raise BoxwrightError(f"{format_parameter('shard')} divides files, so it cannot take {live_source.name}.")
        if out is None:
            return (detections for _, detections in detect_live_frames(detector, live_source, stride, **options))
        return save_predictions(pipeline, Path(out), [], [], live_source=live_source, **output_options)

    if not are_paths:
        if out is not None or shard is not None:
            parameter = format_parameter("shard" if out is None else "out")
            raise BoxwrightError(f"{parameter} needs sources that are paths, not images in memory.")
        results = detector.stream(source_iterable, channel_order=channel_order, on_error=on_error, **options)
        return (detections for detections in results)

    roots = to_path_list(source_iterable)
    paths = find_images(roots, lambda path: is_image(path) or is_video(path), natural_order=True)
    if shard is not None:
        paths = _select_shard(paths, shard)
    if out is None or not roots:
        return pipeline.detect_files(paths)

    output_directory = Path(out)
    if shard is not None:
        output_directory /= "shard-{}-of-{}".format(*shard)
        # Inside a source directory, one shard's drawings would be the next shard's input.
        require_outside_inputs(output_directory, roots)
    return save_predictions(pipeline, output_directory, roots, paths, **output_options)


def _inspect_sources(sources: Any) -> tuple[Iterable[Any], bool]:
    """Return the sources as an iterable, and whether they are paths. An iterator is judged by its first item."""
    if is_single_source(sources) or not isinstance(sources, Iterable):
        sources = [sources]
    known_sources = sources
    if not isinstance(sources, Collection):
        iterator = iter(sources)
        known_sources = list(islice(iterator, 1))
        sources = chain(known_sources, iterator)
    return sources, all(isinstance(source, str | os.PathLike) for source in known_sources)


def _find_live_source(sources: Iterable[Any], read_timeout: float, reconnect_timeout: float) -> LiveSource | None:
    """Return the camera or stream among `sources`, which must then be the only source."""
    if not isinstance(sources, list | tuple):
        return None
    for source in sources:
        live_source = parse_live_source(source, read_timeout, reconnect_timeout)
        if live_source is not None:
            if len(sources) > 1:
                raise BoxwrightError(f"{live_source.name} is a live source. Pass it without other sources.")
            return live_source
    return None


def _select_shard(paths: list[Path], shard: tuple[int, int]) -> list[Path]:
    shard_index, shard_count = shard
    if not (0 <= shard_index <= shard_count and 1 <= shard_count <= MAX_SHARD_COUNT):
        raise BoxwrightError(
            f"{format_parameter('shard', shard)} is out of range: in I/N, N must be between 1 and {MAX_SHARD_COUNT}, "
            "and I between 0 and N."
        )
    # Schedulers count from 0 or from 1. Shard 0 equals shard N, so either range covers every file once.
    return paths[(shard_index - 1) % shard_count :: shard_count]
