import pytest

from boxwright import BoxwrightError
from boxwright.models import parse_options
from support.networks import build_untrained_network, create_spec


@pytest.mark.parametrize(
    ("family", "name"),
    [("faster-rcnn", "anchor_sizes"), ("faster-rcnn", "anchor_ratios"), ("sliding-window", "aspects")],
)
def test_parse_options_splits_sequences(family, name):
    assert getattr(parse_options(family, {name: "1,2.5"}), name) == (1, 2.5)


def test_parse_options_names_family_that_has_option():
    with pytest.raises(BoxwrightError, match=r"no option 'masks'.*family='faster-rcnn'"):
        parse_options("yolo", {"masks": True})


def test_parse_options_reports_invalid_value():
    with pytest.raises(BoxwrightError, match="'grid': '99'"):
        parse_options("yolo-grid", {"grid": "99"})


def test_build_network_rejects_plain_backbone_without_windows():
    with pytest.raises(BoxwrightError, match=r"backbone='unpadded'.*not yolo"):
        build_untrained_network(create_spec("yolo", backbone="unpadded"))
