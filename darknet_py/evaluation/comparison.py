"""Comparing two models on the same images, with a paired bootstrap over those images."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.base.terminal import format_table
from darknet_py.datasets.samples import Sample, has_objects
from darknet_py.evaluation.thresholds import MIN_IMAGE_COUNT, compute_t_quantile

RESAMPLE_COUNT = 1000
METRIC_LABELS = {"ap": "AP", "ap50": "AP50", "top1": "top-1", "top5": "top-5"}
SCOPE = "this judges these two sets of weights and not their recipes, since seeds differ by more"


# A value for each resample, by class id (None for all classes) and by key in `metrics`.
type ResampledMetrics = dict[int | None, dict[str, np.ndarray]]


class Candidate(NamedTuple):
    """One model's results."""

    metrics: dict[str, Any]
    resample_metrics: Callable[[np.ndarray], ResampledMetrics]


def compare_candidates(
    samples: Sequence[Sample], result: Candidate, baseline: Candidate
) -> dict[str, Any]:
    """Return each metric of `result` minus that of `baseline`, overall and by class."""
    weights = draw_resamples(len(samples))
    resampled, baseline_resampled = (
        evaluation.resample_metrics(weights) for evaluation in (result, baseline)
    )
    # The number of images with objects of each class, and under None of any class.
    image_counts = Counter[int | None](
        class_id for sample in samples for class_id in set(sample.get_objects()[1].tolist())
    )
    image_counts[None] = sum(has_objects([sample]) for sample in samples)

    def compare_metrics(class_id: int | None) -> dict[str, Any]:
        metrics, baseline_metrics = (
            evaluation.metrics if class_id is None else evaluation.metrics["per_class"][class_id]
            for evaluation in (result, baseline)
        )
        return {
            key: {
                "difference": metrics[key] - baseline_metrics[key],
                "interval": _compute_interval(
                    metrics[key] - baseline_metrics[key],
                    values - baseline_resampled[class_id][key],
                    image_counts[class_id],
                ),
                "baseline": baseline_metrics[key],
            }
            for key, values in resampled[class_id].items()
        }

    overall = compare_metrics(None)
    per_class = [
        {
            "class_id": class_id,
            "name": result.metrics["per_class"][class_id]["name"],
            **compare_metrics(class_id),
        }
        for class_id in resampled
        if class_id is not None
    ]
    return overall | {
        "per_class": per_class,
        "verdict": _state_verdict(overall, image_counts[None]),
        "baseline_protocol": baseline.metrics["protocol"],
    }


def draw_resamples(image_count: int) -> np.ndarray:
    """Return (RESAMPLE_COUNT, `image_count`): how often each image is drawn, with replacement."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(image_count, size=image_count) for _ in range(RESAMPLE_COUNT))
    return np.array([np.bincount(draw, minlength=image_count).astype(np.uint8) for draw in draws])


def _compute_interval(difference: float, resampled: np.ndarray, image_count: int) -> list[float]:
    """Return Student's 95% interval from the deviation of the `resampled` differences.

    In simulations, their percentiles contain the true difference less often than 95%.
    """
    if image_count < MIN_IMAGE_COUNT:
        return [-1.0, 1.0]
    deviation = np.sqrt(np.nanvar(resampled) * image_count / (image_count - 1))
    radius = compute_t_quantile(image_count - 1) * float(deviation)
    return [max(difference - radius, -1.0), min(difference + radius, 1.0)]


def _state_verdict(differences: dict[str, Any], image_count: int) -> str:
    if image_count < MIN_IMAGE_COUNT:
        return (
            f"With fewer than {MIN_IMAGE_COUNT} labelled images, no difference is clear; {SCOPE}."
        )
    clauses = []
    for key, difference in differences.items():
        low, high = difference["interval"]
        relation = (
            "clearly higher"
            if low > 0
            else "clearly lower"
            if high < 0
            else "not clearly different"
        )
        clauses.append(f"{METRIC_LABELS[key]} is {relation}")
    return f"Against the baseline, {' and '.join(clauses)}; {SCOPE}."


def format_comparison(comparison: dict[str, Any]) -> list[str]:
    keys = [key for key in METRIC_LABELS if key in comparison]
    rows = [["minus baseline", *(f"{METRIC_LABELS[key]} (95% interval)" for key in keys)]]
    for entry in [*comparison["per_class"], comparison]:
        cells = (
            "{:+.3f} ({:+.3f} to {:+.3f})".format(entry[key]["difference"], *entry[key]["interval"])
            for key in keys
        )
        rows.append([entry.get("name", "all classes"), *cells])
    return ["", format_table(rows), comparison["verdict"]]
