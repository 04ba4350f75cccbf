"""Choosing confidence thresholds, and the uncertainty of the precision and recall at one."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.evaluation.metrics import PrecisionRecallCurve

MIN_IMAGE_COUNT = 10  # with fewer images of a class, its uncertainty cannot be estimated
REACHED, UNREACHABLE, TOO_FEW_BOXES = "reached", "unreachable", "too few boxes"

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Target:
    """The precision or the recall that each class's threshold should give."""

    metric: str  # "precision" or "recall"
    value: float

    @classmethod
    def from_options(cls, recall: float | None, precision: float | None) -> Self | None:
        if recall is not None and precision is not None:
            message = "cannot be combined with --target-precision"
            raise DarknetError("--target-recall", message, "remove one of them")
        metric, value = ("precision", precision) if recall is None else ("recall", recall)
        if value is not None and not (isinstance(value, Real) and 0 < value <= 1):
            message = f"expected a number above 0 and at most 1, got {value!r}"
            raise DarknetError(f"--target-{metric}", message, "write 95% as 0.95")
        return None if value is None else cls(metric, value)

    def choose_threshold(self, curve: PrecisionRecallCurve, min_conf: float) -> float:
        """Return the threshold that reaches the target, or else comes closest to it.

        Of several, it has the most true positives for a precision, and is the highest for a recall.
        """
        counts, precision, recall = _list_operating_points(curve)
        if self.metric == "recall":
            index = np.argmax(recall >= min(self.value, recall.max()))
        else:
            is_eligible = (precision >= min(self.value, precision.max())) & (recall > 0)
            index = np.argmax(np.where(is_eligible, recall, -1))
        return _round_threshold(curve, counts[index], min_conf)

    def get_status(self, curve: PrecisionRecallCurve, conf: float) -> str:
        """Return REACHED, UNREACHABLE or TOO_FEW_BOXES for the threshold `conf`."""
        precision, recall, _ = curve.compute_metrics_at(conf)
        value, evidence_count = recall, curve.object_count
        if self.metric == "precision":
            value, evidence_count = precision, sum(curve.count_positives(conf))
        if len(np.unique(curve.object_image_index)) < MIN_IMAGE_COUNT:
            return TOO_FEW_BOXES
        if value < self.value:
            return UNREACHABLE
        # Even without an error, n boxes show the target at 95% only if target ** n <= 0.05.
        return TOO_FEW_BOXES if self.value**evidence_count > 0.05 else REACHED


def find_best_f1_threshold(curve: PrecisionRecallCurve, min_conf: float) -> float:
    """Return the threshold with the best F1, for a `curve` that has a true positive."""
    counts, precision, recall = _list_operating_points(curve)
    f1 = precision * recall / (precision + recall + 1e-12)
    return _round_threshold(curve, counts[f1.argmax()], min_conf)


def _list_operating_points(curve: PrecisionRecallCurve) -> tuple[np.ndarray, ...]:
    """Return the detection count, the precision and the recall down to each distinct score."""
    indices = np.flatnonzero(np.diff(curve.confidence, append=-1))
    return indices + 1, *(values[indices] for values in curve.compute_points())


def _round_threshold(curve: PrecisionRecallCurve, kept_count: int, min_conf: float) -> float:
    """Return a short decimal that exactly the first `kept_count` scores exceed.

    It is near the middle of the gap below them, so that a small change of the scores is harmless.
    """
    high = float(curve.confidence[kept_count - 1])
    low = float(curve.confidence[kept_count]) if kept_count < len(curve.confidence) else min_conf
    for digit_count in range(2, 10):
        threshold = round((low + high) / 2, digit_count)
        if low <= threshold and np.float32(threshold) < np.float32(high):
            return threshold
    return low


def compute_intervals(curve: PrecisionRecallCurve, conf: float) -> dict[str, Interval]:
    """Return the 95% intervals of precision and recall on another such set of as many images."""
    is_positive = curve.confidence > conf
    true_images = curve.image_index[is_positive & (curve.iou > 0)]
    return {
        "precision": _compute_rate_interval(true_images, curve.image_index[is_positive]),
        "recall": _compute_rate_interval(true_images, curve.object_image_index),
    }


def _compute_rate_interval(success_images: np.ndarray, trial_images: np.ndarray) -> Interval:
    """Return Wilson's interval for a rate, from the image index of each success and each trial."""
    if (image_count := len(np.unique(trial_images))) < 2:
        return 0.0, 1.0
    rate, trial_counts = len(success_images) / len(trial_images), np.bincount(trial_images)
    residuals = np.bincount(success_images, minlength=len(trial_counts)) - rate * trial_counts
    # The boxes of one image tend to fail together, so they count as fewer independent trials.
    independent_variance = len(trial_images) * rate * (1 - rate)
    if 0 < rate < 1:
        design_effect = max(residuals @ residuals / independent_variance, 1)
    else:  # the correlation cannot be measured, so it is assumed to be complete
        design_effect = trial_counts @ trial_counts / len(trial_images)
    # The other set's sampling error adds to this set's, which doubles the variance.
    spread = compute_t_quantile(image_count - 1) ** 2 * 2 * float(design_effect) / len(trial_images)
    centre, radius = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max((centre - radius) / (1 + spread), 0), min((centre + radius) / (1 + spread), 1)


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t, by its series in 1 / `degrees_of_freedom`."""
    coefficients = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)  # Abramowitz and Stegun, 26.7.5
    return sum(value / degrees_of_freedom**power for power, value in enumerate(coefficients))


def sample_curve(curve: PrecisionRecallCurve, min_conf: float) -> dict[str, np.ndarray]:
    """Return precision and recall at thresholds 0.01 apart. With no detection, precision is NaN."""
    grid = np.arange(101) / 100
    confidence = np.append(min_conf, grid[grid > min_conf])
    counts = np.searchsorted(-curve.confidence, -confidence.astype(curve.confidence.dtype))
    precision, recall = curve.compute_points()
    return {
        "confidence": confidence,
        "precision": np.append(np.nan, precision)[counts],
        "recall": np.append(0, recall)[counts],
    }
