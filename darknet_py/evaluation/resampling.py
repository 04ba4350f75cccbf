"""COCO's AP on many resamples of the images, for the bootstrap.

faster-coco-eval does not expose its matches, and would repeat them for each resample. Here each
image is matched once, and a resample only changes how many times the image counts.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from darknet_py.base.parallel import get_core_count, map_ordered
from darknet_py.datasets.samples import BoxType, Sample
from darknet_py.evaluation.coco_metrics import choose_detection_limit, is_within_limit
from darknet_py.evaluation.metrics import (
    PrecisionRecallCurve,
    compute_label_ious,
    group_indices_by_class,
)
from darknet_py.inference.detections import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
MAX_CHUNK_ELEMENTS = 2**22  # resamples times detections


def resample_average_precision(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    curves: Sequence[PrecisionRecallCurve],
    weights: np.ndarray,
) -> dict[int, np.ndarray]:
    """Return for each labelled class its (resamples, IoU thresholds) AP; NaN if it is not drawn.

    `curves` has one curve for each class, which gives the images of its labelled objects.
    `weights` is (resamples, images): the number of times that each image is drawn.
    """
    outcomes = np.concatenate(list(map(_match_image, samples, detections, strict=True)))
    confidence = np.concatenate([result.confidence for result in detections])
    class_ids = np.concatenate([result.class_id for result in detections])
    image_index = np.repeat(np.arange(len(samples)), list(map(len, detections)))
    limit, results = choose_detection_limit(samples), {}
    for class_id, rows in enumerate(group_indices_by_class(class_ids, len(curves))):
        if not len(object_images := curves[class_id].object_image_index):
            continue
        rows = rows[is_within_limit(image_index[rows], limit)]
        rows = rows[np.argsort(-confidence[rows], kind="stable")]
        chunk_count = len(weights) * (len(rows) + len(object_images)) // MAX_CHUNK_ELEMENTS + 1
        chunks = np.array_split(weights, min(chunk_count, len(weights)))
        compute_ap = partial(_compute_weighted_ap, outcomes[rows], image_index[rows], object_images)
        results[class_id] = np.concatenate(list(map_ordered(compute_ap, chunks, get_core_count())))
    return results


def _match_image(sample: Sample, detections: Detections) -> np.ndarray:
    """Return the (detections, IoU thresholds) outcomes of COCO's greedy matching."""
    outcomes = np.full((len(detections), len(IOU_THRESHOLDS)), FALSE_POSITIVE, np.int8)
    ious = compute_label_ious(sample, detections.xyxy.astype(float), detections.class_id)
    is_object, is_crowd = sample.box_type == BoxType.OBJECT, sample.box_type == BoxType.CROWD
    is_available = np.ones((len(IOU_THRESHOLDS), len(sample.boxes)), bool)
    for row in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(1)):
        # Any object takes precedence over a crowd or a difficult box.
        priorities = (is_available & (ious[row] >= IOU_THRESHOLDS[:, None])) * (
            ious[row] + is_object
        )
        levels = np.flatnonzero(priorities.any(1))
        label_indices = priorities[levels].argmax(1)
        outcomes[row, levels] = np.where(is_object[label_indices], TRUE_POSITIVE, IGNORED)
        is_available[levels, label_indices] = is_crowd[label_indices]
    return outcomes


def _compute_weighted_ap(
    outcomes: np.ndarray,
    image_index: np.ndarray,
    object_images: np.ndarray,
    image_weights: np.ndarray,
) -> np.ndarray:
    """Return the (resamples, IoU thresholds) AP of one class.

    Args:
        outcomes: (detections, IoU thresholds), by descending confidence.
        image_index: (detections,) the image of each detection.
        object_images: (objects,) the image of each labelled object.
        image_weights: (resamples, images) the number of copies of each image.
    """
    weights = image_weights.take(image_index, 1)  # unlike indexing, this keeps rows contiguous
    object_counts = image_weights.take(object_images, 1).sum(1, int)
    result = np.empty((len(weights), len(IOU_THRESHOLDS)))
    detection_counts = weights.cumsum(1, np.int32)
    for level, column in enumerate(outcomes.T):
        # The precision envelope changes only at true positives.
        true_rows, ignored_rows = (
            np.flatnonzero(column == value) for value in (TRUE_POSITIVE, IGNORED)
        )
        true_counts = weights[:, true_rows].cumsum(1, np.int32)
        ignored_counts = np.pad(weights[:, ignored_rows], ((0, 0), (1, 0))).cumsum(1, np.int32)
        counts = (
            detection_counts[:, true_rows]
            - ignored_counts[:, np.searchsorted(ignored_rows, true_rows)]
        )
        precision = true_counts / np.maximum(counts, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        recall = true_counts / np.maximum(object_counts, 1)[:, None]
        level_counts = np.diff(np.searchsorted(RECALL_LEVELS, recall, "right"), prepend=0)
        result[:, level] = (envelope * level_counts).sum(1) / len(RECALL_LEVELS)
    result[object_counts == 0] = np.nan
    return result
