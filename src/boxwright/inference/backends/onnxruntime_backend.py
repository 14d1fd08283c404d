"""Running ONNX graphs on a CPU or a GPU with ONNX Runtime. The module can be imported without it installed."""

import threading
from pathlib import Path
from typing import Any

from boxwright.artifacts.card import GraphSpec
from boxwright.concurrency import get_cpu_count
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.inference.backends.base import Session, Tensors

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
MAX_CONCURRENT_GPU_CALLS = 2  # One call's transfers overlap the other's computation.


def read_metadata(onnx_content: bytes, key: str) -> str:
    """Return one value of an ONNX model's metadata."""
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_content, providers=[CPU_PROVIDER])
    return session.get_modelmeta().custom_metadata_map[key]


def create_session(
    graph: GraphSpec, source: bytes | Path, device: str, thread_count: int | None, stream_count: int
) -> Session:
    """Load a graph for `stream_count` concurrent calls, which divide `thread_count` threads among them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = max((thread_count or get_cpu_count()) // stream_count, 1)
    options.log_severity_level = 4  # fatal only; errors are raised as well as logged
    # Threads that keep spinning after one graph would slow down the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    uses_gpu = device != "cpu"
    providers = [_configure_cuda_provider(device), CPU_PROVIDER] if uses_gpu else [CPU_PROVIDER]
    session = onnxruntime.InferenceSession(source, options, providers=providers)
    if uses_gpu and CUDA_PROVIDER not in session.get_providers():  # It falls back to the CPU without raising.
        raise BoxwrightError(
            f"ONNX Runtime cannot start with {format_parameter('device', device)}. "
            "Check the driver and the CUDA libraries."
        )
    input_names = [port.name for port in session.get_inputs()]
    concurrency_limit = threading.Semaphore(MAX_CONCURRENT_GPU_CALLS if uses_gpu else stream_count)

    def run_session(tensors: Tensors) -> Tensors:
        with concurrency_limit:
            outputs = session.run(list(graph.outputs), {name: tensors[name] for name in input_names})
        return dict(zip(graph.outputs, outputs, strict=True))

    return run_session


def _configure_cuda_provider(device: str) -> tuple[str, dict[str, Any]]:
    import onnxruntime

    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise BoxwrightError(
            f"Prediction with {format_parameter('device', device)} needs ONNX Runtime's CUDA build. "
            'Run: pip uninstall onnxruntime, then pip install "onnxruntime-gpu[cuda,cudnn]"'
        )
    onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
    # An exhaustive algorithm search would be repeated for every new input shape.
    return CUDA_PROVIDER, {"device_id": device.partition(":")[2] or "0", "cudnn_conv_algo_search": "HEURISTIC"}
