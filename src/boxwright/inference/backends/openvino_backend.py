"""Running ONNX graphs on a CPU with OpenVINO. The module can be imported without OpenVINO installed."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from boxwright.artifacts.card import GraphSpec, Precision
from boxwright.concurrency import get_cpu_count
from boxwright.inference.backends.base import INITIALIZATION_LOCK, InputShapes, Session, Tensors
from boxwright.inference.backends.compiled_cache import KEY_LENGTH, read_compiled_graph, write_compiled_graph

MAX_CACHED_GRAPH_BYTES = 4_000_000


@cache
def _get_core() -> Any:
    """Create OpenVINO's core and initialize its conversions to and from NumPy. Hold `INITIALIZATION_LOCK`."""
    import openvino

    openvino.Type.f32.to_dtype()
    openvino.Tensor(np.zeros(1, np.float32))
    return openvino.Core()


def get_cpu_capabilities() -> set[str]:
    """Return OpenVINO's names for the CPU's features, such as "BF16"."""
    with INITIALIZATION_LOCK:
        return set(_get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))


def read_metadata(onnx_content: bytes, key: str) -> str:
    """Return one value of an ONNX model's metadata."""
    return _get_core().read_model(onnx_content).get_rt_info(["framework", key]).astype(str)


def create_session(
    graph: GraphSpec,
    source: bytes | Path,
    precision: Precision,
    thread_count: int | None,
    stream_count: int,
    input_shapes: InputShapes | None = None,
) -> Session:
    """Compile a graph for `stream_count` concurrent calls, which divide `thread_count` threads among them.

    With `input_shapes`, the session accepts no other shapes.
    """
    compiled_model = _compile_graph(graph, source, precision, thread_count, stream_count, input_shapes)
    input_ports = _get_input_ports(compiled_model, graph)
    output_ports = {name: compiled_model.output(name) for name in graph.outputs}
    idle_requests: SimpleQueue[Any] = SimpleQueue()
    for _ in range(stream_count):
        idle_requests.put(compiled_model.create_infer_request())

    def run_session(tensors: Tensors) -> Tensors:
        request = idle_requests.get()
        try:
            outputs = request.infer({port: tensors[name] for name, port in input_ports.items()}, share_inputs=True)
        finally:
            idle_requests.put(request)
        return {name: outputs[port] for name, port in output_ports.items()}

    return run_session


def _get_input_ports(model: Any, graph: GraphSpec) -> dict[str, Any]:
    """Return the input ports by tensor name. The exporter drops inputs that a graph does not use."""
    return {name: port for port in model.inputs for name in port.get_names() if name in graph.inputs}


def _compile_graph(
    graph: GraphSpec,
    source: bytes | Path,
    precision: Precision,
    thread_count: int | None,
    stream_count: int,
    input_shapes: InputShapes | None,
) -> Any:
    import openvino

    core = _get_core()
    properties = {
        # By default OpenVINO would use bfloat16 for every graph, including box arithmetic.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": thread_count or _get_default_thread_count(),
    }
    if stream_count > 1:
        properties |= {"NUM_STREAMS": str(stream_count), "ENABLE_HYPER_THREADING": True}

    # Compilation takes as long as the rest of startup, so small graphs are cached in compiled form.
    cache_key = None
    if isinstance(source, bytes) and len(source) <= MAX_CACHED_GRAPH_BYTES:
        cache_key = _compute_cache_key(source, f"{openvino.__version__} {precision} {graph.outputs} {input_shapes}")
        with suppress(OSError, RuntimeError):  # The entry is missing or corrupt.
            return core.import_model(read_compiled_graph(cache_key), "CPU", properties)

    model = core.read_model(source)
    output_nodes = [model.output(name).get_node() for name in graph.outputs]
    if len(output_nodes) < len(model.outputs):  # An exported graph ends in NMS, which the host runs instead.
        model = openvino.Model(output_nodes, model.get_parameters())
    if input_shapes:
        shapes = dict(zip(graph.inputs, input_shapes, strict=True))
        model.reshape(
            {port: openvino.PartialShape(shapes[name]) for name, port in _get_input_ports(model, graph).items()}
        )
    compiled_model = core.compile_model(model, "CPU", properties)
    if cache_key:
        write_compiled_graph(cache_key, compiled_model.export_model().getvalue())
    return compiled_model


def _get_default_thread_count() -> int:
    """Return 0, which lets OpenVINO choose, unless a limit applies that it does not see, such as a CPU quota."""
    cpu_count = get_cpu_count()
    return cpu_count if cpu_count < (os.process_cpu_count() or 1) else 0


def _compute_cache_key(onnx_content: bytes, compilation_options: str) -> str:
    cpu = [_get_core().get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    digest = hashlib.sha256(f"{compilation_options} {cpu}".encode() + onnx_content).hexdigest()
    return digest[:KEY_LENGTH]
