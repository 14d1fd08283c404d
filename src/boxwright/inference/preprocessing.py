"""From a decoded image to the input tensors of a model's graphs, as its card specifies."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from boxwright.artifacts.card import PreprocessConfig
from boxwright.artifacts.tensor_names import CROPS, IMAGE, REGIONS
from boxwright.concurrency import get_cpu_count
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry import clip
from boxwright.images.crops import warp_regions
from boxwright.images.decoding import DecodedImage
from boxwright.images.transforms import View, build_image_pyramid, letterbox_image, pad_view, stretch_image
from boxwright.inference.backends.base import Tensors
from boxwright.proposals.modes import MAX_SEARCH_SIZE
from boxwright.validation import require_extra

MAX_PIXELS_PER_BATCH = 600_000  # of crops or windows; bounds the memory of the network's activations
MAX_STRETCH_WITHOUT_UPSAMPLING = 2  # Up to this aspect ratio, a reduced decode keeps enough of the short side.


class PreprocessedImage(NamedTuple):
    view: View
    size: tuple[int, int]  # (width, height) of the original

    def map_to_image(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map (..., 4) boxes from the view to the original, and clip them to it."""
        return clip(self.view.placement.to_image(boxes), self.size)


class ModelInput(NamedTuple):
    """The tensors for one run of the graphs, and their placement: input = view × scale - offset."""

    tensors: Tensors
    scale: tuple[float, float] = (1.0, 1.0)
    window_offsets: NDArray[np.float32] | None = None  # (N, 4) for a batch of windows: each one's x, y, x, y

    def map_to_view(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map the boxes that the graphs predict for this input to the view."""
        if self.window_offsets is not None:
            boxes = boxes + self.window_offsets
        return np.divide(boxes, [*self.scale, *self.scale], dtype=np.float32)


class InputBuilder:
    """Builds a model's inputs. This base class passes the letterboxed image as a single input."""

    has_multiple_inputs = False  # If so, the candidates of all inputs are concatenated.

    def __init__(self, config: PreprocessConfig) -> None:
        self.config = config

    def get_decode_size(self, input_size: int) -> int:
        """Return the long side that an image must keep when it is decoded at a reduced scale."""
        return input_size

    def create_view(self, image: DecodedImage, input_size: int) -> View:
        return letterbox_image(image, input_size, self.config.multiple)

    def build_inputs(self, view: View) -> Iterator[ModelInput]:
        yield ModelInput({IMAGE: view.pixels[None]})


class ResizeInputBuilder(InputBuilder):
    """Passes the image resized by the fields of format 2: `resize`, `short_side` and `shape`."""

    def get_decode_size(self, input_size: int) -> int:
        if self.config.resize == "stretch":
            return input_size * MAX_STRETCH_WITHOUT_UPSAMPLING
        return input_size

    def create_view(self, image: DecodedImage, input_size: int) -> View:
        config = self.config
        view = stretch_image(image, self._compute_resized_size(image.size, input_size))
        if config.resize == "letterbox" and config.shape:
            return pad_view(view, config.shape)
        return view

    def _compute_resized_size(self, image_size: tuple[int, int], input_size: int) -> tuple[int, int]:
        config = self.config
        if config.resize == "stretch" and config.shape:
            return config.shape
        max_width, max_height = config.shape or (input_size, input_size)
        scale = min(Fraction(max_width, image_size[0]), Fraction(max_height, image_size[1]))
        if config.short_side:  # It scales with `input_size`.
            scale = min(scale, Fraction(config.short_side * input_size, config.size * min(image_size)))
        multiple = config.multiple
        width, height = (max(length * scale // multiple, 1) * multiple for length in image_size)
        return width, height


class ProposalInputBuilder(InputBuilder):
    """Passes the image and its selective search proposals (Fast R-CNN)."""

    def __init__(self, config: PreprocessConfig) -> None:
        super().__init__(config)
        require_extra("regions", "numba")
        # Numba is imported now, on one thread, and only for a model that needs it.
        from boxwright.proposals.selective_search import selective_search

        self._selective_search = selective_search

    def get_decode_size(self, input_size: int) -> int:
        return max(input_size, MAX_SEARCH_SIZE)

    def create_view(self, image: DecodedImage, input_size: int) -> View:
        assert self.config.search is not None
        view = super().create_view(image, input_size)
        proposals = self._selective_search(image, self.config.search, threads=get_cpu_count())
        return view._replace(proposals=view.placement.to_view(proposals[: self.config.proposals]))

    def build_inputs(self, view: View) -> Iterator[ModelInput]:
        assert view.proposals is not None
        yield ModelInput({IMAGE: view.pixels[None], REGIONS: view.proposals})


class CropInputBuilder(ProposalInputBuilder):
    """Passes batches of proposals, each warped to a fixed size (R-CNN)."""

    has_multiple_inputs = True

    def build_inputs(self, view: View) -> Iterator[ModelInput]:
        assert view.proposals is not None
        batch_size = _compute_batch_size(self.config.crop)
        for start in range(0, len(view.proposals), batch_size):
            proposals = view.proposals[start : start + batch_size]
            crops = warp_regions(view.pixels, proposals, self.config.crop, self.config.context)
            yield ModelInput({IMAGE: view.pixels[None], REGIONS: proposals, CROPS: crops})


class PyramidInputBuilder(InputBuilder):
    """Passes each level of an image pyramid to a fully convolutional network (sliding window, OverFeat)."""

    has_multiple_inputs = True

    def create_view(self, image: DecodedImage, input_size: int) -> View:
        return letterbox_image(image, input_size, 1)  # Each level is padded separately.

    def build_inputs(self, view: View) -> Iterator[ModelInput]:
        config = self.config
        for level in build_image_pyramid(view.pixels, config.pyramid, config.aspects, config.multiple, config.window):
            yield from self._build_level_inputs(level)

    def _build_level_inputs(self, level: View) -> Iterator[ModelInput]:
        yield ModelInput({IMAGE: level.pixels[None]}, level.placement.scale)


class WindowInputBuilder(PyramidInputBuilder):
    """Passes batches of windows cut from each level, so that overlapping windows share no computation."""

    def _build_level_inputs(self, level: View) -> Iterator[ModelInput]:
        window_size = self.config.window
        stride = self.config.crop_stride
        windows = sliding_window_view(level.pixels, (window_size, window_size, 3))[::stride, ::stride, 0]
        grid_indices = np.indices(windows.shape[:2]).reshape(2, -1)
        batch_size = _compute_batch_size(window_size)
        for start in range(0, grid_indices.shape[1], batch_size):
            rows, columns = grid_indices[:, start : start + batch_size]
            offsets = stride * np.column_stack([columns, rows, columns, rows]).astype(np.float32)
            yield ModelInput({IMAGE: np.ascontiguousarray(windows[rows, columns])}, level.placement.scale, offsets)


def _compute_batch_size(crop_size: int) -> int:
    return max(MAX_PIXELS_PER_BATCH // crop_size**2, 1)


def select_input_builder(config: PreprocessConfig, crop_by_crop: bool = False) -> InputBuilder:
    """Return the input builder for a card's `views`."""
    if crop_by_crop:
        if not config.crop_stride:
            raise BoxwrightError(
                f"{format_parameter('crop_by_crop', True)} needs the run directory or model file "
                "of a sliding-window model."
            )
        return WindowInputBuilder(config)
    if config.pyramid:
        return PyramidInputBuilder(config)
    if config.search:
        return CropInputBuilder(config) if config.crop else ProposalInputBuilder(config)
    if config.resize != "letterbox" or config.shape:
        return ResizeInputBuilder(config)
    return InputBuilder(config)
