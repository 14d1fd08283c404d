import pytest
from msgspec.structs import replace

from boxwright import BoxwrightError
from boxwright.artifacts.card import ModelCard, PreprocessConfig, decode_versioned_json, encode_indented_json

CARD = ModelCard(family="yolo", classes=(), views=PreprocessConfig(64, 32))


@pytest.mark.parametrize(("fields", "expected"), [({}, 1), ({"resize": "fit"}, 2), ({"shape": (64, 32)}, 2)])
def test_card_has_lowest_format_version_that_holds_it(fields, expected):
    card = replace(CARD, views=replace(CARD.views, **fields))
    assert decode_versioned_json(encode_indented_json(card), ModelCard, "card").format_version == expected


def test_decode_rejects_stretch_without_shape():
    text = encode_indented_json(CARD).replace(b"letterbox", b"stretch")
    with pytest.raises(BoxwrightError, match=r"damaged.*needs a shape"):
        decode_versioned_json(text, ModelCard, "card")
