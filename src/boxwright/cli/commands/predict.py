"""`predict`, `track`, `propose` and `serve`"""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import boxwright
from boxwright.cli.options import (
    ErrorCollector,
    Json,
    ModelOrDefault,
    NmsIou,
    OptionValues,
    Overwrite,
    Score,
    Size,
    add_option_groups,
    parse_decode_options,
    parse_integer_pair,
    parse_numbers,
    parse_runtime_options,
)
from boxwright.errors import BoxwrightError

log = logging.getLogger(__name__)


Classes = Annotated[list[str] | None, Option("--classes", help="Keep only these comma-separated classes.")]
Stride = Annotated[int, Option("--stride", help="Process every n-th frame of a video.")]


def parse_live_options(
    read_timeout: Annotated[
        float | None,
        Option("--read-timeout", help="Seconds without data after which a stream is reconnected. Default: 10."),
    ] = None,
    reconnect_timeout: Annotated[
        float | None, Option("--reconnect-timeout", help="Seconds to keep reconnecting, or inf. Default: 60.")
    ] = None,
) -> OptionValues:
    """Return the keywords that apply to a camera or a stream."""
    return _drop_missing_values(read_timeout=read_timeout, reconnect_timeout=reconnect_timeout)


def _drop_missing_values(**values: float | None) -> OptionValues:
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def _end_live_source_on_interrupt(source: str) -> Iterator[None]:
    """Treat Ctrl-C as the normal end of a live source, which has no other."""
    try:
        yield
    except KeyboardInterrupt:
        from boxwright.images.video_live import parse_live_source

        if parse_live_source(source) is None:
            raise


@add_option_groups(
    decode_options=parse_decode_options, runtime_options=parse_runtime_options, live_options=parse_live_options
)
def predict(
    sources: Annotated[
        list[str], Argument(help="Images, videos, and directories to search for them; or a camera index or stream URL.")
    ],
    decode_options: OptionValues,
    runtime_options: OptionValues,
    live_options: OptionValues,
    model: ModelOrDefault = None,
    score: Score = None,
    iou: NmsIou = None,
    size: Size = None,
    classes: Classes = None,
    class_agnostic: Annotated[bool, Option("--class-agnostic", help="Run NMS across classes.")] = False,
    stride: Stride = 1,
    shard: Annotated[
        str | None, Option("--shard", help="I/N: process every N-th file, from the I-th, into a subdirectory.")
    ] = None,
    out: Annotated[Path | None, Option("--out", help="A directory for drawings and detections.jsonl.")] = None,
    draw: Annotated[bool, Option("--draw/--no-draw", help="Save annotated images and videos in --out.")] = True,
    crops: Annotated[bool, Option("--crops", help="Save each detection as an image in --out.")] = False,
    csv: Annotated[bool, Option("--csv", help="Write detections.csv and counts.csv in --out.")] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Detect objects in images, videos and live streams."""
    errors = ErrorCollector()
    detector = boxwright.load(model, **runtime_options, **decode_options)
    results = boxwright.predict(
        sources,
        detector,
        score=score,
        iou=iou,
        size=size,
        classes=_split_class_names(classes, detector.classes) if classes else None,
        class_agnostic=class_agnostic,
        stride=stride,
        shard=parse_integer_pair("--shard", shard, "2/8"),
        out=out,
        draw=draw,
        crops=crops,
        csv=csv,
        overwrite=overwrite,
        on_error=errors.report,
        **live_options,
    )
    log.info("Model: %s", detector)
    image_count = 0
    detection_count = 0
    # On Ctrl-C, closing finalizes a video that is being written.
    with _end_live_source_on_interrupt(sources[0]), closing(results):
        for detections in results:
            if as_json:
                print(json.dumps(detections.to_json()), flush=True)
            elif detections.frame is None:
                print(f"{detections.image}: {detections.summary()}", flush=True)
            elif out is None:
                print(f"{detections.image} at {detections.time:.2f} s: {detections.summary()}", flush=True)
            image_count += 1
            detection_count += len(detections)
    if image_count:
        error_text = f"; {len(errors)} could not be read" if errors else ""
        output_text = f" Saved in {out}." if out else ""
        log.info("%d objects in %d images%s.%s", detection_count, image_count, error_text, output_text)
    if errors:
        raise typer.Exit(1)


@add_option_groups(
    decode_options=parse_decode_options, runtime_options=parse_runtime_options, live_options=parse_live_options
)
def track(
    # A list, because Click would print an extra argument in its error, and that may be a URL with a password.
    sources: Annotated[
        list[str], Argument(metavar="SOURCE", help="A video, a directory of frames, a camera index or a stream URL.")
    ],
    decode_options: OptionValues,
    runtime_options: OptionValues,
    live_options: OptionValues,
    model: ModelOrDefault = None,
    classes: Classes = None,
    lines: Annotated[list[str] | None, Option("--line", help="x1,y1,x2,y2: count the crossings of this line.")] = None,
    zones: Annotated[
        list[str] | None,
        Option("--zone", help="x1,y1,x2,y2,x3,y3,...: measure occupancy and dwell time in this polygon."),
    ] = None,
    score: Score = None,
    iou: NmsIou = None,
    size: Size = None,
    stride: Stride = 1,
    fps: Annotated[float | None, Option("--fps", help="The frame rate of a directory of frames. Default: 25.")] = None,
    max_age: Annotated[
        float | None, Option("--max-age", help="Seconds that a track survives without a detection. Default: 1.5.")
    ] = None,
    out: Annotated[Path | None, Option("--out", help="A directory for the video, the events and the tracks.")] = None,
    draw: Annotated[bool, Option("--draw/--no-draw", help="Save the annotated video in --out.")] = True,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Track objects in a video or live stream, and count them across lines and in zones."""
    if len(sources) > 1:
        raise BoxwrightError(f"track takes one SOURCE, not {len(sources)}. For image files, pass their directory.")
    detector = boxwright.load(model, **runtime_options, **decode_options)
    run = boxwright.track(
        sources[0],
        detector,
        classes=_split_class_names(classes, detector.classes) if classes else None,
        lines=[parse_numbers("--line", text, float) or () for text in lines or ()],
        zones=[parse_numbers("--zone", text, float) or () for text in zones or ()],
        score=score,
        iou=iou,
        size=size,
        stride=stride,
        out=out,
        draw=draw,
        overwrite=overwrite,
        **_drop_missing_values(fps=fps, max_age=max_age),
        **live_options,
    )
    log.info("Model: %s", detector)
    try:
        with _end_live_source_on_interrupt(sources[0]), closing(run):
            for detections in run:
                if as_json:
                    print(json.dumps(detections.to_json() | run.tracker.get_counts()), flush=True)
    finally:  # A lost stream or a truncated file still has the totals so far.
        if run.tracker.frame_count and not as_json:
            _print_tracking_summary(run.tracker.get_summary())
    if out is not None and run.tracker.frame_count:
        log.info("Saved in %s.", out)


def _print_tracking_summary(summary: dict[str, Any]) -> None:
    def format_counts(class_counts: dict[str, int]) -> str:
        class_text = ", ".join(f"{count} {name}" for name, count in class_counts.items())
        return f"{sum(class_counts.values())} ({class_text})" if class_counts else "0"

    print(f"{summary['track_count']} tracks in {summary['frame_count']} frames")
    for number, line in enumerate(summary["lines"], 1):
        totals = [f"{direction} {format_counts(counts)}" for direction, counts in line["crossings"].items()]
        print(f"line {number}: {', '.join(totals)}")
    for number, zone in enumerate(summary["zones"], 1):
        print(
            f"zone {number}: entries {format_counts(zone['entries'])}, "
            f"dwell time {zone['mean_dwell_seconds']:.1f} s on average and {zone['max_dwell_seconds']:.1f} s at most"
        )


def _split_class_names(arguments: list[str], model_classes: Collection[str]) -> list[str]:
    """Split each argument at commas, unless it is a class name that contains one."""
    names = []
    for argument in arguments:
        if argument in model_classes:
            names.append(argument)
        else:
            names += [name.strip() for name in argument.split(",")]
    return names


@add_option_groups(decode_options=parse_decode_options)
def propose(
    sources: Annotated[list[Path], Argument(help="Images, and directories to search for them.")],
    decode_options: OptionValues,
    mode: Annotated[str | None, Option("--mode", help="single, fine, fast (the default) or quality.")] = None,
    model: Annotated[str | None, Option("--model", help="An R-CNN model, to use its proposals instead.")] = None,
    seed: Annotated[int, Option("--seed", help="The seed of the randomized ranking.")] = 0,
    threads: Annotated[int | None, Option("--threads", help="Default: one per CPU.")] = None,
    out: Annotated[Path | None, Option("--out", help="A directory for drawings and proposals.jsonl.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Generate region proposals by selective search."""
    errors = ErrorCollector()
    results = boxwright.propose(
        sources,
        mode,
        model=model,
        seed=seed,
        threads=threads,
        out=out,
        overwrite=overwrite,
        on_error=errors.report,
        **decode_options,
    )
    with closing(results):
        for proposals in results:
            line = json.dumps(proposals.to_json()) if as_json else f"{proposals.image}: {len(proposals.boxes)} boxes"
            print(line, flush=True)
    if errors:
        raise typer.Exit(1)


@add_option_groups(decode_options=parse_decode_options, runtime_options=parse_runtime_options)
def serve(
    decode_options: OptionValues,
    runtime_options: OptionValues,
    model: ModelOrDefault = None,
    host: Annotated[str, Option("--host", help="0.0.0.0 accepts connections from other machines.")] = "127.0.0.1",
    port: Annotated[int, Option("--port", help="0 picks a free port.")] = 8000,
) -> None:
    """Serve POST /detect, and a web page to try it."""
    boxwright.serve(boxwright.load(model, **runtime_options, **decode_options), host=host, port=port)
