"""Materializing images from ZIP archives, label files and arrays as files in the cache directory."""

import hashlib
import os
import shutil
import zipfile
import zlib
from pathlib import Path

from boxwright.cache_paths import get_archive_cache_directory
from boxwright.errors import BoxwrightError
from boxwright.filesystem import MAX_DIRECTORY_DEPTH, create_directory_atomically, write_atomically

MAX_MEMBER_COUNT = 2_000_000
MAX_COMPRESSION_RATIO = 100  # Photos barely compress, and labels compress about tenfold.
ALWAYS_ALLOWED_BYTES = 2**30
UTF8_NAME_FLAG = 0x800
WINDOWS_HOST_SYSTEMS = (0, 10, 11, 14)  # The "version made by" values of FAT, NTFS and VFAT.


def cache_image_bytes(content: bytes, name: str) -> Path:
    """Store an encoded image in the cache under the file name `name`, and return its path."""
    path = get_archive_cache_directory() / hashlib.sha256(content).hexdigest()[:24] / name
    if not path.exists():
        write_atomically(path, content, durable=False)
    return path


def extract_if_archive(path: Path) -> Path:
    """Return the cache directory with the contents of a ZIP file. Any other path is returned unchanged."""
    if path.suffix.lower() != ".zip" or not path.is_file():
        return path
    from filelock import FileLock  # It is slow to import.

    status = path.stat()
    cache_key = os.fsencode(f"{status.st_size} {status.st_mtime_ns} {path.resolve()}")
    directory = get_archive_cache_directory() / hashlib.sha256(cache_key).hexdigest()[:24]
    with FileLock(f"{directory}.lock"):  # torchrun starts several processes on the same file.
        if not directory.exists():
            _extract_archive(path, directory)
    return directory


def _extract_archive(path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive, create_directory_atomically(directory) as staging_directory:
            members = archive.infolist()
            for member in members:
                member.filename = _decode_member_name(member).replace("\\", "/")
            _require_within_limits(path, members, shutil.disk_usage(staging_directory).free)
            # `extractall` confines every name to the directory, and creates no links.
            archive.extractall(staging_directory, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise BoxwrightError(f"Cannot extract {path}: {error}. Extract it yourself, and pass the directory.") from error


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """Decode a name in the encoding that its header declares.

    Without the UTF-8 flag or a Unicode path field, the host system decides: Windows stores its OEM code page, and
    other systems store the file system's bytes.
    """
    if member.flag_bits & UTF8_NAME_FLAG or member.filename != member.orig_filename:
        return member.filename
    stored_name = member.filename.encode("cp437")  # Inverts the decoding that `zipfile` applies.
    # Code page 850 has all the accented letters of code page 437, at the same positions.
    encoding = "cp850" if member.create_system in WINDOWS_HOST_SYSTEMS else "utf-8"
    return stored_name.decode(encoding, "surrogateescape")


def _require_within_limits(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    extracted_bytes = sum(member.file_size for member in members)
    max_bytes = max(MAX_COMPRESSION_RATIO * path.stat().st_size, ALWAYS_ALLOWED_BYTES)
    if extracted_bytes > max_bytes or len(members) > MAX_MEMBER_COUNT:
        raise BoxwrightError(
            f"{path} extracts to {extracted_bytes / 2**30:.1f} GiB in {len(members):,} files, over the limit of "
            f"{max_bytes / 2**30:.1f} GiB or {MAX_MEMBER_COUNT:,} files. If you trust it, extract it yourself."
        )
    if any(member.filename.count("/") > MAX_DIRECTORY_DEPTH for member in members):
        raise BoxwrightError(f"{path} nests directories over the limit of {MAX_DIRECTORY_DEPTH} levels.")
    if extracted_bytes > free_bytes:
        raise BoxwrightError(
            f"{path} extracts to {extracted_bytes / 2**30:.1f} GiB, but {get_archive_cache_directory()} has "
            f"{free_bytes / 2**30:.1f} GiB free. Set BOXWRIGHT_CACHE to another directory."
        )
