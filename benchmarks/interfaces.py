"""Each feature through Python, the command line and HTTP, on a small and a large input. See docs/benchmarks.md."""

import argparse
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from PIL import Image

import boxwright
from harness import (
    BOXWRIGHT_COMMAND,
    enter_temporary_directory,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    run_in_process,
    to_absolute_path,
)
from latency import post_concurrently, run_server

SMALL_IMAGE_COUNT = 4
FRAME_SIZE = (640, 480)
OUTPUT = "output"
# The command, its first argument, and the options, which have the same names in Python.
FEATURES = {
    "`predict`": ("predict", "images", {"model": None}),
    "`predict --out`": ("predict", "images", {"model": None, "out": OUTPUT}),
    "`track --out`": ("track", "frames", {"model": None, "out": OUTPUT}),
    "`label`": ("label", "images", {"model": None, "to": "yolo", "out": OUTPUT}),
    "`evaluate`": ("evaluate", "data", {"model": None}),
    "`evaluate --report`": ("evaluate", "data", {"model": None, "report": f"{OUTPUT}/report.html"}),
    "`check`": ("check", "data", {}),
    "`convert`": ("convert", "data", {"to": "voc", "out": OUTPUT}),
    "`propose`": ("propose", "images", {}),
}


def clear_output():
    shutil.rmtree(OUTPUT, ignore_errors=True)
    Path(OUTPUT).mkdir()


def measure_function(name, argument, options):
    """Return the seconds of a function of the Python API, with its imports and the loading of its model."""

    def call_function():
        results = getattr(boxwright, name)(argument, **options)
        if isinstance(results, Iterable):  # Some functions are lazy.
            for _ in results:
                pass

    return measure_seconds(call_function)


def measure_feature(name, argument, options):
    """Return the seconds in Python, and the seconds and the peak MiB of the command."""
    clear_output()
    python_seconds = run_in_process(measure_function, name, argument, options)
    clear_output()
    flags = [text for option, value in options.items() for text in (f"--{option}", value)]
    return python_seconds, *measure_command(*BOXWRIGHT_COMMAND, name, argument, *flags)


def write_inputs(dataset, image_count):
    """Write the first validation images as a dataset, and as frames of one size. Return the directories."""
    directory = Path(f"input-{image_count}")
    samples = dataset.split("val")[:image_count]
    boxwright.convert(replace(dataset, splits={"val": samples}), "coco", directory)
    frame_directory = Path(f"frames-{image_count}")
    frame_directory.mkdir()
    for sample in samples:
        with Image.open(sample.path) as image:
            image.convert("RGB").resize(FRAME_SIZE).save(frame_directory / f"{sample.path.stem}.jpg")
    return {"data": directory, "images": directory / "images" / "val", "frames": frame_directory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=to_absolute_path, help="a dataset with a val split")
    parser.add_argument("--model", default="coco-fast", help="a bundled model with the dataset's classes")
    parser.add_argument("--image-count", type=int, default=200, help="of the large input")
    arguments = parser.parse_args()
    dataset = boxwright.read_dataset(arguments.data)
    with enter_temporary_directory():
        all_inputs = [write_inputs(dataset, count) for count in (SMALL_IMAGE_COUNT, arguments.image_count)]
        columns = ("Python, s", "Command, s", "MiB")
        print_header(f"{SMALL_IMAGE_COUNT} images, then {arguments.image_count}", *columns, *columns)
        for title, (name, input_name, options) in FEATURES.items():
            options = {option: value or arguments.model for option, value in options.items()}
            results = [measure_feature(name, inputs[input_name], options) for inputs in all_inputs]
            print_row(title, *(value for result in results for value in result))
        print_header("`POST /detect`, 16 clients", "Seconds")
        with run_server(arguments.model) as (_, port):
            for inputs in all_inputs:
                paths = sorted(inputs["images"].iterdir())
                print_row(f"{len(paths)} images", measure_seconds(post_concurrently, port, paths))


if __name__ == "__main__":
    main()
