"""`Detector`: the path from an image to detections, as `preprocess`, `run_graphs` and `postprocess`."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.card import MAX_INPUT_SIZE, ModelCard
from boxwright.artifacts.tensor_names import (
    BOXES,
    CANDIDATE_BOXES,
    CANDIDATE_SCORES,
    GRID,
    LABELS,
    MASKS,
    PROPOSALS,
    SCORE_MAP,
)
from boxwright.concurrency import capture_errors, filter_errors, map_with_adaptive_prefetch, map_with_prefetch
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry import area
from boxwright.geometry.tiles import compute_tile_windows
from boxwright.images.decoding import ChannelOrder, DecodedImage, Window, decode_image
from boxwright.images.sources import ImageSource, buffer_source, get_source_name, is_single_source, snapshot_source
from boxwright.images.transforms import View
from boxwright.inference.backends.base import Tensors
from boxwright.inference.backends.session_pool import SessionPool, get_request_thread_count
from boxwright.inference.detections import Detections
from boxwright.inference.postprocessing import (
    MAX_DETECTIONS,
    ClassSelection,
    PostprocessConfig,
    resolve_score_thresholds,
    select_detections,
)
from boxwright.inference.preprocessing import ModelInput, PreprocessedImage, select_input_builder
from boxwright.inference.tiling import combine_tiles
from boxwright.validation import require_between, require_choice

MIN_INPUT_SIZE = 16
MIN_TILE_SIZE = 32
MAX_TILE_SIZE = 100_000
MAX_ATTACHED_IMAGE_BYTES = 12_000_000


class ScoreMap(NamedTuple):
    scores: NDArray[np.float32]  # (rows, columns, C)
    boxes: NDArray[np.float32]  # (rows, columns, 4): each cell's box, in pixels of the original
    scale: tuple[float, float]  # (x, y) of the network's input, relative to the original


class Detector:
    """Detects objects in images. Created by `boxwright.load`; thread-safe, and picklable for a process pool."""

    def __init__(
        self,
        card: ModelCard,
        session_pool: SessionPool,
        name: str = "",
        engine: str = "",
        *,
        merge: bool = False,
        crop_by_crop: bool = False,
    ) -> None:
        self.card = card
        self.session_pool = session_pool
        self.name = name
        self.engine = engine  # the first graph's runtime and precision, for display
        self.merge = merge
        self.crop_by_crop = crop_by_crop
        self.classes = tuple(card.names)
        self.input_builder = select_input_builder(card.views, crop_by_crop)

    def __repr__(self) -> str:
        card = self.card
        return f"{self.name} ({card.family}, {len(card.classes)} classes, {card.views.size} px, {self.engine})"

    def replace_card(self, **fields: Any) -> Detector:
        """Return a detector that shares these sessions, with `fields` replaced in its card."""
        card = msgspec.structs.replace(self.card, **fields)
        return Detector(
            card, self.session_pool, self.name, self.engine, merge=self.merge, crop_by_crop=self.crop_by_crop
        )

    def with_tile_size(self, tile_size: int | None) -> Detector:
        """Return a detector with this tile size. 0 disables tiling, and None keeps the card's."""
        if tile_size is None:
            return self
        if tile_size:
            require_between("tile", tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        return self.replace_card(views=msgspec.structs.replace(self.card.views, tile=tile_size))

    def resolve_input_size(self, size: int | None) -> int:
        """Validate `size`, the long side of the network's input, which defaults to the card's."""
        config = self.card.views
        require_between("size", size, MIN_INPUT_SIZE, MAX_INPUT_SIZE)
        if config.fixed and size not in (None, config.size):
            raise BoxwrightError(
                f"{format_parameter('size', size)} is not supported: "
                f"the backbone {self.card.backbone} accepts only its training size, {config.size}."
            )
        return size or config.size

    def resolve_score_thresholds(
        self, score: float | None = None, classes: ClassSelection | None = None
    ) -> NDArray[np.float32]:
        """Return each class's minimum score. It is infinite for a class that `classes` excludes."""
        return resolve_score_thresholds(self.card, score, classes)

    def __call__(
        self,
        image: ImageSource,
        *,
        score: float | None = None,
        iou: float | None = None,
        size: int | None = None,
        tile: int | None = None,
        classes: ClassSelection | None = None,
        class_agnostic: bool = False,
        limit: int = MAX_DETECTIONS,
        channel_order: ChannelOrder = "rgb",
    ) -> Detections:
        """Detect objects in a path, a PIL image, an array, or an image file's bytes or binary file object.

        `score`, `iou`, `size` and `tile` default to the card's. `classes` holds names or label indices, and None
        means all. `channel_order` is that of an array: pass "bgr" for one from OpenCV.
        """
        detect = self.with_tile_size(tile)._bind_options(
            size, channel_order, score=score, iou=iou, classes=classes, class_agnostic=class_agnostic, limit=limit
        )
        return detect(image)

    def stream(
        self, images: Iterable[ImageSource], *, on_error: Callable[[BoxwrightError], None] | None = None, **options: Any
    ) -> Iterator[Detections]:
        """Detect lazily and in order, in several images at once. `options` are those of a call.

        An unreadable image raises an error; or, given `on_error`, is reported to it and skipped.
        """
        return filter_errors(self.stream_with_errors(images, **options), on_error)

    def stream_with_errors(
        self, images: Iterable[ImageSource], *, tile: int | None = None, **options: Any
    ) -> Iterator[Detections | BoxwrightError]:
        """Like `stream`, but yield the error of each unreadable image.

        With `attach_images=True`, small decoded files are retained, so that drawing need not decode them again.
        """
        if is_single_source(images):
            raise BoxwrightError(
                f"stream() takes an iterable of images, not one {type(images).__name__}. "
                "For one image, call the detector; for a directory or a video, use boxwright.predict()."
            )
        detector = self.with_tile_size(tile)
        detect = capture_errors(detector._bind_options(**options))

        def detect_snapshot(snapshot: ImageSource | BoxwrightError) -> Detections | BoxwrightError:
            return snapshot if isinstance(snapshot, BoxwrightError) else detect(snapshot)

        if detector.card.views.tile:  # Images that need tiles are too large to prefetch.
            yield from map(detect, images)
        else:
            snapshots = map(capture_errors(snapshot_source), images)
            # An iterator may be a camera, whose results must not wait for its later frames.
            map_images = map_with_prefetch if isinstance(images, Collection) else map_with_adaptive_prefetch
            yield from map_images(detect_snapshot, snapshots, get_request_thread_count())

    def _bind_options(
        self, size: int | None = None, channel_order: ChannelOrder = "rgb", attach_images: bool = False, **options: Any
    ) -> Callable[[ImageSource], Detections]:
        """Validate the options of a call, and return the function that detects in one image with them."""
        require_choice("channel_order", channel_order, ("rgb", "bgr"))
        config = PostprocessConfig.from_arguments(self.card, merge=self.merge, **options)
        return partial(self._detect_in_source, self.resolve_input_size(size), config, channel_order, attach_images)

    def _detect_in_source(
        self,
        input_size: int,
        config: PostprocessConfig,
        channel_order: ChannelOrder,
        attach_images: bool,
        source: ImageSource,
    ) -> Detections:
        source = buffer_source(source)
        if self.card.views.tile:
            image = decode_image(source, None, self.card.imaging, channel_order)
            detections = self._detect_in_tiles(image, input_size, config)
        else:
            image = self.decode_image(source, input_size, channel_order)
            detections = self._detect_in_image(image, input_size, config)

        detections = replace(detections, image=get_source_name(source), imaging=self.card.imaging)
        if isinstance(source, np.ndarray):
            detections = replace(detections, channel_order=channel_order)
        if not isinstance(source, str | os.PathLike):
            return detections.attach_image(source)
        is_full_size = image.pixels.shape[1::-1] == image.size
        if attach_images and is_full_size and image.pixels.nbytes <= MAX_ATTACHED_IMAGE_BYTES:
            return detections.attach_image(image.pixels)
        return detections

    def _detect_in_image(self, image: DecodedImage, input_size: int, config: PostprocessConfig) -> Detections:
        preprocessed = self.preprocess_decoded(image, input_size)
        return self.postprocess(preprocessed, self.run_graphs(preprocessed.view), config)

    def _detect_in_tiles(self, image: DecodedImage, input_size: int, config: PostprocessConfig) -> Detections:
        def detect_in_window(window: Window) -> Detections:
            return self._detect_in_image(image.crop_to_window(window), input_size, config)

        windows = compute_tile_windows(image.size, self.card.views.tile)
        tiles = list(map_with_prefetch(detect_in_window, windows.tolist(), get_request_thread_count()))
        return combine_tiles(tiles, windows, self.card.views.tile, config)

    def preprocess(self, image: ImageSource, size: int | None = None) -> PreprocessedImage:
        """Decode and resize an image, and compute any external proposals."""
        input_size = self.resolve_input_size(size)
        return self.preprocess_decoded(self.decode_image(image, input_size), input_size)

    def decode_image(self, image: ImageSource, input_size: int, channel_order: ChannelOrder = "rgb") -> DecodedImage:
        """Decode an image with the card's options, at the smallest scale that suffices for `input_size`."""
        return decode_image(image, self.input_builder.get_decode_size(input_size), self.card.imaging, channel_order)

    def preprocess_decoded(self, image: DecodedImage, input_size: int) -> PreprocessedImage:
        return PreprocessedImage(self.input_builder.create_view(image, input_size), image.size)

    def run_graphs(self, view: View) -> Tensors:
        """Return the tensors before NMS, which include `candidate_boxes` (in view pixels) and `candidate_scores`."""
        model_inputs = self.input_builder.build_inputs(view)
        if not self.input_builder.has_multiple_inputs:
            return self._run_sessions(next(model_inputs).tensors)
        candidates = map_with_prefetch(self._compute_candidates, model_inputs, get_request_thread_count())
        boxes, scores = zip(*candidates, strict=True)
        return {CANDIDATE_BOXES: np.concatenate(boxes), CANDIDATE_SCORES: np.concatenate(scores)}

    def _compute_candidates(self, model_input: ModelInput) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        tensors = self._run_sessions(model_input.tensors)
        return model_input.map_to_view(tensors[CANDIDATE_BOXES]), tensors[CANDIDATE_SCORES]

    def _run_sessions(self, tensors: Tensors, after_nms: bool = False) -> Tensors:
        with self.session_pool.acquire_sessions() as sessions:
            for graph in self.card.graphs:
                if graph.after_nms == after_nms:
                    tensors = {**tensors, **sessions[graph.name](tensors)}
        return tensors

    def postprocess(
        self, image: PreprocessedImage, tensors: Tensors, config: PostprocessConfig | None = None
    ) -> Detections:
        """Select the detections among the candidates of `run_graphs`, and predict their masks."""
        config = config or PostprocessConfig.from_arguments(self.card, merge=self.merge)
        detections = select_detections(tensors, image, config, self.classes)
        if self._has_output(MASKS):
            detections = replace(detections, roi_masks=self._predict_masks(detections, image.view, tensors))
        if self.card.views.pyramid:
            detections = replace(detections, class_scores=tensors[CANDIDATE_SCORES].max(0))
        return detections

    def _predict_masks(self, detections: Detections, view: View, tensors: Tensors) -> NDArray[np.float32]:
        if not len(detections):
            return np.zeros((0, 1, 1), np.float32)
        inputs = {**tensors, BOXES: view.placement.to_view(detections.boxes), LABELS: detections.labels}
        return self._run_sessions(inputs, after_nms=True)[MASKS]

    def candidates(
        self, image: ImageSource, *, size: int | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the boxes and scores before thresholding and NMS.

        Boxes are (N, 4) or (N, C, 4), in pixels of the original. Scores are (N, C).
        """
        preprocessed = self.preprocess(image, size)
        tensors = self.run_graphs(preprocessed.view)
        return preprocessed.map_to_image(tensors[CANDIDATE_BOXES]), tensors[CANDIDATE_SCORES]

    def score_maps(self, image: ImageSource, *, size: int | None = None) -> list[ScoreMap]:
        """Return each class's score at every cell or window: one map per pyramid level, or one for a grid."""
        self._require_output(SCORE_MAP, "localizer, sliding-window, overfeat or yolo-grid")
        preprocessed = self.preprocess(image, size)
        score_maps = []
        for model_input in select_input_builder(self.card.views).build_inputs(preprocessed.view):
            tensors = self._run_sessions(model_input.tensors)
            scores = tensors[SCORE_MAP]
            boxes = preprocessed.map_to_image(model_input.map_to_view(tensors[CANDIDATE_BOXES]))
            scale_x, scale_y = np.multiply(model_input.scale, preprocessed.view.placement.scale).tolist()
            score_maps.append(ScoreMap(scores, boxes.reshape(*scores.shape[:2], -1, 4)[:, :, 0], (scale_x, scale_y)))
        return score_maps

    def grid(self, image: ImageSource, *, size: int | None = None) -> NDArray[np.float32]:
        """Return (S, S, 5 B + C): `[p, x, y, h, w]` for each of a cell's boxes, then its class probabilities."""
        self._require_output(GRID, "localizer or yolo-grid")
        return self.run_graphs(self.preprocess(image, size).view)[GRID]

    def proposals(self, image: ImageSource, *, size: int | None = None) -> NDArray[np.float32]:
        """Return a two-stage model's (R, 4) proposals in rank order, in pixels of the original."""
        self.require_proposals()
        preprocessed = self.preprocess(image, size)
        view = preprocessed.view
        boxes = preprocessed.map_to_image(
            self.run_graphs(view)[PROPOSALS] if view.proposals is None else view.proposals
        )
        return boxes[area(boxes) > 0]

    def require_proposals(self) -> None:
        """Raise unless the model uses proposals."""
        if not self.card.views.search:
            self._require_output(PROPOSALS, "rcnn, fast-rcnn or faster-rcnn")

    def _has_output(self, tensor_name: str) -> bool:
        return any(tensor_name in graph.outputs for graph in self.card.graphs)

    def _require_output(self, tensor_name: str, families: str) -> None:
        if not self._has_output(tensor_name):
            raise BoxwrightError(
                f"{self.name} ({self.card.family}) has no {tensor_name} output. Use a model of the family {families}."
            )
