"""Evaluations of synthetic detections, and reference metrics from pycocotools."""

from pathlib import Path

import numpy as np
from pycocotools.cocoeval import COCOeval

from darknet_py import Detections
from darknet_py.datasets.checks import make_sample
from darknet_py.datasets.formats.annotation import Annotation
from darknet_py.evaluation.detection import DetectorEvaluation

CLASS_NAMES = ("a", "b", "c")


def create_evaluation(images):
    """Evaluate `images`: (labels, detection rows) pairs, with rows of xyxy, score and class id."""
    samples, detections = [], []
    for image_index, (labels, rows) in enumerate(images):
        samples.append(make_sample(Path(f"{image_index}.jpg"), (400, 400), labels, Annotation("")))
        rows = np.reshape(sorted(rows, key=lambda row: -row[4]), (-1, 6))
        detections.append(
            Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), CLASS_NAMES, 400, 400)
        )
    return DetectorEvaluation(samples, detections, CLASS_NAMES, [0, 1, 2], "")


def compute_pycocotools_metrics(ground_truth, results_path):
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results_path), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return evaluator.stats[:6].tolist()
