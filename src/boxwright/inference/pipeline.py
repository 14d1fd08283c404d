"""Running a detector over image files, videos and live sources.

A video is a stream of (frame, detections) pairs, which any number of stages can consume or transform in order.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from boxwright.concurrency import map_with_prefetch, prefetch_iterator
from boxwright.errors import BoxwrightError
from boxwright.images.video import Frame, is_video, read_frames
from boxwright.images.video_live import LiveSource
from boxwright.inference.backends.session_pool import get_request_thread_count
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.inference.outputs.image_files import ImageFileWriter
from boxwright.inference.outputs.result_store import Source
from boxwright.progress import open_progress_bar

type FrameResults = Generator[tuple[Frame, Detections]]


def detect_recorded_frames(detector: Detector, frames: Generator[Frame], name: str, **options: Any) -> FrameResults:
    """Yield each frame of the video `name` with its detections, and report progress. `options` are those of a call.

    Frames are decoded and detected ahead on threads. An error of `frames` is raised after all earlier frames.
    """
    read_error = None

    def generate_frames() -> Generator[Frame]:
        nonlocal read_error
        try:
            yield from prefetch_iterator(frames)
        except BoxwrightError as error:
            read_error = error

    detect = partial(_detect_in_frame, detector, name, options)
    thread_count = 1 if detector.card.views.tile else get_request_thread_count()  # Tiles have threads of their own.
    with (
        open_progress_bar(Path(name).name) as update_progress,
        closing(generate_frames()) as prefetched_frames,
        closing(map_with_prefetch(detect, prefetched_frames, thread_count)) as results,
    ):
        for frame, detections in results:
            update_progress(frame.progress, f"frame {frame.frame_index}")
            yield frame, detections
    if read_error is not None:
        raise read_error


def detect_live_frames(detector: Detector, source: LiveSource, stride: int, **options: Any) -> FrameResults:
    """Yield the newest frame of `source` with its detections, each time that the caller asks for one."""
    with closing(source.read_frames(stride)) as frames:
        for frame in frames:
            yield _detect_in_frame(detector, source.name, options, frame)


def _detect_in_frame(
    detector: Detector, name: str, options: Mapping[str, Any], frame: Frame
) -> tuple[Frame, Detections]:
    return frame, replace(detector(frame.pixels, **options), image=name, frame=frame.frame_index, time=frame.time)


@contextmanager
def wait_for_first_frame(results: FrameResults) -> Iterator[Iterator[tuple[Frame, Detections]]]:
    """Yield all of `results` once the first has arrived, so that an unreadable source fails before any write."""
    with closing(results):
        yield chain(list(islice(results, 1)), results)


@dataclass(frozen=True, kw_only=True)
class FilePipeline:
    """Detection over a sequence of image and video files, in order."""

    detector: Detector
    options: Mapping[str, Any]  # of `Detector.stream`
    stride: int
    on_error: Callable[[BoxwrightError], None] | None  # If None, an unreadable file raises.
    failures: dict[str, str] = field(default_factory=dict)  # the error message of each unreadable file so far

    def detect_files(self, paths: Sequence[Path]) -> Generator[Detections]:
        """Yield the detections of each image and video frame."""
        for is_video_group, group in groupby(paths, is_video):
            if is_video_group:
                for path in group:
                    yield from (detections for _, detections in self._detect_video(path))
            else:
                image_paths = list(group)
                yield from self._skip_failures(
                    image_paths, self.detector.stream_with_errors(image_paths, **self.options)
                )

    def detect_and_save_files(self, sources: Sequence[Source], writer: ImageFileWriter) -> Generator[Detections]:
        """Like `detect_files`, but yield each result after `writer` has written its image files."""
        for is_video_group, group in groupby(sources, lambda source: is_video(Path(source.image))):
            if is_video_group:
                for source in group:
                    with closing(self._detect_video(Path(source.image))) as results:
                        yield from writer.save_video(source.name, results)
            else:
                yield from self._detect_and_save_images(list(group), writer)

    def _detect_and_save_images(self, sources: Sequence[Source], writer: ImageFileWriter) -> Iterator[Detections]:
        def save_result(pair: tuple[Source, Detections | BoxwrightError]) -> Detections | BoxwrightError:
            source, result = pair
            if isinstance(result, BoxwrightError):
                return result
            writer.save_image_files(source.name, result)
            return result.attach_image(None)

        paths = [Path(source.image) for source in sources]
        pairs = zip(sources, self.detector.stream_with_errors(paths, attach_images=True, **self.options), strict=True)
        if self.detector.card.views.tile:  # Images that need tiling are too large to hold several of.
            yield from self._skip_failures(paths, map(save_result, pairs))
            return
        # Closing waits for the threads, which must not write after the caller has unlocked the directory.
        with closing(map_with_prefetch(save_result, pairs)) as results:
            yield from self._skip_failures(paths, results)

    def _detect_video(self, path: Path) -> FrameResults:
        try:
            yield from detect_recorded_frames(self.detector, read_frames(path, self.stride), str(path), **self.options)
        except BoxwrightError as error:
            self._report_failure(path, error)

    def _skip_failures(
        self, paths: Sequence[Path], results: Iterator[Detections | BoxwrightError]
    ) -> Iterator[Detections]:
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, BoxwrightError):
                self._report_failure(path, result)
            else:
                yield result

    def _report_failure(self, path: Path, error: BoxwrightError) -> None:
        if self.on_error is None:
            raise error
        self.failures[str(path)] = str(error)
        self.on_error(error)
