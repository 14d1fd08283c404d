"""Detect objects in three of scikit-image's photos and draw them side by side: `demo.py [OUTPUT_PATH [MODEL]]`"""

import sys
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image

import boxwright

PHOTO_NAMES = ("astronaut.png", "chelsea.png", "motorcycle_left.png")
HEIGHT = 300


def main(output_path="runs/demo.jpg", model=None):
    detector = boxwright.load(model)
    drawings = []
    for name in PHOTO_NAMES:
        with Image.open(distribution("scikit-image").locate_file(f"skimage/data/{name}")) as photo:
            detections = detector(photo)
            drawing = detections.draw(photo)
        print(f"{name}: {detections.summary()}")
        drawings.append(drawing.resize((drawing.width * HEIGHT // drawing.height, HEIGHT)))

    montage = Image.new("RGB", (sum(drawing.width for drawing in drawings), HEIGHT))
    x_offset = 0
    for drawing in drawings:
        montage.paste(drawing, (x_offset, 0))
        x_offset += drawing.width
    Path(output_path).parent.mkdir(parents=True, exist_ok=True)
    montage.save(output_path, quality=88)
    print(f"Saved {output_path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
