"""`boxwright.import_model`"""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from boxwright.artifacts.model_file import encode_model
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath, require_existing_path
from boxwright.images.discovery import find_images
from boxwright.output_files import require_replaceable, write_output_file
from boxwright.validation import require_extra

if TYPE_CHECKING:
    from boxwright.importers.verification import ImportedModel

log = logging.getLogger(__name__)

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


def import_model(
    source: StrPath, out: StrPath, *, calibrate: StrPath | None = None, revision: str | None = None
) -> Path:
    """Convert another library's detector to a `.boxwright` file, and return the file's path.

    `source` is an Ultralytics ONNX export, or the hub id or directory of a transformers detector. `revision` is a
    branch, tag or commit on the hub. The result is verified against the source first. `calibrate` is a dataset or a
    directory of representative images, on which int8 is calibrated and each reduced precision is checked. `out` is
    replaced only if it is an unmodified import.
    """
    output_path = Path(out)
    if output_path.suffix != ".boxwright":
        raise BoxwrightError(f"{format_parameter('out', str(out))} must end in .boxwright.")
    _refuse_pickle(Path(source))
    if revision is not None and Path(source).exists():
        raise BoxwrightError(f"{format_parameter('revision', revision)} applies to a hub id, but {source} is a path.")
    require_replaceable(output_path, "out")
    image_paths = [] if calibrate is None else _find_calibration_images(require_existing_path(calibrate))

    imported_model = _convert_source(source, revision)
    from boxwright.importers.precisions import enable_reduced_precisions
    from boxwright.importers.verification import verify_import

    verify_import(imported_model)
    model = enable_reduced_precisions(imported_model.archive, image_paths)
    write_output_file(output_path, encode_model(model), "out")
    origin = model.card.source
    assert origin
    log.info("Imported %s, revision %s. License: %s", origin.name, origin.revision, origin.license)
    return output_path


def _refuse_pickle(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in PICKLE_SUFFIXES or path.is_dir():
        return
    if suffix == ".pt":
        remedy = f"Run: yolo export model={shlex.quote(str(path))} format=onnx, then import the .onnx file."
    else:
        remedy = "Save the model with save_pretrained(), then import that directory."
    raise BoxwrightError(f"{path} is a pickle, which can run code when it is loaded.\n{remedy}")


def _find_calibration_images(path: Path) -> list[Path]:
    """Return the images under a directory, which needs no labels, or those of an annotation file."""
    if path.is_dir():
        return find_images([path])
    from boxwright.data.loading import read_dataset

    return [sample.path for sample in read_dataset(path).samples]


def _convert_source(source: StrPath, revision: str | None) -> ImportedModel:
    path = Path(source)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        require_extra("export", "onnx", "onnxruntime")
        from boxwright.importers.yolo_onnx import import_yolo_export

        return import_yolo_export(require_existing_path(path))
    if path.is_file():
        raise BoxwrightError(
            f"{path} cannot be imported. Give an Ultralytics .onnx export, "
            "or the hub id or directory of a transformers detector."
        )
    require_extra("import", "transformers", "torch", "torchvision", "timm", "onnx", "onnxruntime")
    from boxwright.importers.huggingface import import_transformers_detector

    return import_transformers_detector(source, revision)
