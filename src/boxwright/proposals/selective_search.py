"""Selective search: oversegment an image, merge the regions hierarchically, and propose the box of every region.

Uijlings, van de Sande, Gevers and Smeulders, "Selective Search for Object Recognition", 2013.
"""

import threading
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.concurrency import map_with_prefetch
from boxwright.geometry import Placement, clip
from boxwright.images.decoding import DecodedImage, Pixels
from boxwright.images.transforms import compute_scaled_size, resize_pixels
from boxwright.proposals.histograms import COLOR_SPACES, compute_histogram_bins, describe_regions
from boxwright.proposals.modes import MAX_PROPOSALS, MAX_SEARCH_SIZE, MODES, SearchConfig
from boxwright.proposals.ranking import rank_proposals
from boxwright.proposals.region_merging import merge_regions
from boxwright.proposals.segmentation import Indices, compute_sorted_edges, segment_graph
from boxwright.validation import require_choice

BLUR_SIGMA = 0.8
MIN_AREA_FRACTION = 0.75  # the minimum area of an initial region in pixels, as a fraction of the scale parameter

_warm_up_lock = threading.Lock()


class Hierarchy(NamedTuple):
    labels: Indices  # (height, width) the initial region of each pixel
    boxes: Indices  # of the initial regions, then of each merged region
    parents: Indices  # the region that each region was merged into


def build_hierarchies(pixels: Pixels, color_space: str, config: SearchConfig) -> Iterator[Hierarchy]:
    """Yield a hierarchy for each scale parameter and set of similarity terms."""
    with _warm_up_lock:
        _warm_up_kernels()
    return _run_kernels(pixels, color_space, config)


@cache
def _warm_up_kernels() -> None:
    """Compile or load every Numba kernel once.

    A first call makes Numba import many of its own modules, which is not safe on several threads at once.
    """
    list(_run_kernels(np.zeros((2, 2, 3), np.uint8), "hsv", MODES["single"]))


def _run_kernels(pixels: Pixels, color_space: str, config: SearchConfig) -> Iterator[Hierarchy]:
    image = cv2.GaussianBlur(COLOR_SPACES[color_space](pixels).astype(np.float32), (5, 5), BLUR_SIGMA)
    height, width = image.shape[:2]
    edges, edge_weights = compute_sorted_edges(image)
    bins = compute_histogram_bins(cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE))
    for scale_parameter in config.scale_parameters:
        min_area = round(MIN_AREA_FRACTION * scale_parameter)
        labels, adjacent_pairs = segment_graph(edges, edge_weights, height * width, float(scale_parameter), min_area)
        labels = labels.reshape(height, width)
        areas, boxes, histograms = describe_regions(labels, bins)
        for terms in config.similarity_terms:
            yield Hierarchy(labels, *merge_regions(areas, boxes, histograms, adjacent_pairs, terms))


def resize_for_search(image: DecodedImage) -> Pixels:
    """Return the pixels with a long side of at most `MAX_SEARCH_SIZE`."""
    return resize_pixels(image.pixels, compute_scaled_size(image.size, min(MAX_SEARCH_SIZE, max(image.size))))


def selective_search(image: DecodedImage, mode: str = "fast", seed: int = 0, threads: int = 1) -> NDArray[np.float32]:
    """Return at least one proposal, as ranked (N, 4) boxes in pixels of the original image."""
    require_choice("mode", mode, MODES)
    config = MODES[mode]
    pixels = resize_for_search(image)

    def search_color_space(color_space: str) -> list[NDArray[np.float32]]:
        return [hierarchy.boxes.astype(np.float32) for hierarchy in build_hierarchies(pixels, color_space, config)]

    results = map_with_prefetch(search_color_space, config.color_spaces, threads)
    proposals = rank_proposals([boxes for result in results for boxes in result], seed)[:MAX_PROPOSALS]
    placement = Placement((pixels.shape[1] / image.size[0], pixels.shape[0] / image.size[1]))
    return clip(placement.to_image(proposals), image.size)
