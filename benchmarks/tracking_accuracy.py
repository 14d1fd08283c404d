"""HOTA by TrackEval on MOT15, beside the `trackers` package; and the line counts of a traffic video.

    python benchmarks/tracking_accuracy.py detections MOT15
    python benchmarks/tracking_accuracy.py videos MOT15 --model voc-accurate
    python benchmarks/tracking_accuracy.py counts cars.mp4 --model voc-accurate

MOT15 has a directory per sequence, with gt.txt, det.txt and, for some, video.avi. This needs `trackeval` and
`trackers`. Both require opencv-python, so install them and their other dependencies with `--no-deps`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import boxwright
from boxwright.geometry import iou

# (frame rate, width, height), from the benchmark's description
SEQUENCES = {
    "ADL-Rundle-6": (30, 1920, 1080),
    "ETH-Bahnhof": (14, 640, 480),
    "KITTI-17": (10, 1224, 370),
    "TUD-Campus": (25, 640, 480),
    "TUD-Stadtmitte": (25, 640, 480),
    "Venice-2": (30, 1920, 1080),
}
TUNING_SEQUENCES = ("ADL-Rundle-6", "ETH-Bahnhof", "KITTI-17")
PEERS = ("SORTTracker", "ByteTrackTracker", "OCSORTTracker")
# The public detections have scores from -1 to 127, whereas every tracker's defaults assume probabilities.
SCORE_MAPPINGS = {
    "score / 100": lambda scores: (scores / 100).clip(0, 1),
    "rank": lambda scores: scores.argsort().argsort() / len(scores),
    "sigmoid": lambda scores: 1 / (1 + np.exp(-scores)),
}


def read_mot_file(path):
    """Return rows of frame, id, x1, y1, x2, y2, score."""
    rows = np.loadtxt(path, delimiter=",", ndmin=2)[:, :7]
    rows[:, 4:6] += rows[:, 2:4]
    return rows


def compute_hota(sequence_directory, tracks):
    """Return HOTA, averaged over its IoU thresholds. `tracks` has rows of frame, id, x1, y1, x2, y2."""
    from trackeval.metrics import HOTA

    ground_truth = read_mot_file(sequence_directory / "gt.txt")
    ground_truth = ground_truth[ground_truth[:, 6] != 0]  # MOT15 marks the boxes to ignore with 0.
    frames = range(1, int(max(ground_truth[:, 0].max(), tracks[:, 0].max(initial=0))) + 1)
    data = {}
    boxes = {}
    for key, rows in {"gt": ground_truth, "tracker": tracks}.items():
        unique_ids, indices = np.unique(rows[:, 1], return_inverse=True)
        data[f"num_{key}_ids"] = len(unique_ids)
        data[f"num_{key}_dets"] = len(rows)
        data[f"{key}_ids"] = [indices[rows[:, 0] == frame] for frame in frames]
        boxes[key] = [rows[rows[:, 0] == frame, 2:6] for frame in frames]
    data["similarity_scores"] = [iou(a[:, None], b[None]) for a, b in zip(boxes["gt"], boxes["tracker"], strict=True)]
    return HOTA().eval_sequence(data)["HOTA"].mean()


def run_tracker(tracker_name, detection_rows, sequence_name):
    """Track rows of `read_mot_file` with default settings and the sequence's frame rate."""
    import supervision
    import trackers

    frame_rate, width, height = SEQUENCES[sequence_name]
    is_peer = tracker_name in PEERS
    tracker = getattr(trackers, tracker_name)(frame_rate=frame_rate) if is_peer else boxwright.Tracker(fps=frame_rate)
    tracks = []
    for frame in range(1, int(detection_rows[:, 0].max()) + 1):
        rows = detection_rows[detection_rows[:, 0] == frame].astype(np.float32)
        labels = np.zeros(len(rows), np.int64)
        if is_peer:
            result = tracker.update(supervision.Detections(rows[:, 2:6], confidence=rows[:, 6], class_id=labels))
            result = result[result.tracker_id >= 0]
            track_ids, boxes = result.tracker_id, result.xyxy
        else:
            result = tracker.update(boxwright.Detections(rows[:, 2:6], rows[:, 6], labels, ("person",), width, height))
            track_ids, boxes = result.track_ids, result.boxes
        tracks.append(np.column_stack([np.full(len(boxes), frame), track_ids, boxes]))
    return np.concatenate(tracks)


def print_row(*cells):
    print("| " + " | ".join(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells) + " |", flush=True)


def compare_on_public_detections(arguments):
    print_row("Scores", "Tracker", *SEQUENCES, "Mean, tuning", "Mean, held out")
    is_tuning = np.isin(list(SEQUENCES), TUNING_SEQUENCES)
    for mapping_name, map_scores in SCORE_MAPPINGS.items():
        for tracker_name in ("Boxwright", *PEERS):
            values = []
            for name in SEQUENCES:
                rows = read_mot_file(arguments.path / name / "det.txt")
                rows[:, 6] = map_scores(rows[:, 6])
                values.append(compute_hota(arguments.path / name, run_tracker(tracker_name, rows, name)))
            values = np.array(values)
            print_row(mapping_name, tracker_name, *values, values[is_tuning].mean(), values[~is_tuning].mean())


def evaluate_videos(arguments):
    detector = boxwright.load(arguments.model)
    for video_path in sorted(arguments.path.glob("*/video.avi")):
        with tempfile.TemporaryDirectory() as directory:
            for _ in boxwright.track(video_path, detector, classes=["person"], out=directory, draw=False):
                pass
            hota = compute_hota(video_path.parent, read_mot_file(Path(directory, "tracks.txt")))
        print_row(detector.name, video_path.parent.name, hota)


def count_crossings(arguments):
    run = boxwright.track(arguments.path, arguments.model, lines=[arguments.line], out=arguments.out)
    for _ in run:
        pass
    print(run.tracker.get_summary())


if __name__ == "__main__":
    tasks = {"detections": compare_on_public_detections, "videos": evaluate_videos, "counts": count_crossings}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--line", type=float, nargs=4, default=(0, 216, 768, 216))
    parser.add_argument("--out", help="a directory for the annotated video of `counts`")
    parsed_arguments = parser.parse_args()
    tasks[parsed_arguments.task](parsed_arguments)
