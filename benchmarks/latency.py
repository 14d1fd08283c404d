"""Prediction speed beside Ultralytics, with the AP of each timed model. See docs/benchmarks.md."""

import argparse
import http.client
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import boxwright
import peers
from boxwright.evaluation.runner import EVALUATION_SCORE_THRESHOLD, EvaluationInputs, detect_for_evaluation
from boxwright.images.drawing import encode_image
from boxwright.images.transforms import compute_scaled_size
from harness import (
    BOXWRIGHT_COMMAND,
    enter_temporary_directory,
    format_ratio,
    measure_command,
    measure_latency,
    measure_seconds,
    measure_throughput,
    print_header,
    print_row,
    read_memory_mebibytes,
    run_in_process,
    to_absolute_path,
)

TIMED_IMAGE_COUNT = 40
LARGE_IMAGE_COUNT = 8
PROCESS_RUN_COUNT = 3
CLIENT_COUNT = 16


def parse_model(text):
    """Return the model and the input size of `MODEL` or `MODEL@SIZE`."""
    model, _, size = text.partition("@")
    return to_absolute_path(model) if Path(model).exists() else model, int(size) if size else None


def format_model(model, size):
    return Path(model).name + (f" at {size} px" if size else "")


def measure_detector_latency(model, size, image_paths, min_seconds, output_path):
    """Return the milliseconds from file to boxes, or to a drawn and saved image if `output_path` is given."""
    detector = boxwright.load(model)

    def detect(image_path):
        detections = detector(image_path, size=size)
        if output_path:
            Path(output_path).write_bytes(encode_image(detections.draw(), Path(output_path).suffix))

    return measure_latency(detect, image_paths, min_seconds)


def measure_video_throughput(model, size, video_path):
    return measure_throughput(boxwright.predict(video_path, model, size=size))


def detect_with_peer(python, model_path, samples):
    """Yield the peer's detections for evaluation."""
    image_paths = [sample.path for sample in samples]
    names, image_rows = run_in_process(
        peers.detect_with_yolo, model_path, image_paths, EVALUATION_SCORE_THRESHOLD, python=python
    )
    for sample, rows in zip(samples, image_rows, strict=True):
        table = np.array(rows, np.float32).reshape(-1, 6)
        yield boxwright.Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), tuple(names), *sample.size)


class LatencyBenchmark:
    """Each `compare_` method prints one table. Every timing runs in a process of its own."""

    def __init__(self, arguments):
        self.arguments = arguments
        self.dataset = boxwright.read_dataset(arguments.data)
        self.samples = self.dataset.split("val")[: arguments.image_count]
        self.timed_paths = [sample.path for sample in self.samples[:TIMED_IMAGE_COUNT]]
        self.peer_latencies = {
            path: self.run_peer(peers.measure_yolo_latency, path, self.timed_paths, arguments.seconds, None)
            for path in arguments.peer_models
        }
        self.fastest_peer = min(self.peer_latencies, key=self.peer_latencies.get)

    def run_peer(self, function, *arguments):
        return run_in_process(function, *arguments, python=self.arguments.peer)

    def compute_ap(self, detections):
        """Return AP and AP50, after `--rename` is applied to the model's class names."""
        new_names = dict(pair.split("=") for pair in self.arguments.rename)
        renamed = (
            replace(result, classes=tuple(new_names.get(name, name) for name in result.classes))
            for result in detections
        )
        inputs = EvaluationInputs.from_detections(renamed, self.dataset.names)
        metrics = inputs.compute_metrics(self.samples, self.dataset.names)
        return metrics["AP"], metrics["AP50"]

    def detect_with_fastest_peer(self):
        return detect_with_peer(self.arguments.peer, self.fastest_peer, self.samples)

    def compare_images(self):
        peer_latency = self.peer_latencies[self.fastest_peer]
        print_header("JPEG file to boxes", "ms", "Speedup", "AP", "AP50")
        for path, latency in self.peer_latencies.items():
            scores = self.compute_ap(self.detect_with_fastest_peer()) if path == self.fastest_peer else ("", "")
            print_row(f"Ultralytics, {path.name}", latency, format_ratio(peer_latency / latency), *scores)
        for model, size in self.arguments.models:
            latency = run_in_process(
                measure_detector_latency, model, size, self.timed_paths, self.arguments.seconds, None
            )
            scores = self.compute_ap(detect_for_evaluation(boxwright.load(model), self.samples, size))
            print_row(format_model(model, size), latency, format_ratio(peer_latency / latency), *scores)

    def compare_large_images(self):
        print_header("Large JPEG files", "Model", "ms", "Ultralytics, ms", "Speedup")
        for title, long_side, output_path in (("2048 px to boxes", 2048, None), ("24 MP, drawn", 5664, "drawn.jpg")):
            image_paths = [write_resized_image(path, long_side) for path in self.timed_paths[:LARGE_IMAGE_COUNT]]
            workload = (image_paths, self.arguments.seconds, output_path)
            peer_latency = self.run_peer(peers.measure_yolo_latency, self.fastest_peer, *workload)
            for model, size in self.arguments.models:
                latency = run_in_process(measure_detector_latency, model, size, *workload)
                print_row(title, format_model(model, size), latency, peer_latency, format_ratio(peer_latency / latency))

    def compare_processes(self):
        def measure_median(*command):
            runs = [measure_command(*command) for _ in range(PROCESS_RUN_COUNT)]
            return map(median, zip(*runs, strict=True))

        image_path = self.timed_paths[0]
        peer_options = [f"model={self.fastest_peer}", f"source={image_path}", f"project={Path.cwd()}"]
        peer_command = [self.arguments.peer, "-c", peers.ULTRALYTICS_MAIN, "detect", "predict", *peer_options]
        print_header("One image drawn and saved, whole process", "Seconds", "Peak MiB")
        print_row(f"Ultralytics, {self.fastest_peer.name}", *measure_median(*peer_command))
        for model, size in self.arguments.models:
            command = [*BOXWRIGHT_COMMAND, "predict", image_path, "--model", model, "--out", "output", "--overwrite"]
            size_options = ["--size", size] if size else []
            print_row(format_model(model, size), *measure_median(*command, *size_options))

    def compare_video(self):
        video_path = self.arguments.video
        peer_rate = max(
            self.run_peer(peers.measure_yolo_video_throughput, path, video_path)
            for path in (self.fastest_peer, *self.arguments.peer_video_models)
        )
        print_header("Video file to detections", "Frames per second", "Ultralytics", "Speedup")
        for model, size in self.arguments.models:
            rate = run_in_process(measure_video_throughput, model, size, video_path)
            print_row(format_model(model, size), rate, peer_rate, format_ratio(rate / peer_rate))

    def compare_serving(self):
        """Compare the server with the Python API, on the first model at its own input size."""
        model, _ = self.arguments.models[0]
        image_paths = list(islice(cycle(self.timed_paths), self.arguments.request_count))
        detector = boxwright.load(model)
        api_rate = max(measure_throughput(detector.stream(image_paths)) for _ in range(2))
        with run_server(model) as (process_id, port):
            seconds = min(measure_seconds(post_concurrently, port, image_paths) for _ in range(2))
            memory = read_memory_mebibytes("VmRSS", process_id)
        print_header(f"`serve`, {CLIENT_COUNT} clients", "Requests per second", "`Detector.stream`", "Server MiB")
        print_row(Path(model).name, len(image_paths) / seconds, api_rate, memory)


@contextmanager
def run_server(model):
    """Yield the process id and the port of `boxwright serve`."""
    command = [*BOXWRIGHT_COMMAND, "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.pid, int(re.search(r":(\d+)$", server.stderr.readline())[1])
        finally:
            server.kill()


def write_resized_image(path, long_side):
    output_path = Path(f"{long_side}-{path.stem}.jpg").absolute()
    with Image.open(path) as image:
        image.resize(compute_scaled_size(image.size, long_side)).save(output_path, quality=90)
    return output_path


def post_concurrently(port, image_paths):
    def post_images(client_index):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for path in image_paths[client_index::CLIENT_COUNT]:
            connection.request("POST", "/detect", path.read_bytes(), {"Content-Type": "image/jpeg"})
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, body

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        list(executor.map(post_images, range(CLIENT_COUNT)))


TABLES = {
    "images": LatencyBenchmark.compare_images,
    "large": LatencyBenchmark.compare_large_images,
    "process": LatencyBenchmark.compare_processes,
    "video": LatencyBenchmark.compare_video,
    "serving": LatencyBenchmark.compare_serving,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=to_absolute_path, help="a dataset of JPEG files with a val split")
    parser.add_argument("--models", type=parse_model, nargs="+", required=True, metavar="MODEL[@SIZE]")
    parser.add_argument("--peer", type=to_absolute_path, required=True, help="a Python with peer-requirements.txt")
    parser.add_argument(
        "--peer-models", type=to_absolute_path, nargs="+", required=True, help="trained weights and their exports"
    )
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["images"])
    parser.add_argument("--rename", nargs="+", default=[], metavar="MODEL_CLASS=DATASET_CLASS")
    parser.add_argument("--video", type=to_absolute_path)
    parser.add_argument(
        "--peer-video-models", type=to_absolute_path, nargs="+", default=[], help="exports for the video's shape"
    )
    parser.add_argument("--image-count", type=int, default=500, help="the number of images to compute AP on")
    parser.add_argument("--request-count", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=3, help="the minimum duration of a warm-up and of a timing")
    arguments = parser.parse_args()
    if "video" in arguments.tables and not arguments.video:
        parser.error("--tables video needs --video.")
    with enter_temporary_directory():
        benchmark = LatencyBenchmark(arguments)
        for name in arguments.tables:
            TABLES[name](benchmark)


if __name__ == "__main__":
    main()
