"""The models that come with the package, each a run directory written by `tools/bundle.py`, and model lookup."""

from pathlib import Path

from boxwright.artifacts.model_file import MODEL_FILE
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath

MODELS_DIRECTORY = Path(__file__).parents[1] / "bundled"
WARM_START_MODEL_NAMES = ("coco-fast", "coco-accurate")
MODEL_NAMES = (*WARM_START_MODEL_NAMES, "voc-fast", "voc-accurate")
DEFAULT_MODEL_NAME = "voc-fast"


def is_bundled_model(model: StrPath) -> bool:
    """Return whether `model` names a bundled model. A run directory of the same name takes precedence."""
    return str(model) in MODEL_NAMES and not Path(model, MODEL_FILE).exists()


def resolve_model_path(model: StrPath) -> Path:
    """Return the model file of a run directory or a bundled name. A file's path is returned unchanged."""
    path = MODELS_DIRECTORY / model if is_bundled_model(model) else Path(model)
    if not path.exists():
        raise BoxwrightError(
            f"There is no model {model}. "
            f"Give a run directory, its model file, an exported .onnx file, or one of {', '.join(MODEL_NAMES)}."
        )
    if not path.is_dir():
        return path
    if not (path / MODEL_FILE).exists():
        raise BoxwrightError(
            f"{path} contains no {MODEL_FILE}. "
            f"If its training was interrupted, finish it with {format_parameter('resume', True)}."
        )
    return path / MODEL_FILE
