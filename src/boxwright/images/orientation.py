"""EXIF orientation: the transform from stored pixels to the upright image."""

from typing import NamedTuple

from PIL import Image


class Orientation(NamedTuple):
    """The transform that makes stored pixels upright: first transpose, then flip."""

    transpose: bool = False
    flip_horizontal: bool = False
    flip_vertical: bool = False


EXIF_ORIENTATIONS = {
    2: Orientation(flip_horizontal=True),
    3: Orientation(flip_horizontal=True, flip_vertical=True),
    4: Orientation(flip_vertical=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_horizontal=True),
    7: Orientation(transpose=True, flip_horizontal=True, flip_vertical=True),
    8: Orientation(transpose=True, flip_vertical=True),
}


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # (width, height) of the upright image
    orientation: Orientation


def create_image_header(stored_size: tuple[int, int], exif_orientation: int) -> ImageHeader:
    """Return the header of an image of `stored_size`. An invalid `exif_orientation` means no transform."""
    orientation = EXIF_ORIENTATIONS.get(exif_orientation, Orientation())
    return ImageHeader(stored_size[::-1] if orientation.transpose else stored_size, orientation)


def apply_orientation(image: Image.Image, orientation: Orientation) -> Image.Image:
    """Return the upright image."""
    if orientation.transpose:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    if orientation.flip_horizontal:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if orientation.flip_vertical:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image
