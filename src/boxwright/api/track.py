"""`boxwright.track`"""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from boxwright.errors import BoxwrightError
from boxwright.filesystem import StrPath, require_existing_path, require_outside_inputs
from boxwright.images.discovery import find_images, is_image
from boxwright.images.video import DEFAULT_FRAME_RATE, MAX_STRIDE, Frame, read_frames
from boxwright.images.video_directories import read_image_frames
from boxwright.images.video_live import DEFAULT_READ_TIMEOUT, DEFAULT_RECONNECT_TIMEOUT, parse_live_source
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.inference.pipeline import FrameResults, detect_live_frames, detect_recorded_frames, wait_for_first_frame
from boxwright.inference.postprocessing import ClassSelection
from boxwright.tracking.outputs import TrackDirectory
from boxwright.tracking.regions import Coordinates
from boxwright.tracking.tracker import DEFAULT_MAX_AGE, Tracker
from boxwright.validation import require_between, require_extra


class TrackingRun(Iterator[Detections]):
    """An iterator over the tracked detections of each frame. `tracker` has the counts and events so far."""

    def __init__(self, tracker: Tracker, results: FrameResults, directory: TrackDirectory | None) -> None:
        self.tracker = tracker
        self._detections = _track_frames(tracker, results, directory)

    def __next__(self) -> Detections:
        return next(self._detections)

    def close(self) -> None:
        """Stop early: release the source and complete the output files. Dropping the iterator also does this."""
        self._detections.close()


def track(
    source: StrPath | int,
    model: StrPath | Detector | None = None,
    *,
    classes: ClassSelection | None = None,
    lines: Iterable[Coordinates] = (),
    zones: Iterable[Coordinates] = (),
    score: float | None = None,
    iou: float | None = None,
    size: int | None = None,
    stride: int = 1,
    fps: float = DEFAULT_FRAME_RATE,
    max_age: float = DEFAULT_MAX_AGE,
    read_timeout: float = DEFAULT_READ_TIMEOUT,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    out: StrPath | None = None,
    draw: bool = True,
    overwrite: bool = False,
    tile: int | None = None,
    threads: int | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision: str | None = None,
    merge: bool = False,
    crop_by_crop: bool = False,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
) -> TrackingRun:
    """Yield each frame's detections with `track_ids`. No frame is read or written until the result is iterated.

    `source` is a video file, a directory of frames at `fps`, a camera index, or an RTSP or HTTP URL. The keywords are
    the options of `boxwright track`; `lines` and `zones` hold the pixel coordinates of each `--line` and `--zone`.
    """
    require_extra("video", "av", "scipy")
    require_between("stride", stride, 1, MAX_STRIDE)
    require_between("iou", iou, 0, 1)
    live_source = parse_live_source(source, read_timeout, reconnect_timeout)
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
    # These calls validate their arguments before anything is written.
    detector.resolve_score_thresholds(score, classes)
    detector.resolve_input_size(size)
    tracker = Tracker(detector, lines=lines, zones=zones, score=score, max_age=max_age, fps=fps)
    options: dict[str, Any] = {"score": tracker.min_score, "iou": iou, "size": size, "classes": classes}

    path = None
    if live_source is not None:
        results = detect_live_frames(detector, live_source, stride, **options)
    elif isinstance(source, str | os.PathLike):
        path = require_existing_path(source)
        results = detect_recorded_frames(detector, _open_frames(path, fps, stride, detector), str(path), **options)
    else:
        raise BoxwrightError(
            f"track() takes a path, a camera index or a URL, not {type(source).__name__}. "
            "For frames in memory, use boxwright.Tracker."
        )
    if out is None:
        return TrackingRun(tracker, results, None)
    if path is not None:
        require_outside_inputs(Path(out), [path])
    return TrackingRun(tracker, results, TrackDirectory(Path(out), path, draw=draw, overwrite=overwrite))


def _open_frames(path: Path, fps: float, stride: int, detector: Detector) -> Generator[Frame]:
    if path.is_dir():
        return read_image_frames(find_images([path], natural_order=True), fps, stride, detector.card.imaging)
    if is_image(path):
        raise BoxwrightError(f"{path} is a single image. Pass a video, or the directory of its frames.")
    return read_frames(path, stride)


def _track_frames(tracker: Tracker, results: FrameResults, directory: TrackDirectory | None) -> Generator[Detections]:
    with wait_for_first_frame(results) as frame_results:
        tracked_results = ((frame, tracker.update(detections)) for frame, detections in frame_results)
        if directory is not None:
            yield from directory.save_results(tracker, tracked_results)
            return
        try:
            yield from (detections for _, detections in tracked_results)
        finally:
            tracker.finish()
