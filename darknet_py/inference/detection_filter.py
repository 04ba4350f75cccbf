"""Filtering an image's candidates into detections: confidence threshold, class filter and NMS."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from darknet_py.inference.class_options import (
    Classes,
    Confidence,
    check_fraction,
    resolve_class_ids,
    resolve_thresholds,
)
from darknet_py.models.names import Names
from darknet_py.yolo.fast_nms import apply_fast_nms


@dataclass(frozen=True)
class DetectionFilter:
    thresholds: np.ndarray  # (classes,) a score must exceed its class's; inf excludes the class
    iou: float
    agnostic: bool  # boxes suppress each other regardless of class

    @classmethod
    def from_options(
        cls, names: Names, conf: Confidence, iou: float, classes: Classes | None, agnostic: bool
    ) -> Self:
        check_fraction("iou", iou)
        thresholds = resolve_thresholds(conf, names)
        if classes is not None:
            is_requested = np.isin(np.arange(len(names)), resolve_class_ids(classes, names))
            thresholds[~is_requested] = np.inf
        return cls(thresholds, iou, agnostic)

    @cached_property
    def conf(self) -> float:
        """The lowest threshold of any class."""
        return float(self.thresholds.min(initial=1))

    def select_detections(
        self, boxes: np.ndarray, scores: np.ndarray, beta: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices and class ids that are kept, in descending order of score.

        Args:
            boxes: (N, 4) corners in normalized image coordinates, in which Darknet computes DIoU.
            scores: (N, classes) confidences.
            beta: The exponent of DIoU-NMS, or None for standard NMS.
        """
        if self.thresholds.max() > self.conf:
            scores = np.where(scores > self.thresholds.astype(np.float32), scores, 0)
        if not self.agnostic:
            return apply_fast_nms(boxes, scores, self.conf, self.iou, beta)
        row_indices, _ = apply_fast_nms(
            boxes, scores.max(1, keepdims=True), self.conf, self.iou, beta
        )
        return row_indices, scores[row_indices].argmax(1)
