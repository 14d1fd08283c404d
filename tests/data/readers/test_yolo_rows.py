import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, get_problem_codes, write_files

POSE_BOX = [50, 40, 90, 80]


def read_rows(directory, text, config=""):
    files = {"images/a.jpg": None, "labels/a.txt": text, "data.yaml": f"names: [no, 007]\n{config}"}
    return read_dataset(write_files(directory, files))


@pytest.mark.parametrize(
    "text",
    [
        "1 .5 .5 .2 .2",
        "\ufeff\r\n1\t0.5\t0.5\t0.2\t0.2\r\n\r\n",
        "1;0,5;0,5;0,2;0,2",
        "1,0.5,0.5,0.2,0.2",
        "1 .4 .4 .6 .4 .6 .6",
        "1 .5 .4 .6 .5 .5 .6 .4 .5",
    ],
)
def test_yolo_row_variants_give_same_box(tmp_path, text):
    assert get_objects_by_image(read_rows(tmp_path, text)) == {"a.jpg": [("007", [40, 40, 60, 60])]}


@pytest.mark.parametrize(
    ("keypoints", "config"),
    [
        (".55 .6 .85 .6", "kpt_shape: [2, 2]"),
        (".55 .6 2 .85 .6 1", "kpt_shape: [2, 3]"),
        (".55 .6 .9 .85 .6 .8 .75", "kpt_shape: [2, 3]"),
        ("", "kpt_shape: [2, 3]"),
        (".55 .6 2 .85 .6 2", ""),
        (".55 .6 1 0 0 0", ""),
        (".55 .6 2 .85 .6 2 0 0 0", ""),
    ],
)
def test_pose_row_gives_its_box(tmp_path, keypoints, config):
    (sample,) = read_rows(tmp_path, f"0 .7 .6 .4 .4 {keypoints}", config).samples
    assert sample.boxes.round(2).tolist() == [POSE_BOX]
    assert sample.encode_masks() == [None]


def test_segment_task_reads_ambiguous_row_as_polygon(tmp_path):
    (sample,) = read_rows(tmp_path, "0 .7 .6 .4 .4 .55 .6 .85 .6", "task: segment").samples
    assert sample.boxes.round(2).tolist() == [[40, 40, 85, 60]]


@pytest.mark.parametrize(
    "text", ["1 .5 .5 .2 .2 .93", "1 .5 .5 .2 .2 .93 7", "1 .5 .4 .6 .5 .5 .6 .4 .5 .93", "1 .4 .4 .6 .4 .6 .6 .93"]
)
def test_confidence_column_is_reported_and_not_read_as_coordinate(tmp_path, text):
    dataset = read_rows(tmp_path, text)
    assert get_objects_by_image(dataset) == {"a.jpg": [("007", [40, 40, 60, 60])]}
    assert get_problem_codes(dataset) == ["prediction-rows"]


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        ("\n0 50 50 20 20", "", r"a\.txt, line 2.*not pixels"),
        ("2 .5 .5 .2 .2", "", "class 2 is not between 0 and 1"),
        ("0 .5 .5 .2", "", "found 4 numbers"),
        ("0 .5 .5 .2 .2 45", "", "track id or an angle"),
        ("0 .9 .5 .5 .2 .2", "", "followed by a confidence"),
        ("0 .7 .6 .4 .4 .55 .6 .85 .6", "", "Declare 'kpt_shape'"),
        ("0 .7 .6 .4 .4 .55 .6", "kpt_shape: [2, 3]", "requires 11 numbers"),
        ("0 .7 .6 .4 .4", "kpt_shape: [17]", r"'kpt_shape' must be .* not \[17\]"),
    ],
)
def test_invalid_row_error_names_cause(tmp_path, text, config, message):
    with pytest.raises(BoxwrightError, match=message):
        read_rows(tmp_path, text, config)
