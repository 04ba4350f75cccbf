"""The output layouts that the consumers of an export expect, built from NumPy or ONNX values."""

from typing import Any

import numpy as np

from darknet_py.engines.onnx_graph import get_map_names
from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head
from darknet_py.yolo.box_coder import (
    Grid,
    decode_boxes,
    decode_scores,
    flatten_predictions,
    make_head_grids,
)
from darknet_py.yolo.boxes import Array, to_corners

LAYOUTS = ("centres", "yolov5", "hank", "raw")
# The layout "nms" is that of the inputs of NMS, which an export then appends.
CANDIDATE_NAMES = ("candidate_boxes", "candidate_scores")


def arrange_outputs(
    maps: list[Array],
    graph: Graph,
    layout: str,
    xp: Any = np,
    grids: list[tuple[Head, Grid]] | None = None,
    input_size: Array = None,
) -> dict[str, Array]:
    """Return the named outputs of `layout`: ONNX values to export, or arrays to verify them.

    `grids` and `input_size` replace those of `graph` for an export with a dynamic size.
    """
    if layout == "raw":
        return dict(zip(get_map_names(graph), maps, strict=True))
    heads = zip(maps, grids or make_head_grids(graph), strict=True)
    decoded = [_decode_map(raw, head, grid, xp) for raw, (head, grid) in heads]
    centre, size, objectness, classes = (
        xp.concatenate(list(parts), 1) for parts in zip(*decoded, strict=True)
    )
    if layout == "nms":
        candidates = to_corners(centre, size, xp), objectness * classes
        return dict(zip(CANDIDATE_NAMES, candidates, strict=True))
    if layout == "hank":
        boxes = to_corners(centre, size, xp)
        return {"confs": objectness * classes, "boxes": xp.expand_dims(boxes, 2)}
    if input_size is None:
        input_size = np.array(graph.input.size, np.float32)
    scores = [objectness, classes] if layout == "yolov5" else [objectness * classes]
    rows = xp.concatenate([centre * input_size, size * input_size, *scores], 2)
    return {"output0": rows if layout == "yolov5" else rows.transpose(0, 2, 1)}


def _decode_map(raw: Array, head: Head, grid: Grid, xp: Any) -> tuple[Array, ...]:
    predictions = flatten_predictions(raw, head, grid)
    return *decode_boxes(predictions, grid, head, xp), *decode_scores(predictions, head, xp)


def extract_boxes_and_scores(
    outputs: dict[str, np.ndarray], graph: Graph, layout: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box values, in fractions of the input, and the scores in `outputs`."""
    if layout == "raw":
        outputs, layout = arrange_outputs(list(outputs.values()), graph, "yolov5"), "yolov5"
    if layout == "nms":
        return outputs[CANDIDATE_NAMES[0]], outputs[CANDIDATE_NAMES[1]]
    if layout == "hank":
        return outputs["boxes"], outputs["confs"]
    rows = outputs["output0"] if layout == "yolov5" else outputs["output0"].transpose(0, 2, 1)
    return rows[..., :4] / (graph.input.size * 2), rows[..., 4:]
