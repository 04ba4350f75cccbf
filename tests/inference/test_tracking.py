import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from builders import draw_moving_shapes, write_random_image, write_video

from darknet_py import Detections, Detector
from darknet_py.inference.tracking import Tracker


@pytest.fixture
def video_path():
    return write_video(Path("clip.mp4"), 44, size=(256, 256), draw=draw_moving_shapes)


def test_detector_stream_assigns_stable_unique_tracker_ids(trained_run, video_path):
    ids_by_class = defaultdict(set)
    for detections in Detector(trained_run).stream([video_path, video_path], track=True, conf=0.5):
        assert len(detections.tracker_id) == len(detections) <= 2
        for class_name, tracker_id in zip(
            detections.class_name, detections.tracker_id, strict=True
        ):
            ids_by_class[class_name].add(tracker_id)
    assert ids_by_class == {"circle": {1, 3}, "square": {2, 4}}
    assert detections[detections.class_name == "square"].tracker_id.tolist() == [4]


def test_detect_track_prints_tracker_ids_and_object_counts(run_cli, trained_run, video_path):
    result = run_cli(
        "detect", trained_run, video_path, "--track", "--conf", 0.5, "--json", "--out", "o"
    )
    last_record = json.loads(result.out.splitlines()[-1])
    assert sorted(detection["tracker_id"] for detection in last_record["detections"]) == [1, 2]
    assert "tracked: circle 1, square 1" in result.err


def test_detect_track_counts_people_in_reference_video(run_cli, shared_directory, tiny_weights):
    video_path = shared_directory / "video/people-one-by-one.mp4"
    result = run_cli(
        "detect", tiny_weights, video_path, "--track", "--classes", "person", "--every", 2
    )
    assert result.out.splitlines()[-1] in ("tracked: person 6", "tracked: person 7")


@pytest.mark.parametrize("source", ["frames", "frames/*.png"])
def test_detector_stream_reads_numbered_frames_in_numeric_order(small_cfg, source):
    expected_paths = [
        str(write_random_image(Path(f"frames/at{frame_number}.png")))
        for frame_number in ("", 1, 2, 10, 100)
    ]
    assert [
        detections.source for detections in Detector(small_cfg).stream(source)
    ] == expected_paths


def track_classes(class_names, interval=0.1):
    """Return the ids of a box that has `class_names` in turn. A None is a frame without it."""
    names, tracker_ids = ("person", "car", "truck"), []
    tracker = Tracker(np.full(len(names), 0.25))
    for frame, name in enumerate(class_names):
        count = int(name is not None)
        detections = Detections(
            unclipped=np.array([[10, 10, 60, 90]] * count, np.float32).reshape(-1, 4),
            confidence=np.full(count, 0.9, np.float32),
            class_id=np.array([names.index(name) for _ in range(count)], int),
            names=names,
            width=100,
            height=100,
            source="clip.mp4",
            frame=frame,
            time=frame * interval,
        )
        tracker_ids += tracker(detections).tracker_id.tolist()
    return tracker_ids


@pytest.mark.parametrize("interval", [0.1, 2.5, 60])
def test_tracker_keeps_id_at_any_frame_interval(interval):
    assert track_classes(["car"] * 6, interval) == [1] * 4


def test_tracker_assigns_new_id_after_absence_between_slow_frames():
    assert track_classes([*["car"] * 3, None, *["car"] * 3], interval=3) == [1, 2]


def test_tracker_does_not_pass_lost_id_to_other_class():
    assert track_classes([*["person"] * 4, None, *["car"] * 4]) == [1, 1, 2, 2]


def test_tracker_keeps_id_while_class_alternates():
    assert track_classes(["car", "truck", "truck", "car", "truck", "car"]) == [1] * 4
