"""Builders of small label files, and views of what was read from them."""

import json

from PIL import ExifTags, Image


def write_files(directory, files):
    """Write `files`, a mapping from relative path to content, and return `directory`.

    The content is text, a list or dict (saved as JSON), a (width, height) tuple or None for a blank image of that size
    or of 100×100, or a (width, height, EXIF orientation) tuple, whose size is that of the stored pixels.
    """
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, tuple):
            _write_blank_image(path, *(content or (100, 100)))
        elif isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        else:
            path.write_text(json.dumps(content), encoding="utf-8")
    return directory


def _write_blank_image(path, width, height, orientation=None):
    options = {}
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (width, height)).save(path, **options)


def build_voc_xml(*boxes, size=(100, 100)):
    """Return a VOC document with one cat for each box. The second is marked difficult."""
    elements = "".join(
        "<object><name>cat</name><difficult>{}</difficult><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
        "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>".format(index, *box)
        for index, box in enumerate(boxes)
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{elements}</annotation>"


def build_coco_json(categories, *annotations):
    """Return a COCO document of 1.jpg and 2.jpg. `categories` maps ids to names; `annotations` override defaults."""
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 100} for n in (1, 2)],
            "categories": [{"id": category_id, "name": name} for category_id, name in categories.items()],
            "annotations": [{"image_id": 1, "bbox": [10, 20, 30, 40], **fields} for fields in annotations],
        }
    )


def get_objects_by_image(dataset):
    """Return {image file name: [(class name, xyxy box rounded to two decimals)]}."""
    return {
        sample.path.name: [
            (dataset.names[label], box)
            for label, box in zip(sample.labels, sample.boxes.astype(float).round(2).tolist(), strict=True)
        ]
        for sample in dataset.samples
    }


def get_problem_codes(dataset):
    """Return the codes of the problems found while reading, in order."""
    return [problem.code for problem in dataset.problems]
