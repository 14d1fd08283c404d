import itertools

import numpy as np
import pytest

from boxwright import BoxwrightError, Tracker
from support.tracks import create_detections

LINE = (100, 200, 500, 200)
ZONE = [(200, 100), (400, 100), (400, 300), (200, 300)]


def collect_events(tracker, centers, labels=None, scores=None):
    """Track one object at 25 frames per second. A center of None is a missed detection."""
    events = []
    for index, center in enumerate(centers):
        options = {"label": labels[index] if labels else 0, "score": scores[index] if scores else 0.9}
        tracker.update(create_detections([] if center is None else [center], **options))
        events += tracker.events
    tracker.finish()
    return events + tracker.events


def create_path(*waypoints, step_count=20):
    return np.concatenate([np.linspace(*pair, step_count + 1) for pair in itertools.pairwise(waypoints)]).tolist()


@pytest.mark.parametrize(
    ("line", "waypoints", "expected"),
    [
        (LINE, [(300, 150), (300, 250)], ["down"]),
        ((500, 200, 100, 200), [(300, 150), (300, 250)], ["down"]),
        (LINE, [(300, 150), (300, 250), (300, 150)], ["down", "up"]),
        ((300, 0, 310, 400), [(250, 200), (350, 200)], ["right"]),
        ((310, 400, 300, 0), [(350, 200), (250, 200)], ["left"]),
        (LINE, [(300, 150), (300, 203)], ["down"]),  # It disappears just past the line.
        (LINE, [(300, 150), (300, 199)], []),
        (LINE, [(550, 150), (550, 250)], []),  # beyond an end point
        (LINE, [(550, 150), (550, 250), (450, 250), (450, 150)], ["up"]),
    ],
)
def test_line_counts_crossings_by_direction(line, waypoints, expected):
    assert [event.event for event in collect_events(Tracker(lines=[line]), create_path(*waypoints))] == expected


@pytest.mark.parametrize("seed", range(4))
def test_line_counts_jittering_box_once(seed):
    path = np.array(create_path((300, 150), (300, 200), (300, 200), (300, 200), (300, 250)))
    path += np.random.default_rng(seed).uniform(-7, 7, path.shape)
    assert len(collect_events(Tracker(lines=[LINE]), path)) == 1


def test_line_ignores_object_parked_on_it():
    path = np.random.default_rng(0).uniform(-7, 7, (60, 2)) + np.array([300, 200])
    assert collect_events(Tracker(lines=[LINE]), path) == []


def test_line_counts_crossing_during_occlusion():
    path = [None if 8 < index < 14 else center for index, center in enumerate(create_path((300, 150), (300, 250)))]
    assert len(collect_events(Tracker(lines=[LINE]), path)) == 1


def test_line_counts_crossing_before_confirmation():
    path = create_path((300, 150), (300, 250))
    assert len(collect_events(Tracker(lines=[LINE]), path, scores=[0.1] * 15 + [0.9] * 6)) == 1


def test_line_counts_final_class_of_track():
    tracker = Tracker(lines=[LINE])
    [event] = collect_events(tracker, create_path((300, 170), (300, 290)), labels=[1] * 8 + [0] * 13)
    assert event.label == "car"
    assert tracker.get_counts()["lines"][0]["crossings"] == {"up": {}, "down": {"car": 1}}


def test_zone_measures_dwell_time():
    tracker = Tracker(zones=[ZONE])
    events = collect_events(tracker, [(x, 200) for x in range(152, 450, 4)])
    assert [(event.event, event.dwell_seconds) for event in events] == [
        ("enter", None),
        ("exit", pytest.approx(2, abs=0.05)),
    ]
    assert tracker.get_counts()["zones"][0]["mean_dwell_seconds"] == events[1].dwell_seconds


def test_zone_occupancy_survives_missed_frame():
    tracker = Tracker(zones=[ZONE])
    tracker.update(create_detections([(250, 200), (350, 200), (500, 200)], label=[0, 1, 0]))
    tracker.update(create_detections([]))
    assert tracker.get_counts()["zones"][0]["occupancy"] == {"car": 1, "bus": 1}


def test_zone_visit_ends_at_last_detection():
    events = collect_events(Tracker(zones=[ZONE]), [(300, 200)] * 26 + [None] * 50)
    assert (events[-1].event, events[-1].frame, events[-1].dwell_seconds) == ("exit", 25, 1)


def test_zone_counts_jitter_at_edge_once():
    path = np.random.default_rng(0).uniform(-7, 7, (60, 2)) + np.array([200, 200])
    assert [event.event for event in collect_events(Tracker(zones=[ZONE]), path)] == ["enter", "exit"]


def test_event_of_lasting_track_becomes_final():
    tracker = Tracker(zones=[ZONE], fps=1)
    events = []
    for _ in range(62):
        tracker.update(create_detections([(300, 200)]))
        events += tracker.events
    assert [event.event for event in events] == ["enter"]


@pytest.mark.parametrize(
    "options",
    [
        {"lines": [(1, 2, 3)]},
        {"lines": [(1, 2, 1, 2)]},
        {"lines": [(0, 0, float("nan"), 5)]},
        {"lines": LINE},
        {"zones": [(0, 0, 5, 5)]},
        {"zones": [(0, 0, 5, 5, 9, 9)]},
    ],
)
def test_tracker_rejects_invalid_region(options):
    with pytest.raises(BoxwrightError, match=r"(lines|zones)=.* is not valid"):
        Tracker(**options)


@pytest.mark.parametrize("line", [(0, 900, 640, 900), (0, 0.5, 1, 0.5)])
def test_tracker_warns_of_unreachable_line(line, caplog):
    Tracker(lines=[line]).update(create_detections([]))
    assert "Nothing can reach line 1" in caplog.text
