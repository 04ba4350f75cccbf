"""Verification of an exported file: it runs in its runtime, and is compared with its source."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from darknet_py.conversion.layouts import arrange_outputs, extract_boxes_and_scores
from darknet_py.conversion.onnx_model import ExportOptions
from darknet_py.conversion.runtimes import ExportError, Runtime
from darknet_py.engines.engine import open_engine
from darknet_py.engines.onnx_graph import convert_to_input, get_map_names
from darknet_py.models.model import Model
from darknet_py.network.graph import Graph
from darknet_py.network.layers import Shape
from darknet_py.yolo.boxes import EPSILON, compute_iou
from darknet_py.yolo.nms import compute_overlap

# Scores are near 0 on a test image, so they are also compared relative to their value plus this.
MIN_SCORE = 1e-3
# The limits for fp32 and for fp16. A box error is in input sides, or relative for a larger box.
TOLERANCES = {
    "scores": (1e-3, 0.03),
    "relative scores": (0.02, 0.3),
    "boxes": (1e-3, 0.03),
    "outputs": (1e-3, 0.03),
    "rows of NMS": (1e-3, 1e-3),
    "score maps": (0.2, 0.2),  # these two are for int8, which gives yolov3-tiny 0.02 and 0.04
    "boxes' mean IoU": (0.3, 0.3),
}

type Errors = dict[str, float]  # the maximum for each key of TOLERANCES that applies, or NaN


def create_test_batch(shape: Shape) -> np.ndarray:
    """Return one image of random 16x16 squares, which give stronger activations than noise."""
    coarse_shape = 1, shape.h // 16 + 1, shape.w // 16 + 1, shape.c
    patches = np.random.default_rng(0).integers(0, 256, coarse_shape, np.uint8)
    return patches.repeat(16, 1).repeat(16, 2)[:, : shape.h, : shape.w]


def measure_errors(
    model: Model, options: ExportOptions, runtime: Runtime, path: Path, batch: np.ndarray
) -> Errors:
    """Return the differences between `model` and its export `path` on the images `batch`."""
    graph, layout = model.graph, options.layout
    # torch has no layer code in common with the export, so it is the stricter reference.
    reference_engine = "torch" if find_spec("torch") else "openvino"
    maps = open_engine(model, reference_engine, "cpu", "fp32")(batch)
    expected = arrange_outputs(maps, graph, layout)
    is_int8 = options.precision == "int8"
    names = dict.fromkeys([*expected, *(get_map_names(graph) if is_int8 else ())])
    names |= {"output0": None} if layout == "nms" else {}
    arrays = runtime.run_model(path, convert_to_input(batch), list(names))
    outputs = dict(zip(names, arrays, strict=True))
    errors: Errors = {}
    if is_int8:  # quantization may move single scores far, but decoding must still be exact
        int8_maps = [outputs[name] for name in get_map_names(graph)]
        errors |= _compare_quantized_maps(int8_maps, maps, graph)
        expected = arrange_outputs(int8_maps, graph, layout)
    if any(outputs[name].size != array.size for name, array in expected.items()):
        raise ExportError("the export has outputs of another shape than the source")
    actual = {name: outputs[name].reshape(array.shape) for name, array in expected.items()}
    if not graph.heads:
        values = [(actual[name], expected[name]) for name in expected]
        if graph.softmax:
            return errors | _compare_scores(*values[0])
        return errors | {"outputs": _compute_relative_error(*values[0], abs(values[0][1]).max())}
    (boxes, scores), (expected_boxes, expected_scores) = (
        extract_boxes_and_scores(arrays, graph, layout) for arrays in (actual, expected)
    )
    if layout == "nms":
        rows = outputs["output0"][0]
        errors["rows of NMS"] = _compare_rows(rows, boxes[0], scores[0], graph, options)
    box_scale = abs(expected_boxes).max(-1, keepdims=True).clip(min=1)
    errors["boxes"] = _compute_relative_error(boxes, expected_boxes, box_scale)
    return _compare_scores(scores, expected_scores) | errors


def describe_failure(errors: Errors, precision: str) -> str:
    """Return a description of the first of `errors` that exceeds its tolerance, or else ""."""
    for name, error in errors.items():
        if not error <= (tolerance := TOLERANCES[name][precision == "fp16"]):
            difference = f"{error:.2g} in its {name} (the limit is {tolerance:g})"
            return f"the export differs from the source by {difference}"
    return ""


def _compare_scores(actual: np.ndarray, expected: np.ndarray) -> Errors:
    return {
        "scores": _compute_relative_error(actual, expected, 1),
        "relative scores": _compute_relative_error(actual, expected, expected + MIN_SCORE),
    }


def _compute_relative_error(
    actual: np.ndarray, expected: np.ndarray, scale: np.ndarray | float
) -> float:
    return float((abs(actual - expected) / np.maximum(scale, EPSILON)).max())


def _compare_quantized_maps(
    actual_maps: list[np.ndarray], expected_maps: list[np.ndarray], graph: Graph
) -> Errors:
    """Return the error of the score channels relative to their norm, and the boxes' mean error."""
    map_errors = []
    for actual, expected, node in zip(actual_maps, expected_maps, graph.outputs, strict=True):
        is_score = np.ones(node.shape.c, bool)
        if head := graph.heads.get(node.index):
            is_score = (
                np.arange(node.shape.c) % head.values_per_prediction >= head.layout.objectness
            )
        difference, norm = (np.linalg.norm(x[:, is_score]) for x in (actual - expected, expected))
        map_errors.append(difference / max(norm, EPSILON))
    errors = {"score maps": float(np.max(map_errors))}
    if graph.heads:
        (boxes, _), (expected_boxes, scores) = (
            arrange_outputs(maps, graph, "nms").values() for maps in (actual_maps, expected_maps)
        )
        # The boxes of the background are arbitrary, so each is weighted by its score.
        mean_iou = np.average(compute_iou(boxes, expected_boxes), weights=scores.max(2) + EPSILON)
        errors["boxes' mean IoU"] = 1 - float(mean_iou)
    return errors


def _compare_rows(
    rows: np.ndarray, boxes: np.ndarray, scores: np.ndarray, graph: Graph, options: ExportOptions
) -> float:
    """Return the distance from each row to its nearest candidate, and from the first to the best.

    The amount by which two rows of one class overlap too much counts as such a distance.
    The rows themselves are not compared with a reference, as NMS may break ties in any order.
    """
    max_score = scores.max()
    distances = [abs(rows[0, 4] - max_score) if max_score > options.conf + MIN_SCORE else 0]
    for *corners, score, class_id in rows[rows[:, 4] > 0]:
        differences = abs(boxes - np.divide(corners, graph.input.size * 2)) / abs(boxes).clip(min=1)
        distances.append((differences.max(1) + abs(scores[:, int(class_id)] - score)).min())
    corners = rows[:, :4] / (graph.input.size * 2)
    overlaps = np.triu(compute_overlap(corners[:, None], corners, graph.nms_beta), 1)
    excess = overlaps[rows[:, 5, None] == rows[:, 5]].max() - options.iou
    return float(np.max([*distances, excess]))
