"""Weights as a PyTorch state dict, whose keys follow from the graph's array names."""

import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from darknet_py.network.graph import Graph, Node
from darknet_py.network.weights import Arrays, Header, Weights

# Each array's key in a layer's module. Without batch norm, the bias is the convolution's.
_KEYS_WITH_NORM = {
    "kernel": "conv.weight",
    "scale": "norm.weight",
    "bias": "norm.bias",
    "mean": "norm.running_mean",
    "variance": "norm.running_var",
}
_VECTOR_NAMES = {
    "weight": "scale",
    "bias": "bias",
    "running_mean": "mean",
    "running_var": "variance",
}
# Counters that torch and a profiler add to a state dict.
_COUNTER_SUFFIXES = ("num_batches_tracked", "total_ops", "total_params")
_KEYS_WITHOUT_NORM = {"kernel": "conv.weight", "bias": "conv.bias"}


def get_state_keys(node: Node) -> dict[str, str]:
    """Map each array of a layer to its key in the state dict of `Darknet`."""
    keys = {}  # by default, a layer's module has a parameter or buffer with the array's name
    if node.is_affine:
        keys = _KEYS_WITH_NORM if "scale" in node.arrays else _KEYS_WITHOUT_NORM
    return {name: f"module_list.{node.index}.{keys.get(name, name)}" for name in node.arrays}


def to_state_dict(weights: Weights, graph: Graph) -> dict[str, Tensor]:
    """Return a state dict with copies of the arrays of the layers in `weights`."""
    state = {}
    for index, arrays in weights.layers.items():
        keys = get_state_keys(graph.nodes[index])
        for name, key in keys.items():
            state[key] = torch.tensor(arrays[name]).reshape(
                _get_tensor_shape(graph.nodes[index], name)
            )
        # torch's batch norm also has a counter, which Darknet lacks.
        if graph.nodes[index].is_affine and "mean" in keys:
            state[keys["mean"].replace("running_mean", "num_batches_tracked")] = torch.tensor(0)
    return state


def from_state_dict(state: Mapping[str, object], graph: Graph, header: Header) -> Weights:
    """Return the weights in `state`. The arrays may share memory with its tensors.

    Raise ValueError unless `state` contains exactly the arrays of `graph`, apart from counters.
    """
    unread_state = {_normalize_key(key): value for key, value in state.items()}
    layers: dict[int, Arrays] = {}
    for node in graph.nodes:
        for name, key in get_state_keys(node).items():
            tensor, shape = unread_state.pop(key, None), _get_tensor_shape(node, name)
            if not isinstance(tensor, Tensor):
                raise ValueError(f"missing tensor {key}")
            if tensor.shape != shape:
                raise ValueError(f"expected shape {shape} for {key}, got {tuple(tensor.shape)}")
            array = tensor.detach().float().cpu().numpy().reshape(node.arrays[name])
            layers.setdefault(node.index, {})[name] = array
    if unexpected_keys := [key for key in unread_state if not key.endswith(_COUNTER_SUFFIXES)]:
        raise ValueError(f"unexpected key {unexpected_keys[0]}")
    return Weights(layers, header)


def read_layers_in_order(state: Mapping[str, object]) -> Weights:
    """Return the convolutions and linear layers of any state dict, numbered in their order.

    A kernel starts a layer. The vectors after it are its bias and its batch norm.
    """
    layers: list[Arrays] = []
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        array, name = tensor.detach().float().cpu().numpy(), str(key).rpartition(".")[2]
        if name == "weight" and array.ndim in (2, 4):
            layers.append({"kernel": array})
        elif layers and array.shape == layers[-1]["kernel"].shape[:1] and name in _VECTOR_NAMES:
            is_conv_bias = name == "bias" and "scale" not in layers[-1]
            layers[-1].setdefault("conv_bias" if is_conv_bias else _VECTOR_NAMES[name], array)
    for arrays in layers:
        conv_bias = arrays.pop("conv_bias", np.zeros(len(arrays["kernel"]), np.float32))
        if "mean" in arrays:  # Darknet has no bias before a batch norm
            arrays["mean"] = arrays["mean"] - conv_bias
        arrays.setdefault("bias", conv_bias)
    return Weights(dict(enumerate(layers)))


def infer_class_count(weights: Weights, graph: Graph) -> int | None:
    """Return the class count for which the last layer of `weights` fits the output of `graph`."""
    output_count = len(weights.layers[max(weights.layers)]["kernel"]) if weights.layers else 0
    if not graph.heads:
        return output_count if graph.softmax and output_count else None
    head = graph.heads[max(graph.heads)]
    value_count, remainder = divmod(output_count, len(head.mask))
    class_count = value_count - head.layout.classes.start
    return class_count if class_count > 0 and not remainder else None


def _get_tensor_shape(node: Node, array_name: str) -> tuple[int, ...]:
    """Return the array's shape in torch, where a [connected] matrix is a 1x1 convolution kernel."""
    shape = node.arrays[array_name]
    return (*shape, 1, 1) if node.is_affine and len(shape) == 2 else shape


def _normalize_key(key: str) -> str:
    """Return `key` as `Darknet` names it, without the prefixes of torch.compile and DDP.

    PyTorch-YOLOv3 uses conv_3 and batch_norm_3, and ultralytics/yolov3 Conv2d and BatchNorm2d.
    """
    key = re.sub(
        r"\.(conv_\d+|Conv2d)\.", ".conv.", key.removeprefix("_orig_mod.").removeprefix("module.")
    )
    return re.sub(r"\.(batch_norm_\d+|BatchNorm2d)\.", ".norm.", key)
