"""Pretrained weights on the Hugging Face hub, which a model references instead of containing them."""

import hashlib
import logging
import os
from pathlib import Path

from boxwright.artifacts.card import HubFile
from boxwright.cache_paths import get_cache_directory
from boxwright.errors import BoxwrightError
from boxwright.filesystem import write_atomically

log = logging.getLogger(__name__)

WEIGHTS_DIRECTORY_VARIABLE = "BOXWRIGHT_WEIGHTS"


def download_verified_weights(weights: HubFile) -> Path:
    """Return the file's path in the cache. Its hash is verified on first use, and the hub is not contacted again."""
    cache_path = get_cache_directory() / "weights" / weights.sha256 / weights.filename
    if not cache_path.exists():
        source_path = resolve_weights_path(weights.repository, weights.filename, weights.revision)
        content = source_path.read_bytes()
        if hashlib.sha256(content).hexdigest() != weights.sha256:
            raise BoxwrightError(
                f"{source_path} does not have the SHA-256 that the model expects, {weights.sha256}. "
                f"Get revision {weights.revision} of {weights.repository}."
            )
        write_atomically(cache_path, content)
    return cache_path


def resolve_weights_path(repository: str, filename: str, revision: str | None = None) -> Path:
    """Return the user's local copy of a hub file, or else download it. No hash is verified."""
    return find_local_weights(repository, filename) or _download_file(repository, filename, revision)


def _download_file(repository: str, filename: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(repository, filename, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    log.info("Downloading %s from the Hugging Face hub.", repository)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The client propagates its HTTP library's exceptions.
        raise BoxwrightError(
            f"Cannot download {filename} of {repository} from the Hugging Face hub ({type(error).__name__}).\n"
            f"To work offline, put that file in DIR/{_get_model_name(repository)}/ "
            f"and set {WEIGHTS_DIRECTORY_VARIABLE}=DIR."
        ) from error


def find_local_weights(repository: str, filename: str) -> Path | None:
    """Return the file's path under the directory that `BOXWRIGHT_WEIGHTS` names, if it exists there."""
    weights_directory = os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
    if not weights_directory:
        return None
    path = Path(weights_directory, _get_model_name(repository), filename)
    return path if path.is_file() else None


def _get_model_name(repository: str) -> str:
    return repository.rpartition("/")[2]


def cache_graph_with_weights(onnx_content: bytes, weights: HubFile) -> Path:
    """Write a graph beside its weights and return its path. Runtimes look for external data in that directory."""
    path = download_verified_weights(weights).with_name(f"{hashlib.sha256(onnx_content).hexdigest()[:16]}.onnx")
    if not path.exists():
        write_atomically(path, onnx_content)
    return path
