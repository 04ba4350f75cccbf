"""The ONNX model of an export: the network, then decoding, then optionally NMS."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from darknet_py.base.files import PathLike
from darknet_py.conversion.layouts import CANDIDATE_NAMES, arrange_outputs
from darknet_py.conversion.onnx_nms import ROW_COUNT, add_nms
from darknet_py.engines.onnx_builder import Builder, Dimensions, Value
from darknet_py.engines.onnx_graph import INPUT_NAME, add_network
from darknet_py.models.exported_files import create_description
from darknet_py.models.model import Model
from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head, Region
from darknet_py.network.sizes import find_nearest_size
from darknet_py.yolo import CONF, IOU
from darknet_py.yolo.box_coder import Grid


@dataclass(frozen=True)
class ExportOptions:
    layout: str  # one of LAYOUTS, or "nms"
    has_dynamic_batch: bool = False
    precision: str = "fp32"
    images: PathLike | None = None  # for calibration
    conf: float = CONF
    iou: float = IOU
    has_dynamic_size: bool = False


def enlarge_input(graph: Graph) -> Graph:
    """Return `graph` with a larger input of another aspect ratio, to test a dynamic size."""
    step_x, step_y = find_nearest_size(graph.layers, 1, 1)
    return graph.resize_input(graph.input.w + 2 * step_x, graph.input.h + step_y)


def build_onnx(model: Model, options: ExportOptions, is_fp16: bool = False) -> ModelProto:
    graph, builder, layout = model.graph, Builder(options.has_dynamic_size), options.layout
    input_name = "frame" if layout == "hank" else INPUT_NAME
    maps = add_network(builder, graph, model.read_weights(), input_name, is_fp16)
    grids = None
    input_size: Any = np.array(graph.input.size, np.float32)
    if options.has_dynamic_size and layout != "raw":
        input_size = _add_size(Value(builder, input_name).get_map_shape(graph.input))
        grids = [
            (head, _add_grid(head, raw.get_map_shape(graph.nodes[index].shape), input_size))
            for raw, (index, head) in zip(maps, graph.heads.items(), strict=True)
        ]
    outputs = {
        name: value if value.name == name else value.assign_name(name)
        for name, value in arrange_outputs(maps, graph, layout, builder, grids, input_size).items()
    }
    batch: Dimensions = ["batch" if options.has_dynamic_batch else 1]
    if layout == "nms":
        boxes, scores = (outputs[name] for name in CANDIDATE_NAMES)
        boxes, *columns = add_nms(boxes, scores, graph, options.conf, options.iou)
        boxes = boxes * builder.concatenate([input_size, input_size], 0)
        builder.concatenate([boxes, *columns], 2).assign_name("output0")
        shapes: dict[str, Dimensions] = {"output0": [ROW_COUNT, 6]}
    else:
        shapes = _get_output_shapes(graph, options)
    size = ["height", "width"] if options.has_dynamic_size else [graph.input.h, graph.input.w]
    proto = builder.build_model(
        {input_name: [*batch, graph.input.c, *size]},
        {name: [*batch, *shape] for name, shape in shapes.items()},
    )
    description = create_description(model, layout, options.has_dynamic_size)
    if layout == "nms":
        description |= {"conf": str(options.conf), "iou": str(options.iou)}
    for key, value in description.items():
        proto.metadata_props.add(key=key, value=value)
    return proto


def _get_output_shapes(graph: Graph, options: ExportOptions) -> dict[str, Dimensions]:
    """Return the shapes without the batch axis. An axis that follows the input size gets a name."""
    outputs, other_outputs = (
        arrange_outputs(
            [np.zeros((1, *node.shape), np.float32) for node in sized_graph.outputs],
            sized_graph,
            options.layout,
        )
        for sized_graph in (graph, enlarge_input(graph) if options.has_dynamic_size else graph)
    )
    return {
        name: [
            size if size == other_outputs[name].shape[axis] else f"{name}_{axis}"
            for axis, size in enumerate(array.shape[1:], 1)
        ]
        for name, array in outputs.items()
    }


def _add_size(shape: Any) -> Value:
    """Return the dynamic width and height of `shape` as two floats."""
    return shape.w.builder.concatenate([shape.w, shape.h], 0).astype(np.float32)


def _add_grid(head: Head, map_shape: Any, input_size: Any) -> Grid:
    """Return the result of `make_grid`, computed at inference time from the dynamic sizes."""
    builder, add_node = input_size.builder, input_size.add_node
    cell_count = map_shape.w * map_shape.h
    prediction_count = cell_count * [len(head.mask)]
    indices = add_node("Range", np.int64(0), prediction_count[..., 0], np.int64(1))
    column = add_node("Mod", indices, map_shape.w)
    row = add_node("Mod", indices, cell_count) / map_shape.w
    cell = builder.concatenate([builder.expand_dims(x, 1) for x in (column, row)], 1)
    map_size = _add_size(map_shape)
    # A [region] head's anchors are in cells, and those of the others are in input pixels.
    unit = map_size if isinstance(head, Region) else input_size
    anchors = add_node("Div", np.array(head.masked_anchors, np.float32), unit)
    return Grid(
        cell=cell.astype(np.float32).reshape(prediction_count, 2),
        anchor=add_node("Gather", anchors, indices / cell_count),
        cell_size=add_node("Div", 1, map_size),
    )
