"""Finding and weighting the disagreements between a detector and the labels.

An error's weight is about 1 if its score equals the median score of the true positives, and much
less at a low score. A high weight from a model with high precision suggests a label error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from darknet_py.datasets.samples import Sample
from darknet_py.evaluation.metrics import (
    UNMATCHED,
    PrecisionRecallCurve,
    find_unmatched_labels,
    match_detections_by_iou,
)
from darknet_py.inference.detections import Detections
from darknet_py.yolo.boxes import compute_iou

MISSED, FALSE_POSITIVE, WRONG_CLASS, LOOSE_BOX = "missed", "false", "wrong class", "loose box"
LABEL_ISSUES = {
    MISSED: "there may be no object in this label",
    FALSE_POSITIVE: "a label is probably missing",
    WRONG_CLASS: "the label's class is probably wrong",
    LOOSE_BOX: "the label is probably out of place",
}
SAME_OBJECT_IOU = 0.1  # above this, a detection and a label are assumed to be of the same object
LOOSE_IOU_MARGIN = 0.2  # below the median IoU of the true positives
MIN_LABEL_ISSUE_WEIGHT = 0.6
MIN_TRUSTED_PRECISION = 0.75
MAX_LISTED_IMAGES = 30


@dataclass(frozen=True)
class DetectionBaseline:
    """The model's statistics on this data at the score threshold `conf`."""

    conf: float
    median_score: float  # of the true positives
    median_iou: float  # of the true positives
    recall: list[float]  # of each class
    is_trusted: bool  # whether the precision at `median_score` reaches MIN_TRUSTED_PRECISION

    @classmethod
    def from_curves(
        cls, curves: Sequence[PrecisionRecallCurve], pooled_curve: PrecisionRecallCurve, conf: float
    ) -> Self:
        is_true_positive = (pooled_curve.confidence > conf) & (pooled_curve.iou > 0)
        median_score, median_iou = (
            float(np.median(values[is_true_positive])) if is_true_positive.any() else 1.0
            for values in (pooled_curve.confidence, pooled_curve.iou)
        )
        recall = [curve.compute_metrics_at(conf)[1] for curve in curves]
        confident_ious = pooled_curve.iou[pooled_curve.confidence >= median_score]
        precision = np.count_nonzero(confident_ious) / max(len(confident_ious), 1)
        is_trusted = bool(precision >= MIN_TRUSTED_PRECISION)
        return cls(conf, median_score, median_iou, recall, is_trusted)

    def compute_weight(self, score: float) -> float:
        return max(float(score) / self.median_score, 0) ** 2


@dataclass(frozen=True)
class DetectionError:
    type: str
    weight: float
    label_index: int | None = None  # into the sample's boxes
    detection_index: int | None = None  # into `ImageErrorReport.detections`


@dataclass(frozen=True)
class ImageErrorReport:
    """One image's errors, by descending weight."""

    sample: Sample
    detections: Detections  # those above the threshold
    errors: list[DetectionError]
    is_trusted: bool

    @property
    def weight(self) -> float:
        return sum(error.weight for error in self.errors)

    def get_label_issue(self, error: DetectionError) -> str | None:
        is_label_issue = self.is_trusted and error.weight >= MIN_LABEL_ISSUE_WEIGHT
        return LABEL_ISSUES[error.type] if is_label_issue else None

    def describe_label(self, index: int) -> dict[str, Any]:
        name = self.detections.names[self.sample.class_id[index]]
        location = f"{self.sample.origin}{self.sample.lines[index]}"
        return {"name": name, "xyxy": _round_box(self.sample.boxes[index]), "where": location}

    def describe_detection(self, index: int) -> dict[str, Any]:
        return {
            "name": self.detections.names[self.detections.class_id[index]],
            "xyxy": _round_box(self.detections.xyxy[index]),
            "confidence": round(float(self.detections.confidence[index]), 4),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return an entry of `worst` in `eval --json`."""
        errors = [
            {
                "kind": error.type,
                "label": None
                if error.label_index is None
                else self.describe_label(error.label_index),
                "detection": None
                if error.detection_index is None
                else self.describe_detection(error.detection_index),
                "label_fault": self.get_label_issue(error),
            }
            for error in self.errors
        ]
        weight = round(self.weight, 3)
        return {"source": str(self.sample.image), "weight": weight, "mistakes": errors}


def analyze_image_errors(
    sample: Sample, detections: Detections, baseline: DetectionBaseline
) -> ImageErrorReport:
    positives = detections[detections.confidence > baseline.conf].keep_best_class()
    errors = sorted(
        _find_errors(sample, detections, positives, baseline), key=lambda error: -error.weight
    )
    return ImageErrorReport(sample, positives, errors, baseline.is_trusted)


def _find_errors(
    sample: Sample, detections: Detections, positives: Detections, baseline: DetectionBaseline
) -> Iterator[DetectionError]:
    """Yield the errors of `positives`, which are the `detections` that exceed `baseline.conf`."""
    matches = match_detections_by_iou(sample, positives)
    iou_matrix = compute_iou(positives.xyxy[:, None], sample.boxes)
    unmatched_indices = find_unmatched_labels(sample, matches).tolist()
    label_scores = _compute_label_scores(sample, detections)
    for detection_index, label_index in enumerate(matches.tolist()):
        score, ious = positives.confidence[detection_index], iou_matrix[detection_index]
        is_same_class = sample.class_id == positives.class_id[detection_index]
        candidate_indices = [
            index
            for index in unmatched_indices
            if is_same_class[index] and ious[index] > SAME_OBJECT_IOU
        ]
        if label_index == UNMATCHED and candidate_indices:
            label_index = max(candidate_indices, key=lambda index: ious[index])
            unmatched_indices.remove(label_index)
            yield DetectionError(
                LOOSE_BOX, baseline.compute_weight(score), label_index, detection_index
            )
        elif label_index == UNMATCHED:  # a second box on a labelled object gets a low weight
            iou_distance = 1 - float(ious.max(initial=0))
            yield DetectionError(
                FALSE_POSITIVE, baseline.compute_weight(score) * iou_distance, None, detection_index
            )
        elif label_index >= 0 and not is_same_class[label_index]:
            weight = baseline.compute_weight(score - label_scores[label_index])
            yield DetectionError(WRONG_CLASS, weight, label_index, detection_index)
        elif label_index >= 0 and ious[label_index] < baseline.median_iou - LOOSE_IOU_MARGIN:
            iou_deficit = (baseline.median_iou - ious[label_index]) / (baseline.median_iou - 0.5)
            weight = baseline.compute_weight(score) * float(iou_deficit) ** 2
            yield DetectionError(LOOSE_BOX, weight, label_index, detection_index)
    for label_index in unmatched_indices:
        ious = compute_iou(detections.xyxy, sample.boxes[label_index])
        max_score = detections.confidence[ious > 3 * SAME_OBJECT_IOU].max(initial=0)
        score_deficit = max(1 - float(max_score) / max(baseline.conf, 1e-9), 0.3)
        yield DetectionError(
            MISSED,
            (baseline.recall[sample.class_id[label_index]] * score_deficit) ** 2,
            label_index,
        )


def _compute_label_scores(sample: Sample, detections: Detections) -> np.ndarray:
    """Return, for each label, the maximum score of a detection of its class with IoU > 0.5."""
    is_match = detections.class_id[:, None] == sample.class_id
    is_match &= compute_iou(detections.xyxy[:, None], sample.boxes) > 0.5
    return (is_match * detections.confidence[:, None]).max(0, initial=0)


def _round_box(box: np.ndarray) -> list[float]:
    return box.astype(float).round(1).tolist()
