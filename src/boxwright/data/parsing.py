"""Size-limited parsing of label files as text, JSON and XML."""

import itertools
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

import msgspec
import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser
from numpy.typing import NDArray

from boxwright.errors import BoxwrightError

MAX_LABEL_FILE_BYTES = 4 * 2**30  # Open Images' boxes take 2.3 GB.
MAX_CONFIG_FILE_BYTES = 2**24  # class names and settings
MAX_XML_DEPTH = 100
PREFIX_BYTES = 1 << 16
JSON_CHUNK_SIZE = 4000
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_bytes(path: Path, limit: int = MAX_LABEL_FILE_BYTES) -> bytes:
    """Read a file of at most `limit` bytes, without its byte order mark."""
    size_bytes = path.stat().st_size
    if size_bytes > limit:
        raise BoxwrightError(
            f"{path} has {size_bytes:,} bytes, over the limit of {limit // 2**20:,} MiB. Split or remove it."
        )
    return path.read_bytes().removeprefix(BOM_UTF8)


def read_text(path: Path, limit: int = MAX_LABEL_FILE_BYTES) -> str:
    """Read a UTF-8 file of at most `limit` bytes."""
    try:
        return read_bytes(path, limit).decode()
    except UnicodeDecodeError as error:
        raise BoxwrightError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_lines(path: Path, limit: int = MAX_LABEL_FILE_BYTES) -> list[str]:
    """Read the non-blank lines of a UTF-8 file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path, limit).splitlines() if line.strip()]


def read_file_prefix(path: Path) -> bytes:
    """Read the first `PREFIX_BYTES` of a file for format detection, without leading whitespace."""
    with path.open("rb") as file:
        return file.read(PREFIX_BYTES).removeprefix(BOM_UTF8).lstrip()


def decode_json[T](content: bytes, record_type: type[T], path: Path, format_name: str) -> T:
    """Decode and validate `content`. `path` and `format_name` are used in the error message."""
    try:
        return msgspec.json.decode(content, type=record_type, strict=False)
    except JSON_ERRORS as error:
        raise BoxwrightError(f"{path} is not valid {format_name}: {error}.") from error


def join_json_chunks(rows: Sequence[msgspec.Raw]) -> Iterator[tuple[int, bytes]]:
    """Yield (start index, JSON array) for each `JSON_CHUNK_SIZE` undecoded rows, and at least one chunk.

    Decoding a million rows at once would take several times the memory of their file.
    """
    for start in range(0, len(rows) or 1, JSON_CHUNK_SIZE):
        yield start, b"[%b]" % b",".join(rows[start : start + JSON_CHUNK_SIZE])


def decode_json_chunks[T](
    rows: Sequence[msgspec.Raw], record_type: type[T], path: Path, format_name: str
) -> Iterator[list[T]]:
    """Decode each chunk of `join_json_chunks` as a list of `record_type`."""
    for start, content in join_json_chunks(rows):
        yield decode_json(content, list[record_type], path, f"{format_name} from row {start} on")  # type: ignore[valid-type]


class IdLookup(dict[int | str, int]):
    """Maps ids to indices. An unknown id maps to -1 and is recorded in `unknown_ids`.

    The same id may be written as a number in one field and as text, with leading zeros, in another.
    """

    def __init__(self, pairs: Iterable[tuple[int | str, int]]) -> None:
        super().__init__(pairs)
        self.unknown_ids: list[str] = []

    @cached_property
    def _indices_by_text(self) -> dict[str, int]:
        return {str(key).lstrip("0"): index for key, index in self.items()}

    def __missing__(self, key: int | str) -> int:
        index = self._indices_by_text.get(str(key).lstrip("0"), -1)
        if index < 0:
            self.unknown_ids.append(str(key))
        self[key] = index
        return index

    def map_field(self, rows: Sequence[object], field: str) -> NDArray[np.int64]:
        """Return the (N,) indices of the ids in the attribute `field` of each row."""
        return np.fromiter(map(self.__getitem__, map(attrgetter(field), rows)), np.int64, len(rows))


def stack_boxes(rows: Sequence[object], field: str) -> NDArray[np.float64]:
    """Return the (N, 4) array of the four numbers in the attribute `field` of each row."""
    values = itertools.chain.from_iterable(map(attrgetter(field), rows))
    return np.fromiter(values, np.float64, 4 * len(rows)).reshape(-1, 4)


class XmlElement(Element):
    """An XML element that records its line number."""

    line = 0

    def get_text(self, path: str) -> str:
        """Return the stripped text of the first element matching `path`, or an empty string."""
        return (self.findtext(path) or "").strip()

    def find_elements(self, path: str) -> list[XmlElement]:
        return self.findall(path)  # type: ignore[return-value]


class _XmlTreeBuilder(TreeBuilder):
    """Lowercases tag and attribute names, removes namespaces from tags, and limits the nesting depth."""

    expat_parser: Any
    depth = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > MAX_XML_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_XML_DEPTH} levels")
        local_name = tag.rpartition("}")[2].lower()
        element: Any = super().start(local_name, {name.lower(): value for name, value in attrs.items()})
        element.line = self.expat_parser.CurrentLineNumber
        return element

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag)


def read_xml(path: Path) -> XmlElement:
    """Parse an XML file and return its root element. Entities are refused, not expanded."""
    builder = _XmlTreeBuilder(element_factory=XmlElement)
    parser = DefusedXMLParser(target=builder)
    builder.expat_parser = parser.parser
    try:
        parser.feed(read_bytes(path).lstrip(b" \t"))
        return parser.close()  # type: ignore[return-value]
    except (ParseError, DefusedXmlException, ValueError, LookupError) as error:
        raise BoxwrightError(f"{path} is not valid XML: {error}. Correct or remove it.") from error
