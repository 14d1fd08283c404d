"""Running a frozen backbone as a feature extractor."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from boxwright.artifacts.card import GraphSpec
from boxwright.artifacts.model_file import get_graph_member_name
from boxwright.artifacts.tensor_names import IMAGE
from boxwright.concurrency import get_cpu_count, get_default_worker_count
from boxwright.images.decoding import Pixels
from boxwright.inference.backends.base import Session
from boxwright.inference.backends.selection import Backend, list_backends
from boxwright.inference.loading import create_graph_session
from boxwright.models.onnx_export import create_backbone_subgraph, create_example_image, trace_subgraph
from boxwright.models.torch_backend import create_torch_session
from boxwright.nn.backbones.base import Backbone
from boxwright.onnx_graphs.quantization import quantize_graph

GPU_WORKER_COUNT = 3  # While one thread uses the GPU, the others convert their outputs.


class ViewFeatures(NamedTuple):
    """A view and the backbone's output for it."""

    pixels: Pixels
    features: list[NDArray[np.float16]]  # (rows, columns, channels) for each level

    @property
    def size_bytes(self) -> int:
        return self.pixels.nbytes + sum(level.nbytes for level in self.features)


class FeatureExtractor:
    """Computes the features of one view per call.

    It is meant to be called from `workers` threads at once, which uses the cores better than parallelizing one view.
    `identity` names the weights and the precision, and is part of every cache key.
    """

    def __init__(self, graph: GraphSpec, identity: str, session: Session, workers: int) -> None:
        self.identity = identity
        self.workers = workers
        self._output_names = graph.outputs
        self._session = session

    def __call__(self, pixels: Pixels) -> ViewFeatures:
        outputs = self._session({IMAGE: pixels[None]})
        levels = [outputs[name][0].transpose(1, 2, 0).astype(np.float16, order="C") for name in self._output_names]
        return ViewFeatures(pixels, levels)


def create_cpu_extractor(graphs: Mapping[str, bytes], graph: GraphSpec, backend: Backend) -> FeatureExtractor:
    """Compile `graph` for `backend`. `graphs` maps a model archive's member names to serialized ONNX graphs."""
    worker_count = get_default_worker_count()
    session = create_graph_session(graphs, graph, backend, get_cpu_count(), stream_count=worker_count)
    identity = _compute_identity(graphs, graph, f"{backend.runtime} {backend.precision}")
    return FeatureExtractor(graph, identity, session, worker_count)


def _compute_identity(graphs: Mapping[str, bytes], graph: GraphSpec, backend_name: str) -> str:
    return f"{hashlib.sha256(graphs[get_graph_member_name(graph.name)]).hexdigest()} {backend_name}"


class FrozenBackbone:
    """A backbone's ONNX graphs, which first fill the feature cache and then become part of the trained model."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self._subgraph = create_backbone_subgraph(backbone)
        self._device = device
        graph = self._subgraph.graph
        example_inputs = [create_example_image(backbone)]
        float32_graph = trace_subgraph(self._subgraph, example_inputs, fixed_size=backbone.has_fixed_size)
        self.graphs = {get_graph_member_name(graph.name): float32_graph}
        # A convolutional int8 graph depends on its calibration images, so other runs could not reuse its features.
        if graph.transformer:
            self.graphs[get_graph_member_name(graph.name, "int8")] = quantize_graph(graph, float32_graph)

    @cached_property
    def extractor(self) -> FeatureExtractor:
        """The fastest available extractor: PyTorch on an accelerator, and an ONNX runtime on a CPU."""
        graph = self._subgraph.graph
        if self._device.type != "cpu":
            self._subgraph.module.to(self._device)
            identity = _compute_identity(self.graphs, graph, "torch")
            return FeatureExtractor(graph, identity, create_torch_session(self._subgraph), GPU_WORKER_COUNT)
        backend = next(
            backend
            for backend in list_backends(graph)
            if get_graph_member_name(graph.name, backend.precision) in self.graphs
        )
        return create_cpu_extractor(self.graphs, graph, backend)
