"""A directory of image files, read as the frames of a video."""

import logging
from collections.abc import Generator, Sequence
from pathlib import Path

from boxwright.errors import BoxwrightError
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.decoding import decode_image
from boxwright.images.video import Frame

log = logging.getLogger(__name__)


def read_image_frames(
    paths: Sequence[Path], frame_rate: float, stride: int, options: DecodeOptions
) -> Generator[Frame]:
    """Yield every `stride`-th image as a frame. An unreadable one is skipped with a warning, and keeps its index."""
    expected_size = None
    for frame_index in range(0, len(paths), stride):
        try:
            image = decode_image(paths[frame_index], options=options)
        except BoxwrightError as error:
            log.warning("Skipped a frame. %s", error)
            continue
        expected_size = expected_size or image.size
        if image.size != expected_size:
            raise BoxwrightError(
                f"{paths[frame_index]} is {image.size[0]} × {image.size[1]} pixels, but the earlier frames are "
                f"{expected_size[0]} × {expected_size[1]}. Keep only the frames of one video in the directory."
            )
        yield Frame(
            frame_index=frame_index,
            time=frame_index / frame_rate,
            duration=stride / frame_rate,
            progress=frame_index / len(paths),
            pixels=image.pixels,
        )
    if expected_size is None:
        raise BoxwrightError(f"{paths[0].parent} has no readable frames. Check its files.")
