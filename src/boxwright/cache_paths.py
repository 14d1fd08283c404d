"""Locations of the on-disk caches."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return the root of all caches: `BOXWRIGHT_CACHE`, or the platform's user cache directory."""
    return Path(os.environ.get("BOXWRIGHT_CACHE") or user_cache_path("boxwright"))


def get_feature_cache_directory() -> Path:
    """Return the directory of cached backbone features."""
    return get_cache_directory() / "features"


def get_proposal_cache_directory() -> Path:
    """Return the directory of cached selective search proposals."""
    return get_cache_directory() / "proposals"


def get_mask_cache_directory() -> Path:
    """Return the directory of masks that were generated from boxes."""
    return get_cache_directory() / "masks"


def get_archive_cache_directory() -> Path:
    """Return the directory of extracted archives and other generated images."""
    return get_cache_directory() / "unpacked"


def get_compiled_model_cache_directory() -> Path:
    """Return the directory of compiled OpenVINO models."""
    return get_cache_directory() / "compiled"
