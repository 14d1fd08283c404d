"""Reading and evaluating generated COCO files beside pycocotools, and NMS beside torchvision."""

import argparse
import json
import subprocess
from pathlib import Path
from time import perf_counter

import msgspec
import numpy as np

import boxwright
import peers
from harness import (
    BOXWRIGHT_COMMAND,
    enter_temporary_directory,
    format_ratio,
    measure_seconds,
    print_header,
    print_row,
    read_memory_mebibytes,
    run_in_process,
)

CLASS_COUNT = 80
OBJECTS_PER_IMAGE = 7
POLYGON_VERTEX_COUNT = 24
DETECTIONS_PER_IMAGE = 100
CORRECT_CLASS_FRACTION = 0.2


def write_annotations(path, image_count, *, with_polygons=False):
    """Write a COCO file of random boxes, and return its annotations."""
    rng = np.random.default_rng(0)
    object_count = OBJECTS_PER_IMAGE * image_count
    boxes = np.hstack([rng.uniform(0, 300, (object_count, 2)), rng.uniform(4, 180, (object_count, 2))]).round(2)
    image_ids = rng.integers(image_count, size=object_count).tolist()
    labels = rng.integers(CLASS_COUNT, size=object_count).tolist()
    shared_fields = {"iscrowd": 0}
    if with_polygons:
        shared_fields["segmentation"] = [rng.uniform(0, 480, 2 * POLYGON_VERTEX_COUNT).round(2).tolist()]
    annotations = [
        {"id": index, "image_id": image_id, "category_id": label, "bbox": box, "area": round(box[2] * box[3], 2)}
        | shared_fields
        for index, (image_id, label, box) in enumerate(zip(image_ids, labels, boxes.tolist(), strict=True), 1)
    ]
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480} for index in range(image_count)]
    categories = [{"id": label, "name": f"class{label}"} for label in range(CLASS_COUNT)]
    path.parent.mkdir(exist_ok=True)
    document = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    path.write_bytes(msgspec.json.encode(document))
    return annotations


def write_results(path, annotations, detection_count):
    """Write COCO results that lie near the annotations, most of them with a random class."""
    rng = np.random.default_rng(1)
    results = []
    for index in range(detection_count):
        annotation = annotations[index % len(annotations)]
        is_correct = index < CORRECT_CLASS_FRACTION * detection_count
        results.append(
            {
                "image_id": annotation["image_id"],
                "category_id": annotation["category_id"] if is_correct else int(rng.integers(CLASS_COUNT)),
                "bbox": (annotation["bbox"] * rng.uniform(0.9, 1.1, 4)).round(2).tolist(),
                "score": round(rng.random(), 4),
            }
        )
    path.write_bytes(msgspec.json.encode(results))


def measure_reading(annotation_path):
    """Return the seconds and the peak MiB to read a file and create all its samples."""
    read_dataset = boxwright.read_dataset  # The attribute access imports it, which is not timed.
    return measure_seconds(lambda: read_dataset(annotation_path).samples), read_memory_mebibytes("VmHWM")


def compare_reading(scale):
    image_count = round(120_000 * scale)
    path = Path("reading/annotations.json")
    title = f"Reading {image_count:,} images, {OBJECTS_PER_IMAGE * image_count:,} objects"
    print_header(title, "Seconds", "Peak MiB", "pycocotools, seconds", "Peak MiB", "Speedup")
    for row_title, with_polygons in (("Boxes", False), ("Polygons", True)):
        write_annotations(path, image_count, with_polygons=with_polygons)
        seconds, memory = run_in_process(measure_reading, path)
        peer_seconds, peer_memory = run_in_process(peers.measure_pycocotools_reading, path)
        print_row(row_title, seconds, memory, peer_seconds, peer_memory, format_ratio(peer_seconds / seconds))


def compare_evaluation(scale):
    image_count = round(2000 * scale)
    detection_count = DETECTIONS_PER_IMAGE * image_count
    annotation_path = Path("evaluation/annotations.json")
    results_path = Path("results.json")
    write_results(results_path, write_annotations(annotation_path, image_count), detection_count)

    start_time = perf_counter()
    command = [*BOXWRIGHT_COMMAND, "evaluate", annotation_path, "--predictions", results_path, "--json"]
    average_precision = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["AP"]
    seconds = perf_counter() - start_time

    start_time = perf_counter()
    peer_average_precision = run_in_process(peers.evaluate_with_pycocotools, annotation_path, results_path)
    peer_seconds = perf_counter() - start_time

    print_header(f"Evaluating {detection_count:,} detections, whole process", "Boxwright", "pycocotools", "Speedup")
    print_row("Seconds", seconds, peer_seconds, format_ratio(peer_seconds / seconds))
    print_row("AP", f"{average_precision:.6f}", f"{peer_average_precision:.6f}", "")


def generate_boxes(layout, box_count, rng):
    """Return (N, 4) boxes that are `clustered` around 100 objects, or `uniform` over 1000×1000 pixels."""
    centers = rng.uniform(0, 1000, (box_count, 2))
    sizes = rng.uniform(10, 100, (box_count, 2))
    if layout == "clustered":
        object_indices = rng.integers(100, size=box_count)
        centers = centers[object_indices] + rng.normal(0, 0.08, (box_count, 2)) * sizes[object_indices]
        sizes = sizes[object_indices] * rng.lognormal(0, 0.1, (box_count, 2))
    return np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32)


def compare_nms(scale):
    import torch
    from torchvision.ops import batched_nms

    from boxwright.geometry import nms

    box_count = round(100_000 * scale)
    rng = np.random.default_rng(0)
    print_header(f"NMS on {box_count:,} boxes", "Classes", "Seconds", "torchvision", "Speedup")
    for layout in ("clustered", "uniform"):
        boxes = generate_boxes(layout, box_count, rng)
        scores = rng.permutation(box_count).astype(np.float32)
        for class_count in (1, CLASS_COUNT):
            labels = rng.integers(class_count, size=box_count)
            seconds = measure_seconds(nms, boxes, scores, 0.5, labels)
            peer_seconds = measure_seconds(batched_nms, *map(torch.from_numpy, (boxes, scores, labels)), 0.5)
            print_row(layout, class_count, seconds, peer_seconds, format_ratio(peer_seconds / seconds))


TABLES = {"reading": compare_reading, "evaluation": compare_evaluation, "nms": compare_nms}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    arguments = parser.parse_args()
    with enter_temporary_directory():
        for name in arguments.tables:
            TABLES[name](arguments.scale)


if __name__ == "__main__":
    main()
