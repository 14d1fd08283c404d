"""Detection of truncated video files, from the sizes that their containers declare.

FFmpeg reports the end of a truncated file as a normal end of stream, and a declared duration may be only an estimate.
"""

import math
import os
import struct
import uuid
from pathlib import Path
from typing import BinaryIO

MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
ASF_MAGIC = uuid.UUID("75b22630-668e-11cf-a6d9-00aa0062ce6c").bytes_le
ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
ASF_HEADER_BYTES = 2**16
ASF_BROADCAST_FLAG = 1
TRANSPORT_SYNC_BYTES = b"\x47" * 4  # One starts each packet of an MPEG transport stream.
TRANSPORT_SYNC_OFFSETS = {188: 0, 192: 4}  # by packet size; M2TS puts a timestamp before each packet
MP4_MEDIA_BOXES = (b"mdat", b"moov", b"moof")


def read_declared_size(path: Path) -> int:
    """Return the minimum file size in bytes that the container declares or implies, or 0 if there is none."""
    with path.open("rb") as file:
        magic = file.read(16)
        file.seek(0)
        if magic.startswith(MATROSKA_MAGIC):
            return _read_matroska_size(file)
        if magic.startswith(b"RIFF"):
            return _read_avi_size(file)
        if magic == ASF_MAGIC:
            return _read_asf_size(file)
        if magic[4:8].isalpha():
            return _read_mp4_size(file)
        return _read_transport_stream_size(file)


def _read_transport_stream_size(file: BinaryIO) -> int:
    """Round the file size up to a whole number of packets."""
    header = file.read(max(TRANSPORT_SYNC_OFFSETS) * len(TRANSPORT_SYNC_BYTES))
    for packet_size, sync_offset in TRANSPORT_SYNC_OFFSETS.items():
        if header[sync_offset::packet_size].startswith(TRANSPORT_SYNC_BYTES):
            return math.ceil(file.seek(0, os.SEEK_END) / packet_size) * packet_size
    return 0


def _read_matroska_size(file: BinaryIO) -> int:
    end_offset = 0
    for _element in ("EBML header", "Segment"):
        file.seek(end_offset + 4)  # Skip the element ID.
        # The size is a variable-length integer, whose first set bit gives its length.
        field = file.read(8).ljust(8, b"\0")
        field_length = min(9 - field[0].bit_length(), 8)
        value_mask = (1 << 7 * field_length) - 1
        size = int.from_bytes(field[:field_length]) & value_mask
        if size == value_mask:  # unknown size, as in a live recording
            return 0
        end_offset += 4 + field_length + size
    return end_offset


def _read_avi_size(file: BinaryIO) -> int:
    end_offset = 0
    while (header := file.read(8)).startswith(b"RIFF"):  # A file over 1 GB has several RIFF chunks.
        size = int.from_bytes(header[4:], "little")
        if size == 0xFFFFFFFF:  # unknown size
            break
        end_offset = file.tell() + size
        file.seek(end_offset + size % 2)
    return end_offset


def _read_asf_size(file: BinaryIO) -> int:
    _, _, properties = file.read(ASF_HEADER_BYTES).partition(ASF_FILE_PROPERTIES)
    fields = struct.Struct("<24xQ40xI")
    if len(properties) < fields.size:
        return 0
    size, flags = fields.unpack_from(properties)
    return 0 if flags & ASF_BROADCAST_FLAG else size


def _read_mp4_size(file: BinaryIO) -> int:
    file_size = file.seek(0, os.SEEK_END)
    offset = 0
    media_end_offset = 0  # Cameras append vendor data that is not a box, so only media boxes count.
    while offset < file_size:
        file.seek(offset)
        header = file.read(16)
        size = int.from_bytes(header[:4])
        if size == 1:  # A 64-bit size follows the type.
            size = int.from_bytes(header[8:])
        if size < 8:  # 0 means that the box extends to the end of the file.
            break
        offset += size
        if header[4:8] in MP4_MEDIA_BOXES:
            media_end_offset = offset
    return media_end_offset
