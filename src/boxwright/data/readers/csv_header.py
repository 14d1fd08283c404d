"""Finding the header row of a label table, and the meaning of its columns."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice, takewhile
from typing import Literal, NamedTuple

DELIMITERS = ",;\t| "
MAX_TITLE_LINES = 50

type Layout = Literal["xyxy", "xywh", "cxcywh", "polygon"]

# Column names are in order of preference, as `normalize_column_names` returns them.
FIELD_NAMES = {
    "filename": ("filename", "file", "filepath", "imagepath", "imagename", "image", "path", "imageid", "img"),
    "class": ("class", "classname", "label", "labelname", "category", "categoryname", "name"),
    "width": ("imagewidth", "imgwidth", "width"),
    "height": ("imageheight", "imgheight", "height"),
    "split": ("split", "subset"),
    "crowd": ("isgroupof", "iscrowd", "crowd"),
    "ignore": ("ignore",),
    "difficult": ("difficult",),
    "rotation": ("rotation", "angle", "theta"),
    "confidence": ("confidence",),
}
_BOX_WIDTH = ("bboxwidth", "boxwidth", "bboxw", "w", "width")
_BOX_HEIGHT = ("bboxheight", "boxheight", "bboxh", "h", "height")
# Columns named only x and y are absent: they could be a corner or the center.
BOX_LAYOUTS: tuple[tuple[Layout, tuple[tuple[str, ...], ...]], ...] = (
    ("xyxy", (("xmin", "x1", "left"), ("ymin", "y1", "top"), ("xmax", "x2", "right"), ("ymax", "y2", "bottom"))),
    ("xyxy", (("x0",), ("y0",), ("x1",), ("y1",))),
    ("xywh", (("xmin", "left", "bboxx", "bbleft"), ("ymin", "top", "bboxy", "bbtop"), _BOX_WIDTH, _BOX_HEIGHT)),
    ("cxcywh", (("cx", "xcenter", "centerx"), ("cy", "ycenter", "centery"), _BOX_WIDTH, _BOX_HEIGHT)),
)


class TableHeader(NamedTuple):
    line: int
    delimiter: str
    column_names: list[str]
    field_columns: dict[str, int]  # by key of `FIELD_NAMES`
    layout: Layout
    coordinate_columns: list[int]

    @property
    def is_open_images(self) -> bool:
        return {"imageid", "labelname"} <= set(self.column_names)


def normalize_column_names(cells: Iterable[str]) -> list[str]:
    """Lowercase the names, and remove punctuation, spaces and a unit of pixels."""
    return [re.sub(r"\((px|pixels)\)|[\W_]", "", cell.lower()) for cell in cells]


def iterate_header_candidates(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield (line number, delimiter, column names) for each way that one of the first lines could be the header."""
    for line, content in enumerate(islice(io.StringIO(text, newline=None), MAX_TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            yield line, delimiter, normalize_column_names(content.split(delimiter))


def find_header(text: str) -> TableHeader | None:
    """Return the first line that names a file, a class and coordinates under some delimiter. Any above are a title."""
    for line, delimiter, column_names in iterate_header_candidates(text):
        geometry = _find_geometry_columns(column_names)
        if geometry is None:
            continue
        layout, coordinate_columns = geometry
        field_columns = {}
        for field, names in FIELD_NAMES.items():
            column = _find_column(column_names, names)
            if column is not None and column not in coordinate_columns:
                field_columns[field] = column
        if "filename" in field_columns and "class" in field_columns:
            return TableHeader(line, delimiter, column_names, field_columns, layout, coordinate_columns)
    return None


def _find_column(column_names: list[str], candidates: Iterable[str]) -> int | None:
    return next((column_names.index(name) for name in candidates if name in column_names), None)


def _find_geometry_columns(column_names: list[str]) -> tuple[Layout, list[int]] | None:
    first_vertex = 0 if "x0" in column_names else 1
    vertices = list(takewhile(lambda n: {f"x{n}", f"y{n}"} <= set(column_names), count(first_vertex)))
    if len(vertices) > 2:
        return "polygon", [column_names.index(f"{axis}{vertex}") for vertex in vertices for axis in "xy"]
    # In a table of corners that lacks a column, `width` and `height` are the image's.
    has_far_corner = not {"xmax", "ymax", "right", "bottom"}.isdisjoint(column_names)
    for layout, candidates in BOX_LAYOUTS:
        if has_far_corner and layout != "xyxy":
            continue
        columns = [column for names in candidates if (column := _find_column(column_names, names)) is not None]
        if len(columns) == len(candidates):
            return layout, columns
    return None
