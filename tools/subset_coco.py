"""Write a class-balanced subset of a COCO annotation file: python tools/subset_coco.py SOURCE DESTINATION COUNT."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np


def select_image_ids(annotations: list[dict[str, int]], image_count: int) -> set[int]:
    """Repeatedly add a random image of the class with the minimum count of selected images."""
    classes_by_image = defaultdict(set)
    for annotation in annotations:
        classes_by_image[annotation["image_id"]].add(annotation["category_id"])
    candidates = defaultdict(list)
    for image_id in np.random.default_rng(0).permutation(list(classes_by_image)).tolist():
        for class_id in classes_by_image[image_id]:
            candidates[class_id].append(image_id)

    selected_ids: set[int] = set()
    image_counts = dict.fromkeys(candidates, 0)
    while candidates and len(selected_ids) < image_count:
        rarest_class = min(candidates, key=image_counts.__getitem__)
        image_id = candidates[rarest_class].pop()
        if not candidates[rarest_class]:
            del candidates[rarest_class]
        if image_id not in selected_ids:
            selected_ids.add(image_id)
            for class_id in classes_by_image[image_id]:
                image_counts[class_id] += 1
    return selected_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    document = json.loads(arguments.source.read_bytes())
    selected_ids = select_image_ids(document["annotations"], arguments.count)
    document["images"] = [image for image in document["images"] if image["id"] in selected_ids]
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] in selected_ids]
    arguments.destination.write_text(json.dumps(document))


if __name__ == "__main__":
    main()
