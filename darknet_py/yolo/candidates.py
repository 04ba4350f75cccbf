"""The NMS candidates of one image: the few predictions, of thousands, above the threshold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from darknet_py.network.heads import Head
from darknet_py.yolo.box_coder import (
    Grid,
    decode_boxes,
    decode_scores,
    to_probability,
    view_by_anchor_and_cell,
)
from darknet_py.yolo.boxes import Array, to_corners


class Candidates(NamedTuple):
    boxes: np.ndarray  # (N, 4) corners in fractions of the input
    scores: np.ndarray  # (N, classes)
    objectness: np.ndarray  # (N, 1)


class Selection(NamedTuple):
    """The predictions of one head, in one image, whose objectness is above the threshold."""

    indices: np.ndarray  # (N,) ascending prediction indices
    predictions: np.ndarray  # (N, values) raw outputs


def find_candidates(
    maps: list[np.ndarray], grids: list[tuple[Head, Grid]], conf: float
) -> Candidates:
    """Decode only the predictions with objectness > `conf`, since no score exceeds objectness."""
    selections = []
    for raw, (head, grid) in zip(maps, grids, strict=True):
        (values,) = view_by_anchor_and_cell(raw, head, grid)
        indices = np.flatnonzero(is_candidate(values, head, conf))
        selections.append(Selection(indices, values[np.divmod(indices, values.shape[1])]))
    return decode_candidates(selections, grids)


def is_candidate(predictions: Array, head: Head, conf: float, xp: Any = np) -> Array:
    return to_probability(predictions[..., head.layout.objectness], head, xp) > conf


def decode_candidates(
    selections: Sequence[Selection], grids: list[tuple[Head, Grid]]
) -> Candidates:
    head_candidates = []
    for (indices, predictions), (head, grid) in zip(selections, grids, strict=True):
        objectness, classes = decode_scores(predictions, head)
        boxes = to_corners(*decode_boxes(predictions, grid.select_predictions(indices), head))
        head_candidates.append((boxes, objectness * classes, objectness))
    return Candidates(*map(np.concatenate, zip(*head_candidates, strict=True)))
