"""Dependency analysis for pruning: which channels are prunable, and which are coupled.

A convolution creates new channels. Most other layers forward theirs, and some couple them: a
shortcut adds channel c of one feature map to channel c of another, so both must be pruned together.
A *channel group* is a set of mutually coupled channels.

A group is prunable if zeroing it (scale = bias = 0 in every layer that produces it) leaves only
zeros for the convolutions that read it. Removing it then does not change their outputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from darknet_py.network import layers
from darknet_py.network.graph import INPUT_INDEX, Graph, Node
from darknet_py.network.layers import Conv, Layer

# These layers process each channel independently, and map zero to zero.
CHANNELWISE_LAYERS = (layers.MaxPool, layers.AvgPool, layers.Upsample, layers.Dropout)


@dataclass(frozen=True)
class ChannelGroups:
    by_layer: dict[int, np.ndarray]  # by layer index, the group index of each output channel
    is_prunable: np.ndarray  # one boolean per group


class Channels(NamedTuple):
    """A layer's output channels."""

    ids: np.ndarray
    is_zero: np.ndarray  # per channel, whether it is 0 when its group is zeroed


def find_channel_groups(graph: Graph) -> ChannelGroups:
    tracer = _ChannelTracer()
    channels_by_layer = {INPUT_INDEX: tracer.create_unprunable_channels(graph.input.c)}
    for node in graph.nodes:
        ids, is_zero = tracer.trace_node(
            node, [channels_by_layer[source] for source in node.inputs]
        )
        channels_by_layer[node.index] = Channels(ids, is_zero & _preserves_zero(node.layer))
    tracer.mark_unprunable(channels_by_layer[graph.nodes[-1].index].ids)

    roots = [tracer.find_root(channel_id) for channel_id in range(len(tracer.parents))]
    _, group_indices = np.unique(roots, return_inverse=True)
    is_prunable = np.arange(group_indices.max() + 1) != group_indices[_ChannelTracer.UNPRUNABLE_ID]
    return ChannelGroups(
        {index: group_indices[channels.ids] for index, channels in channels_by_layer.items()},
        is_prunable,
    )


def is_depthwise(node: Node) -> bool:
    """Return whether each filter reads one channel, so `groups` equals the input channel count."""
    return isinstance(node.layer, Conv) and node.layer.groups > 1 and node.arrays["kernel"][1] == 1


def find_residual_units(graph: Graph) -> list[range]:
    """Return the index range of each removable residual unit: a layer chain and its shortcut."""
    consumers: dict[int, set[int]] = {}
    for node in graph.nodes:
        for source in node.inputs:
            consumers.setdefault(source, set()).add(node.index)
    units = []
    for node in graph.nodes:
        if not isinstance(node.layer, layers.Shortcut) or node.layer.activation != "linear":
            continue
        input_index = node.inputs[1]
        chain = graph.nodes[input_index + 1 : node.index]
        conv_nodes = [chain_node for chain_node in chain if isinstance(chain_node.layer, Conv)]
        if (
            len(node.inputs) == 2
            and len(conv_nodes) > 1
            and graph.nodes[input_index].shape == node.shape
            and all(isinstance(chain_node.layer, Conv | layers.Dropout) for chain_node in chain)
            and all(consumers[chain_node.index] == {chain_node.index + 1} for chain_node in chain)
            and _preserves_zero(conv_nodes[-1].layer)
        ):
            units.append(range(input_index + 1, node.index + 1))
    return units


def _preserves_zero(layer: Layer) -> bool:
    return getattr(layer, "activation", "") != "logistic"  # all others have f(0) = 0


class _ChannelTracer:
    """Assigns an id to each new channel, and merges coupled ids in a union-find structure."""

    UNPRUNABLE_ID = 0  # channels in the set of this id are not prunable

    def __init__(self) -> None:
        self.parents = [self.UNPRUNABLE_ID]

    def trace_node(self, node: Node, inputs: list[Channels]) -> Channels:
        layer, (first_input, *other_inputs) = node.layer, inputs
        if isinstance(layer, Conv):
            return self._trace_convolution(node, layer, first_input)
        if isinstance(layer, layers.Route):
            return self._trace_route(layer, inputs)
        if isinstance(layer, layers.Shortcut):
            return self._trace_shortcut(first_input, other_inputs)
        if isinstance(layer, layers.ScaleChannels) and layer.scale_wh:
            # One factor per cell is shared by all channels.
            self.mark_unprunable(other_inputs[0].ids)
            return first_input
        if isinstance(layer, layers.Sam):
            self.merge_ids(first_input.ids, other_inputs[0].ids)
            return Channels(first_input.ids, first_input.is_zero | other_inputs[0].is_zero)
        if isinstance(layer, CHANNELWISE_LAYERS):
            return first_input
        # Heads, [softmax], [reorg] and [connected] depend on the index of each channel.
        self.mark_unprunable(first_input.ids)
        return self.create_unprunable_channels(node.shape.c)

    def _trace_convolution(self, node: Node, layer: Conv, input_channels: Channels) -> Channels:
        if is_depthwise(node):
            ids = input_channels.ids.repeat(layer.filters // layer.groups)
        else:
            self.mark_unprunable(input_channels.ids[~input_channels.is_zero])
            ids = np.arange(layer.filters) + len(self.parents)
            self.parents += ids.tolist()
            self._couple_groups(input_channels.ids, layer.groups)
            self._couple_groups(ids, layer.groups)
        return Channels(ids, np.ones(len(ids), bool))

    def _trace_route(self, layer: layers.Route, inputs: list[Channels]) -> Channels:
        parts = []
        for ids, is_zero in inputs:
            self._couple_groups(ids, layer.groups)
            channel_slice = layer.get_channel_slice(len(ids))
            parts.append((ids[channel_slice], is_zero[channel_slice]))
        return Channels(*map(np.concatenate, zip(*parts, strict=True)))

    def _trace_shortcut(self, first_input: Channels, addends: list[Channels]) -> Channels:
        is_zero = first_input.is_zero.copy()
        for addend in addends:
            common_count = min(len(first_input.ids), len(addend.ids))
            self.merge_ids(first_input.ids[:common_count], addend.ids[:common_count])
            is_zero[:common_count] &= addend.is_zero[:common_count]
        return Channels(first_input.ids, is_zero)

    def _couple_groups(self, ids: np.ndarray, groups: int) -> None:
        """Couple the channels at the same offset in each of `groups`, so their sizes stay equal."""
        first_group, *other_groups = ids.reshape(groups, -1)
        for group in other_groups:
            self.merge_ids(first_group, group)

    def create_unprunable_channels(self, channel_count: int) -> Channels:
        return Channels(np.full(channel_count, self.UNPRUNABLE_ID), np.zeros(channel_count, bool))

    def mark_unprunable(self, ids: np.ndarray) -> None:
        self.merge_ids(ids, np.full(len(ids), self.UNPRUNABLE_ID))

    def merge_ids(self, ids: np.ndarray, coupled_ids: np.ndarray) -> None:
        for channel_id, coupled_id in zip(ids.tolist(), coupled_ids.tolist(), strict=True):
            self.parents[self.find_root(channel_id)] = self.find_root(coupled_id)

    def find_root(self, channel_id: int) -> int:
        while self.parents[channel_id] != channel_id:
            self.parents[channel_id] = self.parents[self.parents[channel_id]]  # path halving
            channel_id = self.parents[channel_id]
        return channel_id
