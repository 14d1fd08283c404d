import numpy as np

from boxwright.images.decoding import DecodedImage
from boxwright.images.transforms import PADDING_VALUE, letterbox_image

# As from a JPEG that was decoded at quarter scale.
IMAGE = DecodedImage(np.zeros((393, 944, 3), np.uint8), (3775, 1571))


def test_letterbox_image_pads_to_size_divisor():
    pixels = letterbox_image(IMAGE, 640, 32).pixels
    assert pixels.shape == (288, 640, 3)
    assert pixels[:, 0, 0].tolist() == [0] * 266 + [PADDING_VALUE] * 22


def test_letterbox_image_maps_boxes_to_original_size():
    placement = letterbox_image(IMAGE, 640, 32).placement
    np.testing.assert_allclose(placement.to_image(np.array([0.0, 0, 640, 266])), [0, 0, 3775, 1571])


def test_letterbox_placement_round_trips_in_float32():
    placement = letterbox_image(IMAGE, 1280, 32).placement
    box = np.float32([3000.3, 1200.7, 3775, 1571])
    np.testing.assert_allclose(placement.to_image(placement.to_view(box)), box, atol=0.01, rtol=0)
