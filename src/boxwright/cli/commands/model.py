"""`export`, `benchmark` and `inspect`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import boxwright
from boxwright.cli.formatting import format_layer_summary, format_timings
from boxwright.cli.options import (
    Json,
    ModelOrDefault,
    NmsIou,
    OptionValues,
    Score,
    Size,
    add_option_groups,
    parse_integer_pair,
    parse_runtime_options,
)


def export(
    model: Annotated[str, Argument(help="A run directory, its model file or a bundled name.")],
    out: Annotated[Path, Option("--out", help="The .onnx file to write.")],
    score: Score = None,
    iou: NmsIou = None,
    int8: Annotated[bool, Option("--int8", help="Quantize; needs --calibrate.")] = False,
    calibrate: Annotated[Path | None, Option("--calibrate", help="A dataset of representative images.")] = None,
    dynamic_batch: Annotated[bool, Option("--dynamic-batch", help="Accept any number of images of one size.")] = False,
) -> None:
    """Write one standard ONNX graph for other programs."""
    print(
        boxwright.export(model, out, score=score, iou=iou, int8=int8, calibrate=calibrate, dynamic_batch=dynamic_batch)
    )


@add_option_groups(running=parse_runtime_options)
def benchmark(
    running: OptionValues,
    sources: Annotated[list[Path] | None, Argument(help="Images to time. Default: a generated one.")] = None,
    model: ModelOrDefault = None,
    size: Size = None,
    runs: Annotated[int, Option("--runs", help="The number of timed predictions.")] = 50,
    as_json: Json = False,
) -> None:
    """Time each step from file to boxes on this machine."""
    detector = boxwright.load(model, **running)
    result = boxwright.benchmark(detector, sources or (), size=size, runs=runs)
    print(json.dumps(result) if as_json else format_timings(result))


def inspect(
    network: Annotated[str, Argument(help="A model, a timm name, overfeat-fast or overfeat-accurate.")],
    size: Annotated[str | None, Option("--size", help="The input, as HxW. Default: the network's own.")] = None,
    image: Annotated[
        Path | None, Option("--image", help="An image on which to show the stages of the network.")
    ] = None,
    out: Annotated[
        Path | None, Option("--out", help="An .html page of every stage, or score maps as .png, .jpg, .svg or .pdf.")
    ] = None,
    layer: Annotated[str | None, Option("--layer", help="The layer of --cell. Default: the last feature map.")] = None,
    cell: Annotated[str | None, Option("--cell", help="ROW,COLUMN. Default: the center cell.")] = None,
    as_json: Json = False,
) -> None:
    """List a network's layers, or show each stage of its prediction on an image."""
    result = boxwright.inspect(
        network,
        size=parse_integer_pair("--size", size, "281x317"),
        image=image,
        out=out,
        layer=layer,
        cell=parse_integer_pair("--cell", cell, "2,3"),
    )
    if as_json:
        print(json.dumps(result))
    elif "stages" in result:  # The page has the layer table.
        print(f"Saved {out}: {', '.join(result['stages'])}")
    else:
        print(format_layer_summary(result))
