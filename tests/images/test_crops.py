import numpy as np
import pytest

from boxwright.images.crops import warp_regions


@pytest.mark.parametrize("scale", [1, 8])
def test_warp_regions_centers_region_with_context(scale):
    pixels = np.zeros((100 * scale, 120 * scale, 3), np.uint8)
    pixels[30 * scale : 50 * scale, 40 * scale : 80 * scale] = 255
    (crop,) = warp_regions(pixels, scale * np.float32([[40, 30, 80, 50]]), 40, 0.25)
    np.testing.assert_array_equal(crop[..., 0] > 127, np.pad(np.ones((20, 20), bool), 10))
