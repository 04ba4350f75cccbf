"""Anchors for a data set: k-means on box shapes, with distance 1 - IoU and medians as centres."""

from dataclasses import dataclass

import numpy as np

from darknet_py.base.errors import DarknetError, enforce_limit, log
from darknet_py.network import limits
from darknet_py.yolo.boxes import compute_shape_iou

RESTART_COUNT = 30
MAX_ITERATIONS = 100  # k-medians can cycle without converging
MAX_SAMPLE_SIZE = 10_000  # a sample of this many boxes represents the shapes of any larger set


@dataclass(frozen=True)
class AnchorFit:
    anchors: np.ndarray  # (count, 2) width and height in input pixels, by increasing area
    mean_iou: float
    shapes: np.ndarray  # (N, 2) width and height of the boxes that the anchors were fitted to


def compute_mean_iou(shapes: np.ndarray, anchors: np.ndarray) -> float:
    """Return the mean, over `shapes`, of the maximum IoU with any of `anchors`."""
    max_iou = np.zeros(len(shapes))
    for anchor in anchors:
        np.maximum(max_iou, compute_shape_iou(shapes, anchor), out=max_iou)
    return float(max_iou.mean())


def cluster_anchors(shapes: np.ndarray, anchor_count: int, seed: int = 0) -> AnchorFit:
    enforce_limit("count", "anchors", anchor_count, limits.MAX_ANCHORS)
    if not 0 < anchor_count <= len(shapes):
        message = f"{anchor_count} anchors cannot be fitted to {len(shapes)} boxes"
        raise DarknetError("count", message, "request fewer anchors, or label more boxes")
    rng = np.random.default_rng(seed)
    sample = np.asfortranarray(shapes[rng.permutation(len(shapes))[:MAX_SAMPLE_SIZE]])
    clusterings = [
        _run_k_medians(sample, _initialize_centres(sample, anchor_count, rng))
        for _ in range(RESTART_COUNT)
    ]
    best_centres = max(clusterings, key=lambda anchors: compute_mean_iou(sample, anchors))
    anchors = _round_anchors(best_centres[np.argsort(best_centres.prod(1), kind="stable")])
    return AnchorFit(anchors, compute_mean_iou(shapes, anchors), shapes)


def _round_anchors(anchors: np.ndarray) -> np.ndarray:
    """Round `anchors` to the fewest decimals, at most 2, that keep them distinct.

    Integer pixels are the convention, but Darknet also reads the decimals that small anchors need.
    """
    for decimals in (0, 1, 2):
        rounded = np.maximum(anchors.round(decimals), 10.0**-decimals)
        if len(np.unique(rounded, axis=0)) == len(anchors):
            return rounded
    message = "the boxes have only %d different shapes, so some of the %d anchors are equal"
    log.warning(message, len(np.unique(rounded, axis=0)), len(anchors))
    return rounded


def _initialize_centres(
    shapes: np.ndarray, centre_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample centres by k-means++, weighting each shape by its distance to the nearest centre."""
    centres, distance = [], np.ones(len(shapes))
    for _ in range(centre_count):
        weights = distance + 1e-9
        centres.append(shapes[rng.choice(len(shapes), p=weights / weights.sum())])
        distance = np.minimum(distance, 1 - compute_shape_iou(shapes, centres[-1]))
    return np.array(centres)


def _run_k_medians(shapes: np.ndarray, centres: np.ndarray) -> np.ndarray:
    cluster_indices = np.full(len(shapes), -1)
    for _ in range(MAX_ITERATIONS):
        iou = compute_shape_iou(centres[:, None], shapes)
        previous_indices, cluster_indices = cluster_indices, iou.argmax(0)
        if (cluster_indices == previous_indices).all():
            break
        for index in range(len(centres)):
            members = shapes[cluster_indices == index]
            # An empty cluster is reinitialized to the shape farthest from its nearest centre.
            centres[index] = np.median(members, 0) if len(members) else shapes[iou.max(0).argmin()]
    return centres
