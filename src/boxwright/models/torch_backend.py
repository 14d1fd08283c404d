"""Running a network's subgraphs in PyTorch, in place of their ONNX graphs."""

import threading
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from boxwright.artifacts.card import ModelCard
from boxwright.inference.backends.base import Session, Tensors
from boxwright.inference.backends.session_pool import SessionPool
from boxwright.inference.detector import Detector
from boxwright.models.onnx_export import ExportSubgraph


def create_torch_session(subgraph: ExportSubgraph) -> Session:
    """Return a session that runs a subgraph in PyTorch, on the device of its module."""
    device = next(subgraph.module.parameters()).device
    lock = threading.Lock()

    def run_subgraph(tensors: Tensors) -> Tensors:
        with lock:  # One call already uses every core.
            outputs = subgraph.run(torch.tensor(tensors[name], device=device) for name in subgraph.graph.inputs)
        return {name: output.cpu().numpy() for name, output in outputs.items()}

    return run_subgraph


def create_torch_detector(card: ModelCard, subgraphs: Sequence[ExportSubgraph]) -> Detector:
    """Return a detector that needs no export, for validation during training."""
    card = replace(card, graphs=tuple(subgraph.graph for subgraph in subgraphs))
    return Detector(card, SessionPool({subgraph.graph.name: create_torch_session(subgraph) for subgraph in subgraphs}))
