"""Frames per second from a video file to an annotated, tracked video; and memory over an hour of frames.

    python benchmarks/tracking_speed.py boxwright cars.mp4 --model voc-fast
    PEER_PYTHON benchmarks/tracking_speed.py ultralytics cars.mp4 --model yolo26n_int8_openvino_model
    python benchmarks/tracking_speed.py memory cars.mp4 --size 128

A speed is that of the best of `--repeats` passes, which leaves out imports and the loading of the model. An
Ultralytics export runs at the size that it was exported at. `memory` needs Linux.
It loops the video, at a quarter of its width, into a file of one hour.
"""

import argparse
import os
import re
import tempfile
import time
from itertools import count, takewhile
from pathlib import Path

SECONDS_PER_HOUR = 3600
MEMORY_INTERVAL_SECONDS = 600
MEMORY_SCALE_DIVISOR = 4


def print_best_speed(name, process_video, repeat_count):
    """`process_video(output_directory)` returns an iterator with one item per frame."""
    speeds = []
    cpu_milliseconds = []
    for _ in range(repeat_count):
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            frame_count = sum(1 for _ in process_video(directory))
            speeds.append(frame_count / (time.perf_counter() - start_time))
            cpu_milliseconds.append(1000 * (time.process_time() - start_cpu_time) / frame_count)
    print(f"{name}: {max(speeds):.1f} frames/s, {min(cpu_milliseconds):.1f} ms of CPU per frame", flush=True)


def time_boxwright(arguments):
    import boxwright

    detector = boxwright.load(arguments.model)

    def process_video(directory):
        return boxwright.track(arguments.video, detector, size=arguments.size, out=directory)

    print_best_speed(detector, process_video, arguments.repeats)


def time_ultralytics(arguments):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", OPENVINO_TELEMETRY_OPTOUT="1")
    from ultralytics import YOLO

    model = YOLO(arguments.model, task="detect")
    options = {"tracker": "bytetrack.yaml", "stream": True, "save": True, "verbose": False}  # its fastest tracker

    def process_video(directory):
        return model.track(arguments.video, project=directory, **options)

    print_best_speed(arguments.model, process_video, arguments.repeats)


def write_looped_video(source_path, path):
    """Encode `source_path` once at a reduced size, then repeat its packets for an hour. Returns (width, height)."""
    import av

    from boxwright.images.video import VideoWriter, read_frames

    clip_path = path.with_stem("clip")
    writer = VideoWriter(clip_path)
    for frame in read_frames(source_path):
        pixels = frame.pixels[::MEMORY_SCALE_DIVISOR, ::MEMORY_SCALE_DIVISOR].copy()
        writer.write_frame(frame._replace(pixels=pixels))
    writer.close()
    clip_seconds = frame.time + frame.duration
    with av.open(str(path), "w") as output, av.open(str(clip_path)) as clip:
        stream = output.add_stream_from_template(clip.streams.video[0])
        for start_seconds in takewhile(lambda seconds: seconds <= SECONDS_PER_HOUR, count(0, clip_seconds)):
            clip.seek(0)
            for packet in clip.demux(video=0):
                if packet.size:
                    packet.pts += round(start_seconds / packet.time_base)
                    packet.dts = packet.pts
                    packet.stream = stream
                    output.mux(packet)
    return pixels.shape[1::-1]


def measure_memory(arguments):
    import boxwright

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "hour.mp4")
        width, height = write_looped_video(arguments.video, path)
        run = boxwright.track(
            path,
            arguments.model,
            size=arguments.size,
            stride=arguments.stride,
            lines=[(0, height / 2, width, height / 2)],
            zones=[(0, 0, width, 0, width, height)],
            out=Path(directory, "tracks"),
        )
        next_report_seconds = 60
        for detections in run:
            if detections.time >= next_report_seconds:
                next_report_seconds = (detections.time // MEMORY_INTERVAL_SECONDS + 1) * MEMORY_INTERVAL_SECONDS
                kibibytes = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
                print(
                    f"{detections.time / 60:.0f} min, frame {detections.frame}, {run.tracker.track_count} tracks: "
                    f"{kibibytes / 1024:.1f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    tasks = {"boxwright": time_boxwright, "ultralytics": time_ultralytics, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--size", type=int)
    parser.add_argument("--stride", type=int, default=1, help="for `memory`")
    parser.add_argument("--repeats", type=int, default=2)
    parsed_arguments = parser.parse_args()
    tasks[parsed_arguments.task](parsed_arguments)
