"""A classifier's evaluation: top-1 and top-5 accuracy, and the confusion matrix."""

from collections import Counter
from functools import cached_property, partial
from typing import Any

import numpy as np

from darknet_py.evaluation.comparison import ResampledMetrics
from darknet_py.evaluation.error_analysis import WRONG_CLASS, DetectionError, ImageErrorReport
from darknet_py.evaluation.result import Evaluation, FileWriters, format_metric

MAX_CONFUSION_COLUMNS = 20  # in the table of classes


class ClassifierEvaluation(Evaluation):
    """The class ids are the model's. A prediction is five detections that span the entire image."""

    @property
    def top1(self) -> float:
        return self.compute_accuracy(1)

    @property
    def top5(self) -> float:
        return self.compute_accuracy(5)

    def compute_accuracy(self, top_count: int) -> float:
        """Compute the top-k accuracy.

        Args:
            top_count: k, from 1 to 5.

        Returns:
            The fraction of images whose label is among the first `top_count` predictions.
        """
        return float(self._find_correct_images(top_count).mean())

    def _find_correct_images(self, top_count: int) -> np.ndarray:
        pairs = zip(self.samples, self.detections, strict=True)
        return np.array(
            [sample.class_id[0] in result.class_id[:top_count] for sample, result in pairs]
        )

    def resample_metrics(self, weights: np.ndarray) -> ResampledMetrics:
        accuracies = {
            f"top{count}": weights[:, self._find_correct_images(count)].sum(1) / len(self.samples)
            for count in (1, 5)
        }
        return {None: accuracies}

    @cached_property
    def metrics(self) -> dict[str, Any]:
        pairs = [[item.class_id[0] for item in items] for items in (self.samples, self.detections)]
        class_ids = np.unique(pairs)  # those that are labelled or predicted
        confusion = np.zeros((len(class_ids),) * 2, int)
        np.add.at(confusion, tuple(np.searchsorted(class_ids, pairs)), 1)
        counts = zip(
            class_ids.tolist(),
            confusion.sum(1).tolist(),
            confusion.diagonal().tolist(),
            strict=True,
        )
        return {
            "top1": self.top1,
            "top5": self.top5,
            "images": len(self.samples),
            "protocol": self.protocol,
            "per_class": [
                {
                    "class_id": class_id,
                    "name": self.names[class_id],
                    "images": image_count,
                    "top1": correct_count / image_count if image_count else None,
                }
                for class_id, image_count, correct_count in counts
            ],
            "confusion": confusion.tolist(),
        }

    @cached_property
    def error_reports(self) -> list[ImageErrorReport]:
        reports = [
            ImageErrorReport(
                sample,
                prediction[0],
                [DetectionError(WRONG_CLASS, float(prediction.confidence[0]), 0, 0)],
                is_trusted=False,
            )
            for sample, prediction in zip(self.samples, self.detections, strict=True)
            if prediction.class_id[0] != sample.class_id[0]
        ]
        return sorted(reports, key=lambda report: -report.weight)

    def format_class_rows(self) -> list[list[str]]:
        entries = self.metrics["per_class"]
        rows = [
            ["class", "id", "images", "top-1", *(f"as {entry['class_id']}" for entry in entries)]
        ] + [
            [
                entry["name"],
                str(entry["class_id"]),
                str(entry["images"]),
                format_metric(entry["top1"]),
                *map(str, counts),
            ]
            for entry, counts in zip(entries, self.metrics["confusion"], strict=True)
        ]
        return rows if len(entries) <= MAX_CONFUSION_COLUMNS else [row[:4] for row in rows]

    def format_summary(self) -> list[str]:
        return [self.protocol, f"top-1 {self.top1:.3f}  top-5 {self.top5:.3f}"]

    def get_file_writers(self) -> FileWriters:
        from darknet_py.evaluation.report import plot_confusion

        pairs = zip(self.samples, self.detections, strict=True)
        confusions = Counter((sample.class_id[0], result.class_id[0]) for sample, result in pairs)
        return {"confusion.png": partial(plot_confusion, confusions, self.names, "Images")}
