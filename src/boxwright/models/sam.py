"""Segmenting the objects in given boxes with SAM 2.1, through transformers.

Ravi et al., "SAM 2: Segment Anything in Images and Videos", 2024.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Sam2Config, Sam2Model

from boxwright.artifacts.card import HubFile
from boxwright.artifacts.hub import download_verified_weights
from boxwright.images.decoding import Pixels
from boxwright.images.transforms import resize_pixels
from boxwright.nn.layers import InputNormalization

INPUT_SIZE = 1024
PROMPT_CHUNK_SIZE = 8  # The decoder copies the feature maps for each box, so this bounds its memory.


class SamSegmenter:
    """A `labeling.box_masks.BoxSegmenter`. `weights` must be those of the Hiera-tiny architecture."""

    def __init__(self, weights: HubFile, device: torch.device, *, bfloat16: bool) -> None:
        # The default configuration is Hiera-tiny, so the verified weights are the only file that is downloaded.
        weights_directory = download_verified_weights(weights).parent
        model = Sam2Model.from_pretrained(weights_directory, config=Sam2Config(), use_safetensors=True)
        self._model = model.to(device).eval()
        self._normalization = InputNormalization().to(device)
        self._device = device
        self._bfloat16 = bfloat16

    @torch.inference_mode()
    def __call__(self, pixels: Pixels, relative_boxes: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
        """Yield (256, 256) mask logits that span the image, for (N, 4) xyxy boxes in fractions of its size."""
        square_pixels = resize_pixels(pixels, (INPUT_SIZE, INPUT_SIZE))
        image = self._normalization(torch.tensor(square_pixels[None], device=self._device))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bfloat16):
            feature_maps = self._model.get_image_embeddings(image)
        # The decoder stays in float32, since bfloat16 cannot represent pixel coordinates.
        feature_maps = [feature_map.float() for feature_map in feature_maps]
        boxes = torch.tensor(relative_boxes * INPUT_SIZE, dtype=torch.float32, device=self._device)
        for chunk in boxes.split(PROMPT_CHUNK_SIZE):
            outputs = self._model(image_embeddings=feature_maps, input_boxes=chunk[None], multimask_output=False)
            yield from outputs.pred_masks[0, :, 0].cpu().numpy()
