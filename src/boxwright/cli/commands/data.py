"""`check`, `convert`, `label` and `review`"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import boxwright
from boxwright.cli.formatting import format_check_result
from boxwright.cli.labeling_summaries import format_label_summary, format_review_status
from boxwright.cli.options import (
    Data,
    ErrorCollector,
    Format,
    Json,
    ModelOrDefault,
    OptionValues,
    Score,
    add_option_groups,
    parse_dataset_options,
    parse_decode_options,
    parse_runtime_options,
)

OutputFormat = Annotated[str, Option("--to", help="coco, voc, yolo, cvat, labelme or label-studio.")]
OutputDirectory = Annotated[Path, Option("--out", help="A new or empty directory.")]


@add_option_groups(dataset_options=parse_dataset_options, decode_options=parse_decode_options)
def check(
    data: Data,
    dataset_options: OptionValues,
    decode_options: OptionValues,
    sheet: Annotated[
        Path | None, Option("--sheet", help="Write a contact sheet of labeled images (.jpg or .png).")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail if there is any problem.")] = False,
    as_json: Json = False,
) -> None:
    """Summarize a dataset and list its problems."""
    result = boxwright.check(data, sheet=sheet, **dataset_options, **decode_options)
    print(json.dumps(result) if as_json else format_check_result(result))
    if strict and result["problems"]:
        raise typer.Exit(1)


@add_option_groups(dataset_options=parse_dataset_options)
def convert(
    data: Data,
    dataset_options: OptionValues,
    format_name: OutputFormat,
    output_directory: OutputDirectory,
    masks: Annotated[
        bool, Option("--masks", help="Write polygons instead of boxes in YOLO, CVAT and LabelMe.")
    ] = False,
    masks_from_boxes: Annotated[
        bool, Option("--masks-from-boxes", help="Give each object without a mask a model-labelled one, from SAM 2.1.")
    ] = False,
    device: Annotated[
        str | None, Option("--device", help="For --masks-from-boxes: cpu, cuda or mps. Default: the fastest.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a dataset in another format, and list what that format cannot store."""
    warnings = boxwright.convert(
        data,
        format_name,
        output_directory,
        masks=masks,
        masks_from_boxes=masks_from_boxes,
        device=device,
        **dataset_options,
    )
    print(json.dumps({"out": str(output_directory), "losses": warnings}) if as_json else output_directory)


@add_option_groups(decode_options=parse_decode_options, runtime_options=parse_runtime_options)
def label(
    images: Annotated[list[Path], Argument(help="Images, and directories to search for images.")],
    decode_options: OptionValues,
    runtime_options: OptionValues,
    format_name: OutputFormat,
    output_directory: OutputDirectory,
    model: ModelOrDefault = None,
    limit: Annotated[
        int | None, Option("--limit", help="Select this many diverse, uncertain images without labels.")
    ] = None,
    labelled: Annotated[
        list[Path] | None,
        Option("--labelled", help="The labeled dataset: its images are skipped, and similar ones rank lower."),
    ] = None,
    score: Score = None,
    as_json: Json = False,
) -> None:
    """Write a model's detections as labels to correct, the most informative images first."""
    errors = ErrorCollector()
    detector = boxwright.load(model, **runtime_options, **decode_options)
    rows = boxwright.label(
        images,
        detector,
        format_name,
        output_directory,
        limit=limit,
        labelled=labelled,
        score=score,
        on_error=errors.report,
    )
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
    else:
        print(format_label_summary(rows, output_directory, format_name, labelled or []))
    if errors:
        raise typer.Exit(1)


def review(
    data: Annotated[Path, Argument(help="A directory that 'label' wrote.")],
    names: Annotated[list[Path] | None, Argument(help="The images whose labels are correct as they are.")] = None,
    all_images: Annotated[bool, Option("--all", help="Mark every image.")] = False,
    undo: Annotated[bool, Option("--undo", help="Remove the marks instead.")] = False,
    format: Format = None,
    as_json: Json = False,
) -> None:
    """Mark pseudo-labeled images as reviewed, and show which remain."""
    status = boxwright.review(data, names or (), all_images=all_images, undo=undo, format=format)
    print(json.dumps(status) if as_json else format_review_status(status["reviewed"], status["unreviewed"], data))
