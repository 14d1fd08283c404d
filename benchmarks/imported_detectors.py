"""Compare an imported detector with its own library in AP and CPU time per image; see docs/benchmarks.md."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import boxwright
from boxwright.evaluation.runner import EVALUATION_SCORE_THRESHOLD
from boxwright.subsampling import subsample_evenly


def load_ultralytics(model):
    from ultralytics import YOLO

    detector = YOLO(model, task="detect")

    def detect(path, score):
        result = detector(path, conf=score, verbose=False)[0]
        names = [result.names[int(label)] for label in result.boxes.cls]
        return zip(names, result.boxes.conf.tolist(), result.boxes.xyxy.tolist(), strict=True)

    return detect


def load_transformers(model):
    from transformers import pipeline

    detector = pipeline("object-detection", model, device="cpu")

    def detect(path, score):
        results = detector(str(path), threshold=score)
        return [(result["label"], result["score"], list(result["box"].values())) for result in results]

    return detect


def load_boxwright(model, precision):
    detector = boxwright.load(model, precision=precision)

    def detect(path, score):
        detections = detector(path, score=score)
        return zip(detections.names, detections.scores.tolist(), detections.boxes.tolist(), strict=True)

    return detect


def measure_detector(detect, dataset, arguments):
    """Return the AP at the evaluation threshold, and the mean milliseconds from file to boxes at `--score`."""
    samples = subsample_evenly(dataset.samples, arguments.images)
    records = [
        {
            "image": str(sample.path),
            "detections": [
                {"label": name, "score": score, "box": box}
                for name, score, box in detect(sample.path, EVALUATION_SCORE_THRESHOLD)
                if name in dataset.names
            ],
        }
        for sample in samples
    ]
    timed_samples = subsample_evenly(samples, arguments.timed_images)
    start = time.process_time()
    for sample in timed_samples:
        detect(sample.path, arguments.score)
    milliseconds = 1000 * (time.process_time() - start) / len(timed_samples)

    subset = boxwright.dataset_from_arrays(
        [sample.path for sample in samples],
        [sample.boxes for sample in samples],
        [sample.labels for sample in samples],
        dataset.names,
    )
    with tempfile.TemporaryDirectory() as directory:
        predictions_path = Path(directory, "predictions.jsonl")
        predictions_path.write_text("\n".join(map(json.dumps, records)))
        return boxwright.evaluate(subset, predictions=predictions_path, split="all", interval=False)["AP"], milliseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A labeled dataset with the detector's classes.")
    parser.add_argument("--imported", nargs="*", default=[], help="The .boxwright files, each run in every precision.")
    parser.add_argument("--ultralytics", nargs="*", default=[], help="Exports for Ultralytics to run.")
    parser.add_argument("--transformers", nargs="*", default=[], help="Hub ids for transformers' pipeline to run.")
    parser.add_argument("--precisions", nargs="*", default=["float32", "bfloat16", "int8"])
    parser.add_argument("--images", type=int, default=500, help="The number of evenly spaced images to score.")
    parser.add_argument("--timed-images", type=int, default=100, help="The number of those to time afterwards.")
    parser.add_argument("--score", type=float, default=0.25, help="The score threshold of the timed calls.")
    arguments = parser.parse_args()

    loaders = {f"Ultralytics, {model}": partial(load_ultralytics, model) for model in arguments.ultralytics}
    loaders |= {f"transformers, {model}": partial(load_transformers, model) for model in arguments.transformers}
    for model in arguments.imported:
        allowed_precisions = boxwright.load(model, precision="float32").card.graphs[0].precisions
        for precision in arguments.precisions:
            if precision in allowed_precisions:
                loaders[f"Boxwright, {model}, {precision}"] = partial(load_boxwright, model, precision)
    dataset = boxwright.read_dataset(arguments.data)
    print("| Detector | AP | CPU ms |\n| --- | --- | --- |")
    for title, load in loaders.items():
        average_precision, milliseconds = measure_detector(load(), dataset, arguments)
        print(f"| {title} | {average_precision:.4f} | {milliseconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
