"""Locating a transformers detector's files, and loading it without running code from them."""

import hashlib
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import transformers
import yaml
from huggingface_hub import metadata_load, snapshot_download
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from boxwright.artifacts.card import ModelSource
from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.filesystem import StrPath, escape_surrogates

log = logging.getLogger(__name__)

HUB_ID_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
DOWNLOADED_FILE_PATTERNS = ["*config.json", "model*.safetensors", "model.safetensors.index.json", "README.md"]


class _ConfigHeader(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None  # names the Python files of remote code


class TransformersDetector(NamedTuple):
    model: Any
    processor: Any
    source: ModelSource


def load_transformers_detector(source: StrPath, revision: str | None) -> TransformersDetector:
    """Load a detector and its image processor from a directory or the hub, in float32."""
    is_local = Path(source).is_dir()
    directory = Path(source) if is_local else _download_snapshot(str(source), revision)
    _require_supported_config(directory, source)
    weight_paths = sorted(directory.glob("model*.safetensors"))
    if not weight_paths:
        raise BoxwrightError(
            f"{source} has no model.safetensors, and weights in a pickle can run code when they are loaded. "
            "If you trust them, load the model in transformers and save it with save_pretrained()."
        )
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        with silence_transformers():
            processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
            model, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
                directory, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
            )
    except Exception as error:  # transformers propagates the exceptions of many libraries.
        raise BoxwrightError(f"transformers cannot load {source}: {summarize_error(error)}") from error
    if loading_info["missing_keys"]:  # transformers would initialize them randomly.
        missing_keys = format_truncated_list(sorted(loading_info["missing_keys"]))
        raise BoxwrightError(f"The weights of {source} are incomplete: they lack {missing_keys}.")

    name = escape_surrogates(directory.resolve().name) if is_local else str(source)
    resolved_revision = _hash_files(weight_paths) if is_local else directory.name
    return TransformersDetector(model.eval(), processor, ModelSource(name, resolved_revision, _read_license(directory)))


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' warnings and progress bars, which are about its own API."""
    verbosity = transformers.logging.get_verbosity()
    has_progress_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_progress_bars:
            transformers.logging.enable_progress_bar()


def summarize_error(error: BaseException) -> str:
    """Return the first line of an exception's message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _download_snapshot(hub_id: str, revision: str | None) -> Path:
    if not re.fullmatch(HUB_ID_PATTERN, hub_id):
        raise BoxwrightError(f"{hub_id} does not exist, and is not a hub id such as facebook/detr-resnet-50.")
    log.info("Fetching %s from the Hugging Face hub.", hub_id)
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=DOWNLOADED_FILE_PATTERNS))
    except Exception as error:  # The client propagates its HTTP library's exceptions.
        raise BoxwrightError(
            f"{hub_id} is not a directory, and cannot be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the id and the revision, or download it and give its directory."
        ) from error


def _require_supported_config(directory: Path, source: StrPath) -> None:
    try:
        config = msgspec.json.decode((directory / "config.json").read_bytes(), type=_ConfigHeader)
    except (OSError, msgspec.DecodeError) as error:
        raise BoxwrightError(
            f"{source} has no valid config.json, so it is not a transformers model. "
            "Give a directory that save_pretrained() wrote, or an Ultralytics .onnx export."
        ) from error
    detector_class_name = MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.get(config.model_type)
    if config.auto_map and not detector_class_name:
        raise BoxwrightError(f"{source} needs remote code (auto_map in config.json), which is never run.")
    architecture = (config.architectures or [config.model_type])[0]
    if "Segmentation" in architecture:
        raise BoxwrightError(f"{source} is a segmentation model ({architecture}). Only detectors can be imported.")
    if not detector_class_name:
        raise BoxwrightError(f"{source} ({architecture}) is not a detector that AutoModelForObjectDetection can load.")


def _hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"sha256:{digest.hexdigest()}"


def _read_license(directory: Path) -> str:
    """Return the license in the front matter of the model's README."""
    try:
        metadata = metadata_load(directory / "README.md") or {}
    except OSError, ValueError, yaml.YAMLError:
        metadata = {}
    return str(metadata.get("license_name") or metadata.get("license") or "unknown")
