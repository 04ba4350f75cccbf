"""NMS as ONNX nodes, with the result of `yolo/nms.py` as a fixed number of rows."""

import numpy as np
from onnx import TensorProto, helper

from darknet_py.engines.onnx_builder import Builder, Value
from darknet_py.network.graph import Graph
from darknet_py.yolo.nms import compute_overlap

ROW_COUNT = 300
CANDIDATE_COUNT = 3000  # (box, class) pairs. TensorRT's TopK returns at most 3,840.


def add_nms(boxes: Value, scores: Value, graph: Graph, conf: float, iou: float) -> list[Value]:
    """Return the corners, the score and the class id of each row, each (batch, ROW_COUNT, -1).

    The rows are in descending order of score, and those after the last detection are zero.

    Args:
        boxes: (batch, N, 4) corners.
        scores: (batch, N, classes) scores.
        graph: The network, whose last head selects plain NMS or DIoU-NMS.
        conf: The confidence threshold.
        iou: The maximum overlap between two kept boxes of one class.
    """
    builder, add_node = boxes.builder, boxes.add_node
    padded_scores = add_node("Pad", scores.reshape(0, -1), [0, 0, 0, CANDIDATE_COUNT])
    scores, pair_indices = builder.add_node_with_outputs(
        "TopK", 2, padded_scores, [CANDIDATE_COUNT]
    )
    scores = _apply_mask(scores, scores > conf)
    pair_indices = add_node("Where", scores > 0, pair_indices, [0])  # padding has no box
    boxes = _take_rows(boxes, pair_indices // graph.classes)
    class_ids = add_node("Mod", pair_indices, [graph.classes]).astype(np.float32)
    if graph.nms_beta is None:
        kept_scores = _suppress_by_iou(boxes, scores, class_ids, graph.classes, iou)
    else:
        kept_scores = _suppress_by_diou(boxes, scores, class_ids, iou, graph.nms_beta)
    scores, indices = builder.add_node_with_outputs("TopK", 2, kept_scores, [ROW_COUNT])
    scores = builder.expand_dims(scores, 2)
    boxes, class_ids = (_take_rows(x, indices) for x in (boxes, builder.expand_dims(class_ids, 2)))
    return [_apply_mask(x, scores > 0) for x in (boxes, scores, class_ids)]


def _suppress_by_iou(
    boxes: Value, scores: Value, class_ids: Value, class_count: int, iou: float
) -> Value:
    """Return the (batch, candidates) `scores`, with zero for each suppressed candidate."""
    builder, add_node = boxes.builder, boxes.add_node
    all_ids = add_node("Range", 0, class_count, 1).reshape(class_count, 1)
    is_in_class = add_node("Equal", builder.expand_dims(class_ids, 1), all_ids)
    class_scores = _apply_mask(builder.expand_dims(scores, 1), is_in_class)
    min_score = np.finfo(np.float32).tiny  # runtimes differ on a score that equals the threshold
    thresholds = (np.array([value], np.float32) for value in (iou, min_score))
    selected = add_node("NonMaxSuppression", boxes, class_scores, [ROW_COUNT], *thresholds)
    indices = add_node("Gather", selected, [0, 2], axis=1)  # of image, class and candidate
    return add_node("ScatterND", scores * 0, indices, add_node("GatherND", scores, indices))


def _suppress_by_diou(
    boxes: Value, scores: Value, class_ids: Value, iou: float, beta: float
) -> Value:
    """Like `_suppress_by_iou`. ONNX has no operator for DIoU-NMS, so this is the greedy loop."""
    builder, add_node = boxes.builder, boxes.add_node
    kept_scores, candidate_indices = scores * 0, np.arange(CANDIDATE_COUNT)
    outer_nodes, builder.nodes = builder.nodes, []
    remaining, kept = Value(builder, "remaining_scores"), Value(builder, "kept_scores")
    best_index = add_node("ArgMax", remaining, axis=1)
    is_best = add_node("Equal", best_index, candidate_indices)
    best_class = add_node("GatherElements", class_ids, best_index, axis=1)
    overlap = compute_overlap(_take_rows(boxes, best_index), boxes, beta, builder)
    is_suppressed = add_node("And", overlap > iou, add_node("Equal", class_ids, best_class))
    kept = kept + _apply_mask(remaining, is_best)
    remaining = add_node("Where", add_node("Or", is_best, is_suppressed), 0, remaining)
    has_remaining = add_node("ReduceMax", remaining, keepdims=0) > 0
    body = _build_loop_body(builder, has_remaining, remaining, kept)
    builder.nodes = outer_nodes
    loop_inputs = np.int64(ROW_COUNT), np.True_, scores, kept_scores
    return builder.add_node_with_outputs("Loop", 2, *loop_inputs, body=body)[1]


def _build_loop_body(builder: Builder, condition: Value, remaining: Value, kept: Value) -> object:
    describe, shape = helper.make_tensor_value_info, [None, CANDIDATE_COUNT]
    inputs = [
        describe("iteration", TensorProto.INT64, []),
        describe("condition", TensorProto.BOOL, []),
        describe("remaining_scores", TensorProto.FLOAT, shape),
        describe("kept_scores", TensorProto.FLOAT, shape),
    ]
    outputs = [
        describe(condition.name, TensorProto.BOOL, []),
        *(describe(value.name, TensorProto.FLOAT, shape) for value in (remaining, kept)),
    ]
    return helper.make_graph(builder.nodes, "greedy_nms", inputs, outputs)


def _take_rows(rows: Value, indices: Value) -> Value:
    """Return the (batch, K, values) rows at the (batch, K) `indices` of each image."""
    return rows.add_node("GatherND", rows, rows.builder.expand_dims(indices, 2), batch_dims=1)


def _apply_mask(x: Value, mask: Value) -> Value:
    return x.add_node("Where", mask, x, 0)
