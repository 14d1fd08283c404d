"""The IoU between the masks of `convert --masks-from-boxes` and a dataset's true masks.

python benchmarks/masks_from_boxes.py ../shared/data/coco-person
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import boxwright
from boxwright.data.masks import compute_mask_area, compute_mask_iou

AREA_RANGES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--count", type=int, help="Use only the first images.")
    arguments = parser.parse_args()

    dataset = boxwright.read_dataset(arguments.data)
    samples = [sample.filter_objects(~sample.crowd) for sample in dataset.split(arguments.split)[: arguments.count]]
    box_dataset = replace(dataset, splits={"val": [replace(sample, segmentations=None) for sample in samples]})
    with tempfile.TemporaryDirectory() as directory:
        start_seconds = time.perf_counter()
        boxwright.convert(box_dataset, "coco", directory, masks_from_boxes=True)
        elapsed_seconds = time.perf_counter() - start_seconds
        generated_masks = {
            sample.id: sample.encode_masks() for sample in boxwright.read_dataset(Path(directory)).samples
        }

    ious = []
    areas = []
    for sample in samples:
        for expected, actual in zip(sample.encode_masks(), generated_masks[sample.id], strict=True):
            ious.append(compute_mask_iou([actual], [expected]).item() if actual else 0.0)
            areas.append(compute_mask_area(expected))
    print(f"{len(samples)} images in {elapsed_seconds:.0f} s, including startup")
    for name, (min_area, max_area) in AREA_RANGES.items():
        selected = [iou for iou, area in zip(ious, areas, strict=True) if min_area <= area < max_area]
        if selected:
            print(f"{name}: {len(selected)} objects, mean IoU {np.mean(selected):.3f}")


if __name__ == "__main__":
    main()
