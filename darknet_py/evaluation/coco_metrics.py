"""COCO's AP, computed by faster-coco-eval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from darknet_py.base.native_threads import serialize_first_call
from darknet_py.datasets.samples import BoxType, Sample
from darknet_py.evaluation.metrics import group_indices_by_class
from darknet_py.inference.detections import Detections
from darknet_py.yolo.boxes import compute_area, get_sizes

MAX_COCO_DETECTIONS = 100  # per class and image
DETECTIONS_PER_OBJECT = 3  # in place of that limit, if an image has more objects of one class
# The library indexes precision by IoU threshold (0.5 to 0.95), recall and size range.
ALL_IOUS, IOU_50, IOU_75 = slice(None), 0, 5
ALL_SIZES, SMALL, MEDIUM, LARGE = range(4)
COCO_METRICS = {
    "ap": (ALL_IOUS, ALL_SIZES),
    "ap50": (IOU_50, ALL_SIZES),
    "ap75": (IOU_75, ALL_SIZES),
    "ap_small": (ALL_IOUS, SMALL),
    "ap_medium": (ALL_IOUS, MEDIUM),
    "ap_large": (ALL_IOUS, LARGE),
}
# A label or a detection. All fields except class_id are COCO keys.
RECORD_DTYPE = np.dtype(
    [
        ("class_id", np.int32),
        ("image_id", np.int32),
        ("bbox", float, 4),
        ("area", float),
        ("iscrowd", np.int8),
        ("score", float),
    ]
)

type CocoMetrics = dict[str, float | None]  # None if there are no ground-truth objects


def compute_coco_metrics(
    samples: Sequence[Sample], detections: Sequence[Detections], class_count: int
) -> list[CocoMetrics]:
    """Return each class's metrics. Only one class at a time is in COCO's dicts, to save memory."""
    label_records = np.concatenate([create_label_records(*pair) for pair in enumerate(samples)])
    detection_records = np.concatenate(
        [_create_detection_records(*pair) for pair in enumerate(detections)]
    )
    label_groups = group_indices_by_class(label_records["class_id"], class_count)
    detection_groups = group_indices_by_class(detection_records["class_id"], class_count)
    limit = choose_detection_limit(samples)
    return [
        _evaluate_class(label_records[label_indices], detection_records[detection_indices], limit)
        for label_indices, detection_indices in zip(label_groups, detection_groups, strict=True)
    ]


def choose_detection_limit(samples: Sequence[Sample]) -> int:
    """Return how many detections of a class in one image count, which must allow a perfect AP."""
    max_count = max(
        (
            int(np.bincount(sample.class_id).max())
            for sample in samples
            if len(sample.class_id) > MAX_COCO_DETECTIONS
        ),
        default=0,
    )
    return (
        DETECTIONS_PER_OBJECT * max_count
        if max_count > MAX_COCO_DETECTIONS
        else MAX_COCO_DETECTIONS
    )


def is_within_limit(image_ids: np.ndarray, limit: int) -> np.ndarray:
    """Return which detections are among the first `limit` of their image. `image_ids` is sorted."""
    return np.arange(len(image_ids)) - np.searchsorted(image_ids, image_ids) < limit


def average_metrics(per_class: list[CocoMetrics]) -> CocoMetrics:
    """Return the mean of each metric over the classes for which it is not None."""
    means: CocoMetrics = {}
    for name in COCO_METRICS:
        values = [value for metrics in per_class if (value := metrics[name]) is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


def convert_to_coco_boxes(boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) corners to COCO's layout: left, top, width, height."""
    boxes = boxes.astype(float)
    return np.concatenate([boxes[:, :2], get_sizes(boxes)], 1)


def create_label_records(image_id: int, sample: Sample) -> np.ndarray:
    records = _create_records(image_id, sample.class_id, sample.boxes)
    # COCO has no "difficult", but it ignores an object whose area is in none of its ranges.
    records["area"] = np.where(sample.box_type == BoxType.DIFFICULT, -1, sample.area)
    records["iscrowd"] = sample.box_type == BoxType.CROWD
    return records


def _create_detection_records(image_id: int, detections: Detections) -> np.ndarray:
    records = _create_records(image_id, detections.class_id, detections.xyxy)
    records["area"] = compute_area(detections.xyxy.astype(float))
    records["score"] = detections.confidence
    return records


def _create_records(image_id: int, class_id: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    records = np.zeros(len(boxes), RECORD_DTYPE)
    records["image_id"], records["class_id"] = image_id, class_id
    records["bbox"] = convert_to_coco_boxes(boxes)
    return records


@serialize_first_call
def _evaluate_class(labels: np.ndarray, detections: np.ndarray, limit: int) -> CocoMetrics:
    from faster_coco_eval import COCOeval_faster

    if not len(labels):
        return dict.fromkeys(COCO_METRICS)
    image_ids = detections["image_id"]
    all_image_ids = np.union1d(labels["image_id"], image_ids).tolist()
    evaluator = COCOeval_faster(
        _create_coco_dataset(labels, "iscrowd", all_image_ids),
        _create_coco_dataset(detections[is_within_limit(image_ids, limit)], "score", all_image_ids),
        "bbox",
        print_function=_discard_output,
    )
    evaluator.params.maxDets = [limit]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"].squeeze(axis=(2, 4))  # one class, one detection limit
    metrics: CocoMetrics = {}
    for name, (thresholds, size_index) in COCO_METRICS.items():
        values = precision[thresholds, :, size_index]
        metrics[name] = float(values.mean()) if values.min() >= 0 else None
    return metrics


def _create_coco_dataset(records: np.ndarray, extra_key: str, image_ids: list[int]) -> Any:
    from faster_coco_eval import COCO

    columns = (records[key].tolist() for key in ("image_id", "bbox", "area", extra_key))
    annotations = [
        {
            "id": annotation_id,
            "category_id": 1,
            "image_id": image_id,
            "bbox": box,
            "area": area,
            extra_key: value,
        }
        for annotation_id, (image_id, box, area, value) in enumerate(zip(*columns, strict=True), 1)
    ]
    images = [{"id": image_id} for image_id in image_ids]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    return COCO(document, print_function=_discard_output)


def _discard_output(*_: object) -> None:
    """Discard the library's progress messages."""
