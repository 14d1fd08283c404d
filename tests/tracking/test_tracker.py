import gc

import numpy as np
import pytest

import boxwright
from boxwright import BoxwrightError, Tracker
from boxwright.tracking.tracks import Track
from support.output_files import SAVED_RUN_DIRECTORY
from support.tracks import create_detections


def collect_ids(tracker, frames):
    return [tracker.update(detections).track_ids.tolist() for detections in frames]


def test_tracker_keeps_ids_of_objects_that_pass_each_other():
    frames = [create_detections([(100 + 8 * step, 200), (420 - 8 * step, 205)]) for step in range(40)]
    assert collect_ids(Tracker(), frames) == [[1, 2]] * 40


def test_tracker_keeps_id_through_occlusion():
    frames = [create_detections([] if 15 <= step < 45 else [(50 + 6 * step, 200)]) for step in range(50)]
    assert collect_ids(Tracker(), frames)[-5:] == [[1]] * 5


def test_tracker_assigns_new_id_after_max_age():
    frames = [create_detections([] if 5 <= step < 20 else [(200, 200)]) for step in range(25)]
    assert collect_ids(Tracker(max_age=0.5), frames)[-1] == [2]


def test_tracker_predicts_by_timestamps():
    tracker = Tracker()
    for time in np.arange(10) / 25:
        tracker.update(create_detections([(50 + 300 * time, 200)]), time)
    # The second box is where the object would be one frame later.
    result = tracker.update(create_detections([(50 + 300 * 1.2, 200), (50 + 300 * 0.4, 200)]), 1.2)
    assert result.boxes[result.track_ids == 1, 0].tolist() == [390]


def test_tracker_follows_time_lapse_beyond_max_age():
    tracker = Tracker()
    ids = [tracker.update(create_detections([(100 + 5 * step, 200)]), 60 * step).track_ids[0] for step in range(6)]
    assert ids == [1] * 6


def test_tracker_does_not_continue_track_after_outage():
    tracker = Tracker()
    for time in (0, 0.04, 0.08, 30):
        result = tracker.update(create_detections([(200, 200)]), time)
    assert 1 not in result.track_ids


def test_tracker_votes_class():
    tracker = Tracker()
    results = [tracker.update(create_detections([(200, 200)], label=label)) for label in (0, 0, 1, 0, 1, 0)]
    assert [result.names[0] for result in results] == ["car"] * 6


def test_tracker_merges_one_box_of_two_classes():
    assert len(Tracker().update(create_detections([(200, 200), (201, 200)], label=[0, 1]))) == 1


def test_tracker_ignores_single_false_positive():
    frames = [create_detections([(200, 200)] if step == 3 else []) for step in range(8)]
    assert collect_ids(Tracker(), frames) == [[]] * 8


@pytest.mark.parametrize("threshold", [0.02, 0.3, 0.9])
@pytest.mark.parametrize(("factors", "expected"), [([1.05, 0.5, 0.5, 0.5], [1]), ([0.9] * 4, []), ([1.05, 0.2], [])])
def test_tracker_derives_thresholds_from_card(threshold, factors, expected):
    detector = boxwright.load(SAVED_RUN_DIRECTORY, precision="float32", threads=1).replace_card(score=threshold)
    frames = [create_detections([(200, 200)], score=threshold * factor) for factor in factors]
    assert collect_ids(Tracker(detector), frames)[-1] == expected


def test_tracker_uses_per_class_thresholds():
    detector = boxwright.load(SAVED_RUN_DIRECTORY, precision="float32", threads=1)
    detector = detector.replace_card(score=0.8, thresholds={detector.classes[1]: 0.1})
    result = Tracker(detector).update(create_detections([(100, 200), (300, 200)], score=0.5, label=[0, 1]))
    assert result.labels.tolist() == [1]


def test_tracker_skips_invalid_boxes():
    detections = create_detections([(100, 200), (200, 200), (300, 200)])
    detections.boxes[0] = np.nan
    detections.boxes[1] = 5
    assert Tracker().update(detections).boxes.tolist() == detections.boxes[2:].tolist()


def test_tracker_rejects_decreasing_time():
    tracker = Tracker()
    tracker.update(create_detections([]), 5)
    with pytest.raises(BoxwrightError, match="time=4"):
        tracker.update(create_detections([]), 4)


def test_tracker_releases_ended_tracks():
    def count_live_tracks():
        return sum(type(value) is Track for value in gc.get_objects())

    initial_count = count_live_tracks()
    tracker = Tracker(lines=[(300, 0, 300, 480)], zones=[(0, 0, 400, 0, 400, 400, 0, 400)], max_age=0.1)
    for step in range(400):
        tracker.update(create_detections([(270 + 10 * (step % 20), 200)] if step % 20 < 8 else []))
    assert tracker.track_count == 20
    assert count_live_tracks() <= initial_count


def test_tracked_detections_serialize_track_ids():
    result = Tracker().update(create_detections([(100, 200), (300, 200)]))
    assert [record["track_id"] for record in result.to_json()["detections"]] == [1, 2]
    assert result.to_pandas()["track_id"].tolist() == [1, 2]
