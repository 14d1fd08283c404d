from boxwright import Tracker
from boxwright.tracking.mot_format import MotEncoder
from support.tracks import create_detections


def encode_track(centers_by_frame, fps):
    tracker = Tracker(max_age=10)
    encoder = MotEncoder()
    content = b""
    for frame_index, centers in centers_by_frame.items():
        time = frame_index / fps
        content += encoder.add_frame(frame_index, time, tracker.update(create_detections(centers), time))
    return (content + encoder.flush_frames()).decode().splitlines()


def test_mot_encoder_interpolates_processed_frames_of_gap():
    assert encode_track({0: [(100, 100)], 1: [], 4: [(108, 100)], 5: []}, fps=25) == [
        "1,1,80.00,80.00,40.00,40.00,0.90000,-1,-1,-1",
        "2,1,82.00,80.00,40.00,40.00,0.00000,-1,-1,-1",
        "5,1,88.00,80.00,40.00,40.00,0.90000,-1,-1,-1",
    ]


def test_mot_encoder_leaves_long_gap_empty():
    rows = encode_track({0: [(100, 100)], 1: [], 2: [(100, 100)]}, fps=1)
    assert [row.split(",")[:2] for row in rows] == [["1", "1"], ["3", "1"]]
