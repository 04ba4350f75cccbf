"""Multi-object tracking, with ByteTrack from Roboflow's `trackers`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.base.dependency_errors import require_modules
from darknet_py.inference.detections import Detections
from darknet_py.yolo.boxes import compute_iou

MIN_TRACKED_CONF = 0.1  # a detection between this and `conf` can extend a track, but not start one
MIN_CONSECUTIVE_FRAMES = 3
LOST_TRACK_TIMEOUT = 2  # seconds without a match, after which an object gets a new id
# A longer time between frames counts as this, so that only a frame without an object loses it.
MAX_FRAME_INTERVAL = 1.5
# Boxes are enlarged for matching, by this fraction of their size per second between frames.
BUFFER_PER_SECOND, MAX_BUFFER = 1, 0.5
MIN_SAME_OBJECT_IOU = 0.6  # for boxes of different classes in consecutive frames
_BUFFER_FRAME_RATE = 30  # `trackers` measures lost_track_buffer in frames at this rate


class Tracker:
    """Assigns each object a persistent id. Tracks are per video, and ids are never reused."""

    def __init__(self, thresholds: np.ndarray) -> None:
        require_modules("track", "tracking", "trackers")
        self._thresholds = thresholds  # by class id
        self._tracks_by_source: dict[str, _VideoTracks] = {}
        self._id_generator = count(1)

    def __call__(self, detections: Detections) -> Detections:
        """Return the detections above their threshold in confirmed tracks, with `tracker_id`."""
        # The images of one directory are the frames of one video.
        is_image = detections.frame is None
        source_key = str(Path(detections.source).parent) if is_image else detections.source
        tracks = self._tracks_by_source.get(source_key)
        if tracks is None or (
            detections.frame is not None and detections.frame <= tracks.last_frame_index
        ):
            tracks = _VideoTracks(self._thresholds, self._id_generator)
            self._tracks_by_source[source_key] = tracks
        tracker_ids = tracks.assign_ids(detections)
        return replace(detections, tracker_id=tracker_ids)[tracker_ids > 0]


class _VideoTracks:
    """The tracks of one video. ByteTrack ignores classes, so each class has its own instance."""

    def __init__(self, thresholds: np.ndarray, id_generator: Iterator[int]) -> None:
        self._thresholds, self._byte_tracks = thresholds, dict[int, Any]()
        self._global_ids: dict[tuple[int, int], int] = defaultdict(lambda: next(id_generator))
        self._previous_boxes, self._previous_classes = np.zeros((0, 4)), np.zeros(0, int)
        self._previous_time, self._clock = 0.0, 0.0
        self.last_frame_index = -1

    def assign_ids(self, detections: Detections) -> np.ndarray:
        """Return the id of each confident detection in a confirmed track, and 0 for the others."""
        from supervision import Detections as SupervisionDetections
        from trackers.utils.iou import BIoU

        self.last_frame_index, interval = detections.frame or 0, self._advance_clock(detections)
        timestamp = None if detections.time is None else self._clock
        class_ids = self._find_track_classes(detections)
        is_confident = detections.confidence > self._thresholds[detections.class_id]
        tracker_ids, is_tracked = np.zeros(len(detections), int), is_confident.copy()
        for class_id in dict.fromkeys([*class_ids.tolist(), *self._byte_tracks]):
            rows = np.flatnonzero(class_ids == class_id)
            class_detections = SupervisionDetections(
                detections.xyxy[rows], confidence=detections.confidence[rows], data={"row": rows}
            )
            byte_track = self._get_byte_track(class_id)
            byte_track.iou = BIoU(min(BUFFER_PER_SECOND * interval, MAX_BUFFER))
            tracked = byte_track.update(class_detections, timestamp=timestamp)
            for row, local_id in zip(tracked.data.get("row", ()), tracked.tracker_id, strict=True):
                is_tracked[row] |= local_id >= 0
                if local_id >= 0 and is_confident[row]:
                    tracker_ids[row] = self._global_ids[class_id, local_id]
        self._previous_boxes = detections.xyxy[is_tracked]
        self._previous_classes = class_ids[is_tracked]
        return tracker_ids

    def _advance_clock(self, detections: Detections) -> float:
        """Return the seconds since the previous frame, or 0 if the frames have no times."""
        interval = min((detections.time or 0) - self._previous_time, MAX_FRAME_INTERVAL)
        self._previous_time, self._clock = detections.time or 0, self._clock + interval
        return interval

    def _find_track_classes(self, detections: Detections) -> np.ndarray:
        """Return each detection's class, or that of the track that had its box a frame ago.

        So a vehicle keeps its id while the model alternates between car and truck.
        """
        if not len(self._previous_boxes):
            return detections.class_id
        iou = compute_iou(detections.xyxy[:, None], self._previous_boxes)
        is_same_object = iou.max(1) >= MIN_SAME_OBJECT_IOU
        return np.where(is_same_object, self._previous_classes[iou.argmax(1)], detections.class_id)

    def _get_byte_track(self, class_id: int) -> Any:
        from trackers import ByteTrackTracker

        if class_id not in self._byte_tracks:
            self._byte_tracks[class_id] = ByteTrackTracker(
                lost_track_buffer=LOST_TRACK_TIMEOUT * _BUFFER_FRAME_RATE,
                track_activation_threshold=float(self._thresholds[class_id]),
                high_conf_det_threshold=float(self._thresholds[class_id]),
                minimum_consecutive_frames=MIN_CONSECUTIVE_FRAMES,
            )
        return self._byte_tracks[class_id]


class TrackCounter:
    """Counts tracked objects by the most frequent class of each track."""

    def __init__(self) -> None:
        self._votes: dict[int, Counter[str]] = defaultdict(Counter)

    def add_detections(self, detections: Detections) -> None:
        if detections.tracker_id is not None:
            for tracker_id, name in zip(
                detections.tracker_id.tolist(), detections.class_name.tolist(), strict=True
            ):
                self._votes[tracker_id][name] += 1

    def count_by_class(self) -> dict[str, int]:
        majority_classes = (votes.most_common(1)[0][0] for votes in self._votes.values())
        return dict(Counter(majority_classes).most_common())
