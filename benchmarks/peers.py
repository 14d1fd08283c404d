"""The peers' side of each benchmark. These functions run in the peer's interpreter, which need not have Boxwright."""

import os
from pathlib import Path
from time import perf_counter

from harness import measure_latency, measure_seconds, measure_throughput, read_memory_mebibytes

ULTRALYTICS_MAIN = "import sys; from ultralytics.cfg import entrypoint; sys.argv[0] = 'yolo'; entrypoint()"


def _load_yolo(model_path):
    from ultralytics import YOLO

    return YOLO(model_path, task="detect")


def measure_yolo_latency(model_path, image_paths, min_seconds, output_path):
    """Return the milliseconds from file to boxes, or to a drawn and saved image if `output_path` is given."""
    model = _load_yolo(model_path)

    def detect(image_path):
        (result,) = model(image_path, verbose=False)
        if output_path:
            result.save(output_path)

    return measure_latency(detect, image_paths, min_seconds)


def detect_with_yolo(model_path, image_paths, score_threshold):
    """Return the class names, and each image's rows of x1, y1, x2, y2, score and label."""
    model = _load_yolo(model_path)
    rows = [model(path, conf=score_threshold, verbose=False)[0].boxes.data.tolist() for path in image_paths]
    return list(model.names.values()), rows


def measure_yolo_video_throughput(model_path, video_path):
    return measure_throughput(_load_yolo(model_path)(video_path, stream=True, verbose=False))


def measure_yolo_evaluation(model_path, config_path):
    """Return the seconds to load a model and evaluate it on the validation split."""
    import ultralytics.models  # noqa: F401  (Imports are not timed.)

    return measure_seconds(lambda: _load_yolo(model_path).val(data=config_path, project=Path.cwd(), plots=False))


def measure_yolo_epoch(weights_path, config_path, input_size, batch_size):
    """Return the seconds of a whole one-epoch run, and the time at which each of its steps ended."""
    import torch
    import ultralytics.models  # noqa: F401  (Imports are not timed.)

    step_end_times = []

    def record_step(_trainer):
        torch.set_num_threads(os.process_cpu_count())  # Its default leaves one core idle.
        step_end_times.append(perf_counter())

    def train_model():
        model = _load_yolo(weights_path)
        model.add_callback("on_train_batch_end", record_step)
        model.train(
            data=config_path,
            epochs=1,
            imgsz=input_size,
            batch=batch_size,
            device="cpu",
            plots=False,
            project=Path.cwd(),
        )

    return measure_seconds(train_model), step_end_times


def fine_tune_yolo(weights_path, config_path, minutes, options):
    """Return the path of the weights after `minutes` of training. Validation and saving are not counted."""
    import torch

    model = _load_yolo(weights_path)
    model.add_callback("on_train_batch_end", lambda _trainer: torch.set_num_threads(os.process_cpu_count()))
    model.train(
        data=config_path, time=minutes / 60, device="cpu", val=False, plots=False, project=Path.cwd(), **options
    )
    return str(model.trainer.last)


def train_yolo_on_gpu(weights_path, config_path, seconds, options):
    """Return the AP by the peer's own validation after `seconds` of training, and the time at which each step ended."""
    step_end_times = []
    model = _load_yolo(weights_path)
    model.add_callback("on_train_batch_end", lambda _trainer: step_end_times.append(perf_counter()))
    metrics = model.train(data=config_path, time=seconds / 3600, val=False, plots=False, project=Path.cwd(), **options)
    return float(metrics.box.map), step_end_times


def run_opencv_selective_search(image_paths):
    """Return the seconds and the xywh boxes of each image, on one thread."""
    import cv2

    cv2.setNumThreads(1)
    results = []
    for path in image_paths:
        start_time = perf_counter()
        search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(cv2.imread(path))
        search.switchToSelectiveSearchFast()
        boxes = search.process()
        results.append((perf_counter() - start_time, boxes.tolist()))
    return results


def measure_pycocotools_reading(annotation_path):
    """Return the seconds and the peak MiB."""
    from pycocotools.coco import COCO

    return measure_seconds(COCO, annotation_path), read_memory_mebibytes("VmHWM")


def evaluate_with_pycocotools(annotation_path, results_path):
    """Return the box AP."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth = COCO(annotation_path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results_path), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]
