"""The networks that `inspect` accepts: a trained model, an OverFeat architecture, or a timm classifier."""

import copy
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from boxwright.analysis.fully_convolutional import to_convolutional
from boxwright.analysis.layer_summary import LayerSummary, summarize_layers
from boxwright.analysis.stages.common import describe_score_maps
from boxwright.analysis.stages.dense import describe_grid, describe_window_stages
from boxwright.analysis.stages.pipeline import describe_prediction
from boxwright.analysis.stages.regions import describe_region_stages
from boxwright.analysis.stages.trace import PredictionTrace
from boxwright.artifacts.tensor_names import CANDIDATE_SCORES, SCORE_MAP
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS
from boxwright.images.decoding import DecodedImage, Pixels
from boxwright.images.sources import ImageSource
from boxwright.images.transforms import View, build_image_pyramid, letterbox_image, round_up_to_multiple
from boxwright.inference.detector import Detector
from boxwright.models import ModelSpec, build_network
from boxwright.models.fast_rcnn import FastRcnnHead
from boxwright.models.faster_rcnn import FasterRcnnHead
from boxwright.models.rcnn import RcnnHead
from boxwright.models.yolo import YoloHead
from boxwright.models.yolo_grid import GridHead
from boxwright.nn.backbones.plain_cnn import PlainCnn
from boxwright.nn.backbones.timm_backbone import create_timm_model, get_pretrained_config
from boxwright.nn.head_outputs import flatten_outputs
from boxwright.nn.layers import InputNormalization
from boxwright.nn.network import Network
from boxwright.nn.roi_heads import RoiHead
from boxwright.nn.windows import WindowHead, create_classifier_layers, create_offset_pool
from boxwright.report.plots import Heatmap
from boxwright.report.stage_page import Stage

IMAGENET_CLASS_COUNT = 1000
WINDOWS_PER_LONG_SIDE = 3  # the default input size of a classifier's score maps, in multiples of its training size
CLASSIFIER_PYRAMID_SCALES = (1.0, 0.75, 0.55)
CLASSIFIER_STRIDE = 32


class Inspector:
    """Summarizes the layers of a network, and computes its score maps if it has trained weights."""

    module: nn.Module  # on the meta device
    default_size: tuple[int, int]  # (height, width)
    size_divisor = 1
    decode_options = DEFAULT_DECODE_OPTIONS
    class_names: Sequence[str] = ()

    def summarize(self, size: tuple[int, int]) -> tuple[list[LayerSummary], int]:
        """Return the layer summaries and the total FLOPs for an input of (height, width)."""
        height, width = (round_up_to_multiple(length, self.size_divisor) for length in size)
        image = torch.zeros(1, height, width, 3, dtype=torch.uint8, device="meta")
        try:
            return summarize_layers(self.module, image, self._run_forward)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise BoxwrightError(
                f"This network does not accept an input of {height}×{width}. "
                f"Its default {format_parameter('size')} is {self.default_size[0]}×{self.default_size[1]}."
            ) from error

    def _run_forward(self, image: Tensor) -> None:
        self.module(image)

    def create_view(self, image: DecodedImage, long_side: int | None) -> View:
        """Return the network input in which a cell's receptive field is located."""
        return _pad_view(self._resize_image(image, long_side), self.size_divisor, min(self.default_size))

    def _resize_image(self, image: DecodedImage, long_side: int | None) -> View:
        return letterbox_image(image, long_side or WINDOWS_PER_LONG_SIDE * max(self.default_size), 1)

    def compute_heatmaps(self, image: DecodedImage, long_side: int | None) -> list[Heatmap]:
        """Return the class score map of each scale."""
        return []

    def describe_stages(self, source: ImageSource, image: DecodedImage, long_side: int | None) -> list[Stage]:
        """Return the stages of the network's pass over `source`, whose full-size decoding is `image`."""
        heatmaps = self.compute_heatmaps(image, long_side)
        return [describe_score_maps(image.pixels, heatmaps, self.class_names)] if heatmaps else []


def _pad_view(view: View, size_divisor: int, min_size: int) -> View:
    return view._replace(pixels=next(build_image_pyramid(view.pixels, [1], [1], size_divisor, min_size)).pixels)


def _create_heatmap(title: str, scores: NDArray[np.float32], extent: NDArray[np.float32]) -> Heatmap:
    left, top, right, bottom = extent.tolist()
    return Heatmap(title, scores, (left, top, right, bottom))


class OverFeatInspector(Inspector):
    """The paper's ImageNet classifier, with interleaved pooling offsets."""

    def __init__(self, name: str) -> None:
        with torch.device("meta"):
            backbone = PlainCnn(name)
            spec = backbone.classifier_spec
            layers = {
                "normalize": backbone.normalize,
                "features": backbone.layers,
                "pool": create_offset_pool(spec.pool_size, use_offsets=True),
                "dense": create_classifier_layers(backbone.channels[0], spec, use_offsets=True),
                "classes": nn.Conv2d(spec.hidden_channels[-1], IMAGENET_CLASS_COUNT, 1),
            }
        self.module = nn.Sequential()
        for layer_name, layer in layers.items():
            self.module.add_module(layer_name, layer)
        self.default_size = (backbone.min_input_size, backbone.min_input_size)


class TimmInspector(Inspector):
    """A timm classifier. Its weights are downloaded only for score maps."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._config = get_pretrained_config(name)
        self.default_size = self._config.input_size[1:]
        self.module = create_timm_model(name, pretrained=False).eval().to("meta")

    def _run_forward(self, image: Tensor) -> None:
        self.module(image.permute(0, 3, 1, 2).float())

    @torch.no_grad()
    def compute_heatmaps(self, image: DecodedImage, long_side: int | None) -> list[Heatmap]:
        from timm.data import ImageNetInfo, infer_imagenet_subset

        classifier = create_timm_model(self._name, pretrained=True)
        subset = infer_imagenet_subset(classifier)
        descriptions = ImageNetInfo(subset).label_descriptions() if subset else map(str, range(classifier.num_classes))
        self.class_names = [description.partition(",")[0] for description in descriptions]
        normalization = InputNormalization(self._config.mean, self._config.std)
        network = nn.Sequential(normalization, to_convolutional(classifier, self.default_size))

        view = self._resize_image(image, long_side)
        # The map extends half a stride beyond the centers of the outermost windows.
        margin_y, margin_x = ((length - CLASSIFIER_STRIDE) / 2 for length in self.default_size)
        heatmaps = []
        for level in build_image_pyramid(view.pixels, CLASSIFIER_PYRAMID_SCALES, [1], 1, max(self.default_size)):
            scores = network(torch.tensor(level.pixels[None]))[0].permute(1, 2, 0).softmax(2).numpy()
            height, width = level.pixels.shape[:2]
            level_extent = np.array([margin_x, margin_y, width - margin_x, height - margin_y])
            extent = view.placement.to_image(level.placement.to_image(level_extent))
            heatmaps.append(_create_heatmap(f"{height}×{width}", scores, extent))
        return heatmaps


class DetectorInspector(Inspector):
    """A trained detector. Its PyTorch network is rebuilt from the model card, without weights."""

    module: Network

    def __init__(self, detector: Detector) -> None:
        card = detector.card
        input_size = card.views.crop or card.views.size
        self._detector = detector
        self.class_names = detector.classes
        self.decode_options = card.imaging
        self.module = build_network(ModelSpec.from_card(card), card.views.size, pretrained=False).eval()
        self._head = copy.deepcopy(self.module.head)  # It keeps the values of buffers, such as the anchor shapes.
        self.module.to("meta")
        self.default_size = (input_size, input_size)
        self.size_divisor = card.views.multiple

    def _run_forward(self, image: Tensor) -> None:
        outputs = self.module(image)
        for module in self.module.head.children():
            if isinstance(module, RoiHead):  # It is counted for one region, with an input derived from the image.
                module(flatten_outputs(outputs)[0].flatten()[:1].expand(1, module.widths[0]))

    def create_view(self, image: DecodedImage, long_side: int | None) -> View:
        view = letterbox_image(image, self._detector.resolve_input_size(long_side), 1)
        return _pad_view(view, self.size_divisor, self._detector.card.views.window)

    def compute_heatmaps(self, image: DecodedImage, long_side: int | None) -> list[Heatmap]:
        head = self.module.head
        if isinstance(head, YoloHead):
            return self._compute_pyramid_heatmaps(head, image.pixels, long_side)
        if SCORE_MAP not in head.export_spec.extra_output_names:
            return []
        view_height, view_width = self.create_view(image, long_side).pixels.shape[:2]
        heatmaps = []
        for scores, _, scale in self._detector.score_maps(image.pixels, size=long_side):
            extent = np.array([0, 0, view_width, view_height])
            if isinstance(head, WindowHead):
                cell_extent = np.array([0, 0, scores.shape[1], scores.shape[0]])
                extent = head.first_center + (cell_extent - 0.5) * head.stride
            height = round(image.pixels.shape[0] * scale[1])
            width = round(image.pixels.shape[1] * scale[0])
            heatmaps.append(_create_heatmap(f"{height}×{width}", scores, extent / np.tile(scale, 2)))
        return heatmaps

    def describe_stages(self, source: ImageSource, image: DecodedImage, long_side: int | None) -> list[Stage]:
        describe_network = partial(self._describe_network, long_side)
        return describe_prediction(self._detector, source, image, long_side, describe_network)

    def _describe_network(self, long_side: int | None, trace: PredictionTrace) -> list[Stage]:
        head = self._head
        if isinstance(head, RcnnHead | FastRcnnHead | FasterRcnnHead):
            return describe_region_stages(trace, head)
        heatmaps = self.compute_heatmaps(DecodedImage(trace.pixels, trace.preprocessed.size), long_side)
        if isinstance(head, WindowHead):
            return describe_window_stages(trace, head, heatmaps)
        if isinstance(head, GridHead):
            return [describe_grid(trace, heatmaps[0])]
        return [describe_score_maps(trace.pixels, heatmaps, self.class_names)] if heatmaps else []

    def _compute_pyramid_heatmaps(self, head: YoloHead, pixels: Pixels, long_side: int | None) -> list[Heatmap]:
        view = self._detector.preprocess(pixels, long_side).view
        remaining_scores = self._detector.run_graphs(view)[CANDIDATE_SCORES]
        heatmaps = []
        for stride in head.pyramid.strides:
            row_count, column_count = (math.ceil(length / stride) for length in view.pixels.shape[:2])
            scores, remaining_scores = np.split(remaining_scores, [row_count * column_count])
            extent = view.placement.to_image(np.array([0.0, 0, column_count, row_count]) * stride)
            heatmaps.append(_create_heatmap(f"stride {stride}", scores.reshape(row_count, column_count, -1), extent))
        return heatmaps
