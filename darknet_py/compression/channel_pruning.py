"""Removing channels, residual units and classes from a cfg and its weights."""

from collections.abc import Sequence

import numpy as np

from darknet_py.models.model import Model
from darknet_py.network.channel_groups import ChannelGroups, is_depthwise
from darknet_py.network.config_edits import Changes, rebuild_with_classes
from darknet_py.network.graph import Graph, Node, build_graph
from darknet_py.network.layers import Conv
from darknet_py.network.weights import Arrays, Weights

REFERENCE_KEYS = ("layers", "from")


def remove_channel_groups(
    graph: Graph, weights: Weights, channel_groups: ChannelGroups, is_kept: np.ndarray
) -> tuple[Graph, Weights]:
    """Return the network with only the channel groups that the boolean mask `is_kept` selects.

    In its cfg, only `filters` and `groups` change.
    """
    changes: Changes = {}
    layers = dict(weights.layers)
    for node in graph.nodes:
        if not isinstance(node.layer, Conv):
            continue
        input_mask, output_mask = (
            is_kept[channel_groups.by_layer[node.inputs[0]]],
            is_kept[channel_groups.by_layer[node.index]],
        )
        layers[node.index] = _select_channels(layers[node.index], node, input_mask, output_mask)
        if not output_mask.all():
            changes[node.index + 1, "filters"] = output_mask.sum()
            if is_depthwise(node):
                changes[node.index + 1, "groups"] = input_mask.sum()
    return build_graph(graph.config.replace_values(changes)), Weights(layers, weights.header)


def _select_channels(
    arrays: Arrays, node: Node, input_mask: np.ndarray, output_mask: np.ndarray
) -> Arrays:
    arrays = {name: array[output_mask] for name, array in arrays.items()}
    if not is_depthwise(node):
        group_mask = input_mask[: node.arrays["kernel"][1]]  # equal in every convolution group
        arrays["kernel"] = arrays["kernel"][:, group_mask]
    return arrays


def remove_residual_units(
    graph: Graph, weights: Weights, units: Sequence[range]
) -> tuple[Graph, Weights]:
    """Return the network without `units`. A reference to a removed unit points to its input."""
    removed_indices = {index for unit in units for index in unit}
    new_indices = np.cumsum([node.index not in removed_indices for node in graph.nodes]) - 1
    changes: Changes = {}
    for node in graph.nodes:
        section = graph.get_section_reader(node.index)
        for key in REFERENCE_KEYS:
            if key in section and node.layer.get_references() != (-1,):
                references = section.read_references(key)
                new_references = [
                    _remap_reference(reference, node.index, new_indices) for reference in references
                ]
                if new_references != list(references):
                    changes[node.index + 1, key] = new_references
    config = graph.config.replace_values(changes).remove_sections(
        {index + 1 for index in removed_indices}
    )
    layers = {
        int(new_indices[index]): arrays
        for index, arrays in weights.layers.items()
        if index not in removed_indices
    }
    return build_graph(config), Weights(layers, weights.header)


def _remap_reference(reference: int, layer_index: int, new_indices: np.ndarray) -> int:
    """Return `reference` renumbered: absolute if >= 0, otherwise relative to `layer_index`."""
    return int(
        new_indices[reference]
        if reference >= 0
        else new_indices[layer_index + reference] - new_indices[layer_index]
    )


def keep_model_classes(model: Model, class_ids: list[int]) -> Model:
    """Return `model` with only the classes `class_ids` in its heads, in that order."""
    weights = model.read_weights()
    layers = dict(weights.layers)
    for index, head in model.graph.heads.items():
        class_offset = head.layout.classes.start
        offsets = [*range(class_offset), *(class_offset + class_id for class_id in class_ids)]
        rows = np.arange(head.channels).reshape(len(head.mask), -1)[:, offsets].ravel()
        if index - 1 in layers:
            layers[index - 1] = {name: array[rows] for name, array in layers[index - 1].items()}
    names = tuple(model.labels[class_id] for class_id in class_ids)
    return Model(
        rebuild_with_classes(model.graph, len(class_ids)), names, Weights(layers, weights.header)
    )
