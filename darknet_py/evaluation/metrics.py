"""Precision, recall, Darknet's mAP and the confusion matrix, from detections and labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darknet_py.datasets.samples import BoxType, Sample
from darknet_py.inference.detections import Detections
from darknet_py.yolo.boxes import compute_area, compute_intersection, compute_iou

# Sentinel label indices: a detection matches no label, or only a crowd or a difficult box.
UNMATCHED, IGNORED = -1, -2
BACKGROUND = -1  # the class id of no object


@dataclass(frozen=True)
class PrecisionRecallCurve:
    """True and false positives by descending confidence, for `object_count` labelled objects."""

    confidence: np.ndarray
    iou: np.ndarray  # a true positive's IoU with its object, and 0 for a false positive
    image_index: np.ndarray  # of each detection
    object_image_index: np.ndarray  # of each labelled object

    @classmethod
    def from_matches(
        cls,
        confidence: np.ndarray,
        ious: np.ndarray,
        image_index: np.ndarray,
        object_image_index: np.ndarray,
    ) -> PrecisionRecallCurve:
        order = np.argsort(-confidence, kind="stable")
        return cls(confidence[order], ious[order], image_index[order], object_image_index)

    @property
    def object_count(self) -> int:
        return len(self.object_image_index)

    def compute_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision and the recall after each detection."""
        true_positive_counts = np.cumsum(self.iou > 0)
        return (
            true_positive_counts / np.arange(1, len(true_positive_counts) + 1),
            true_positive_counts / max(self.object_count, 1),
        )

    def compute_average_precision(self, point_count: int = 0) -> float:
        """Return the precision envelope's area, or its mean at `point_count` recall levels."""
        precision, recall = self.compute_points()
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        if not point_count:
            return float(envelope @ np.diff(recall, prepend=0))
        indices = np.searchsorted(recall, np.arange(point_count) / max(point_count - 1, 1))
        return float(np.append(envelope, 0)[indices].mean())

    def count_positives(self, conf: float) -> tuple[int, int]:
        """Return the numbers of true and false positives with a confidence above `conf`."""
        ious = self.iou[self.confidence > conf]
        return int((ious > 0).sum()), int((ious == 0).sum())

    def compute_metrics_at(self, conf: float) -> tuple[float, float, float]:
        """Return precision, recall and F1 at the threshold `conf`."""
        return compute_rates(*self.count_positives(conf), self.object_count)


def compute_rates(
    true_count: int, false_count: int, object_count: int
) -> tuple[float, float, float]:
    """Return precision, recall and F1 from the numbers of true and false positives."""
    return (
        true_count / max(true_count + false_count, 1),
        true_count / max(object_count, 1),
        2 * true_count / max(true_count + false_count + object_count, 1),
    )


def compute_class_curves(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    class_count: int,
    iou_threshold: float = 0.5,
    clip: bool = False,
) -> tuple[list[PrecisionRecallCurve], PrecisionRecallCurve]:
    """Return a curve for each class and one for all, matching as Darknet and Pascal VOC do.

    Darknet's mAP matches boxes that extend outside the image. With `clip`, they are first clipped,
    as `detect` reports them.
    """
    ious = np.concatenate(
        [
            _compute_match_ious(*pair, iou_threshold, clip)
            for pair in zip(samples, detections, strict=True)
        ]
    )
    confidence = np.concatenate([result.confidence for result in detections])[ious >= 0]
    class_ids = np.concatenate([result.class_id for result in detections])[ious >= 0]
    image_index = np.repeat(np.arange(len(samples)), list(map(len, detections)))[ious >= 0]
    ious = ious[ious >= 0]
    object_ids = [sample.class_id[sample.box_type == BoxType.OBJECT] for sample in samples]
    object_image_index = np.repeat(np.arange(len(samples)), list(map(len, object_ids)))
    groups = zip(
        group_indices_by_class(class_ids, class_count),
        group_indices_by_class(np.concatenate(object_ids), class_count),
        strict=True,
    )
    curves = [
        PrecisionRecallCurve.from_matches(
            confidence[rows], ious[rows], image_index[rows], object_image_index[object_rows]
        )
        for rows, object_rows in groups
    ]
    return curves, PrecisionRecallCurve.from_matches(
        confidence, ious, image_index, object_image_index
    )


def _compute_match_ious(
    sample: Sample, detections: Detections, iou_threshold: float, clip: bool
) -> np.ndarray:
    """Return for each detection its IoU if a true positive, 0 if a false one, and -1 if ignored.

    A detection can match only the object with which it has the highest IoU. If an earlier
    detection has matched that object, it is a false positive.
    """
    result = np.zeros(len(detections))
    indices = np.flatnonzero(np.isin(detections.class_id, sample.class_id))
    if not len(indices):
        return result
    boxes = detections.xyxy if clip else detections.unclipped
    ious = compute_label_ious(sample, boxes[indices], detections.class_id[indices])
    ious *= ious > iou_threshold
    object_ious = ious * (sample.box_type == BoxType.OBJECT)
    result[indices[ious.any(1) & ~object_ious.any(1)]] = -1
    candidate_rows = np.flatnonzero(object_ious.any(1))
    matched_rows = candidate_rows[
        np.unique(object_ious[candidate_rows].argmax(1), return_index=True)[1]
    ]
    result[indices[matched_rows]] = object_ious[matched_rows].max(1)
    return result


def compute_label_ious(sample: Sample, boxes: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Return the (boxes, labels) IoUs, which are 0 for a label of another class.

    For a crowd, it is the fraction of the box that is inside the crowd.
    """
    ious = compute_iou(boxes[:, None], sample.boxes)
    if (is_crowd := sample.box_type == BoxType.CROWD).any():
        intersections = compute_intersection(boxes[:, None], sample.boxes[is_crowd])
        ious[:, is_crowd] = intersections / (compute_area(boxes)[:, None] + 1e-12)
    return ious * (class_ids[:, None] == sample.class_id)


def group_indices_by_class(class_ids: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return, for each class, the indices at which it occurs in `class_ids`."""
    order = np.argsort(class_ids, kind="stable")
    return np.split(order, np.searchsorted(class_ids[order], np.arange(1, class_count)))


def match_detections_by_iou(sample: Sample, detections: Detections) -> np.ndarray:
    """Return for each detection the index of a label of any class, or UNMATCHED or IGNORED.

    Matching is greedy by descending confidence, at IoU > 0.5, and prefers labels of the same class.
    """
    ious = compute_iou(detections.xyxy[:, None], sample.boxes)
    is_available = sample.box_type == BoxType.OBJECT
    area_fractions = compute_intersection(detections.xyxy[:, None], sample.boxes) / (
        compute_area(detections.xyxy)[:, None] + 1e-12
    )
    ignored_overlaps = np.where(sample.box_type == BoxType.CROWD, area_fractions, ious)[
        :, ~is_available
    ]
    matches = np.where((ignored_overlaps > 0.5).any(1), IGNORED, UNMATCHED)
    priorities = (ious > 0.5) * (ious + (detections.class_id[:, None] == sample.class_id))
    for detection_index in np.flatnonzero(priorities.any(1)):
        if (available_priorities := priorities[detection_index] * is_available).any():
            matches[detection_index] = available_priorities.argmax()
            is_available[matches[detection_index]] = False
    return matches


def find_unmatched_labels(sample: Sample, matches: np.ndarray) -> np.ndarray:
    return np.setdiff1d(np.flatnonzero(sample.box_type == BoxType.OBJECT), matches)


def count_confusions(
    samples: Sequence[Sample], detections: Sequence[Detections], conf: float
) -> Counter[tuple[int, int]]:
    """Return the counts by (true class, detected class), either of which may be BACKGROUND."""
    counts = Counter[tuple[int, int]]()
    for sample, result in zip(samples, detections, strict=True):
        positives = result[result.confidence > conf].keep_best_class()
        matches, label_ids = match_detections_by_iou(sample, positives), sample.class_id.tolist()
        for label_index, class_id in zip(matches, positives.class_id.tolist(), strict=True):
            if label_index != IGNORED:
                counts[
                    BACKGROUND if label_index == UNMATCHED else label_ids[label_index], class_id
                ] += 1
        counts.update(
            (label_ids[index], BACKGROUND) for index in find_unmatched_labels(sample, matches)
        )
    return counts
