"""The convolutional layers of AlexNet, as in the R-CNN paper. The hub has no safetensors file, so weights are local."""

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from boxwright.artifacts.hub import WEIGHTS_DIRECTORY_VARIABLE, find_local_weights
from boxwright.errors import BoxwrightError
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.layers import InputNormalization

NAME = "alexnet"
PADDING = 8  # compensates for the cell that unpadded pooling removes, so the map size is input / 16


class AlexNet(Backbone):
    channels = (256,)
    strides = (16,)
    size_divisor = 16

    def __init__(self, pretrained: bool) -> None:
        from torchvision.models import alexnet

        super().__init__()
        self.normalize = InputNormalization()
        self.features = alexnet().features[:-1]
        if not pretrained:
            return
        path = find_local_weights(NAME, "model.safetensors")
        if path is None:
            raise BoxwrightError(
                f"AlexNet needs torchvision's weights as DIR/{NAME}/model.safetensors, "
                f"with {WEIGHTS_DIRECTORY_VARIABLE}=DIR set."
            )
        try:
            state_dict = load_file(path)
            self.load_state_dict({name: state_dict[name] for name in self.state_dict()})
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise BoxwrightError(f"{path} does not hold the weights of torchvision's AlexNet.") from error

    def unfreeze_layers(self) -> None:
        self.requires_grad_(True)
        self.features[0].requires_grad_(False)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.features(F.pad(self.normalize(image), (PADDING,) * 4)),)
