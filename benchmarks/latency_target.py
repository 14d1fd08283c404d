"""`train --latency` at half the peer's latency, beside the peer fine-tuned as long. See docs/benchmarks.md."""

import argparse
import json

import boxwright
import peers
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.evaluation.runner import EvaluationInputs, detect_for_evaluation
from harness import enter_temporary_directory, print_header, print_row, run_in_process, to_absolute_path
from latency import TIMED_IMAGE_COUNT, detect_with_peer, measure_detector_latency
from training import write_yolo_subset

TIMING_SECONDS = 2
# For a short run on a CPU. Its defaults spend such a run in the warm-up.
PEER_OPTIONS = {
    "imgsz": 416,
    "batch": 8,
    "nbs": 8,
    "freeze": 10,
    "warmup_epochs": 0,
    "cache": "ram",
    "optimizer": "AdamW",
    "lr0": 0.002,
}


def compare_accuracy(arguments):
    dataset = boxwright.read_dataset(arguments.data)
    samples = resolve_image_sizes(dataset.split(arguments.split))
    timing_arguments = ([sample.path for sample in samples[:TIMED_IMAGE_COUNT]], TIMING_SECONDS, None)

    def print_result(name, milliseconds, detections):
        metrics = EvaluationInputs.from_detections(detections, dataset.names).compute_metrics(samples, dataset.names)
        print_row(name, milliseconds, metrics["AP"], metrics["AP50"])

    peer_latency = run_in_process(
        peers.measure_yolo_latency, arguments.peer_export, *timing_arguments, python=arguments.peer
    )
    print_header(f"{arguments.data.name}, {arguments.minutes} minutes", "ms", "AP", "AP50")
    if "boxwright" in arguments.sides:
        detector = boxwright.train(dataset, "run", latency=peer_latency / 2, minutes=arguments.minutes)
        latency = run_in_process(measure_detector_latency, "run", None, *timing_arguments)
        print_result(f"{detector}, for {peer_latency / 2:.1f} ms", latency, detect_for_evaluation(detector, samples))
    if "peer" in arguments.sides:
        config_path = write_yolo_subset(arguments.data, {"train": None, "val": 8})
        options = PEER_OPTIONS | arguments.peer_options
        training_arguments = (arguments.peer_model, config_path, arguments.minutes, options)
        weights_path = run_in_process(peers.fine_tune_yolo, *training_arguments, python=arguments.peer)
        name = f"Ultralytics, imgsz={options['imgsz']} freeze={options['freeze']}"
        print_result(name, peer_latency, detect_with_peer(arguments.peer, weights_path, samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=to_absolute_path)
    parser.add_argument("--peer", type=to_absolute_path, required=True, help="a Python with peer-requirements.txt")
    parser.add_argument("--peer-model", type=to_absolute_path, required=True, help="the weights to fine-tune")
    parser.add_argument("--peer-export", type=to_absolute_path, required=True, help="its fastest export, to time")
    parser.add_argument("--peer-options", type=json.loads, default={}, help="a JSON object of training arguments")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--split", default="val", help="the split to score")
    parser.add_argument("--sides", nargs="+", choices=["boxwright", "peer"], default=["boxwright", "peer"])
    arguments = parser.parse_args()
    with enter_temporary_directory():
        compare_accuracy(arguments)


if __name__ == "__main__":
    main()
