"""Accuracy measurements that `boxwright evaluate` alone does not give. See docs/benchmarks.md."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import boxwright
from boxwright.data.dataset import Sample
from boxwright.geometry import iou
from boxwright.images.transforms import PADDING_VALUE
from harness import (
    BOXWRIGHT_COMMAND,
    enter_temporary_directory,
    format_ratio,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    to_absolute_path,
)

ABLATION_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
PROPOSAL_OPTIONS = {"proposals": 300}
RCNN_OPTIONS = {**PROPOSAL_OPTIONS, "crop": 96}
ABLATIONS = {
    "R-CNN": ("rcnn", RCNN_OPTIONS),
    "R-CNN without fine-tuning": ("rcnn", {**RCNN_OPTIONS, "finetune": "none"}),
    "R-CNN without box regression": ("rcnn", {**RCNN_OPTIONS, "regression": False}),
    "R-CNN with softmax instead of SVMs": ("rcnn", {**RCNN_OPTIONS, "classifier": "softmax"}),
    "Fast R-CNN": ("fast-rcnn", PROPOSAL_OPTIONS),
    "Fast R-CNN with stage-wise training": ("fast-rcnn", {**PROPOSAL_OPTIONS, "joint": False}),
    "Faster R-CNN": ("faster-rcnn", PROPOSAL_OPTIONS),
}
MOSAIC_GRID_SIZE = 4
MOSAIC_JITTER = 120  # A cell is this many pixels larger than the largest image, which lies anywhere in it.


def run_ablations(arguments):
    """Train the R-CNN papers' ablations on one backbone. Running it again resumes."""
    dataset = boxwright.read_dataset(arguments.data)
    image_counts = {"train": arguments.image_count, "val": arguments.image_count // 6}
    dataset = replace(dataset, splits={name: dataset.split(name)[:count] for name, count in image_counts.items()})
    timed_paths = [sample.path for sample in dataset.split("val")[:10]]
    boxwright.evaluate_proposals(dataset, split="train")  # fills the proposal cache outside the runs' budgets
    shared_options = {"preset": "fast", "backbone": ABLATION_BACKBONE, "minutes": arguments.minutes, "resume": True}

    print_header("Model", "11-point mAP", "ms per image", "Proposals", "Proposal recall")
    for title, (family, options) in ABLATIONS.items():
        detector = boxwright.train(dataset, arguments.out / title, family=family, options=options, **shared_options)
        mean_ap = boxwright.evaluate(dataset, detector, split="val")["voc_11_point"]
        latency = boxwright.benchmark(detector, timed_paths, runs=len(timed_paths))["milliseconds"]["total"]
        proposal_metrics = boxwright.evaluate_proposals(dataset, detector, split="val")
        print_row(title, mean_ap, latency, proposal_metrics["boxes"], proposal_metrics["recall"])


def evaluate_localizer(arguments):
    """Score a localizer on the validation images with one object, and its objectness against background crops."""
    from sklearn.metrics import roc_auc_score

    from boxwright.training.loaders.sample import TrainingSample
    from boxwright.training.recipes.grid import sample_background_window

    dataset = boxwright.read_dataset(arguments.data)
    detector = boxwright.load(arguments.model)
    samples = [TrainingSample.from_sample(sample) for sample in dataset.split("val")[: arguments.image_count]]
    positives = [sample for sample in samples if len(sample.boxes) == 1]
    rng = np.random.default_rng(1)
    windows = [sample_background_window(sample, rng) for sample in samples]
    negatives = [sample.crop_to_window(window) for sample, window in zip(samples, windows, strict=True) if window]

    def is_localized(sample):
        detections = detector(sample.path, score=0)
        has_correct_class = detections.names[0] == dataset.names[sample.labels[0]]
        return has_correct_class and iou(detections.boxes[0], sample.boxes[0]) >= 0.5

    def predict_objectness(sample):
        return detector.grid(sample.decode_image(max(sample.size)).pixels)[0, 0, 0]

    accuracy = np.mean([is_localized(sample) for sample in positives])
    targets = [1] * len(positives) + [0] * len(negatives)
    auc = roc_auc_score(targets, [predict_objectness(sample) for sample in positives + negatives])
    print_header("Images", "Correct class and IoU of at least 0.5", "Background crops", "AUC of `p`")
    print_row(len(positives), accuracy, len(negatives), auc)


def compare_window_modes(arguments):
    """Run a sliding-window model fully convolutionally, and crop by crop on the same windows."""

    def run_detector(crop_by_crop):
        detector = boxwright.load(arguments.model, precision="float32", crop_by_crop=crop_by_crop)
        _, scores = detector.candidates(arguments.image)
        return scores, measure_seconds(detector.candidates, arguments.image)

    scores, seconds = run_detector(crop_by_crop=False)
    crop_scores, crop_seconds = run_detector(crop_by_crop=True)
    max_difference = np.abs(scores - crop_scores).max()
    print_header("Windows", "Convolutional, seconds", "Crop by crop", "Speedup", "Largest score difference")
    print_row(len(scores), seconds, crop_seconds, format_ratio(crop_seconds / seconds), f"{max_difference:.2g}")


def write_mosaic(samples, path, rng):
    """Write the images in a grid at random offsets, and return the mosaic's sample."""
    cell_size = max(max(sample.size) for sample in samples) + MOSAIC_JITTER
    canvas = Image.new("RGB", (MOSAIC_GRID_SIZE * cell_size,) * 2, (PADDING_VALUE,) * 3)
    boxes = []
    for index, sample in enumerate(samples):
        cell_offset = cell_size * np.array(divmod(index, MOSAIC_GRID_SIZE))
        offset = cell_offset + rng.integers(cell_size - np.array(sample.size))
        canvas.paste(Image.open(sample.path), tuple(offset.tolist()))
        boxes.append(sample.boxes + np.tile(offset, 2).astype(np.float32))
    canvas.save(path, quality=95)
    fields = ("labels", "crowd", "difficult")
    columns = {name: np.concatenate([getattr(sample, name) for sample in samples]) for name in fields}
    return Sample(path, canvas.size, np.concatenate(boxes), **columns)


def evaluate_tiling(arguments):
    """Score tiled prediction on mosaics of the validation images, and time it on a very large image."""
    dataset = boxwright.read_dataset(arguments.data)
    detector = boxwright.load(arguments.model)
    group_size = MOSAIC_GRID_SIZE**2
    samples = dataset.split("val")[: arguments.image_count]
    samples = samples[: len(samples) // group_size * group_size]
    rng = np.random.default_rng(0)
    with enter_temporary_directory():
        mosaics = [
            write_mosaic(samples[start : start + group_size], Path(f"{start}.jpg").absolute(), rng)
            for start in range(0, len(samples), group_size)
        ]
        print_header(f"{len(mosaics)} mosaics", "Tile size", "AP", "AP50")
        cases = (("Single images", samples, 0), ("Mosaics", mosaics, 0), ("Mosaics", mosaics, arguments.tile))
        for title, split, tile_size in cases:
            metrics = boxwright.evaluate(replace(dataset, splits={"val": split}), detector, tile=tile_size, split="val")
            print_row(title, tile_size, metrics["AP"], metrics["AP50"])

        side = arguments.large_image_size
        pixels = np.asarray(Image.open(mosaics[0].path))
        repeat_count = side // len(pixels) + 1
        Image.fromarray(np.tile(pixels, (repeat_count, repeat_count, 1))[:side, :side]).save("large.jpg")
        options = ["--model", arguments.model, "--tile", arguments.tile, "--out", "output"]
        print_header("Drawn and saved, whole process", "Seconds", "Peak MiB")
        print_row(f"{side}×{side} px", *measure_command(*BOXWRIGHT_COMMAND, "predict", "large.jpg", *options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def add_command(name, function, image_count=None):
        command = commands.add_parser(name, help=function.__doc__)
        command.set_defaults(function=function)
        if image_count:
            command.add_argument("data", type=to_absolute_path)
            command.add_argument("--image-count", type=int, default=image_count)
        return command

    command = add_command("ablations", run_ablations, image_count=600)
    command.add_argument("--out", type=Path, required=True)
    command.add_argument("--minutes", type=float, default=1.5, help="for each run")
    command = add_command("localizer", evaluate_localizer, image_count=500)
    command.add_argument("model")
    command = add_command("windows", compare_window_modes)
    command.add_argument("model")
    command.add_argument("image")
    command = add_command("tiling", evaluate_tiling, image_count=500)
    command.add_argument("--model", default="voc-fast", help="a bundled name or an absolute path")
    command.add_argument("--tile", type=int, default=512)
    command.add_argument("--large-image-size", type=int, default=10_000)
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
