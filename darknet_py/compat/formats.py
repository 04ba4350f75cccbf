"""Results in C Darknet's output formats, for scripts that parse them."""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.evaluation.metrics import compute_class_curves
from darknet_py.evaluation.result import Evaluation
from darknet_py.inference.detections import Detections
from darknet_py.yolo.boxes import get_centres, get_sizes


def format_detection_lines(detections: Detections, include_boxes: bool) -> Iterator[str]:
    """Yield a line per detection, from left to right. Boxes are not clipped to the image."""
    for index in np.argsort(detections.unclipped[:, 0], kind="stable"):
        line = f"{detections.names[detections.class_id[index]]}: {detections.confidence[index]:.0%}"
        box = detections.unclipped[index]
        box_format = "\t(left_x: {:4.0f}   top_y: {:4.0f}   width: {:4.0f}   height: {:4.0f})"
        yield line + box_format.format(*box[:2], *get_sizes(box)) if include_boxes else line


def create_json_frame(detections: Detections, frame_id: int, filename: str) -> dict[str, Any]:
    boxes = detections.unclipped.astype(float) / ((detections.width, detections.height) * 2)
    rows = np.hstack([get_centres(boxes), get_sizes(boxes)]).round(6).tolist()
    keys = ("center_x", "center_y", "width", "height")
    objects = [
        {
            "class_id": class_id,
            "name": detections.names[class_id],
            "relative_coordinates": dict(zip(keys, row, strict=True)),
            "confidence": round(score, 6),
        }
        for class_id, row, score in zip(
            detections.class_id.tolist(), rows, detections.confidence.tolist(), strict=True
        )
    ]
    filename_field = {"filename": filename} if filename else {}  # video frames have no file name
    return {"frame_id": frame_id, **filename_field, "objects": objects}


class FpsMeter:
    """Measures frames per second, over the last 30 frames and since the first frame."""

    def __init__(self) -> None:
        self._recent_times: deque[float] = deque(maxlen=30)
        self._frame_count, self._start_time = 0, 0.0

    def record_frame(self) -> str:
        self._recent_times.append(now := time.perf_counter())
        self._start_time = self._start_time or now
        recent_fps = (len(self._recent_times) - 1) / (now - self._recent_times[0] or 1)
        average_fps = self._frame_count / (now - self._start_time or 1)
        self._frame_count += 1
        return f"\nFPS:{recent_fps:.1f} \t AVG_FPS:{average_fps:.1f}"


def format_voc_rows(detections: Detections, first_pixel: int) -> Iterator[tuple[int, str]]:
    """Yield each detection's class id and its comp4_det_test_CLASS.txt row."""
    stem, size = Path(detections.source).stem, (detections.width, detections.height)
    boxes = np.clip(detections.unclipped + first_pixel, first_pixel, size * 2)
    for class_id, score, box in zip(
        detections.class_id.tolist(), detections.confidence, boxes, strict=True
    ):
        yield class_id, " ".join([stem, *(f"{value:f}" for value in (score, *box))]) + "\n"


def format_map_report(
    result: Evaluation, conf: float, iou: float, points: int
) -> tuple[list[str], float]:
    """Return the lines that `detector map` prints, and its mean average precision."""
    lines = []
    curves, pooled_curve = compute_class_curves(
        result.samples, result.detections, len(result.names), iou
    )
    lines.append(
        f" detections_count = {len(pooled_curve.confidence)}, "
        f"unique_truth_count = {pooled_curve.object_count}"
    )
    average_precisions = [curve.compute_average_precision(points) for curve in curves]
    for class_id, (name, curve) in enumerate(zip(result.names, curves, strict=True)):
        counts = "(TP = {}, FP = {})".format(*curve.count_positives(conf))
        lines.append(
            f"class_id = {class_id}, name = {name}, "
            f"ap = {average_precisions[class_id]:.2%}   \t {counts}"
        )
    true_positive_count, false_positive_count = pooled_curve.count_positives(conf)
    mean_iou = pooled_curve.iou[pooled_curve.confidence > conf].sum() / max(
        true_positive_count + false_positive_count, 1
    )
    prefix, mean_ap = f" for conf_thresh = {conf:.2f},", float(np.mean(average_precisions))
    rates = "precision = {:.2f}, recall = {:.2f}, F1-score = {:.2f}".format(
        *pooled_curve.compute_metrics_at(conf)
    )
    lines.append(f"\n{prefix} {rates}")
    false_negative_count = pooled_curve.object_count - true_positive_count
    lines.append(
        f"{prefix} TP = {true_positive_count}, FP = {false_positive_count}, "
        f"FN = {false_negative_count}, average IoU = {100 * mean_iou:.2f} %"
    )
    method = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
    lines.append(f"\n IoU threshold = {100 * iou:2.0f} %, used {method}")
    lines.append(f" mean average precision (mAP@{iou:.2f}) = {mean_ap:f}, or {100 * mean_ap:.2f} %")
    return lines, mean_ap
