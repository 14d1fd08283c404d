"""Dynamic batching: concurrent calls with equal input shapes run as one batch, which a GPU needs to be efficient."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from boxwright.artifacts.card import GraphSpec, ModelCard
from boxwright.artifacts.tensor_names import CROPS
from boxwright.inference.backends.base import InputShapes, Session, Tensors, get_input_shapes

MAX_BATCH_SIZE = 16


def list_batchable_graphs(card: ModelCard) -> list[GraphSpec]:
    """Return the graphs that map images to tensors with a leading batch axis: those before the box decoder."""
    *network_graphs, _ = (graph for graph in card.graphs if not graph.after_nms)
    return [] if CROPS in card.graphs[0].inputs else network_graphs


def has_batch_axis(rank: int) -> bool:
    """Return whether a network output of this rank is per image. A vector, such as the input's size, is shared."""
    return rank > 1


def make_first_axis_dynamic(value_infos: Iterable[Any]) -> None:
    """Remove the declared length of the first axis from each `onnx.ValueInfoProto`, in place."""
    for value_info in value_infos:
        for axis in value_info.type.tensor_type.shape.dim[:1]:
            axis.Clear()


def add_dynamic_batch_axis(onnx_content: bytes) -> bytes:
    """Return a serialized model whose inputs and outputs have a dynamic first axis. Needs the `onnx` package."""
    import onnx

    model = onnx.load_from_string(onnx_content)
    make_first_axis_dynamic([*model.graph.input, *model.graph.output])
    del model.graph.value_info[:]  # These inferred shapes assume the previous batch size.
    return model.SerializeToString()


class _Request(NamedTuple):
    tensors: Tensors
    shapes: InputShapes


class BatchingSession:
    """Runs the calls that arrive during one batch as the next batch. A call never waits for others to arrive.

    The inputs have a leading batch axis, which is 1 in each call. If a batch fails, as when it exceeds the GPU's memory
    or the graph has a constant batch size, its calls run separately and the maximum batch size becomes half its size.
    """

    def __init__(self, session: Session, input_names: Sequence[str]) -> None:
        self._session = session
        self._input_names = input_names
        self._max_batch_size = MAX_BATCH_SIZE
        self._pending: dict[Future[Tensors], _Request] = {}  # in order of arrival
        self._is_running = False
        self._condition = threading.Condition()

    def __call__(self, tensors: Tensors) -> Tensors:
        future: Future[Tensors] = Future()
        with self._condition:
            self._pending[future] = _Request(tensors, get_input_shapes(tensors, self._input_names))
        while batch := self._take_batch(future):
            try:
                self._run_batch(batch)
            finally:
                with self._condition:
                    for batch_future in batch:
                        batch_future.cancel()  # After an interrupt, no other caller may wait forever.
                    self._is_running = False
                    self._condition.notify_all()
        return future.result()

    def _take_batch(self, own_future: Future[Tensors]) -> dict[Future[Tensors], Tensors]:
        """Wait for the session, and take the calls with the oldest call's shapes; or none, if `own_future` is done."""
        with self._condition:
            self._condition.wait_for(lambda: own_future.done() or not self._is_running)
            if own_future.done():
                return {}
            self._is_running = True
            shapes = next(iter(self._pending.values())).shapes
            futures = [future for future, request in self._pending.items() if request.shapes == shapes]
            return {future: self._pending.pop(future).tensors for future in futures[: self._max_batch_size]}

    def _run_batch(self, batch: dict[Future[Tensors], Tensors]) -> None:
        if len(batch) > 1:
            try:
                results = self._run_concatenated(list(batch.values()))
            except Exception:  # ONNX Runtime's exceptions have no narrower base class.
                self._max_batch_size = len(batch) // 2
            else:
                for future, outputs in zip(batch, results, strict=True):
                    future.set_result(outputs)
                return
        for future, tensors in batch.items():
            try:
                future.set_result(self._session(tensors))
            except Exception as error:
                future.set_exception(error)

    def _run_concatenated(self, calls: Sequence[Tensors]) -> list[Tensors]:
        outputs = self._session({name: np.concatenate([call[name] for call in calls]) for name in self._input_names})
        batched_outputs = {name: output for name, output in outputs.items() if has_batch_axis(output.ndim)}
        if any(len(output) != len(calls) for output in batched_outputs.values()):
            raise ValueError(f"An output's first axis is not the batch size, {len(calls)}.")
        return [
            {**outputs, **{name: output[index : index + 1] for name, output in batched_outputs.items()}}
            for index in range(len(calls))
        ]
