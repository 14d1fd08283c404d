"""Fast R-CNN (Girshick, 2015): run the backbone once per image, and pool the features of each proposal."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from boxwright.nn.backbones.base import Backbone
from boxwright.nn.network import ExportSpec
from boxwright.nn.roi_heads import (
    MIN_ROI_STEP_COUNT,
    ExternalProposalHead,
    ExternalProposalOptions,
    PoolingOptions,
    PoolingRoiHead,
    RoiPredictions,
    compute_roi_losses,
    decode_roi_predictions,
)
from boxwright.nn.roi_neck import RoiFeatureNeck
from boxwright.nn.sampling import add_ground_truth_to_proposals, match_and_sample
from boxwright.nn.targets import Targets


@dataclass(frozen=True)
class FastRcnnOptions(ExternalProposalOptions, PoolingOptions):
    joint: bool = True  # False: the box regressor is fitted afterwards by ridge regression, as in R-CNN


class FastRcnnOutputs(NamedTuple):
    feature_maps: tuple[Tensor, ...]


class FastRcnnHead(ExternalProposalHead[FastRcnnOutputs]):
    export_spec = ExportSpec(takes_proposals=True)
    has_region_layers = True
    min_step_count = MIN_ROI_STEP_COUNT
    options: FastRcnnOptions
    roi: PoolingRoiHead

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: FastRcnnOptions) -> None:
        super().__init__()
        self.options = options
        self.maps = RoiFeatureNeck(backbone, preset, options.pyramid)
        self.roi = PoolingRoiHead(self.maps.out_channels, self.maps.strides, class_count, options)

    def forward(self, image: Tensor, *features: Tensor) -> FastRcnnOutputs:
        return FastRcnnOutputs(self.maps(image, features))

    def get_yolo_modules(self) -> dict[str, str]:
        return {"maps.pyramid": "pyramid"} if self.maps.pyramid else {}

    def get_class_specific_layers(self) -> list[nn.Module]:
        return self.roi.get_class_specific_layers()

    def predict_regions(self, outputs: FastRcnnOutputs, proposals: Tensor) -> RoiPredictions:
        return self.roi.predict_regions(outputs.feature_maps, proposals)

    def decode_proposals(self, outputs: FastRcnnOutputs, proposals: Tensor) -> tuple[Tensor, ...]:
        return decode_roi_predictions(self.predict_regions(outputs, proposals), proposals)

    def compute_losses(self, outputs: FastRcnnOutputs, targets: Targets) -> dict[str, Tensor]:
        batch_size = len(outputs.feature_maps[0])
        proposals = add_ground_truth_to_proposals(targets.split_proposals_by_image(batch_size), targets)
        sample = match_and_sample(proposals, targets, self.options.sampler_config)
        predictions = self.roi.predict_regions(outputs.feature_maps, sample.boxes, sample.batch_indices)
        losses = compute_roi_losses(predictions, sample, targets, self.options)
        return losses if self.options.joint else {"class": losses["class"]}
