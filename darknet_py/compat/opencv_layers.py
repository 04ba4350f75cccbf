"""A network as OpenCV 4 exposes it: its layer names, and the output rows of its heads."""

import math
from typing import NamedTuple

import numpy as np

from darknet_py.network import layers
from darknet_py.network.graph import Graph, Node
from darknet_py.network.heads import Head, Region
from darknet_py.network.section_reader import SectionReader
from darknet_py.yolo.box_coder import (
    Grid,
    decode_boxes,
    decode_scores,
    to_probability,
    view_by_anchor_and_cell,
)
from darknet_py.yolo.boxes import to_corners
from darknet_py.yolo.fast_nms import apply_fast_nms

# Each layer class's name prefix and type in OpenCV.
OPENCV_LAYER_TYPES: dict[type[layers.Layer], tuple[str, str]] = {
    layers.Conv: ("conv", "Convolution"),
    layers.Connected: ("fullyConnected", "InnerProduct"),
    layers.MaxPool: ("pool", "Pooling"),
    layers.AvgPool: ("avgpool", "Pooling"),
    layers.Shortcut: ("shortcut", "Eltwise"),
    layers.Sam: ("sam", "Eltwise"),
    layers.ScaleChannels: ("scale_channels", "Scale"),
    layers.Upsample: ("upsample", "Resize"),
    layers.Reorg: ("reorg", "Reorg"),
    layers.Softmax: ("softmax", "Softmax"),
}
FLOPS_PER_VALUE: dict[type[layers.Layer], int] = {
    layers.Shortcut: 2,
    layers.Sam: 2,
    layers.AvgPool: 2,
    layers.Softmax: 4,
    layers.Reorg: 21,
}
ACTIVATION_TYPES = {"leaky": "ReLU", "relu": "ReLU", "logistic": "Sigmoid"}


class Layer(NamedTuple):
    name: str
    type: str
    flops: int = 0  # for one image, as OpenCV estimates them

    def outputNameToIndex(self, name: str) -> int:
        """Return -1. Scripts call this to identify Faster R-CNN, whose input has a second name."""
        return -1


def list_layers(graph: Graph) -> tuple[list[Layer], list[int]]:
    """Return the layers by id (0 is the input), and the ids of the output layers."""
    opencv_layers, output_ids = [Layer("_input", "")], list[int]()
    for node in graph.nodes:
        opencv_layers += _convert_node(node, graph, is_first_output=not output_ids)
        if node in graph.outputs:
            output_ids.append(len(opencv_layers) - 1)
    return opencv_layers, output_ids


def _convert_node(node: Node, graph: Graph, is_first_output: bool) -> list[Layer]:
    layer, index, value_count = node.layer, node.index, math.prod(node.shape)
    if isinstance(layer, Head):
        name = "detection_out" if isinstance(layer, Region) and is_first_output else f"yolo_{index}"
        value_count += 0 if isinstance(layer, Region) else math.prod(graph.input)  # a second input
        return [Layer(f"permute_{index}", "Permute"), Layer(name, "Region", 60 * value_count)]
    if isinstance(layer, layers.Cost):
        return []
    name_prefix, layer_type = OPENCV_LAYER_TYPES.get(type(layer), ("identity", "Identity"))
    if isinstance(layer, layers.Route) and (layer.groups > 1 or len(node.inputs) > 1):
        name_prefix, layer_type = (
            ("concat", "Concat") if len(node.inputs) > 1 else ("slice", "Slice")
        )
    opencv_layers = [Layer(f"{name_prefix}_{index}", layer_type, _count_flops(node, graph))]
    if "mean" in node.arrays:
        opencv_layers.append(Layer(f"bn_{index}", "BatchNorm", 3 * value_count))
    if (name := getattr(layer, "activation", "linear")) != "linear":  # OpenCV numbers it index + 1
        flops = value_count * (3 if name in ("logistic", "mish", "swish") else 1)
        layer_type = ACTIVATION_TYPES.get(name, name.title())
        opencv_layers.append(Layer(f"{name}_{index + 1}", layer_type, flops))
    return opencv_layers


def _count_flops(node: Node, graph: Graph) -> int:
    input_shape = graph.nodes[node.inputs[0]].shape if node.index else graph.input
    match node.layer:
        case layers.Conv():  # OpenCV ignores `groups`
            flops_per_value = 2 * input_shape.c * math.prod(node.arrays["kernel"][2:]) + 1
        case layers.Connected():
            flops_per_value = 3 * math.prod(input_shape)
        case layers.MaxPool(size=size):
            flops_per_value = size**2
        case layers.ScaleChannels():
            return 2 * (math.prod(node.shape) + node.shape.c)
        case _:
            flops_per_value = FLOPS_PER_VALUE.get(type(node.layer), 0)
    return flops_per_value * math.prod(node.shape)


def decode_head_rows(
    raw_map: np.ndarray, head: Head, grid: Grid, section_reader: SectionReader, suppress: bool
) -> np.ndarray:
    """Return (images, predictions, 5 + classes) rows in cell order: cxcywh, objectness, scores.

    Scores at most the cfg's `thresh` are set to 0. With `suppress`, NMS is applied in a [region]
    head, and in any other head that sets `nms_threshold`.
    """
    is_region = isinstance(head, Region)
    score_threshold = section_reader.read_number("thresh", 0.001 if is_region else 0.2)
    nms_threshold = 0.4 if is_region else section_reader.read_number("nms_threshold", 0)
    # (images, cells, anchors, values)
    predictions = view_by_anchor_and_cell(raw_map, head, grid).swapaxes(1, 2)
    prediction_indices = np.arange(len(grid.cell)).reshape(len(head.mask), -1).T
    rows = np.zeros((*predictions.shape[:3], 5 + head.classes), np.float32)
    rows[..., 0:2], rows[..., 2:4] = decode_boxes(
        predictions, grid.select_predictions(prediction_indices), head
    )
    rows[..., 4] = to_probability(predictions[..., head.layout.objectness], head)
    is_candidate = rows[..., 4] > score_threshold  # a class score is at most the objectness
    scores = np.multiply(*decode_scores(predictions[is_candidate], head))
    rows[is_candidate, 5:] = np.where(scores > score_threshold, scores, 0)
    rows = rows.reshape(len(raw_map), -1, rows.shape[-1])
    if suppress and nms_threshold:
        for image_rows in rows:
            scores = image_rows[:, 5:].copy()
            kept_indices = apply_fast_nms(
                to_corners(image_rows[:, :2], image_rows[:, 2:4]),
                scores,
                score_threshold,
                nms_threshold,
            )
            image_rows[:, 5:] = 0
            image_rows[:, 5:][kept_indices] = scores[kept_indices]
    return rows
