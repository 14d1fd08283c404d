"""The `evaluate` and `thresholds` commands."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import boxwright
from boxwright.cli.formatting import format_metrics, format_proposal_recall, format_thresholds
from boxwright.cli.options import (
    Data,
    Json,
    MatchIou,
    Model,
    OptionValues,
    Size,
    Split,
    add_option_groups,
    parse_dataset_options,
    parse_decode_options,
    parse_runtime_options,
)
from boxwright.errors import BoxwrightError, format_truncated_list


@add_option_groups(
    dataset_options=parse_dataset_options, decode_options=parse_decode_options, runtime_options=parse_runtime_options
)
def evaluate(
    data: Data,
    dataset_options: OptionValues,
    decode_options: OptionValues,
    runtime_options: OptionValues,
    model: Model = None,
    predictions: Annotated[
        Path | None, Option("--predictions", help="COCO results, or the output of predict --json.")
    ] = None,
    proposals: Annotated[
        str | None, Option("--proposals", help="Evaluate the proposals of a search mode, such as fast, or of a model.")
    ] = None,
    masks: Annotated[bool, Option("--masks", help="Evaluate masks instead of boxes.")] = False,
    split: Split = None,
    iou: MatchIou = 0.5,
    size: Size = None,
    report: Annotated[
        Path | None, Option("--report", help="An HTML file to write, with charts and an error gallery.")
    ] = None,
    baseline: Annotated[
        str | None, Option("--baseline", help="Another model to compare with on the same images.")
    ] = None,
    max_drop: Annotated[
        float | None, Option("--max-drop", help="Fail if any class's AP is more than this below the baseline's.")
    ] = None,
    interval: Annotated[
        bool | None,
        Option("--interval/--no-interval", help="Bootstrap confidence intervals. Default: for up to 2,000 images."),
    ] = None,
    save_results: Annotated[
        Path | None, Option("--save-results", help="A COCO results file to write, with the dataset's ids.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate a model, a predictions file or region proposals."""
    metrics = boxwright.evaluate(  # type: ignore[misc]  # The overload depends on `proposals` at run time.
        data,
        model,
        predictions=predictions,
        proposals=proposals,  # type: ignore[arg-type]
        split=split,
        iou=iou,
        size=size,
        masks=masks,
        interval=interval,
        baseline=baseline,
        max_drop=max_drop,
        report=report,
        save_results=save_results,
        **dataset_options,
        **decode_options,
        **runtime_options,
    )
    format_text = format_metrics if proposals is None else format_proposal_recall
    print(json.dumps(metrics) if as_json else format_text(metrics))
    if "baseline" in metrics and metrics["baseline"]["regressions"]:
        class_names = format_truncated_list(metrics["baseline"]["regressions"], 8)
        raise BoxwrightError(f"AP is more than --max-drop {max_drop:g} below that of {baseline} for {class_names}.")


@add_option_groups(dataset_options=parse_dataset_options)
def thresholds(
    data: Data,
    dataset_options: OptionValues,
    model: Annotated[str, Option("--model", help="A run directory, its model file or a bundled name.")],
    goal: Annotated[str, Option("--for", help="f1, count, recall=R or precision=P.")] = "f1",
    split: Split = None,
    iou: MatchIou = 0.5,
    out: Annotated[
        Path | None, Option("--out", help="A new .boxwright file. Default: update the model in place.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Choose each class's score threshold for an objective, and store it in the model."""
    result = boxwright.choose_thresholds(data, model, goal, split=split, iou=iou, out=out, **dataset_options)
    print(json.dumps(result) if as_json else format_thresholds(result))
