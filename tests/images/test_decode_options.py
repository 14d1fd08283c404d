import numpy as np
import pytest
import tifffile
from PIL import Image

import boxwright
from boxwright.images.decode_options import DecodeOptions
from support.shapes import write_shapes

pytestmark = pytest.mark.usefixtures("float32_training")


@pytest.mark.parametrize(("name", "value"), [("page", 0), ("channels", (1, 2)), ("channels", (0,)), ("levels", (9, 9))])
def test_decode_options_reject_invalid_argument(name, value):
    with pytest.raises(boxwright.BoxwrightError, match=f"{name}="):
        DecodeOptions.from_arguments(**{"page": None, "channels": None, "levels": None, name: value})


def test_decode_options_take_unset_fields_from_defaults():
    options = DecodeOptions(page=2).with_defaults(DecodeOptions(page=1, levels=(0, 9)))
    assert options == DecodeOptions(page=2, levels=(0, 9))


@pytest.mark.slow
def test_training_stores_one_intensity_range_for_12_bit_data(tmp_path):
    dataset_directory = write_shapes(tmp_path / "data", range(6))
    for index, path in enumerate(sorted(dataset_directory.glob("*.jpg"))):
        gray = np.asarray(Image.open(path).convert("L")).astype(np.uint16) * (16 if index else 4)
        gray[:4] = 0
        tifffile.imwrite(path.with_suffix(".tif"), gray)
        path.unlink()
    detector = boxwright.train(dataset_directory, tmp_path / "run", preset="fast", epochs=1, size=64, device="cpu")
    black, white = detector.card.imaging.levels
    assert black == 0
    assert 3000 < white < 4096
    assert detector(dataset_directory / "shapes0.tif").load_pixels().max() < 80
    assert detector(dataset_directory / "shapes1.tif").load_pixels().max() > 160
