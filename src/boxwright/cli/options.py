"""Options that several commands share."""

import inspect
import logging
import re
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from boxwright.errors import BoxwrightError

log = logging.getLogger(__name__)

type Command = Callable[..., None]
OptionValues = dict[str, Any]

MODEL_HELP = "A run directory, its model file, an exported .onnx file, or {coco,voc}-{fast,accurate}."
Data = Annotated[list[Path], Argument(help="A directory, annotation file or ZIP. Several are merged by class name.")]
Format = Annotated[str | None, Option("--format", help="The label format to read, if there are several.")]
Model = Annotated[str | None, Option("--model", help=MODEL_HELP)]
ModelOrDefault = Annotated[str | None, Option("--model", help=f"{MODEL_HELP} Default: voc-fast.")]
Size = Annotated[int | None, Option("--size", help="The long side of the network's input, in pixels.")]
Tile = Annotated[
    int | None, Option("--tile", help="Cut larger images into overlapping tiles of this size; 0 for none.")
]
Score = Annotated[float | None, Option("--score", help="The score threshold. Default: the model's own.")]
NmsIou = Annotated[float | None, Option("--iou", help="The IoU above which NMS drops the lower-scoring box.")]
Split = Annotated[str | None, Option("--split", help="Default: the split that training held out.")]
MatchIou = Annotated[float, Option("--iou", help="The IoU threshold of a match, except in the COCO metrics.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results of an earlier call in --out.")]
Json = Annotated[bool, Option("--json", help="Print only JSON.")]


def parse_decode_options(
    page: Annotated[int | None, Option("--page", help="The page of a multi-page TIFF, from 1.")] = None,
    channels: Annotated[
        str | None, Option("--channels", help="The channels of a multichannel TIFF: one, or three such as 3,2,1.")
    ] = None,
    levels: Annotated[
        str | None, Option("--levels", help="The black and white levels of images over 8 bits, such as 0,4095.")
    ] = None,
) -> OptionValues:
    """Return the keywords that select how images are decoded."""
    return {
        "page": page,
        "channels": parse_numbers("--channels", channels, int),
        "levels": parse_numbers("--levels", levels, float),
    }


def parse_dataset_options(
    images: Annotated[Path | None, Option("--images", help="The image directory, if it is elsewhere.")] = None,
    missing_labels: Annotated[
        str, Option("--missing-labels", help="Images without a record: 'skip' them, or treat them as 'empty'.")
    ] = "skip",
    format: Format = None,
    negatives: Annotated[
        list[Path] | None, Option("--negatives", help="A directory of background images, with no objects.")
    ] = None,
    rename: Annotated[
        list[str] | None, Option("--rename", help="OLD=NEW. Classes that get the same name are merged.")
    ] = None,
    drop: Annotated[list[str] | None, Option("--drop", help="A class to exclude.")] = None,
    reviewed_only: Annotated[
        bool, Option("--reviewed-only", help="Skip images whose labels from 'label' are neither edited nor accepted.")
    ] = False,
) -> OptionValues:
    """Return the keywords of `read_dataset`."""
    new_names = {}
    for assignment in rename or ():
        old_name, _, new_name = assignment.partition("=")
        new_names[old_name.strip()] = new_name
    return {
        "images": images,
        "missing_labels": missing_labels,
        "format": format,
        "negatives": negatives or (),
        "rename": new_names,
        "drop": drop or (),
        "reviewed_only": reviewed_only,
    }


def parse_runtime_options(
    threads: Annotated[int | None, Option("--threads", help="CPU threads for the network.")] = None,
    device: Annotated[str, Option("--device", help="cpu or cuda.")] = "cpu",
    runtime: Annotated[str | None, Option("--runtime", help="openvino or onnxruntime. Default: the faster.")] = None,
    precision: Annotated[
        str | None, Option("--precision", help="float32, bfloat16 or int8. Default: the fastest allowed.")
    ] = None,
    tile: Tile = None,
    merge: Annotated[bool, Option("--merge", help="Merge boxes as OverFeat does, instead of NMS.")] = False,
    crop_by_crop: Annotated[bool, Option("--crop-by-crop", help="Run a sliding window one crop at a time.")] = False,
) -> OptionValues:
    """Return the keywords of `load` that select how a model runs."""
    return {
        "threads": threads,
        "device": device,
        "runtime": runtime,
        "precision": precision,
        "tile": tile,
        "merge": merge,
        "crop_by_crop": crop_by_crop,
    }


def add_option_groups(**groups: Callable[..., OptionValues]) -> Callable[[Command], Command]:
    """Add each group function's parameters to a command, and pass its result as the parameter named like the group."""
    parameters_by_group = {name: inspect.signature(parse).parameters for name, parse in groups.items()}

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**values: Any) -> None:
            parsed_groups = {}
            for name, group_parameters in parameters_by_group.items():
                parsed_groups[name] = groups[name](**{key: values.pop(key) for key in group_parameters})
            command(**values, **parsed_groups)

        command_parameters = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in command_parameters if parameter.name not in groups]
        for group_parameters in parameters_by_group.values():
            parameters += group_parameters.values()
        signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


def parse_integer_pair(flag: str, text: str | None, example: str) -> tuple[int, int] | None:
    """Parse two integers separated by 'x', ',', '/' or a space. A single integer is used for both."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX×,/ ]\s*(\d{1,9}))?\s*", text)
    if match is None:
        raise BoxwrightError(f"{flag} takes two integers, such as {example}, not '{text}'.")
    return int(match[1]), int(match[2] or match[1])


def parse_numbers[Number: (int, float)](
    flag: str, text: str | None, number_type: type[Number]
) -> Sequence[Number] | None:
    """Parse numbers separated by commas or spaces."""
    if text is None:
        return None
    try:
        return [number_type(word) for word in text.replace(",", " ").split()]
    except ValueError as error:
        raise BoxwrightError(f"{flag} takes comma-separated numbers, not '{text}'.") from error


class ErrorCollector(list[BoxwrightError]):
    """The errors of individual files, which do not stop a command but make it exit with status 1."""

    def report(self, error: BoxwrightError) -> None:
        """Print and store `error`. Pass this method as `on_error`."""
        self.append(error)
        log.info("Error: %s", error)
