"""The graph as ONNX nodes, with batch norm folded: one rule for each layer type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from darknet_py.engines.onnx_builder import Builder, Value
from darknet_py.network import layers
from darknet_py.network.graph import INPUT_INDEX, Graph
from darknet_py.network.heads import HEAD_TYPES
from darknet_py.network.layers import Shape
from darknet_py.network.weights import Weights, fold_batch_norm

INPUT_NAME = "images"

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda x: x,
    "leaky": lambda x: x.add_node("LeakyRelu", x, alpha=0.1),
    "relie": lambda x: x.add_node("LeakyRelu", x, alpha=0.01),
    "relu": lambda x: x.add_node("Relu", x),
    "relu6": lambda x: x.clip(0, 6),
    "logistic": lambda x: x.add_node("Sigmoid", x),
    "tanh": lambda x: x.add_node("Tanh", x),
    "hardtan": lambda x: x.clip(-1, 1),
    "elu": lambda x: x.add_node("Elu", x),
    "selu": lambda x: x.add_node("Selu", x),
    "gelu": lambda x: 0.5 * x * (1 + x.add_node("Tanh", x * (0.797885 + 0.035677 * x * x))),
    "swish": lambda x: x * x.add_node("Sigmoid", x),
    "mish": lambda x: x * x.add_node("Tanh", x.add_node("Softplus", x)),
    "hard_mish": lambda x: 0.5 * x * (x + 2).clip(0, 2),
    "ramp": lambda x: x.add_node("Relu", x) + 0.1 * x,
    "loggy": lambda x: 2 * x.add_node("Sigmoid", x) - 1,
}

# A rule takes the layer, its inputs followed by its arrays, and the shapes of its inputs.
type Rule = Callable[[Any, list[Value], list[Shape]], Value]


def add_conv(layer: layers.Conv, xs: list[Value], shapes: list[Shape]) -> Value:
    return xs[0].add_node(
        "Conv",
        *xs,
        kernel_shape=[layer.size] * 2,
        strides=layer.stride,
        pads=[layer.padding] * 4,
        dilations=[layer.dilation] * 2,
        group=layer.groups,
    )


def add_connected(layer: layers.Connected, xs: list[Value], shapes: list[Shape]) -> Value:
    x, matrix, bias = xs
    return x.add_node("Gemm", x.reshape(0, -1), matrix, bias, transB=1).reshape(0, -1, 1, 1)


def add_max_pool(layer: layers.MaxPool, xs: list[Value], shapes: list[Shape]) -> Value:
    x, before, after = xs[0], layer.padding_before, layer.padding_after
    if not (before or x.builder.has_dynamic_size or any(layer.compute_overhang(*shapes[0][1:]))):
        after = 0  # no window covers it
    if before and before != after:
        # pnnx applies such padding twice. Repeating the edge does not change any maximum.
        x = x.add_node("Pad", x, [0, 0, before, before, 0, 0, after, after], mode="edge")
        before = after = 0
    pads = [before, before, after, after]
    return x.add_node("MaxPool", x, kernel_shape=[layer.size] * 2, strides=layer.stride, pads=pads)


def add_route(layer: layers.Route, xs: list[Value], shapes: list[Shape]) -> Value:
    if layer.groups > 1:
        xs = [x[:, layer.get_channel_slice(shape.c)] for x, shape in zip(xs, shapes, strict=True)]
    return xs[0].add_node("Concat", *xs, axis=1) if len(xs) > 1 else xs[0]


def add_shortcut(layer: layers.Shortcut, xs: list[Value], shapes: list[Shape]) -> Value:
    total, shape = xs[0], shapes[0]
    for x, input_shape in zip(xs[1:], shapes[1:], strict=True):
        channels, rows, columns = layer.get_overlap_slices(shape, input_shape)
        if input_shape.c > shape.c:
            x = x[:, channels]
        if rows.step > 1:  # NCNN has no strided slice
            x = x.add_node("MaxPool", x, kernel_shape=[1, 1], strides=[rows.step] * 2)
        if input_shape.h > rows.stop or input_shape.w > columns.stop:
            x = x[:, :, : shape.h, : shape.w]
        if input_shape.c < shape.c:  # NCNN cannot pad channels
            total = x.add_node("Concat", total[:, channels] + x, total[:, channels.stop :], axis=1)
        else:
            total = total + x
    return total


def add_upsample(layer: layers.Upsample, xs: list[Value], shapes: list[Shape]) -> Value:
    scales = np.array([1, 1, layer.stride, layer.stride], np.float32)
    attributes: dict = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = xs[0].add_node("Resize", xs[0], None, scales, mode="nearest", **attributes)
    return x if layer.scale == 1 else x * layer.scale


def add_reorg(layer: layers.Reorg3d, xs: list[Value], shapes: list[Shape]) -> Value:
    shape, stride = xs[0].get_map_shape(shapes[0]), layer.stride
    # The view's channel and row axes stay adjacent. They are merged, as NCNN has at most 4 axes.
    x = xs[0].reshape(0, -1, *layer.get_view_shape(shape)[2:]).transpose(0, 2, 4, 1, 3)
    return x.reshape(0, shape.c * stride**2, shape.h // stride, shape.w // stride)


def add_softmax(layer: layers.Softmax, xs: list[Value], shapes: list[Shape]) -> Value:
    grouped_logits = xs[0].reshape(0, layer.groups, -1) / layer.temperature
    probabilities = grouped_logits.add_node("Softmax", grouped_logits, axis=2)
    return probabilities.reshape(0, *xs[0].get_map_shape(shapes[0]))


RULES: dict[type[layers.Layer], Rule] = {
    layers.Conv: add_conv,
    layers.Connected: add_connected,
    layers.MaxPool: add_max_pool,
    layers.AvgPool: lambda layer, xs, shapes: xs[0].add_node("GlobalAveragePool", *xs),
    layers.Route: add_route,
    layers.Shortcut: add_shortcut,
    layers.Upsample: add_upsample,
    layers.Softmax: add_softmax,
    **dict.fromkeys((layers.Reorg, layers.Reorg3d), add_reorg),
    **dict.fromkeys((layers.Sam, layers.ScaleChannels), lambda layer, xs, shapes: xs[0] * xs[1]),
    **dict.fromkeys(
        (layers.Dropout, layers.Cost, *HEAD_TYPES),
        lambda layer, xs, shapes: xs[0],
    ),
}


def convert_to_input(batch: np.ndarray) -> np.ndarray:
    """Convert (N, H, W, C) uint8 to the ONNX input: (N, C, H, W) float32 in 0..1."""
    return batch.transpose(0, 3, 1, 2).astype(np.float32) / 255


def get_map_names(graph: Graph) -> list[str]:
    """Return the ONNX names of the maps that the torch model returns."""
    return [f"map{index}" for index in range(len(graph.outputs))]


def add_network(
    builder: Builder,
    graph: Graph,
    weights: Weights,
    input_name: str = INPUT_NAME,
    is_fp16: bool = False,
) -> list[Value]:
    """Add the network on the (N, C, H, W) input `input_name`, and return its raw maps.

    The input and the maps are float32, even if the layers compute in fp16.
    """
    values, shapes = {INPUT_INDEX: Value(builder, input_name)}, {INPUT_INDEX: graph.input}
    if is_fp16:
        builder.float_type, values[INPUT_INDEX] = np.float16, values[INPUT_INDEX].astype(np.float16)
    for node in graph.nodes:
        inputs = [values[source] for source in node.inputs]
        arrays = weights.layers.get(node.index, {})
        if node.is_affine:
            arrays = dict(zip(("kernel", "bias"), fold_batch_norm(arrays), strict=True))
        inputs += [builder.add_weight(f"layer{node.index}.{key}", arrays[key]) for key in arrays]
        x = RULES[type(node.layer)](node.layer, inputs, [shapes[source] for source in node.inputs])
        values[node.index] = ACTIVATIONS[getattr(node.layer, "activation", "linear")](x)
        shapes[node.index] = node.shape
    builder.float_type, maps = np.float32, [values[node.index] for node in graph.outputs]
    return [
        (raw.astype(np.float32) if is_fp16 else raw).assign_name(name)
        for raw, name in zip(maps, get_map_names(graph), strict=True)
    ]
