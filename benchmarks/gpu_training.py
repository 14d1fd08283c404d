"""Training on a CUDA GPU beside Ultralytics, which gets twice the time. See docs/distributed.md."""

import argparse
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter

import boxwright
import peers
from harness import enter_temporary_directory, format_ratio, print_header, print_row, run_in_process, to_absolute_path

BATCH_SIZE = 16  # the default of both sides
INPUT_SIZE = 640


def train_on_gpu(data_path, seconds, device):
    """Return the validation AP, and the time at which each step ended."""
    step_end_times = []

    def record_step(event):
        if isinstance(event, boxwright.StepEvent):
            step_end_times.append(perf_counter())

    options = {"preset": "fast", "size": INPUT_SIZE, "batch_size": BATCH_SIZE, "device": device}
    boxwright.train(data_path, "run", minutes=seconds / 60, on_progress=record_step, **options)
    return boxwright.evaluate(data_path, "run", split="val")["AP"], step_end_times


def compute_images_per_second(step_end_times):
    """Return the rate of the median step, which excludes warm-up and validation."""
    return BATCH_SIZE / median(end - start for start, end in pairwise(step_end_times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=to_absolute_path)
    parser.add_argument("--peer", type=to_absolute_path, required=True, help="a Python with peer-requirements.txt")
    parser.add_argument("--peer-model", type=to_absolute_path, required=True, help="trained weights")
    parser.add_argument("--seconds", type=float, default=120, help="the peer's training time")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    with enter_temporary_directory():
        boxwright.convert(boxwright.read_dataset(arguments.data), "yolo", "data")
        config_path = Path("data/data.yaml").absolute()
        ap, step_times = run_in_process(train_on_gpu, config_path.parent, arguments.seconds / 2, arguments.device)
        rate = compute_images_per_second(step_times)
        print_header(f"Training at {INPUT_SIZE} px", "Seconds", "AP", "Images per second")
        print_row("Boxwright, `--preset fast`", arguments.seconds / 2, f"{ap:.3f}", rate)
        options = {"imgsz": INPUT_SIZE, "batch": BATCH_SIZE, "device": arguments.device, "cache": "ram"}
        peer_ap, peer_step_times = run_in_process(
            peers.train_yolo_on_gpu,
            arguments.peer_model,
            config_path,
            arguments.seconds,
            options,
            python=arguments.peer,
        )
        peer_rate = compute_images_per_second(peer_step_times)
        print_row("Ultralytics", arguments.seconds, f"{peer_ap:.3f}", peer_rate)
        print_row("Ratio", "", "", format_ratio(rate / peer_rate))


if __name__ == "__main__":
    main()
