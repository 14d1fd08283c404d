"""Importing a transformers detector: anything that `AutoModelForObjectDetection` loads and that traces to ONNX."""

import inspect
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.artifacts.tensor_names import IMAGE
from boxwright.errors import BoxwrightError
from boxwright.filesystem import StrPath
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.images.decoding import DecodedImage, Pixels
from boxwright.importers.class_names import create_classes
from boxwright.importers.graph_partition import partition_detector
from boxwright.importers.huggingface_files import (
    TransformersDetector,
    load_transformers_detector,
    silence_transformers,
    summarize_error,
)
from boxwright.importers.tracing import trace_detector
from boxwright.importers.verification import ImportedModel, create_archive, generate_sample_images
from boxwright.inference.preprocessing import select_input_builder

DEFAULT_SCORE_THRESHOLD = 0.5  # that of transformers' pipeline
UNUSED_LABEL = "N/A"  # fills the gaps between COCO's category ids
YOLOS_SIZE_MULTIPLE = 16  # YOLOS's processor rounds both sides down to it.


class _TraceableDetector(nn.Module):
    """A detector with its processor's arithmetic, from a uint8 image to candidate boxes and scores."""

    def __init__(self, detector: TransformersDetector, class_ids: Sequence[int]) -> None:
        super().__init__()
        processor = detector.processor
        self.model = detector.model
        self.class_ids = torch.tensor(class_ids)
        self.uses_softmax = _uses_softmax(processor)
        self.padded_size = _get_padded_size(processor)
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        mean = torch.tensor(processor.image_mean if processor.do_normalize else 0.0).reshape(1, -1, 1, 1)
        deviation = torch.tensor(processor.image_std if processor.do_normalize else 1.0).reshape(1, -1, 1, 1)
        self.gain = scale / deviation
        self.offset = -mean / deviation

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = image.float().permute(0, 3, 1, 2) * self.gain + self.offset
        inputs = {"pixel_values": pixels}
        if self.padded_size:
            padding = (0, self.padded_size[0] - pixels.shape[3], 0, self.padded_size[1] - pixels.shape[2])
            mask = functional.pad(torch.ones_like(pixels[:, 0]), padding).long()
            inputs = {"pixel_values": functional.pad(pixels, padding), "pixel_mask": mask}
        outputs = _run_model(self.model, inputs)

        logits = outputs.logits[0]
        if self.uses_softmax:  # The last logit is the background's, and a query predicts only its best class.
            scores = logits.softmax(-1)[:, :-1]
            scores = scores * (scores == scores.amax(-1, keepdim=True))
        else:
            scores = logits.sigmoid()
        height, width = inputs["pixel_values"].shape[2:]
        x1, y1, x2, y2 = build_boxes_from_centers(outputs.pred_boxes[0, :, :2], outputs.pred_boxes[0, :, 2:]).unbind(1)
        return torch.stack([x1 * width, y1 * height, x2 * width, y2 * height], 1), scores[:, self.class_ids]


def import_transformers_detector(source: StrPath, revision: str | None) -> ImportedModel:
    """Convert the detector with the hub id or in the directory `source` to a float32 model."""
    detector = load_transformers_detector(source, revision)
    config = detector.model.config
    classes = create_classes({index: name for index, name in config.id2label.items() if name != UNUSED_LABEL})
    class_ids = [object_class.id for object_class in classes]
    views = read_preprocess_config(detector.processor, source)
    sample_images = generate_sample_images()
    example_image = DecodedImage(sample_images[0], (sample_images[0].shape[1], sample_images[0].shape[0]))
    example = select_input_builder(views).create_view(example_image, views.size).pixels[None]
    try:
        with silence_transformers():
            module = _TraceableDetector(detector, class_ids)
            traced_model = trace_detector(module, example, fixed_size=views.resize == "stretch")
        graphs = partition_detector(traced_model, {IMAGE: example})
    except Exception as error:  # The model's own code can raise anything.
        cause = error.__cause__ if isinstance(error, BoxwrightError) and error.__cause__ else error
        raise BoxwrightError(
            f"{source} ({config.model_type}) cannot be exported to ONNX: {summarize_error(cause)}"
        ) from error
    card = ModelCard(
        family="transformers",
        backbone=config.model_type,
        classes=classes,
        views=views,
        score=DEFAULT_SCORE_THRESHOLD,
        iou=1.0,  # Set prediction needs no NMS.
        source=detector.source,
    )
    return ImportedModel(create_archive(card, graphs), partial(_predict, detector, class_ids), sample_images)


def read_preprocess_config(processor: Any, source: StrPath) -> PreprocessConfig:
    """Translate the processor's `size`. A processor that does not resize still states the size of its training."""
    size = {key: value for key, value in dict(processor.size or {}).items() if value}
    is_padded = _get_padded_size(processor) is not None
    match size:
        case {"shortest_edge": short_side, "longest_edge": long_side}:
            multiple = YOLOS_SIZE_MULTIPLE if type(processor).__name__.startswith("Yolos") else 1
            return PreprocessConfig(long_side, multiple, fixed=is_padded, resize="fit", short_side=short_side)
        case {"max_height": height, "max_width": width}:
            return PreprocessConfig(max(width, height), 1, fixed=True, resize="fit", shape=(width, height))
        case {"height": height, "width": width}:
            return PreprocessConfig(max(width, height), 1, fixed=True, resize="stretch", shape=(width, height))
    raise BoxwrightError(
        f"{source} cannot be imported: its {type(processor).__name__} has the unsupported size {size}."
    )


def _get_padded_size(processor: Any) -> tuple[int, int] | None:
    """Return the (width, height) to which the processor pads a single image, if any."""
    pad_size = processor.pad_size if processor.do_pad else None
    return (pad_size["width"], pad_size["height"]) if pad_size else None


def _uses_softmax(processor: Any) -> bool:
    """Return whether the processor applies softmax, not sigmoid. Of equal positive logits, only that gives <= 0.5."""
    outputs = SimpleNamespace(logits=torch.ones(1, 1, 3), pred_boxes=torch.ones(1, 1, 4))
    return not len(processor.post_process_object_detection(outputs, threshold=0.5)[0]["scores"])


def _run_model(model: Any, inputs: dict[str, Tensor]) -> Any:
    parameters = inspect.signature(model.forward).parameters
    return model(**{name: tensor for name, tensor in inputs.items() if name in parameters})


@torch.no_grad()
def _predict(detector: TransformersDetector, class_ids: Sequence[int], pixels: Pixels) -> ScoredBoxes:
    """Run transformers' own normalization, padding, model and post-processing on a resized image."""
    with silence_transformers():
        inputs = detector.processor(
            images=pixels, do_resize=False, input_data_format="channels_last", return_tensors="pt"
        )
        outputs = _run_model(detector.model, dict(inputs))
    input_size = tuple(inputs["pixel_values"].shape[2:])
    result = detector.processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=[input_size])[0]
    boxes, scores, predicted_ids = (result[key].numpy() for key in ("boxes", "scores", "labels"))
    order = np.argsort(-scores)
    order = order[np.isin(predicted_ids[order], class_ids)]
    return ScoredBoxes(boxes[order], scores[order], np.searchsorted(class_ids, predicted_ids[order]))
