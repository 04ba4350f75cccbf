"""A detector's evaluation: COCO's AP, Darknet's mAP, and the errors at each class's threshold."""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.datasets.samples import has_objects
from darknet_py.evaluation.coco_metrics import IOU_50, average_metrics, compute_coco_metrics
from darknet_py.evaluation.coco_results import (
    assign_image_ids,
    write_coco_labels,
    write_coco_results,
)
from darknet_py.evaluation.comparison import ResampledMetrics
from darknet_py.evaluation.detection_summary import format_class_rows, format_summary
from darknet_py.evaluation.error_analysis import (
    DetectionBaseline,
    ImageErrorReport,
    analyze_image_errors,
)
from darknet_py.evaluation.metrics import (
    PrecisionRecallCurve,
    compute_class_curves,
    compute_rates,
    count_confusions,
)
from darknet_py.evaluation.resampling import resample_average_precision
from darknet_py.evaluation.result import Evaluation, FileWriters
from darknet_py.evaluation.thresholds import (
    Target,
    compute_intervals,
    find_best_f1_threshold,
    sample_curve,
)
from darknet_py.inference.class_options import list_class_keys, write_thresholds_file
from darknet_py.yolo import CONF, EVAL_CONF


@dataclass(frozen=True, repr=False)
class DetectorEvaluation(Evaluation):
    """The class ids are those of the data."""

    requested_conf: np.ndarray | None = None  # (classes,) the caller's `conf`
    target: Target | None = None
    model_names: dict[int, str] = field(default_factory=dict)  # of the classes that the model has
    unlabelled_classes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ap(self) -> float:
        return self.metrics["ap"]

    @property
    def ap50(self) -> float:
        return self.metrics["ap50"]

    @property
    def voc_map(self) -> float:
        return self.metrics["voc_map"]

    @property
    def thresholds(self) -> dict[str, float]:
        """The threshold of each class by its name in the model, for a `Detector`'s `conf`."""
        return {name: float(self._thresholds[index]) for index, name in self.model_names.items()}

    @cached_property
    def confidence_curves(self) -> dict[str, dict[str, np.ndarray]]:
        """The "confidence", "precision" and "recall" arrays of each labelled class, by its name."""
        return {
            name: sample_curve(curve, min_conf)
            for name, curve, min_conf in zip(
                list_class_keys(self.names), self.curves[0], self._min_conf, strict=True
            )
            if curve.object_count
        }

    @cached_property
    def curves(self) -> tuple[list[PrecisionRecallCurve], PrecisionRecallCurve]:
        """The curve of each class, and the curve of all classes combined."""
        return compute_class_curves(self.samples, self.detections, len(self.names), clip=True)

    @cached_property
    def _min_conf(self) -> np.ndarray:
        """For each class, the score that all of its `detections` exceed."""
        default = np.full(len(self.names), EVAL_CONF)
        return default if self.requested_conf is None else self.requested_conf

    @cached_property
    def _best_conf(self) -> float:
        min_conf, pooled_curve = float(self._min_conf.min()), self.curves[1]
        if pooled_curve.iou.any():
            return find_best_f1_threshold(pooled_curve, min_conf)
        return CONF if self.requested_conf is None else min_conf  # F1 is 0 at every threshold

    @cached_property
    def _thresholds(self) -> np.ndarray:
        """For each class, the threshold of the target, or else the caller's, or else of best F1."""
        thresholds = np.full(len(self.names), self._best_conf)
        if self.requested_conf is not None:
            thresholds = self.requested_conf.copy()
        for class_id, curve in enumerate(self.curves[0]):
            if self.target and curve.iou.any():
                thresholds[class_id] = self.target.choose_threshold(curve, self._min_conf[class_id])
        return thresholds

    @cached_property
    def metrics(self) -> dict[str, Any]:
        coco_metrics = compute_coco_metrics(self.samples, self.detections, len(self.names))
        voc_curves, _ = compute_class_curves(self.samples, self.detections, len(self.names))
        per_class = [
            {
                "class_id": class_id,
                "name": name,
                "boxes": curve.object_count,
                "ap": coco_metrics[class_id]["ap"],
                "ap50": coco_metrics[class_id]["ap50"],
                "voc_ap": curve.compute_average_precision(),
                **self._measure_class(class_id),
            }
            for class_id, (name, curve) in enumerate(zip(self.names, voc_curves, strict=True))
        ]
        precision, recall, f1 = compute_rates(
            *(
                sum(row[key] for row in per_class)
                for key in ("true_positives", "false_positives", "boxes")
            )
        )
        voc07_aps = [curve.compute_average_precision(11) for curve in voc_curves]
        is_uniform = not self.target and len(set(self._thresholds)) == 1
        return {
            **average_metrics(coco_metrics),
            "voc_map": float(np.mean([row["voc_ap"] for row in per_class])),
            "voc07_map": float(np.mean(voc07_aps)),
            "best_conf": self._best_conf,
            "conf": float(self._thresholds[0]) if is_uniform else None,
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "top_score": float(self.curves[1].confidence.max(initial=0)),
            "images": len(self.samples),
            "image_level": self._count_image_errors(),
            "unlabelled_classes": self.unlabelled_classes,
            "protocol": self.protocol,
            "per_class": per_class,
        } | ({"target": {self.target.metric: self.target.value}} if self.target else {})

    def _measure_class(self, class_id: int) -> dict[str, Any]:
        """Return the metrics of a class at its threshold."""
        curve, conf = self.curves[0][class_id], float(self._thresholds[class_id])
        true_count, false_count = curve.count_positives(conf)
        precision, recall, _ = compute_rates(true_count, false_count, curve.object_count)
        intervals = compute_intervals(curve, conf)
        return {
            "conf": conf,
            "precision": precision,
            "recall": recall,
            "true_positives": true_count,
            "false_positives": false_count,
            **{f"{metric}_interval": list(interval) for metric, interval in intervals.items()},
        } | ({"status": self.target.get_status(curve, conf)} if self.target else {})

    def _count_image_errors(self) -> dict[str, Any]:
        """Count the images with objects but no detection, and those with only a detection."""
        thresholds, object_flags, background_flags = self._thresholds.astype(np.float32), [], []
        for sample, result in zip(self.samples, self.detections, strict=True):
            has_detection = bool((result.confidence > thresholds[result.class_id]).any())
            if has_objects([sample]):
                object_flags.append(not has_detection)
            elif not len(sample.boxes):
                background_flags.append(has_detection)
        return {
            "object_images": len(object_flags),
            "missed_images": sum(object_flags),
            "miss_rate": float(np.mean(object_flags)) if object_flags else None,
            "background_images": len(background_flags),
            "false_alarm_images": sum(background_flags),
            "false_alarm_rate": float(np.mean(background_flags)) if background_flags else None,
        }

    def resample_metrics(self, weights: np.ndarray) -> ResampledMetrics:
        class_aps = resample_average_precision(
            self.samples, self.detections, self.curves[0], weights
        )
        stacked_aps = np.ma.masked_invalid(list(class_aps.values()))
        all_aps = {None: stacked_aps.mean(0).filled(np.nan)} | class_aps
        return {key: {"ap": aps.mean(1), "ap50": aps[:, IOU_50]} for key, aps in all_aps.items()}

    def get_details(self) -> dict[str, Any]:
        curves = {
            name: {
                key: [None if math.isnan(value) else round(value, 6) for value in array.tolist()]
                for key, array in arrays.items()
            }
            for name, arrays in self.confidence_curves.items()
        }
        return super().get_details() | {"thresholds": self.thresholds, "confidence_curves": curves}

    @cached_property
    def error_reports(self) -> list[ImageErrorReport]:
        baseline = DetectionBaseline.from_curves(*self.curves, self._best_conf)
        reports = (
            analyze_image_errors(*pair, baseline)
            for pair in zip(self.samples, self.detections, strict=True)
        )
        return sorted(
            (report for report in reports if report.errors), key=lambda report: -report.weight
        )

    def format_class_rows(self) -> list[list[str]]:
        return format_class_rows(self.metrics)

    def format_summary(self) -> list[str]:
        return format_summary(self.metrics, self.curves[1].compute_metrics_at(self._best_conf))

    def get_file_writers(self) -> FileWriters:
        from darknet_py.evaluation.report import plot_confidence_curves, plot_confusion, plot_curves

        samples, names, conf = self.samples, self.names, self._best_conf
        confusions = count_confusions(samples, self.detections, conf)
        detections = list(zip(assign_image_ids(samples), self.detections, strict=True))
        return {
            "detections.json": lambda path: write_coco_results(path, detections, self.category_ids),
            "ground_truth.json": lambda path: write_coco_labels(
                path, samples, names, self.category_ids
            ),
            "thresholds.json": self._write_thresholds,
            "pr_curves.png": partial(plot_curves, self.curves[0], names),
            "confidence_curves.png": partial(
                plot_confidence_curves, self.curves[0], names, self._min_conf, self._thresholds
            ),
            "confusion.png": partial(plot_confusion, confusions, names, f"Boxes above {conf:g}"),
        }

    def _write_thresholds(self, path: Path) -> None:
        target = self.metrics.get("target")
        rows = [row for row in self.metrics["per_class"] if row["boxes"]]
        write_thresholds_file(
            path, self.thresholds, target=target, protocol=self.protocol, per_class=rows
        )
