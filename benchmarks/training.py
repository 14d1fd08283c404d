"""The speed of training steps, of a one-epoch run and of evaluation, beside Ultralytics. See docs/benchmarks.md."""

import argparse
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import boxwright
import peers
from harness import (
    enter_temporary_directory,
    format_ratio,
    measure_seconds,
    print_header,
    print_row,
    run_in_process,
    to_absolute_path,
)

BATCH_SIZE = 8
WARM_UP_STEP_COUNT = 3


def run_training_steps(data_path, input_size, step_count):
    """Return the time at which each step of the `fast` preset ended, with all layers trained and data loading."""
    import torch

    from boxwright.models import build_network
    from boxwright.training.config import AUGMENTATIONS, TrainingConfig
    from boxwright.training.devices.cpu_allocator import retain_freed_memory
    from boxwright.training.devices.selection import has_fast_bfloat16
    from boxwright.training.initialization import create_model_spec
    from boxwright.training.loaders.image_loader import ImageLoader
    from boxwright.training.loaders.sample import TrainingSample
    from boxwright.training.step import TrainingStep

    retain_freed_memory()
    dataset = boxwright.read_dataset(data_path)
    device = torch.device("cpu")
    network = build_network(create_model_spec(TrainingConfig(preset="fast"), dataset.classes))
    network.backbone.unfreeze_layers()
    training_step = TrainingStep(network, device, head_lr=1e-3, backbone_lr=1e-3, bfloat16=has_fast_bfloat16(device))
    loader = ImageLoader(
        [TrainingSample.from_sample(sample) for sample in dataset.split("train")],
        input_size=input_size,
        canvas_size=(input_size, input_size),  # square like the peer's; a real run fits it to the images
        batch_size=BATCH_SIZE,
        augmentations=AUGMENTATIONS,
        seed=0,
    )
    step_end_times = []
    for step in range(step_count):
        training_step.run_step(loader.load_batch(step, progress=0), step, progress=0)
        step_end_times.append(perf_counter())
    return step_end_times


def measure_epoch(data_path, input_size):
    import onnx  # noqa: F401  (Imports are not timed, on either side.)
    import timm  # noqa: F401

    options = {"preset": "fast", "epochs": 1, "size": input_size, "batch_size": BATCH_SIZE, "device": "cpu"}
    return measure_seconds(boxwright.train, data_path, "run", **options)


def measure_evaluation(data_path, model):
    return measure_seconds(boxwright.evaluate, data_path, model, split="val")


def compute_images_per_second(step_end_times):
    timed = step_end_times[WARM_UP_STEP_COUNT - 1 :]
    return BATCH_SIZE * (len(timed) - 1) / (timed[-1] - timed[0])


def write_yolo_subset(data_path, image_counts):
    """Write the first images of each split in the peer's format, and return the configuration file."""
    dataset = boxwright.read_dataset(data_path)
    splits = {name: dataset.split(name)[:count] for name, count in image_counts.items()}
    boxwright.convert(replace(dataset, splits=splits), "yolo", "data")
    return Path("data/data.yaml").absolute()


def compare_training(arguments):
    config_path = write_yolo_subset(arguments.data, {"train": arguments.image_count, "val": arguments.image_count // 4})
    peer_seconds, peer_step_times = run_in_process(
        peers.measure_yolo_epoch, arguments.peer_model, config_path, arguments.size, BATCH_SIZE, python=arguments.peer
    )
    step_times = run_in_process(run_training_steps, config_path.parent, arguments.size, len(peer_step_times))
    seconds = run_in_process(measure_epoch, config_path.parent, arguments.size)
    rate = compute_images_per_second(step_times)
    peer_rate = compute_images_per_second(peer_step_times)
    print_header(f"`--preset fast` at {arguments.size} px", "Boxwright", "Ultralytics", "Speedup")
    print_row("Training steps, images per second", rate, peer_rate, format_ratio(rate / peer_rate))
    print_row("One-epoch `train`, seconds", seconds, peer_seconds, format_ratio(peer_seconds / seconds))


def compare_evaluation(arguments):
    config_path = write_yolo_subset(arguments.data, {"val": arguments.image_count})
    peer_seconds = run_in_process(
        peers.measure_yolo_evaluation, arguments.peer_model, config_path, python=arguments.peer
    )
    seconds = run_in_process(measure_evaluation, config_path.parent, arguments.model)
    print_header("`evaluate --model`", "Seconds", "Ultralytics", "Speedup")
    print_row(Path(arguments.model).name, seconds, peer_seconds, format_ratio(peer_seconds / seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    train_parser = commands.add_parser("train", help="training steps and a one-epoch run")
    train_parser.add_argument("--size", type=int, default=416)
    train_parser.set_defaults(compare=compare_training, image_count=160)
    evaluate_parser = commands.add_parser("evaluate", help="evaluation of a model with the dataset's classes")
    evaluate_parser.add_argument("--model", type=to_absolute_path, required=True, help="a run or a model file")
    evaluate_parser.set_defaults(compare=compare_evaluation, image_count=500)
    for command in (train_parser, evaluate_parser):
        command.add_argument("data", type=to_absolute_path)
        command.add_argument("--peer", type=to_absolute_path, required=True, help="a Python with peer-requirements.txt")
        command.add_argument("--peer-model", type=to_absolute_path, required=True, help="trained weights")
        command.add_argument("--image-count", type=int, default=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with enter_temporary_directory():
        arguments.compare(arguments)


if __name__ == "__main__":
    main()
