"""Conversion between predictions and boxes. A prediction is one anchor in one grid cell.

    decoding                                  encoding
    centre = (cell + σ(txy)) · cell size      xy* = centre / cell size - cell
    size   = anchor · exp(twh)                wh* = ln(size / anchor)
    score  = σ(objectness) · σ(class)

Boxes are in fractions of the network's input. The formulas take the array module `xp`, which is
numpy for detection, torch for the loss, and an ONNX builder for export.
"""

from typing import Any, NamedTuple

import numpy as np

from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head
from darknet_py.network.layers import Shape
from darknet_py.yolo.boxes import Array

MAX_EXPONENT = 20  # keeps an untrained network's sizes finite


class Grid(NamedTuple):
    """The cell and anchor of each of a head's predictions, ordered by anchor, row, then column."""

    cell: Array  # (predictions, 2) column and row
    anchor: Array  # (predictions, 2) width and height
    cell_size: Array  # (2,) width and height

    def select_predictions(self, prediction_indices: Array) -> Grid:
        return Grid(self.cell[prediction_indices], self.anchor[prediction_indices], self.cell_size)


def make_grid(head: Head, map_shape: Shape, input_shape: Shape) -> Grid:
    anchor_index, row, column = np.indices((len(head.mask), map_shape.h, map_shape.w)).reshape(
        3, -1
    )
    anchors = (
        np.array(head.masked_anchors)
        * head.get_anchor_unit(map_shape, input_shape)
        / input_shape.size
    )
    return Grid(
        cell=np.stack([column, row], -1).astype(np.float32),
        anchor=anchors[anchor_index].astype(np.float32),
        cell_size=1 / np.array(map_shape.size, np.float32),
    )


def make_head_grids(graph: Graph) -> list[tuple[Head, Grid]]:
    return [
        (head, make_grid(head, graph.nodes[index].shape, graph.input))
        for index, head in graph.heads.items()
    ]


def view_by_anchor_and_cell(raw: Array, head: Head, grid: Grid) -> Array:
    """Return a view of `raw` (images, channels, H, W) as (images, anchors, cells, values)."""
    anchor_count = len(head.mask)
    cell_count = grid.cell.shape[0] // anchor_count
    return raw.reshape(-1, anchor_count, head.values_per_prediction, cell_count).swapaxes(2, 3)


def flatten_predictions(raw: Array, head: Head, grid: Grid) -> Array:
    """Return the head's map `raw` as (images, predictions, values)."""
    return view_by_anchor_and_cell(raw, head, grid).reshape(
        -1, grid.cell.shape[0], head.values_per_prediction
    )


def to_probability(raw: Array, head: Head, xp: Any = np) -> Array:
    if head.new_coords:  # the convolution before the head has applied the sigmoid
        return raw
    return 0.5 + 0.5 * xp.tanh(raw / 2)  # the sigmoid, which NumPy lacks


def decode_boxes(predictions: Array, grid: Grid, head: Head, xp: Any = np) -> tuple[Array, Array]:
    """Return the centres and sizes, each (..., 2), of the (..., values) `predictions`."""
    txy, twh = predictions[..., head.layout.xy], predictions[..., head.layout.wh]
    offset = (to_probability(txy, head, xp) - 0.5) * head.scale_x_y  # from the centre of the cell
    ratio = 4 * twh * twh if head.new_coords else xp.exp(twh.clip(max=MAX_EXPONENT))
    return (offset + (grid.cell + 0.5)) * grid.cell_size, ratio * grid.anchor


def encode_boxes(
    centre: Array, size: Array, grid: Grid, head: Head, xp: Any = np
) -> tuple[Array, Array]:
    """Return the σ(txy) and twh that `decode_boxes` maps to `centre` and `size`."""
    offset, ratio = centre / grid.cell_size - (grid.cell + 0.5), size / grid.anchor
    twh = xp.sqrt(ratio / 4) if head.new_coords else xp.log(ratio)
    return offset / head.scale_x_y + 0.5, twh


def decode_scores(predictions: Array, head: Head, xp: Any = np) -> tuple[Array, Array]:
    """Return (..., 1) objectness and (..., classes) probabilities. A score is their product."""
    layout = head.layout
    objectness = to_probability(
        predictions[..., layout.objectness : layout.objectness + 1], head, xp
    )
    if layout.uncertainty:
        uncertainty = to_probability(predictions[..., layout.uncertainty], head, xp)
        objectness = objectness * (1 - uncertainty.mean(-1, keepdims=True))
    classes = predictions[..., layout.classes]
    if head.softmax:
        exponentials = xp.exp(classes - xp.amax(classes, -1, keepdims=True))
        return objectness, exponentials / exponentials.sum(-1, keepdims=True)
    return objectness, to_probability(classes, head, xp)
