"""The images and videos that `predict` writes for a source: its drawing, its instance map and its crops."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from boxwright.filesystem import create_temporary_path
from boxwright.images.decoding import Pixels
from boxwright.images.drawing import encode_image
from boxwright.images.video import Frame, VideoWriter
from boxwright.inference.detections import Detections
from boxwright.inference.outputs import layout
from boxwright.output_directory import OutputDirectory

MAX_CROP_LABEL_LENGTH = 60


def write_image(directory: OutputDirectory, name: str, image: Image.Image) -> None:
    """Write `image` in the format that the suffix of `name` gives."""
    directory.write_file(name, encode_image(image, Path(name).suffix), durable=False)


@contextmanager
def open_video_file(directory: OutputDirectory, name: str) -> Iterator[Callable[[Frame], None]]:
    """Yield `write_frame(frame)`. However the block ends, any frames so far are published as a playable video."""
    with create_temporary_path(directory.path, directory.path / name) as temporary_path:
        video_writer = VideoWriter(temporary_path)
        try:
            yield video_writer.write_frame
        finally:
            video_writer.close()
            if temporary_path.exists():
                directory.move_file(temporary_path, name)


@dataclass(frozen=True, kw_only=True)
class ImageFileWriter:
    """Writes the image files of each source. `source_name` is defined in `layout`."""

    directory: OutputDirectory
    draw: bool
    crops: bool

    def save_image_files(self, source_name: str, detections: Detections) -> None:
        """Write the files of a still image."""
        if detections.roi_masks is not None:
            write_image(self.directory, layout.get_object_map_name(source_name), _render_object_map(detections))
        pixels = None
        if self.crops:
            pixels = detections.load_pixels()
            self._save_crops(source_name, detections, pixels)
        if self.draw:
            write_image(self.directory, layout.get_drawing_name(source_name), detections.draw(pixels))

    def save_video(self, source_name: str, results: Iterable[tuple[Frame, Detections]]) -> Generator[Detections]:
        """Yield the detections of each frame after writing its crops and its drawing."""
        with open_video_file(self.directory, layout.get_drawing_name(source_name)) as write_frame:
            for frame, detections in results:
                if self.crops:
                    self._save_crops(source_name, detections, frame.pixels)
                if self.draw:
                    write_frame(frame._replace(pixels=np.asarray(detections.draw(frame.pixels))))
                yield detections

    def _save_crops(self, source_name: str, detections: Detections, pixels: Pixels) -> None:
        crop_directory = layout.get_crop_directory_name(source_name)
        frame_prefix = "" if detections.frame is None else f"{detections.frame:06}_"
        for index, (crop, class_name) in enumerate(zip(detections.crop_images(pixels), detections.names, strict=True)):
            label = re.sub(r"[^\w-]+", "_", class_name)[:MAX_CROP_LABEL_LENGTH]
            write_image(self.directory, f"{crop_directory}/{frame_prefix}{index + 1}_{label}.jpg", crop)


def _render_object_map(detections: Detections) -> Image.Image:
    """Red is the label plus 1, up to 255; 256 × green + blue is the detection's index plus 1. Background is black."""
    instance_ids = np.arange(1, len(detections) + 1)
    colors = np.column_stack([(detections.labels + 1).clip(max=255), instance_ids // 256, instance_ids % 256])
    palette = np.vstack([colors, (0, 0, 0)]).astype(np.uint8)  # The background's index, -1, selects the last row.
    return Image.fromarray(palette[detections.object_map()])
