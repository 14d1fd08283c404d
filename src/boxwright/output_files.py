"""Single output files, which replace only what Boxwright wrote and nobody has changed since.

The proof is a SHA-256 checksum of the content. A single file carries it in a field that readers of its format ignore,
so it survives moving and copying and needs no sidecar file. `boxwright.output_directory` keeps it in a manifest.
"""

import hashlib
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import write_atomically

CHECKSUM_KEY = b"boxwright_checksum"
CHECKSUM_LENGTH = 32  # hexadecimal digits: the first 128 bits of the digest


def _encode_png_text_chunk(checksum: bytes) -> bytes:
    data = CHECKSUM_KEY + b"\0" + checksum
    return struct.pack(">I", len(data)) + b"tEXt" + data + struct.pack(">I", zlib.crc32(b"tEXt" + data))


def _encode_jpeg_comment(checksum: bytes) -> bytes:
    comment = CHECKSUM_KEY + b" " + checksum
    return b"\xff\xfe" + struct.pack(">H", len(comment) + 2) + comment


def _encode_pdf_comment(checksum: bytes) -> bytes:
    return b"%" + CHECKSUM_KEY + b" " + checksum + b"\n"


def _encode_markup_comment(checksum: bytes) -> bytes:
    return b"<!-- " + CHECKSUM_KEY + b" " + checksum + b" -->\n"


def _encode_json_whitespace(checksum: bytes) -> bytes:
    """JSON has no comments, so each bit becomes a trailing space or tab."""
    bits = f"{int(checksum, 16):0{4 * CHECKSUM_LENGTH}b}"
    return bits.replace("0", " ").replace("1", "\t").encode() + b"\n"


def _encode_onnx_metadata(checksum: bytes) -> bytes:
    """Encode an entry of `ModelProto.metadata_props` (field 14), which protobuf merges with the earlier entries."""

    def encode_field(field_number: int, value: bytes) -> bytes:
        return bytes([field_number << 3 | 2, len(value)]) + value

    return encode_field(14, encode_field(1, CHECKSUM_KEY) + encode_field(2, checksum))


def _encode_zip_comment(checksum: bytes) -> bytes:
    """Encode the archive's comment, which takes in the two bytes that were the length of the empty comment."""
    comment = CHECKSUM_KEY + b" " + checksum
    return struct.pack("<H", len(comment) + 2) + comment


class _FileFormat(NamedTuple):
    magic: bytes  # the first bytes of a file
    encode_checksum: Callable[[bytes], bytes]
    trailer_length: int = 0  # of the end marker, which must stay after the checksum


_FILE_FORMATS = (
    _FileFormat(b"\x89PNG", _encode_png_text_chunk, trailer_length=12),
    _FileFormat(b"\xff\xd8", _encode_jpeg_comment, trailer_length=2),
    _FileFormat(b"PK\x03\x04", _encode_zip_comment, trailer_length=2),
    _FileFormat(b"%PDF", _encode_pdf_comment),
    _FileFormat(b"<", _encode_markup_comment),  # HTML and SVG
    _FileFormat(b"[", _encode_json_whitespace),
    _FileFormat(b"\x08", _encode_onnx_metadata),
)


def _find_file_format(content: bytes) -> _FileFormat | None:
    return next((file_format for file_format in _FILE_FORMATS if content.startswith(file_format.magic)), None)


def _embed_checksum(content: bytes, parameter: str) -> bytes:
    file_format = _find_file_format(content)
    if file_format is None:
        raise ValueError(f"Cannot embed a checksum in content that starts with {content[:8]!r}.")
    # Hashing the parameter name keeps one kind of output, such as `save_results`, from replacing an exported model.
    digest = hashlib.sha256(parameter.encode())
    digest.update(content)
    field = file_format.encode_checksum(digest.hexdigest()[:CHECKSUM_LENGTH].encode())
    offset = len(content) - file_format.trailer_length
    return content[:offset] + field + content[offset:]


def _has_valid_checksum(path: Path, parameter: str) -> bool:
    with path.open("rb") as file:
        file_format = _find_file_format(file.read(8))
    if file_format is None:
        return False
    stored = path.read_bytes()
    field_end = len(stored) - file_format.trailer_length
    field_start = field_end - len(file_format.encode_checksum(b"0" * CHECKSUM_LENGTH))
    if field_start < len(file_format.magic):
        return False
    return _embed_checksum(stored[:field_start] + stored[field_end:], parameter) == stored


def refuse_replacement(path: Path, parameter: str) -> NoReturn:
    """Raise the error for an existing `path` that Boxwright cannot prove it wrote."""
    raise BoxwrightError(
        f"This would replace {path}, which is not an unmodified earlier output of this command. "
        f"Move or delete it, or choose another {format_parameter(parameter)}."
    )


def require_replaceable(path: Path, parameter: str) -> None:
    """Raise unless `path` is absent, empty, or an unmodified file from `write_output_file` with the same `parameter`.

    Call it before a long computation, to fail early. `parameter` is the keyword that named the path, such as "report".
    """
    if not path.exists():
        return
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or _has_valid_checksum(path, parameter))
    if not is_replaceable:
        refuse_replacement(path, parameter)


def write_output_file(path: Path, content: bytes, parameter: str) -> None:
    """Write a PNG, JPEG, PDF, SVG, HTML, JSON array, ONNX or ZIP file atomically, with its checksum embedded.

    An existing file must pass `require_replaceable` or already equal `content`. A symlink is written through.
    """
    is_identical = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    if not is_identical:
        require_replaceable(path, parameter)
    destination = path.resolve() if path.is_symlink() else path
    write_atomically(destination, _embed_checksum(content, parameter))
