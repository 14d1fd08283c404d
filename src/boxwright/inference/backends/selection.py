"""Selecting the runtime and precision for a graph on this machine, and opening a session on them."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from boxwright.artifacts.card import PRECISIONS, GraphSpec, Precision
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.inference.backends import onnxruntime_backend, openvino_backend
from boxwright.inference.backends.base import INITIALIZATION_LOCK, InputShapes, Session, serialize_first_call
from boxwright.inference.backends.shape_specialization import ShapeSpecializedSession
from boxwright.validation import require_choice

RUNTIMES = ("openvino", "onnxruntime")
MAX_SPECIALIZED_GRAPH_BYTES = 16_000_000  # In a larger graph, a change of shape is a small part of a call.
AMX_CAPABILITIES = {"BF16", "FP16", "WINOGRAD"}  # OpenVINO does not report AMX, which was introduced with these.


class Backend(NamedTuple):
    runtime: str
    precision: Precision

    def __str__(self) -> str:
        return f"{self.runtime} {self.precision}"


def list_installed_runtimes() -> list[str]:
    return [runtime for runtime in RUNTIMES if find_spec(runtime)]


def _get_cpu_capabilities() -> set[str]:
    return openvino_backend.get_cpu_capabilities() if "openvino" in list_installed_runtimes() else set()


def has_bfloat16() -> bool:
    """Return whether OpenVINO is installed and the CPU has bfloat16 instructions."""
    return "BF16" in _get_cpu_capabilities()


def _apply_amx_workaround(backend: Backend, source: bytes | Path | None = None) -> Backend:
    """Move int8 graphs from OpenVINO to ONNX Runtime on a CPU with Intel AMX.

    There, OpenVINO's int8 kernels crash the process on a feature map of four cells or fewer
    (openvinotoolkit/openvino#37577).
    """
    if backend.runtime != "openvino" or not _get_cpu_capabilities() >= AMX_CAPABILITIES:
        return backend
    return backend._replace(runtime="onnxruntime") if _is_quantized(backend, source) else backend


def _is_quantized(backend: Backend, source: bytes | Path | None) -> bool:
    """An int8 export declares float32, so its content is searched for the operator."""
    return backend.precision == "int8" or (isinstance(source, bytes) and b"DequantizeLinear" in source)


def list_backends(graph: GraphSpec, device: str = "cpu") -> list[Backend]:
    """Return the backends that can run `graph` on this machine, fastest first, whether or not its card allows them."""
    if device != "cpu":
        return [Backend("onnxruntime", "float32")]
    float32_backends = [Backend(runtime, "float32") for runtime in RUNTIMES]
    if graph.transformer:
        # A transformer's int8 graph quantizes activations dynamically, which only ONNX Runtime does quickly.
        backends = [Backend("openvino", "bfloat16"), Backend("onnxruntime", "int8"), *float32_backends]
    else:
        backends = [Backend("openvino", "bfloat16"), *float32_backends]
        int8_backend = _apply_amx_workaround(Backend("openvino", "int8"))
        # ONNX Runtime's int8 convolutions are slow, but they let training validate int8 for other machines.
        backends.insert(0 if int8_backend.runtime == "openvino" else len(backends), int8_backend)
    runtimes = list_installed_runtimes()
    return [
        backend
        for backend in backends
        if backend.runtime in runtimes and (backend.precision != "bfloat16" or has_bfloat16())
    ]


def select_backend(
    graph: GraphSpec, device: str = "cpu", runtime: str | None = None, precision: str | None = None
) -> Backend:
    """Return the fastest backend that the card allows. A graph that does not allow `precision` runs in float32."""
    require_choice("device", device.partition(":")[0], ("cpu", "cuda"))
    backends = [backend for backend in list_backends(graph, device) if backend.precision in graph.precisions]
    if runtime:
        require_choice("runtime", runtime, list_installed_runtimes())
        backends = [backend for backend in backends if backend.runtime == runtime]
    if precision:
        require_choice("precision", precision, PRECISIONS)
        backends = [
            backend for allowed in (precision, "float32") for backend in backends if backend.precision == allowed
        ]
    if not backends:
        raise BoxwrightError(
            f"No installed runtime can run this model with {format_parameter('device', device)}. "
            "Run: pip install onnxruntime"
        )
    return backends[0]


def create_session(
    graph: GraphSpec,
    source: bytes | Path,
    backend: Backend,
    thread_count: int | None = None,
    device: str = "cpu",
    stream_count: int = 1,
    input_shapes: InputShapes | None = None,
) -> Session:
    """Open a thread-safe session, in which `stream_count` concurrent calls divide `thread_count` threads.

    `source` is the ONNX model. It must be a path if the model's weights are in an external file beside it.
    `input_shapes` are the only shapes that the session will receive, if they are known.
    """
    backend = _apply_amx_workaround(backend, source)
    if backend.runtime not in list_installed_runtimes():
        raise BoxwrightError(
            f"The graph '{graph.name}' needs {backend.runtime} on this processor. Run: pip install {backend.runtime}"
        )
    try:
        with INITIALIZATION_LOCK:
            if backend.runtime == "openvino":
                session = openvino_backend.create_session(
                    graph, source, backend.precision, thread_count, stream_count, input_shapes
                )
            else:
                session = onnxruntime_backend.create_session(graph, source, device, thread_count, stream_count)
    except BoxwrightError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        cause = str(error).strip().splitlines()[-1]
        raise BoxwrightError(f"{backend.runtime} cannot load the model's graph '{graph.name}': {cause}") from error
    return serialize_first_call(session)


def create_specializing_session(
    graph: GraphSpec, source: bytes | Path, backend: Backend, thread_count: int | None, stream_count: int
) -> Session:
    """Like `create_session` on a CPU, but add a session for each frequent input shape where that is faster."""
    open_session = partial(create_session, graph, source, backend, thread_count, "cpu", stream_count)
    session = open_session()
    is_small = isinstance(source, bytes) and len(source) <= MAX_SPECIALIZED_GRAPH_BYTES
    if _apply_amx_workaround(backend, source).runtime != "openvino" or graph.after_nms or not is_small:
        return session
    # Static shapes change how operators are fused, and reduced precision amplifies the different rounding. Such a graph
    # gets another dynamic session instead, whose results are identical and whose shape never changes.
    has_static_shapes = backend.precision == "float32" and not _is_quantized(backend, source)
    return ShapeSpecializedSession(
        session, graph.inputs, lambda shapes: open_session(shapes if has_static_shapes else None), stream_count
    )


def read_metadata(onnx_content: bytes, key: str) -> str | None:
    """Return one value of an ONNX model's metadata, or None if the content is not ONNX or lacks `key`.

    The base install has no ONNX parser other than its runtime's.
    """
    backend_module = openvino_backend if "openvino" in list_installed_runtimes() else onnxruntime_backend
    try:
        with INITIALIZATION_LOCK:
            return backend_module.read_metadata(onnx_content, key)
    except Exception:  # ONNX Runtime's exceptions have no narrower base class.
        return None
