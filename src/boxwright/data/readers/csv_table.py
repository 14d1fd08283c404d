"""CSV with a row per object: plain tables, and Open Images, whose coordinates are fractions of the image size."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from boxwright.data.dataset import ProblemType, normalize_split_name
from boxwright.data.file_index import FileIndex
from boxwright.data.masks import PolygonMaskSource
from boxwright.data.parsing import read_file_prefix, read_text
from boxwright.data.readers.base import (
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    denormalize_boxes,
    fill_image_size,
    has_normalized_boxes,
    parse_flag,
    parse_float,
)
from boxwright.data.readers.csv_header import TableHeader, find_header, normalize_column_names
from boxwright.data.readers.polygons import convert_center_box, create_polygon_annotation

NEGATIVE_LABEL = ProblemType("negative-label", "Open Images rows with Confidence 0, skipped")

SUFFIXES = (".csv", ".tsv")
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # The mark could be a thousands separator.
CLASS_DESCRIPTIONS_NAME = re.compile(r"class.descriptions.*\.csv$", re.IGNORECASE)
MAX_OPEN_IMAGES_COORDINATE = 1.5


def find_open_images_files(index: FileIndex) -> list[Path]:
    return [path for path, header in _find_tables(index) if header.is_open_images]


def find_csv_files(index: FileIndex) -> list[Path]:
    return [path for path, header in _find_tables(index) if not header.is_open_images]


def _find_tables(index: FileIndex) -> Iterator[tuple[Path, TableHeader]]:
    for path in index.list_label_files(*SUFFIXES):
        header = find_header(read_file_prefix(path).decode(errors="replace"))
        if header:
            yield path, header


def require_header(path: Path) -> None:
    """Raise an error that says which columns are needed, if the table has no header that is recognized."""
    _parse_header(read_text(path), path)


def _parse_header(text: str, path: Path) -> TableHeader:
    header = find_header(text)
    if header is None:
        raise LabelFileError(
            path,
            None,
            "it needs a header row that names the columns filename, class, xmin, ymin, xmax, ymax. "
            "For a corner and a size, name them xmin, ymin, w, h; for a center and a size, cx, cy, w, h.",
        )
    return header


def read_csv_table(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    display_names = _read_class_descriptions(index)
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            records += _read_records(index, path, display_names, builder)
    builder.build_splits_from_documents(records)


def _read_class_descriptions(index: FileIndex) -> dict[str, str]:
    """Map Open Images' class ids, such as /m/01g317, to display names."""
    paths = (path for path in index.files if CLASS_DESCRIPTIONS_NAME.search(path.name))
    return {row[0]: row[1] for path in paths for row in csv.reader(read_text(path).splitlines()) if len(row) > 1}


def iterate_csv_rows(path: Path, text: str, header_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, stripped cells) for each non-blank row after `header_line`."""
    lines = islice(io.StringIO(text, newline=None), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield header_line + reader.line_num, cells
    except csv.Error as error:
        raise LabelFileError(path, header_line + reader.line_num, f"it is not valid CSV: {error}.") from error


def _iterate_fields(path: Path, text: str, header: TableHeader) -> Iterator[tuple[int, dict[str, str], list[str]]]:
    """Yield (line number, named fields, coordinate cells) for each row."""
    column_count = len(header.column_names)
    for line, cells in iterate_csv_rows(path, text, header.line, header.delimiter):
        if any(cells[column_count:]):
            raise LabelFileError(path, line, "it has more fields than the header. Put decimal commas in quotes.")
        padded_cells = cells + [""] * (column_count - len(cells))
        fields = {field: padded_cells[column] for field, column in header.field_columns.items()}
        coordinates = [padded_cells[column] for column in header.coordinate_columns]
        # Concatenated files repeat their header.
        is_header = coordinates[0][:1].isalpha() and normalize_column_names(cells) == header.column_names
        if not is_header and (any(coordinates) or any(fields.values())):
            yield line, fields, coordinates


def _read_records(
    index: FileIndex, path: Path, display_names: dict[str, str], builder: DatasetBuilder
) -> list[RawImageRecord]:
    text = read_text(path)
    header = _parse_header(text, path)
    is_open_images = header.is_open_images
    default_split = index.infer_document_split(path)
    number_parser = _NumberParser(path)
    records: dict[tuple[str, str], RawImageRecord | None] = {}
    for line, fields, coordinates in _iterate_fields(path, text, header):
        reference = fields["filename"]
        if not reference:
            raise LabelFileError(path, line, "the file name is empty.")
        split = normalize_split_name(fields.get("split") or default_split)
        if (reference, split) not in records:
            image_path = index.find_image(reference, path, split)
            if image_path is None:
                builder.report_missing_image(path, reference, line)
                records[reference, split] = None
            else:
                width = round(parse_float(fields.get("width") or "0", "width", path, line))
                height = round(parse_float(fields.get("height") or "0", "height", path, line))
                records[reference, split] = RawImageRecord(path, image_path, (width, height), [], split)
        record = records[reference, split]
        # A row with only a file name stands for an image without objects.
        if record is None or not (fields["class"] or any(coordinates)):
            continue
        if not fields["class"]:
            raise LabelFileError(path, line, "the class is empty.")
        name = display_names.get(fields["class"], fields["class"])
        if is_open_images and fields.get("confidence") in ("0", "0.0"):
            builder.report_problem(NEGATIVE_LABEL, path, f"{reference} is marked as not showing {name}.", line)
            continue
        record.annotations.append(_parse_annotation(name, fields, coordinates, header, number_parser, line))
    number_parser.require_unambiguous()

    matched_records = [_discard_box_size(record) for record in records.values() if record]
    if is_open_images or has_normalized_boxes(matched_records):
        return list(map(_denormalize_record, matched_records))
    return list(map(fill_image_size, matched_records))


def _parse_annotation(
    name: str,
    fields: dict[str, str],
    coordinates: list[str],
    header: TableHeader,
    number_parser: _NumberParser,
    line: int,
) -> RawAnnotation:
    cells = list(zip(coordinates, header.coordinate_columns, strict=True))
    if header.layout == "polygon":
        # A polygon with fewer vertices than the table has columns leaves the last ones blank.
        while len(cells) > 4 and not cells[-1][0] and not cells[-2][0]:
            del cells[-2:]
    values = [number_parser.parse_coordinate(text, header.column_names[column], line) for text, column in cells]
    crowd = parse_flag(fields.get("crowd")) or parse_flag(fields.get("ignore"))
    difficult = parse_flag(fields.get("difficult"))
    if header.layout == "polygon":
        return create_polygon_annotation(name, values, line)._replace(crowd=crowd, difficult=difficult)

    rotation = fields.get("rotation")
    if rotation and parse_float(rotation, "rotation", number_parser.path, line):
        raise LabelFileError(
            number_parser.path,
            line,
            f"the box has a rotation of {rotation}, whose unit and pivot are unknown. "
            "Give its corners as x1, y1, ..., x4, y4, or remove the column.",
        )
    if header.layout == "cxcywh":
        values = convert_center_box(*values)
    elif header.layout == "xywh":
        x, y, width, height = values
        values = [x, y, x + width, y + height]
    return RawAnnotation(name, values, line, crowd, difficult)


def _discard_box_size(record: RawImageRecord) -> RawImageRecord:
    """In some tables, `width` and `height` are those of each box instead of the image."""
    if not record.annotations:
        return record
    x1, _, x2, _ = record.annotations[0].box
    return record._replace(size=(0, 0)) if abs(x2 - x1 - record.size[0]) <= 1 else record


def _denormalize_record(record: RawImageRecord) -> RawImageRecord:
    for annotation in record.annotations:
        if max(annotation.box) > MAX_OPEN_IMAGES_COORDINATE:
            raise LabelFileError(
                record.label_path, annotation.line, "Open Images coordinates must be fractions (0 to 1), not pixels."
            )
    record = denormalize_boxes(record)
    for position, annotation in enumerate(record.annotations):
        if isinstance(annotation.mask_source, PolygonMaskSource):
            points = np.reshape(annotation.mask_source.points, (-1, 2)) * record.size
            record.annotations[position] = annotation._replace(mask_source=PolygonMaskSource([points.ravel().tolist()]))
    return record


class _NumberParser:
    """Parses coordinates. A number like 1,234 is accepted only if others show that its mark is the decimal mark."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._decimal_marks: set[str] = set()
        self._ambiguous_numbers: dict[str, tuple[int, str]] = {}  # the first (line, text) for each mark

    def parse_coordinate(self, text: str, column_name: str, line: int) -> float:
        mark = "," if "," in text else "."
        if mark in text:
            if AMBIGUOUS_NUMBER.fullmatch(text):
                self._ambiguous_numbers.setdefault(mark, (line, text))
            else:
                self._decimal_marks.add(mark)
        return parse_float(text, column_name, self.path, line)

    def require_unambiguous(self) -> None:
        decimal_marks = self._decimal_marks or {"."}
        for mark, (line, text) in self._ambiguous_numbers.items():
            if mark not in decimal_marks:
                raise LabelFileError(
                    self.path, line, f"'{text}' could be thousands or a fraction. Save it without either mark."
                )
