"""From a model's name or path to a running detector."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from boxwright.artifacts.bundled import DEFAULT_MODEL_NAME, MODELS_DIRECTORY, resolve_model_path
from boxwright.artifacts.card import GraphSpec, ModelCard, decode_versioned_json
from boxwright.artifacts.hub import cache_graph_with_weights
from boxwright.artifacts.model_file import (
    CARD_MEMBER,
    CARD_METADATA_KEY,
    LazyArchiveMembers,
    ModelArchive,
    get_graph_member_name,
    get_graph_metadata_key,
)
from boxwright.concurrency import get_cpu_count, get_default_worker_count
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath
from boxwright.images.decode_options import DecodeOptions
from boxwright.inference.backends.base import Session
from boxwright.inference.backends.batching import BatchingSession, add_dynamic_batch_axis, list_batchable_graphs
from boxwright.inference.backends.selection import (
    Backend,
    create_session,
    create_specializing_session,
    read_metadata,
    select_backend,
)
from boxwright.inference.backends.session_pool import SessionPool, Sessions
from boxwright.inference.detector import Detector
from boxwright.validation import require_between

MAX_THREAD_COUNT = 1024
SESSION_OPTION_NAMES = ("threads", "device", "runtime", "precision")


def load(
    model: StrPath | None = None,
    *,
    threads: int | None = None,
    device: str = "cpu",
    runtime: str | None = None,
    precision: str | None = None,
    merge: bool = False,
    crop_by_crop: bool = False,
    tile: int | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
) -> Detector:
    """Open a run directory, a model file, an exported `.onnx` file or a bundled model; by default `voc-fast`.

    By default each graph gets the fastest runtime on this machine, and the lowest precision that its card allows.
    `merge` replaces NMS with OverFeat's box merging. `crop_by_crop` runs a sliding-window model on each window
    separately. `tile` is the tile size in pixels, or 0 for no tiling. `page`, `channels` and `levels` override the
    card's options for decoding scientific images.
    """
    require_between("threads", threads, 1, MAX_THREAD_COUNT)
    path = resolve_model_path(MODELS_DIRECTORY / DEFAULT_MODEL_NAME if model is None else model)
    archive = read_model(path)
    session_options = (threads, device, runtime, precision)
    detector = create_detector(archive, str(model or DEFAULT_MODEL_NAME), *session_options, optimize=True)
    detector.session_pool.reopen = partial(
        _reopen_session_pool, path.absolute(), _compute_card_digest(archive.card), *session_options
    )
    return _configure_detector(
        detector, merge=merge, crop_by_crop=crop_by_crop, tile=tile, page=page, channels=channels, levels=levels
    )


def resolve_detector(model: StrPath | Detector | None, **load_options: Any) -> Detector:
    """Load `model` with the options of `load`, or apply them to a copy of a detector. None and False mean unset."""
    options = {name: value for name, value in load_options.items() if value is not None and value is not False}
    if not isinstance(model, Detector):
        return load(model, **options)
    for name in SESSION_OPTION_NAMES:
        if name in options:
            raise BoxwrightError(
                f"{format_parameter(name, options[name])} cannot change a loaded Detector. Pass it to load()."
            )
    return _configure_detector(model, **options) if options else model


def _configure_detector(
    detector: Detector,
    *,
    merge: bool = False,
    crop_by_crop: bool = False,
    tile: int | None = None,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
) -> Detector:
    decode_options = DecodeOptions.from_arguments(page, channels, levels).with_defaults(detector.card.imaging)
    return Detector(
        msgspec.structs.replace(detector.card, imaging=decode_options),
        detector.session_pool,
        detector.name,
        detector.engine,
        merge=merge or detector.merge,
        crop_by_crop=crop_by_crop or detector.crop_by_crop,
    ).with_tile_size(tile)


def _compute_card_digest(card: ModelCard) -> str:
    return hashlib.sha256(msgspec.json.encode(card)).hexdigest()


@lru_cache(maxsize=2)  # A process pool unpickles the detector again for every task.
def _reopen_session_pool(path: Path, card_digest: str, *session_options: Any) -> SessionPool:
    archive = read_model(resolve_model_path(path))
    if _compute_card_digest(archive.card) != card_digest:
        raise BoxwrightError(f"{path} has changed since the pickled detector was loaded. Load it again.")
    session_pool = create_detector(archive, str(path), *session_options, optimize=True).session_pool
    session_pool.reopen = partial(_reopen_session_pool, path, card_digest, *session_options)
    return session_pool


def create_detector(
    model: ModelArchive,
    name: str = "",
    threads: int | None = None,
    device: str = "cpu",
    runtime: str | None = None,
    precision: str | None = None,
    *,
    optimize: bool = False,
) -> Detector:
    """Open the sessions of a model. The options are those of `load`.

    `optimize` adds sessions for frequent input shapes on a CPU, and batches concurrent calls on a GPU. Either can
    change the last bits of a float32 result, so training, which must be reproducible, does not use it.
    """
    backends = {graph: select_backend(graph, device, runtime, precision) for graph in model.card.graphs}
    if precision and all(backend.precision != precision for backend in backends.values()):
        raise BoxwrightError(
            f"{name} cannot run with {format_parameter('precision', precision)} on this machine. "
            "Omit it, or use float32."
        )
    # The graphs are read now, because the file may be replaced before the throughput sessions are created.
    member_names = [get_graph_member_name(graph.name, backend.precision) for graph, backend in backends.items()]
    graphs = {member_name: model.graphs[member_name] for member_name in member_names}

    # The input of a sliding-window model may already be a batch of windows.
    uses_batching = optimize and device != "cpu" and not model.card.views.pyramid and find_spec("onnx")
    batched_graphs = list_batchable_graphs(model.card) if uses_batching else []
    for graph in batched_graphs:
        member_name = get_graph_member_name(graph.name, backends[graph].precision)
        graphs[member_name] = add_dynamic_batch_axis(graphs[member_name])

    def create_sessions(thread_count: int | None, stream_count: int) -> Sessions:
        def open_session(graph: GraphSpec, backend: Backend) -> Session:
            if optimize and device == "cpu":
                source = _resolve_graph_source(graphs, graph, backend)
                return create_specializing_session(graph, source, backend, thread_count, stream_count)
            session = create_graph_session(graphs, graph, backend, thread_count, device, stream_count)
            return BatchingSession(session, graph.inputs) if graph in batched_graphs else session

        return {graph.name: open_session(graph, backend) for graph, backend in backends.items()}

    thread_count = threads or get_cpu_count()
    stream_count = min(thread_count, get_default_worker_count())
    has_throughput_mode = stream_count > 1 and device == "cpu"
    session_pool = SessionPool(
        create_sessions(threads, 1),
        partial(create_sessions, thread_count, stream_count) if has_throughput_mode else None,
    )
    return Detector(model.card, session_pool, name, str(backends[model.card.graphs[0]]))


def create_graph_session(
    graphs: Mapping[str, bytes],
    graph: GraphSpec,
    backend: Backend,
    thread_count: int | None = None,
    device: str = "cpu",
    stream_count: int = 1,
) -> Session:
    """Open a session on one of a model archive's `graphs`, downloading any external weights."""
    source = _resolve_graph_source(graphs, graph, backend)
    return create_session(graph, source, backend, thread_count, device, stream_count)


def _resolve_graph_source(graphs: Mapping[str, bytes], graph: GraphSpec, backend: Backend) -> bytes | Path:
    content = graphs[get_graph_member_name(graph.name, backend.precision)]
    return cache_graph_with_weights(content, graph.weights) if graph.weights else content


def read_model(path: Path) -> ModelArchive:
    """Read a model file or an exported `.onnx` file."""
    if path.suffix.lower() == ".onnx":
        return parse_exported_model(path.read_bytes(), path)
    members = LazyArchiveMembers(path)
    return ModelArchive(decode_versioned_json(members[CARD_MEMBER], ModelCard, path), members)


def parse_exported_model(content: bytes, origin: Path) -> ModelArchive:
    """Return the card and graphs of an exported file. Graphs that run after NMS are in its metadata."""
    card_json = read_metadata(content, CARD_METADATA_KEY)
    if card_json is None:
        raise BoxwrightError(
            f"{origin} is not a Boxwright model. Only .onnx files from 'boxwright export' can be run. "
            "Convert an Ultralytics export with 'boxwright import'."
        )
    card = decode_versioned_json(card_json, ModelCard, origin)
    graphs = {get_graph_member_name(card.graphs[0].name): content}
    for graph in card.graphs[1:]:
        encoded_graph = read_metadata(content, get_graph_metadata_key(graph.name)) or ""
        graphs[get_graph_member_name(graph.name)] = base64.b64decode(encoded_graph)
    return ModelArchive(card, graphs)
