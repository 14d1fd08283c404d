"""Write the guide's data: `generate_shapes.py [OUTPUT_DIRECTORY]`

`shapes/` is a dataset of circles, squares and triangles with polygon labels. `scenes/` holds unlabeled test images.
"""

import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # The test suite trains on the same shapes.

from support.shapes import CIRCLE, SQUARE, TRIANGLE, create_background, draw_shape, write_shapes

SPLIT_SEEDS = {"train": range(160), "val": range(160, 200)}
ORANGE = (250, 200, 140)
BLUE = (140, 210, 250)
PINK = (240, 150, 220)
# The (label, [x1, y1, x2, y2], color) objects of each 256×192 scene
SCENES = {
    "one": [(TRIANGLE, [128, 48, 192, 112], ORANGE)],
    "three": [
        (CIRCLE, [16, 16, 80, 80], ORANGE),
        (SQUARE, [110, 120, 142, 152], BLUE),
        (TRIANGLE, [184, 40, 232, 88], PINK),
    ],
    "overlapping": [(CIRCLE, [86, 64, 150, 128], ORANGE), (CIRCLE, [106, 64, 170, 128], BLUE)],
    "small": [
        (CIRCLE, [40, 64, 104, 128], ORANGE),
        (CIRCLE, [150, 90, 162, 102], BLUE),
        (CIRCLE, [200, 92, 208, 100], PINK),
    ],
    "touching": [(CIRCLE, [left, 72, left + 48, 120], ORANGE) for left in (38, 82, 126, 170)],
    "elongated": [(SQUARE, [20, 130, 236, 144], ORANGE), (SQUARE, [104, 36, 152, 84], BLUE)],
    "concentric": [(SQUARE, [93, 61, 163, 131], ORANGE), (CIRCLE, [111, 79, 145, 113], BLUE)],
}


def write_scenes(directory):
    """Write each scene as a PNG file."""
    directory.mkdir(parents=True)
    for name, objects in SCENES.items():
        image = create_background(random.Random(name))
        for label, box, color in objects:
            draw_shape(image, label, box, color)
        image.save(directory / f"{name}.png")


def main(output_directory="."):
    dataset_directory = Path(output_directory, "shapes")
    scene_directory = Path(output_directory, "scenes")
    for directory in (dataset_directory, scene_directory):
        if directory.exists():
            sys.exit(f"{directory} already exists. Delete it, or pass another output directory.")
    for split, seeds in SPLIT_SEEDS.items():
        write_shapes(dataset_directory / split, seeds, polygons=True)
    write_scenes(scene_directory)
    print(f"Saved {dataset_directory} and {scene_directory}")


if __name__ == "__main__":
    main(*sys.argv[1:])
