"""Real photographs that come with scikit-image."""

from importlib.metadata import distribution
from pathlib import Path


def get_photo_path(name):
    return Path(distribution("scikit-image").locate_file(f"skimage/data/{name}"))
