import pytest

from boxwright import BoxwrightError
from boxwright.artifacts.card import PRECISIONS, GraphSpec
from boxwright.inference.backends import selection
from boxwright.inference.backends.selection import AMX_CAPABILITIES, RUNTIMES, Backend, create_session, select_backend

CONVOLUTIONAL = GraphSpec("network", ("image",), ("features",), precisions=PRECISIONS)
TRANSFORMER = GraphSpec("network", ("image",), ("features",), precisions=PRECISIONS, transformer=True)
FLOAT32_ONLY = GraphSpec("network", ("image",), ("features",))
QUANTIZED_EXPORT = b"... DequantizeLinear ..."


@pytest.fixture
def simulate_machine(monkeypatch):
    def simulate(capabilities, runtimes=RUNTIMES):
        monkeypatch.setattr(selection.openvino_backend, "get_cpu_capabilities", lambda: set(capabilities))
        monkeypatch.setattr(selection, "list_installed_runtimes", lambda: list(runtimes))

    return simulate


@pytest.mark.parametrize(
    ("capabilities", "graph", "options", "expected"),
    [
        ((), CONVOLUTIONAL, {}, ("openvino", "int8")),
        ((), CONVOLUTIONAL, {"runtime": "onnxruntime"}, ("onnxruntime", "float32")),
        ((), CONVOLUTIONAL, {"device": "cuda:1"}, ("onnxruntime", "float32")),
        ((), TRANSFORMER, {}, ("onnxruntime", "int8")),
        ((), FLOAT32_ONLY, {"precision": "int8"}, ("openvino", "float32")),
        (["BF16"], TRANSFORMER, {}, ("openvino", "bfloat16")),
        (AMX_CAPABILITIES, CONVOLUTIONAL, {}, ("openvino", "bfloat16")),
        (AMX_CAPABILITIES, CONVOLUTIONAL, {"precision": "int8"}, ("onnxruntime", "int8")),
    ],
)
def test_select_backend_returns_fastest_allowed(simulate_machine, capabilities, graph, options, expected):
    simulate_machine(capabilities)
    assert select_backend(graph, **options) == expected


def test_create_session_moves_quantized_export_off_openvino_with_amx(simulate_machine, monkeypatch):
    simulate_machine(AMX_CAPABILITIES)
    monkeypatch.setattr(selection.onnxruntime_backend, "create_session", lambda *_: lambda tensors: "onnxruntime")
    assert create_session(FLOAT32_ONLY, QUANTIZED_EXPORT, Backend("openvino", "float32"))({}) == "onnxruntime"


def test_create_session_asks_for_onnxruntime_with_amx(simulate_machine):
    simulate_machine(AMX_CAPABILITIES, ["openvino"])
    with pytest.raises(BoxwrightError, match="pip install onnxruntime"):
        create_session(FLOAT32_ONLY, QUANTIZED_EXPORT, Backend("openvino", "float32"))
