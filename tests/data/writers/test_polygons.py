import numpy as np
from pycocotools import mask as coco_masks

from boxwright.data.masks import encode_mask
from boxwright.data.writers.polygons import join_polygons, trace_polygons


def create_two_part_mask():
    mask = np.zeros((40, 50), np.uint8)
    mask[5:15, 5:20] = 1
    mask[25:26, 30:45] = 1
    return mask


def test_trace_polygons_follows_pixel_borders():
    polygons = trace_polygons(encode_mask(create_two_part_mask()))
    boxes = sorted([*polygon.min(0), *polygon.max(0)] for polygon in polygons)
    assert boxes == [[5, 5, 20, 15], [30, 25, 45, 26]]


def test_join_polygons_adds_no_area():
    mask = create_two_part_mask()
    polygon = join_polygons(trace_polygons(encode_mask(mask)))
    (rle,) = coco_masks.frPyObjects([polygon.ravel().tolist()], *mask.shape)
    assert coco_masks.area(rle) == mask.sum()
