import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boxwright.images.decoding import decode_image
from boxwright.inference.backends.selection import create_session, list_backends
from boxwright.models.onnx_export import create_backbone_subgraph, create_example_image, trace_subgraph
from boxwright.nn.backbones.dinov2 import EMBED_DIM, DinoV2
from boxwright.nn.backbones.dinov2_pruned import PrunedDinoV2, compute_token_ranks, select_tokens
from support.photos import get_photo_path

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def backbone():
    return PrunedDinoV2().eval()


@pytest.fixture(scope="module")
def images():
    """Two (144, 208) crops, whose number of tokens is odd."""
    pixels = decode_image(get_photo_path("astronaut.png")).pixels[::2, ::2]
    return torch.tensor(np.stack([pixels[:144, :208], pixels[-144:, -208:]]))


@given(st.integers(1, 40), st.integers(1, 40))
def test_token_ranks_are_distinct(rows, columns):
    assert len(compute_token_ranks(rows, columns, CPU).unique()) == rows * columns


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 2**16))
def test_selection_keeps_one_copy_of_each_repeated_token(rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    distinct_count = (rows * columns + 1) // 2
    identities = torch.randperm(rows * columns, generator=generator) % distinct_count
    tokens = torch.randn(distinct_count, EMBED_DIM, generator=generator)[identities]
    indices, weights = select_tokens(tokens[None], compute_token_ranks(rows, columns, CPU))
    assert sorted(identities[indices[0]].tolist()) == list(range(distinct_count))
    torch.testing.assert_close(weights[0] @ tokens[indices[0]], tokens, atol=1e-3, rtol=0)


@torch.no_grad()
def test_pruned_features_approximate_unpruned_features(backbone, images):
    (actual,) = backbone(images)
    (expected,) = DinoV2().eval()(images)
    assert 0.8 < torch.cosine_similarity(actual, expected).mean() < 0.99


@torch.no_grad()
def test_pruned_features_do_not_depend_on_the_batch(backbone, images):
    torch.testing.assert_close(backbone(images)[0][1:], backbone(images[1:])[0], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_exported_pruned_backbone_matches_pytorch_at_other_sizes(backbone, images):
    subgraph = create_backbone_subgraph(backbone)
    content = trace_subgraph(subgraph, [create_example_image(backbone)])
    for backend in list_backends(subgraph.graph):
        if backend.precision == "int8":  # It is a separate graph.
            continue
        session = create_session(subgraph.graph, content, backend)
        for image in (images[:1], images[1:, :, :64], images[1:, :16, :16]):
            expected = subgraph.run([image])["features0"]
            actual = torch.tensor(session({"image": image.numpy()})["features0"])
            if backend.precision == "float32":
                torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
            else:  # Rounding selects other tokens.
                assert torch.cosine_similarity(actual, expected).mean() > 0.8
