"""`boxwright.cache`"""

import shutil
from typing import Any

from boxwright import cache_paths
from boxwright.filesystem import TEMPORARY_NAME_PATTERN

# Complete and partial cache entries. `BOXWRIGHT_CACHE` may name a directory that also holds the user's files.
ENTRY_PATTERNS = ("[0-9a-f]" * 24 + "*", TEMPORARY_NAME_PATTERN)


def cache(*, clear: bool = False) -> dict[str, Any]:
    """Return the feature cache's directory, entry count and size in bytes.

    `clear` first deletes everything in the cache except downloaded backbones.
    """
    if clear:
        _clear_caches()
    feature_directory = cache_paths.get_feature_cache_directory()
    sizes = [path.stat().st_size for path in feature_directory.glob("*.safetensors")]
    return {"folder": str(feature_directory), "views": len(sizes), "bytes": sum(sizes)}


def _clear_caches() -> None:
    directories = (
        cache_paths.get_feature_cache_directory(),
        cache_paths.get_proposal_cache_directory(),
        cache_paths.get_mask_cache_directory(),
        cache_paths.get_compiled_model_cache_directory(),
        cache_paths.get_archive_cache_directory(),
    )
    entries = [path for directory in directories for pattern in ENTRY_PATTERNS for path in directory.glob(pattern)]
    for path in entries:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
