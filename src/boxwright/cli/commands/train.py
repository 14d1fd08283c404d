"""`train`, `compare` and `cache`"""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import boxwright
from boxwright.cli.formatting import format_metrics
from boxwright.cli.options import (
    Data,
    Json,
    OptionValues,
    Size,
    Tile,
    add_option_groups,
    parse_dataset_options,
    parse_decode_options,
)
from boxwright.training.distributed.environment import is_main_process

# Listed here because importing `boxwright.models.FAMILIES` would import PyTorch.
OTHER_FAMILIES = "yolo-grid, faster-rcnn, fast-rcnn, rcnn, overfeat, sliding-window or localizer"

Preset = Annotated[str | None, Option("--preset", help="accurate (the default) or fast.")]
Backbone = Annotated[
    str | None,
    Option(
        "--backbone", help="Any timm model, facebook/dinov2-small (also +lora or +pruning), alexnet or overfeat-fast."
    ),
]
TrainSplit = Annotated[str | None, Option("--train-split", help="Default: train.")]
ValSplit = Annotated[str | None, Option("--val-split", help="Default: val, or else a held-out fraction.")]


@add_option_groups(dataset_options=parse_dataset_options, decode_options=parse_decode_options)
def train(
    data: Data,
    dataset_options: OptionValues,
    decode_options: OptionValues,
    output_directory: Annotated[Path, Option("--out", help="The run directory to create.")],
    family: Annotated[str | None, Option("--family", help=f"Default: yolo. Or {OTHER_FAMILIES}.")] = None,
    preset: Preset = None,
    masks: Annotated[bool, Option("--masks", help="Also predict instance masks; for faster-rcnn.")] = False,
    family_options: Annotated[list[str] | None, Option("--option", help="NAME=VALUE: an option of the family.")] = None,
    minutes: Annotated[float | None, Option("--minutes", help="Time for the whole command, except downloads.")] = None,
    epochs: Annotated[int | None, Option("--epochs", help="Passes over the data, instead of --minutes.")] = None,
    latency: Annotated[
        float | None, Option("--latency", help="Milliseconds from file to boxes on this machine; selects the network.")
    ] = None,
    backbone: Backbone = None,
    pretrained: Annotated[
        bool, Option("--pretrained/--no-pretrained", help="Start the backbone from its published weights.")
    ] = True,
    warm_start: Annotated[
        bool, Option("--warm-start/--no-warm-start", help="Start from the preset's bundled model, without its classes.")
    ] = True,
    size: Size = None,
    tile: Tile = None,
    batch_size: Annotated[int | None, Option("--batch-size", help="Images per step.")] = None,
    learning_rate: Annotated[
        float | None, Option("--learning-rate", help="The head's peak rate, by default 0.005. The backbone's follows.")
    ] = None,
    start_from: Annotated[str | None, Option("--from", help="A model to fine-tune, keeping its classes.")] = None,
    teacher: Annotated[str | None, Option("--teacher", help="An accurate model to distill into a fast one.")] = None,
    unlabelled: Annotated[Path | None, Option("--unlabelled", help="Images for the teacher to pseudo-label.")] = None,
    train_split: TrainSplit = None,
    val_split: ValSplit = None,
    group_by: Annotated[
        str | None, Option("--group-by", help="Keep images in one split by: folder, none, or a regex on file names.")
    ] = None,
    cross_validate: Annotated[
        bool, Option("--cross-validate/--no-cross-validate", help="With few images, train on all and hold none out.")
    ] = True,
    mosaic: Annotated[bool, Option("--mosaic/--no-mosaic", help="Combine four images into one view.")] = True,
    scale: Annotated[bool, Option("--scale/--no-scale", help="Apply scale jitter.")] = True,
    flip: Annotated[bool, Option("--flip/--no-flip", help="Flip horizontally at random.")] = True,
    vertical_flip: Annotated[bool, Option("--vertical-flip", help="Flip vertically at random.")] = False,
    rotate90: Annotated[bool, Option("--rotate90", help="Rotate by a random multiple of 90 degrees.")] = False,
    color: Annotated[bool, Option("--colour/--no-colour", help="Jitter brightness, contrast and saturation.")] = True,
    seed: Annotated[int, Option("--seed", help="Seed of the initial weights, the sampling and the augmentation.")] = 0,
    device: Annotated[str | None, Option("--device", help="cpu, cuda or mps. Default: the best available.")] = None,
    self_contained: Annotated[
        bool, Option("--self-contained", help="Store the backbone's weights in the model, for offline machines.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the interrupted run in --out.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in --out, once the new run is complete.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train a detector on labeled images."""
    augmentation_switches = {
        "mosaic": mosaic,
        "scale": scale,
        "flip": flip,
        "colour": color,
        "vertical_flip": vertical_flip,
        "rotate90": rotate90,
    }
    card = boxwright.train(
        data,
        output_directory,
        family=family,
        preset=preset,
        masks=masks,
        options=dict(assignment.partition("=")[::2] for assignment in family_options or ()),
        minutes=minutes,
        epochs=epochs,
        latency=latency,
        backbone=backbone,
        pretrained=pretrained,
        warm_start=warm_start,
        size=size,
        tile=tile,
        batch_size=batch_size,
        start_from=start_from,
        teacher=teacher,
        unlabelled=unlabelled,
        train_split=train_split,
        val_split=val_split,
        group_by=group_by,
        augmentations=[name for name, is_enabled in augmentation_switches.items() if is_enabled],
        seed=seed,
        learning_rate=learning_rate,
        cross_validate=cross_validate,
        self_contained=self_contained,
        device=device,
        resume=resume,
        overwrite=overwrite,
        **dataset_options,
        **decode_options,
    ).card
    if not is_main_process():
        return
    if as_json:
        print(json.dumps({"run": str(output_directory), "score": card.score, **card.about}))
        return
    if card.about["scores"]:
        print(format_metrics(card.about["scores"]), end="\n\n")
    if latency_record := card.about.get("latency"):
        print(f"From file to boxes: {latency_record['milliseconds']:.1f} ms at {card.views.size} px.")
    # cmd.exe has no single quotes.
    quoted_directory = f'"{output_directory}"' if os.name == "nt" else shlex.quote(str(output_directory))
    seconds = card.about["seconds"]
    print(f"Saved {output_directory} after {seconds} seconds, with the score threshold {card.score:.2f}. Next:")
    print(f"  open {output_directory / 'report.html'}")
    print(f"  boxwright predict IMAGES --model {quoted_directory} --out detections")


@add_option_groups(dataset_options=parse_dataset_options, decode_options=parse_decode_options)
def compare(
    data: Data,
    dataset_options: OptionValues,
    decode_options: OptionValues,
    output_directory: Annotated[
        Path, Option("--out", help="A directory for the runs, the table and the plots. Give it again to resume.")
    ],
    minutes: Annotated[float, Option("--minutes", help="Training time for each family.")],
    families: Annotated[
        list[str] | None, Option("--families", help=f"Any of yolo, {OTHER_FAMILIES}. Default: all.")
    ] = None,
    preset: Preset = None,
    backbone: Backbone = None,
    train_split: TrainSplit = None,
    val_split: ValSplit = None,
    as_json: Json = False,
) -> None:
    """Train several families with the same budget, and compare their accuracy and latency."""
    from boxwright.api.compare import format_comparison_table

    # In `--families yolo rcnn`, the parser assigns `rcnn` to DATA.
    extra_families = [str(path) for path in data[1:] if families and not path.exists()]
    data_paths = [path for path in data if str(path) not in extra_families]
    rows = boxwright.compare(
        boxwright.read_dataset(data_paths, **dataset_options, **decode_options),
        output_directory,
        minutes=minutes,
        families=" ".join([*(families or ()), *extra_families]).replace(",", " ").split(),
        preset=preset,
        backbone=backbone,
        train_split=train_split,
        val_split=val_split,
    )
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(rows))
    else:
        print(f"{format_comparison_table(rows)}\n\nThe plot and the gallery are in {output_directory}.")
    if any("error" in row for row in rows):
        raise typer.Exit(1)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete everything in the cache except the backbones.")] = False,
    as_json: Json = False,
) -> None:
    """Show or clear the cache of backbone features."""
    usage = boxwright.cache(clear=clear)
    print(json.dumps(usage) if as_json else f"{usage['folder']}: {usage['views']} views, {usage['bytes'] / 1e9:.2f} GB")
