"""Selective search in fast mode beside OpenCV's, on one thread each. See docs/benchmarks.md."""

import argparse
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np

import boxwright
import peers
from boxwright.geometry import convert
from boxwright.images.decoding import decode_image
from boxwright.metrics.proposal_recall import compute_proposal_metrics
from boxwright.proposals.selective_search import resize_for_search
from harness import enter_temporary_directory, format_ratio, print_header, print_row, run_in_process, to_absolute_path


def write_search_input(sample, path):
    """Return the sample at the size that Boxwright searches, so that OpenCV gets no more pixels."""
    pixels = resize_for_search(decode_image(sample.path))
    cv2.imwrite(path, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    size = pixels.shape[1::-1]
    scale = np.tile(np.divide(size, sample.size), 2).astype(np.float32)
    return replace(sample, path=path, size=size, boxes=sample.boxes * scale, coco_rows=None)


def run_selective_search(image_path, mode):
    """Return the seconds from file to boxes, and the boxes."""
    start_time = perf_counter()
    boxes = boxwright.selective_search(image_path, mode, threads=1)
    return perf_counter() - start_time, boxes


def compare_searches(samples, peer_python):
    image_paths = [sample.path for sample in samples]
    cv2.setNumThreads(1)
    run_selective_search(image_paths[0], "fast")  # loads the Numba kernels
    results = {
        mode: tuple(zip(*(run_selective_search(path, mode) for path in image_paths), strict=True))
        for mode in ("fine", "fast")
    }
    peer_results = run_in_process(peers.run_opencv_selective_search, image_paths, python=peer_python)
    peer_durations = [duration for duration, _ in peer_results]
    peer_proposals = [convert(np.float32(boxes), "xywh", "xyxy") for _, boxes in peer_results]
    all_proposals = [peer_proposals, *(proposals for _, proposals in results.values())]
    common_counts = [min(map(len, image_proposals)) for image_proposals in zip(*all_proposals, strict=True)]

    def print_results(title, seconds, image_boxes):
        truncated = [boxes[:count] for boxes, count in zip(image_boxes, common_counts, strict=True)]
        cells = [title, 1000 * np.mean(seconds), format_ratio(sum(peer_durations) / sum(seconds))]
        for boxes in (image_boxes, truncated):
            metrics = compute_proposal_metrics(samples, boxes)
            cells += [metrics["boxes"], metrics["recall"], metrics["MABO"]]
        print_row(*cells)

    print_header("", "ms", "Speedup", "Boxes", "Recall", "MABO", "Equal box count", "Recall", "MABO")
    for mode, (durations, proposals) in results.items():
        print_results(f"Boxwright, `{mode}`", durations, proposals)
    print_results("OpenCV", peer_durations, peer_proposals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=to_absolute_path, help="a dataset with a val split")
    parser.add_argument(
        "--peer", type=to_absolute_path, required=True, help="a Python with opencv-contrib-python-headless"
    )
    parser.add_argument("--image-count", type=int, default=50)
    arguments = parser.parse_args()
    samples = boxwright.read_dataset(arguments.data).split("val")[: arguments.image_count]
    with enter_temporary_directory():
        resized = [write_search_input(sample, Path(f"{index}.bmp")) for index, sample in enumerate(samples)]
        compare_searches(resized, arguments.peer)


if __name__ == "__main__":
    main()
