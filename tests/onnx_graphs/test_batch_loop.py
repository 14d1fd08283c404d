"""Exports with a dynamic batch axis."""

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import boxwright
from boxwright.inference.backends.selection import list_installed_runtimes
from boxwright.onnx_graphs.batch_loop import create_batch_loop
from support.photos import get_photo_path

pytestmark = pytest.mark.slow

PHOTOS = [
    np.asarray(Image.open(get_photo_path(name)).convert("RGB").resize((384, 250)))
    for name in ("chelsea.png", "astronaut.png")
]
IMAGES = np.stack([PHOTOS[0], np.zeros_like(PHOTOS[0]), PHOTOS[1]])  # The second has no detections.


@pytest.fixture(scope="module")
def export_path(tmp_path_factory):
    return boxwright.export("voc-fast", tmp_path_factory.mktemp("export") / "batch.onnx", dynamic_batch=True)


@pytest.fixture(scope="module")
def expected():
    return list(map(boxwright.load("voc-fast", precision="float32"), IMAGES))


def test_batched_export_is_valid_onnx(export_path):
    onnx.checker.check_model(export_path)


def test_batched_export_matches_single_images(export_path, expected):
    session = onnxruntime.InferenceSession(export_path)
    boxes, labels, batch_indices = session.run(["boxes", "labels", "batch_indices"], {"image": IMAGES})
    assert set(batch_indices) == {0, 2}
    for index, detections in enumerate(expected):
        assert labels[batch_indices == index].tolist() == detections.labels.tolist()
        np.testing.assert_allclose(boxes[batch_indices == index], detections.boxes, atol=0.1)


@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_batched_export_loads_as_a_model(export_path, expected, runtime):
    np.testing.assert_allclose(
        boxwright.load(export_path, runtime=runtime)(IMAGES[0]).boxes, expected[0].boxes, atol=0.1
    )


def test_create_batch_loop_shares_vector_inputs():
    subgraph = onnx.parser.parse_graph("""
        decode (int64[N, 1] image, int64[2] image_size) => (int64[2] labels) {
            value = Squeeze(image)
            labels = Add(value, image_size)
        }""")
    graph = create_batch_loop([subgraph], subgraph.input, subgraph.output)
    graph.input.extend(subgraph.input)
    graph.output.add().CopyFrom(onnx.helper.make_tensor_value_info("labels", onnx.TensorProto.INT64, [None]))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    inputs = {"image": np.array([[10], [20]]), "image_size": np.array([1, 2])}
    (labels,) = onnxruntime.InferenceSession(model.SerializeToString()).run(["labels"], inputs)
    assert labels.tolist() == [11, 12, 21, 22]
