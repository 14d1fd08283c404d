"""Recording which masks are model-labelled, in a file that accompanies labels of any format."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from boxwright.data.dataset import Dataset
from boxwright.data.masks import Rle, Size
from boxwright.data.parsing import decode_json, read_bytes

PROVENANCE_FILE_NAME = "model-labelled-masks.json"


class ModelLabeledMask(msgspec.Struct):
    """A `MaskSource` that the model named `model` generated from the object's box."""

    rle: Rle
    model: str

    def __call__(self, size: Size) -> Rle:
        return self.rle


class MaskRecord(msgspec.Struct, frozen=True):
    """One model-labelled mask. The file is a JSON object that lists these by image file name."""

    model: str
    prompt_box: tuple[float, ...]  # xyxy, in pixels


def write_mask_provenance(directory: Path, dataset: Dataset, image_names: Mapping[Path, str]) -> None:
    """List the model-labelled masks, if there are any: new ones, and those that the dataset's sources list."""
    inherited_records: dict[str, list[MaskRecord]] = {}
    for source in dataset.input_paths:
        path = source / PROVENANCE_FILE_NAME
        if path.is_file():
            inherited_records |= decode_json(read_bytes(path), dict[str, list[MaskRecord]], path, "JSON from 'convert'")

    records_by_image = {}
    for sample in dataset.samples:
        records = list(inherited_records.get(sample.path.name, ()))
        for index, mask_source in enumerate(sample.segmentation_list):
            if isinstance(mask_source, ModelLabeledMask):
                prompt_box = sample.boxes[index].astype(float).round(2).tolist()
                records.append(MaskRecord(mask_source.model, tuple(prompt_box)))
        if records:
            records_by_image[image_names[sample.path]] = list(dict.fromkeys(records))
    if records_by_image:
        (directory / PROVENANCE_FILE_NAME).write_bytes(msgspec.json.encode(records_by_image))
