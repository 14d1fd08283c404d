"""Instance masks. A reader stores a `MaskSource`, which is decoded only when masks are trained on or evaluated."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from ultrafast_pycocotools import mask as coco_mask

from boxwright.data.parsing import decode_json
from boxwright.errors import BoxwrightError
from boxwright.images.orientation import Orientation

type Size = tuple[int, int]  # (width, height)
type Rle = dict[str, Any]  # COCO's run-length encoding: `size` is [height, width], and `counts` is text
type MaskSource = Callable[[Size], Rle | None]  # takes the image size; returns None for an object without a mask


def create_mask_source_array(mask_sources: Iterable[MaskSource | None]) -> NDArray[np.object_]:
    """Return a 1-D object array, which can be indexed together with a sample's boxes."""
    return np.fromiter(mask_sources, object)


def encode_mask(mask: NDArray[Any]) -> Rle:
    """Encode a binary (height, width) mask."""
    return _convert_counts_to_text(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def decode_mask(rle: Rle) -> NDArray[np.uint8]:
    """Decode to a (height, width) array of zeros and ones."""
    return np.ascontiguousarray(coco_mask.decode(rle))


def compute_mask_box(rle: Rle) -> list[float]:
    """Return the bounding box as [x, y, width, height] in pixels."""
    return coco_mask.toBbox(rle).tolist()


def compute_mask_area(rle: Rle) -> int:
    """Return the number of foreground pixels."""
    return int(coco_mask.area(rle))


def compute_mask_iou(first: Sequence[Rle], second: Sequence[Rle]) -> NDArray[np.float64]:
    """Return the (N, M) matrix of pairwise IoU."""
    is_crowd = [0] * len(second)
    return np.reshape(coco_mask.iou(list(first), list(second), is_crowd), (len(first), len(second)))


def _convert_counts_to_text(rle: Rle) -> Rle:
    return {"size": list(rle["size"]), "counts": rle["counts"].decode()}


class PolygonMaskSource(msgspec.Struct):
    """The union of one or more polygons."""

    points: Sequence[Sequence[float]]  # for each polygon, x, y, x, y, ... in pixels

    def __call__(self, size: Size) -> Rle | None:
        # Rasterization time grows with edge length, so vertices far outside the image are clipped.
        long_side = max(size)
        polygons = [np.clip(points, -long_side, 2 * long_side).tolist() for points in self.points if len(points) >= 6]
        if not polygons:
            return None
        return _convert_counts_to_text(coco_mask.merge(coco_mask.frPyObjects(polygons, size[1], size[0])))


class PatchMaskSource(msgspec.Struct):
    """A binary mask of a rectangular part of the image."""

    left: int
    top: int
    decode_patch: Callable[[], NDArray[Any]]  # returns (height, width)

    def __call__(self, size: Size) -> Rle:
        mask = Image.new("1", size)
        mask.paste(Image.fromarray(self.decode_patch() > 0), (self.left, self.top))
        return encode_mask(np.asarray(mask))


def merge_mask_sources(mask_sources: Sequence[MaskSource]) -> MaskSource:
    """Return the source of the union of the masks. Polygons stay polygons, so that writers can store them as such."""
    polygon_sources = [source for source in mask_sources if isinstance(source, PolygonMaskSource)]
    if len(polygon_sources) == len(mask_sources):
        return PolygonMaskSource([points for source in polygon_sources for points in source.points])
    return _UnionMaskSource(mask_sources)


class _UnionMaskSource(msgspec.Struct):
    parts: Sequence[MaskSource]

    def __call__(self, size: Size) -> Rle | None:
        rles = list(filter(None, (part(size) for part in self.parts)))
        return _convert_counts_to_text(coco_mask.merge(rles)) if rles else None


class RleSegmentation(msgspec.Struct):
    size: tuple[int, int]  # (height, width)
    counts: str | list[int]


class _SegmentationFields(msgspec.Struct):
    segmentation: list[list[float] | float] | RleSegmentation | None = None
    mask: RleSegmentation | None = None  # the key that `predict` writes


class CocoMaskSource(msgspec.Struct, gc=False):
    """The polygons or RLE of a COCO annotation or detection."""

    path: Path
    row: msgspec.Raw  # the undecoded JSON object

    def decode_segmentation(self) -> list[list[float]] | RleSegmentation | None:
        fields = decode_json(bytes(self.row), _SegmentationFields, self.path, "COCO JSON with polygons or RLE")
        if not isinstance(fields.segmentation, list):
            return fields.segmentation or fields.mask
        polygons = [item for item in fields.segmentation if isinstance(item, list)]
        # VIA and some converters omit the outer list around a single polygon.
        coordinates = [item for item in fields.segmentation if not isinstance(item, list)]
        if coordinates:
            polygons.append(coordinates)
        return polygons or fields.mask

    @property
    def points(self) -> list[list[float]]:
        segmentation = self.decode_segmentation()
        return segmentation if isinstance(segmentation, list) else []

    def __call__(self, size: Size) -> Rle | None:
        segmentation = self.decode_segmentation()
        try:
            if isinstance(segmentation, RleSegmentation):
                return _compress_rle(segmentation, size)
            return PolygonMaskSource(segmentation or ())(size)
        except (ValueError, OverflowError) as error:
            raise BoxwrightError(f"{self.path} has an invalid polygon or RLE mask: {error}.") from error


def _compress_rle(segmentation: RleSegmentation, image_size: Size) -> Rle:
    height, width = segmentation.size
    if (width, height) != image_size:
        raise ValueError(f"it is {width}×{height}, and its image is {image_size[0]}×{image_size[1]}")
    rle = {"size": [height, width], "counts": segmentation.counts}
    if isinstance(segmentation.counts, str):
        return rle
    if sum(segmentation.counts) != width * height:
        raise ValueError(f"its runs add up to {sum(segmentation.counts)}, not {width}×{height} pixels")
    return _convert_counts_to_text(coco_mask.frPyObjects(rle, height, width))


def read_instance_mask(path: Path, instance_index: int, size: Size) -> Rle | None:
    """Read one object's mask from a VOC instance map, in which the n-th object has the palette index n."""
    instance_map = _read_instance_map(path, path.stat().st_mtime_ns)
    if instance_map.shape != size[::-1]:
        raise BoxwrightError(f"{path} must be a palette or grayscale PNG of its image's size, {size[0]}×{size[1]}.")
    mask = instance_map == instance_index
    return encode_mask(mask) if mask.any() else None


@lru_cache(maxsize=2)
def _read_instance_map(path: Path, modification_time_ns: int) -> NDArray[Any]:
    """`modification_time_ns` is only part of the cache key."""
    with Image.open(path, formats=("PNG",)) as image:
        return np.asarray(image)


def orient_mask(stored_source: MaskSource, orientation: Orientation, size: Size) -> Rle | None:
    """Apply a transposing EXIF `orientation` to a mask drawn on the stored pixels. `size` is the upright size."""
    rle = stored_source((size[1], size[0]))
    if rle is None:
        return None
    mask = decode_mask(rle).T
    if orientation.flip_horizontal:
        mask = mask[:, ::-1]
    if orientation.flip_vertical:
        mask = mask[::-1]
    return encode_mask(mask)
