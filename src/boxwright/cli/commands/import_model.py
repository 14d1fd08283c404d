"""`import`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import boxwright


def import_model(
    source: Annotated[
        str, Argument(help="An Ultralytics .onnx export, or the hub id or directory of a transformers detector.")
    ],
    out: Annotated[Path, Option("--out", help="The .boxwright file to write.")],
    calibrate: Annotated[
        Path | None, Option("--calibrate", help="A dataset or directory of representative images; needed for int8.")
    ] = None,
    revision: Annotated[str | None, Option("--revision", help="A branch, tag or commit on the hub.")] = None,
) -> None:
    """Convert another library's detector to a Boxwright model."""
    print(boxwright.import_model(source, out, calibrate=calibrate, revision=revision))
