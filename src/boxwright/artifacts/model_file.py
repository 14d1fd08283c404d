"""The model file: a ZIP archive of `card.json` and the ONNX graphs under `graphs/`."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from boxwright.artifacts.card import ModelCard, Precision, encode_indented_json
from boxwright.errors import BoxwrightError
from boxwright.filesystem import write_atomically

MODEL_FILE = "model.boxwright"
METRICS_FILE = "metrics.jsonl"  # beside the model file in a run directory
CARD_MEMBER = "card.json"
CARD_METADATA_KEY = "boxwright_card"  # in an exported .onnx file
MAX_MEMBER_BYTES = 2**31  # ONNX's own limit


def get_graph_member_name(graph_name: str, precision: Precision = "float32") -> str:
    """Return a graph's name in the archive. int8 is a separate graph; bfloat16 runs the float32 one."""
    return f"graphs/{graph_name}.int8.onnx" if precision == "int8" else f"graphs/{graph_name}.onnx"


def get_graph_metadata_key(graph_name: str) -> str:
    """Return the metadata key under which an exported file stores a graph that runs after the host's NMS."""
    return f"boxwright_graph_{graph_name}"


@dataclass(frozen=True)
class ModelArchive:
    """The contents of a model file."""

    card: ModelCard
    graphs: Mapping[str, bytes]  # ONNX models, keyed by `get_graph_member_name`


def encode_model(model: ModelArchive, *, compressed: Collection[str] = ()) -> bytes:
    """Return the content of a model file. Members named in `compressed` are deflated, which makes loading slower."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {CARD_MEMBER: encode_indented_json(model.card), **model.graphs}.items():
            compression = zipfile.ZIP_DEFLATED if name in compressed else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return buffer.getvalue()


def write_model(path: Path, model: ModelArchive, *, compressed: Collection[str] = ()) -> None:
    """Write a model file atomically. See `encode_model` for `compressed`."""
    write_atomically(path, encode_model(model, compressed=compressed))


class LazyArchiveMembers(Mapping[str, bytes]):
    """A model file's members, read on demand because a machine needs only one precision of each graph."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
            raise BoxwrightError(
                f"{self._path} is not a Boxwright model, or is damaged. Give a run directory or its {MODEL_FILE}."
            ) from error

    def __getitem__(self, name: str) -> bytes:
        with self._open_archive() as archive:
            if archive.getinfo(name).file_size > MAX_MEMBER_BYTES:
                raise BoxwrightError(f"{self._path}: {name} is over the limit of {MAX_MEMBER_BYTES // 2**30} GiB.")
            return archive.read(name)

    def __iter__(self) -> Iterator[str]:
        with self._open_archive() as archive:
            return iter([name for name in archive.namelist() if name != CARD_MEMBER])

    def __len__(self) -> int:
        return sum(1 for _ in self)
