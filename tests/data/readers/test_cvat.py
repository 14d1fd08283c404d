"""CVAT XML for images and for video."""

import numpy as np
import pytest

from boxwright import BoxwrightError, read_dataset
from boxwright.data.masks import compute_mask_area, decode_mask
from support.label_files import get_objects_by_image, get_problem_codes, write_files

CORNERS = 'xtl="60" ytl="40" xbr="140" ybr="60"'
CUBOID = " ".join(
    f'x{corner}{face}="{x + 10 * face}" y{corner}{face}="{y - 5 * face}"'
    for face in (1, 2)
    for corner, x, y in [("tl", 20, 20), ("bl", 20, 60), ("tr", 50, 20), ("br", 50, 60)]
)
VIDEO_META = "<meta><job><start_frame>0</start_frame><stop_frame>2</stop_frame></job></meta>"
FRAMES = {f"images/frame_{frame:06d}.PNG": (200, 100) for frame in range(4)}


def read_shapes(directory, shapes, meta=""):
    text = f'<annotations>{meta}<image id="0" name="a.png" width="200" height="100">{shapes}</image></annotations>'
    return read_dataset(write_files(directory, {"annotations.xml": text, "images/a.png": (200, 100)}))


def read_track(directory, outside_by_frame, files=FRAMES):
    shapes = "".join(f'<box frame="{frame}" outside="{flag}" {CORNERS}/>' for frame, flag in outside_by_frame.items())
    text = f'<annotations>{VIDEO_META}<track id="0" label="car">{shapes}</track></annotations>'
    return read_dataset(write_files(directory, {"annotations.xml": text, **files}))


def build_polygon(label, left, group_id):
    points = f"{left},30;{left + 60},30;{left + 60},70;{left},70"
    return f'<polygon label="{label}" points="{points}" group_id="{group_id}"/>'


@pytest.mark.parametrize(
    ("shape", "expected_box"),
    [
        (f"box {CORNERS}", [60, 40, 140, 60]),
        (f'box {CORNERS} rotation="90"', [90, 10, 110, 90]),
        ('ellipse cx="100" cy="50" rx="40" ry="10" rotation="30"', [65, 28.21, 135, 71.79]),
        ('polygon points="20,10;80,10;20,50"', [20, 10, 80, 50]),
        ('mask rle="0, 6" left="5" top="7" width="3" height="2"', [5, 7, 8, 9]),
        (f"cuboid {CUBOID}", [30, 10, 70, 55]),
    ],
)
def test_read_cvat_converts_each_shape_to_its_box(tmp_path, shape, expected_box):
    assert get_objects_by_image(read_shapes(tmp_path, f'<{shape} label="pen"/>')) == {"a.png": [("pen", expected_box)]}


def test_read_cvat_decodes_masks_in_row_major_order(tmp_path):
    dataset = read_shapes(tmp_path, '<mask label="pen" rle="1, 3, 2" left="5" top="7" width="3" height="2"/>')
    mask = decode_mask(dataset.samples[0].encode_masks()[0])
    assert np.argwhere(mask).tolist() == [[7, 6], [7, 7], [8, 5]]


def test_read_cvat_merges_and_reports_a_group(tmp_path):
    dataset = read_shapes(tmp_path, build_polygon("bench", 20, 1) + build_polygon("bench", 120, 1))
    assert get_objects_by_image(dataset) == {"a.png": [("bench", [20, 30, 180, 70])]}
    assert compute_mask_area(dataset.samples[0].encode_masks()[0]) == 2 * 60 * 40
    assert get_problem_codes(dataset) == ["group-merged"]


@pytest.mark.parametrize(("second_label", "group_id"), [("cat", 1), ("bench", 0)])
def test_read_cvat_keeps_other_classes_and_group_zero_apart(tmp_path, second_label, group_id):
    dataset = read_shapes(tmp_path, build_polygon("bench", 20, group_id) + build_polygon(second_label, 120, group_id))
    assert len(dataset.samples[0].boxes) == 2


def test_read_cvat_omits_labels_without_area_from_the_classes(tmp_path):
    types = {"car": "rectangle", "night": "tag", "rain": "any", "lane": "polyline", "bus": "any"}
    labels = "".join(f"<label><name>{name}</name><type>{type_}</type></label>" for name, type_ in types.items())
    shapes = f'<box label="car" {CORNERS}/><tag label="night"/><tag label="rain"/>'
    assert read_shapes(tmp_path, shapes, f"<meta><job><labels>{labels}</labels></job></meta>").names == ["car", "bus"]


def test_read_cvat_reports_skipped_shapes(tmp_path):
    dataset = read_shapes(tmp_path, f'<polyline label="lane" points="1,2;3,4"/><box label="" {CORNERS}/>')
    assert get_problem_codes(dataset) == ["unsupported-shape", "shape-without-class"]


def test_read_cvat_reads_flag_attributes(tmp_path):
    shapes = "".join(
        f'<box label="pen" {CORNERS}><attribute name="{name}">true</attribute></box>'
        for name in ("difficult", "is_crowd")
    )
    (sample,) = read_shapes(tmp_path, shapes).samples
    assert sample.difficult.tolist() == [True, False]
    assert sample.crowd.tolist() == [False, True]


def test_read_cvat_matches_same_named_images_by_subset(tmp_path):
    images = "".join(f'<image name="a.jpg" subset="{subset}"/>' for subset in ("Train", "Validation"))
    files = {"annotations.xml": f"<annotations>{images}</annotations>", "Train/a.jpg": None, "Validation/a.jpg": None}
    dataset = read_dataset(write_files(tmp_path, files))
    directories = {name: samples[0].path.parent.name for name, samples in dataset.splits.items()}
    assert directories == {"train": "Train", "val": "Validation"}


def test_read_cvat_reads_tracks_in_the_annotated_range_without_outside_shapes(tmp_path):
    assert get_objects_by_image(read_track(tmp_path, {0: 0, 1: 1})) == {
        "frame_000000.PNG": [("car", [60, 40, 140, 60])],
        "frame_000001.PNG": [],
        "frame_000002.PNG": [],
    }


def test_read_cvat_refuses_tracks_that_are_not_interpolated(tmp_path):
    with pytest.raises(BoxwrightError, match="no shape for frame 1"):
        read_track(tmp_path, {0: 0, 2: 0})


def test_read_cvat_refuses_tracks_without_frames(tmp_path):
    with pytest.raises(BoxwrightError, match=r"video tracks.*Save images"):
        read_track(tmp_path, {0: 0}, files={})


def test_read_cvat_refuses_a_flipped_task(tmp_path):
    with pytest.raises(BoxwrightError, match="<flipped>"):
        read_shapes(tmp_path, "", "<meta><task><flipped>True</flipped></task></meta>")
