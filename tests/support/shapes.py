"""Generated, labeled images of shapes. `examples/generate_shapes.py` uses them for the guide."""

import math
import random

from PIL import Image, ImageDraw

CLASS_NAMES = ["circle", "square", "triangle"]
CIRCLE, SQUARE, TRIANGLE = range(3)
WIDTH, HEIGHT = 256, 192
SIZE_RANGE = (28, 70)  # of a shape, in pixels
SMALL_SIZE_RANGE = (10, 16)


def create_background(rng):
    """Return an image of smooth, dark noise."""
    noise = bytes(rng.randrange(20, 110) for _ in range(8 * 6 * 3))
    return Image.frombytes("RGB", (8, 6), noise).resize((WIDTH, HEIGHT))


def draw_shape(image, label, box, color):
    """Draw the shape of class `label` that fills `box`, in place."""
    draw = ImageDraw.Draw(image)
    left, top = box[:2]
    right = box[2] - 1
    bottom = box[3] - 1
    if label == TRIANGLE:
        draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill=color)
    elif label == SQUARE:
        draw.rectangle((left, top, right, bottom), fill=color)
    else:
        draw.ellipse((left, top, right, bottom), fill=color)


def draw_shapes(seed, size_range=SIZE_RANGE):
    """Return an image and its objects as (label, [x1, y1, x2, y2])."""
    rng = random.Random(seed)
    image = create_background(rng)
    objects = []
    for cell_index in rng.sample(range(6), rng.randint(1, 4)):
        size = rng.randint(*size_range)
        label = rng.randrange(len(CLASS_NAMES))
        x = cell_index % 3 * 85 + rng.randint(2, 83 - size)
        y = cell_index // 3 * 96 + rng.randint(2, 94 - size)
        color = tuple(rng.randint(130, 255) for _ in range(3))
        box = [x, y, x + size, y + size]
        draw_shape(image, label, box, color)
        objects.append((label, box))
    return image, objects


def compute_polygon(label, box):
    """Return a shape's vertices as x, y, x, y..."""
    x1, y1, x2, y2 = box
    if label == SQUARE:
        return [x1, y2, x2, y2, x2, y1, x1, y1]
    if label == TRIANGLE:
        return [x1, y2, x2, y2, (x1 + x2) / 2, y1]
    radius = (x2 - x1) / 2
    vertices = []
    for index in range(24):
        angle = index * math.pi / 12
        vertices += [x1 + radius * (1 + math.cos(angle)), y1 + radius * (1 + math.sin(angle))]
    return vertices


def format_yolo_row(label, box, polygons):
    x1, y1, x2, y2 = box
    values = compute_polygon(label, box) if polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
    normalized = [value / (WIDTH, HEIGHT)[index % 2] for index, value in enumerate(values)]
    return " ".join(map(str, [label, *normalized]))


def write_shapes(directory, seeds, polygons=False, size_range=SIZE_RANGE):
    """Write a YOLO dataset with one image for each seed."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    for seed in seeds:
        image, objects = draw_shapes(seed, size_range)
        image.save(directory / f"shapes{seed}.jpg", quality=92)
        rows = [format_yolo_row(label, box, polygons) for label, box in objects]
        (directory / f"shapes{seed}.txt").write_text("\n".join(rows))
    return directory
