"""Selecting the channels to prune: those with the lowest importance per unit of cost.

A channel's importance is the squared first-order estimate of the loss change on its removal:

    Σ over steps (scale · its gradient + bias · its gradient)²

See Molchanov et al., "Importance Estimation for Neural Network Pruning" (2019).
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from darknet_py.compression.channel_pruning import remove_channel_groups, remove_residual_units
from darknet_py.network.channel_groups import find_channel_groups, find_residual_units, is_depthwise
from darknet_py.network.graph import Graph
from darknet_py.network.weights import Weights
from darknet_py.nn.darknet import Darknet

# Memory access costs, as the number of floating-point operations that take the same time.
OUTPUT_VALUE_COST = 200  # writing one value of a layer's output, and reading it again
WEIGHT_COST = 40  # reading one weight

MIN_PRUNABLE_FRACTION = 0.4  # of the total cost; with less, pruning saves too little time
CHANNEL_BLOCK_SIZE = 16  # channels that a processor computes at once; removing fewer saves no time


class CostModel:
    """Estimates inference cost, in floating-point operations, from the layers' channel counts."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        # The input's channel count is last, because its layer index, IMAGE, is -1.
        self.channel_counts = np.array([*(node.shape.c for node in nodes), graph.input.c])
        self._input_indices = np.array([node.inputs[0] for node in nodes])
        self._units = find_residual_units(graph)
        self._is_depthwise = np.array([is_depthwise(node) for node in nodes])
        self._output_costs = np.array([OUTPUT_VALUE_COST * np.prod(node.shape) for node in nodes])
        self._kernel_costs = np.array(
            [1e9 * node.bflops + WEIGHT_COST * node.float_count for node in nodes]
        )

    def __call__(self, channel_counts: np.ndarray) -> np.ndarray:
        """Return (...) costs for (..., layers + 1) counts, ordered as `self.channel_counts`."""
        fractions = channel_counts / self.channel_counts
        output_fractions, input_fractions = (
            fractions[..., :-1],
            np.where(self._is_depthwise, 1, fractions[..., self._input_indices]),
        )
        costs = output_fractions * (self._output_costs + input_fractions * self._kernel_costs)
        for unit in self._units:  # a unit is removed if its first layer has no channels
            costs[..., unit] *= channel_counts[..., unit.start, None] > 0
        return costs.sum(-1)

    def compute_total(self) -> float:
        return float(self(self.channel_counts))


class Pruner:
    """Selects channel groups to drop. Groups that span the same layers form one partition."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.channel_groups, self.cost_model = (
            graph,
            find_channel_groups(graph),
            CostModel(graph),
        )
        group_count = len(self.channel_groups.is_prunable)
        self.is_kept = np.ones(group_count, bool)
        channel_counts = np.zeros((group_count, len(self.cost_model.channel_counts)), np.int32)
        for layer_index, group_ids in self.channel_groups.by_layer.items():
            channel_counts[:, layer_index] = np.bincount(group_ids, minlength=group_count)
        prunable_ids = np.flatnonzero(self.channel_groups.is_prunable)
        # (partitions, layers + 1): the channels that one group of a partition has in each layer
        self._channels_per_group, partition_indices = np.unique(
            channel_counts[prunable_ids], axis=0, return_inverse=True
        )
        self._partitions = [
            prunable_ids[partition_indices.ravel() == index]
            for index in range(len(self._channels_per_group))
        ]
        self._units_by_partition = {
            partition_index: unit
            for unit in find_residual_units(graph)
            for partition_index, row in enumerate(self._channels_per_group)
            if row[unit.start] and not row[: unit.start].any() and not row[unit.stop - 1 :].any()
        }
        self._channel_counts = self.cost_model.channel_counts.copy()
        sizes = np.array([len(group_ids) for group_ids in self._partitions], int)
        min_sizes = [
            0 if index in self._units_by_partition else min(size, CHANNEL_BLOCK_SIZE)
            for index, size in enumerate(sizes)
        ]
        self._min_cost = float(
            self.cost_model(
                self._channel_counts - (sizes - min_sizes).astype(int) @ self._channels_per_group
            )
        )

    @property
    def remaining_fraction(self) -> float:
        """The fraction of the prunable cost that remains."""
        return (float(self.cost_model(self._channel_counts)) - self._min_cost) / (
            self._compute_prunable_cost() or 1
        )

    def _compute_prunable_cost(self) -> float:
        return self.cost_model.compute_total() - self._min_cost

    def drop_groups(self, importance: np.ndarray, target_fraction: float) -> None:
        """Drop blocks of channel groups until `remaining_fraction` <= `target_fraction`."""
        ranked_ids = [ids[importance[ids].argsort(kind="stable")] for ids in self._partitions]
        ranked_ids = [ids[self.is_kept[ids]] for ids in ranked_ids]
        while self.remaining_fraction > target_fraction:
            block_sizes = np.array(
                [self._get_block_size(index, len(ids)) for index, ids in enumerate(ranked_ids)], int
            )
            pruned_counts = self._channel_counts - block_sizes[:, None] * self._channels_per_group
            savings = self.cost_model(self._channel_counts) - self.cost_model(pruned_counts)
            if not (candidate_indices := np.flatnonzero(block_sizes)).size:
                return
            best_index = min(
                candidate_indices,
                key=lambda index: (
                    importance[ranked_ids[index][: block_sizes[index]]].sum() / savings[index]
                ),
            )
            dropped_ids, ranked_ids[best_index] = np.split(
                ranked_ids[best_index], [block_sizes[best_index]]
            )
            self.is_kept[dropped_ids], self._channel_counts = False, pruned_counts[best_index]

    def is_smallest(self) -> bool:
        """Return whether too little of the cost is prunable to reduce the inference time."""
        return (
            self._compute_prunable_cost() < MIN_PRUNABLE_FRACTION * self.cost_model.compute_total()
        )

    def _get_block_size(self, partition_index: int, remaining_count: int) -> int:
        """Return how many of a partition's `remaining_count` groups to drop next.

        The last block is dropped only from a residual unit, which removes the unit.
        """
        if remaining_count > CHANNEL_BLOCK_SIZE:
            return remaining_count % CHANNEL_BLOCK_SIZE or CHANNEL_BLOCK_SIZE
        return remaining_count if partition_index in self._units_by_partition else 0

    def get_removed_units(self) -> list[range]:
        return [
            unit
            for unit in self._units_by_partition.values()
            if not self._channel_counts[unit.start]
        ]

    def get_dropped_channels(self) -> dict[int, np.ndarray]:
        """Map the index of each layer with weights to a boolean mask of its dropped channels."""
        removed_indices = {index for unit in self.get_removed_units() for index in unit}
        return {
            node.index: ~self.is_kept[self.channel_groups.by_layer[node.index]]
            | (node.index in removed_indices)
            for node in self.graph.nodes
            if node.arrays
        }

    def build_pruned_model(self, weights: Weights) -> tuple[Graph, Weights]:
        """Return the network without the dropped channel groups and residual units."""
        is_kept, units = self.is_kept.copy(), self.get_removed_units()
        for unit in units:  # the intermediate graph must have no layer with 0 channels
            is_kept[self.channel_groups.by_layer[unit.start]] = True
        return remove_residual_units(
            *remove_channel_groups(self.graph, weights, self.channel_groups, is_kept), units
        )


class ChannelGates:
    """Accumulates channel importance for a `Pruner`, and zeroes the channels that it drops."""

    def __init__(self, network: Darknet, pruner: Pruner) -> None:
        self.network, self.pruner = network, pruner
        self._group_ids = {
            index: torch.from_numpy(pruner.channel_groups.by_layer[index]).to(
                block.conv.weight.device
            )
            for index, block in network.get_conv_blocks().items()
        }
        self._importance = next(network.parameters()).new_zeros(len(pruner.is_kept))
        self._keep_masks: dict[int, Tensor] = {}

    def _iterate_gate_parameters(self) -> Iterator[tuple[int, Tensor]]:
        """Yield (layer index, scale or bias). Without batch norm, the kernel is the scale."""
        for index, block in self.network.get_conv_blocks().items():
            for parameter in getattr(block, "norm", block.conv).parameters():
                yield index, parameter

    @torch.no_grad()
    def accumulate_importance(self, gradient_scale: Tensor | None = None) -> None:
        """Add this step's squared first-order loss change to each channel group's importance."""
        loss_change = torch.zeros_like(self._importance)
        for index, parameter in self._iterate_gate_parameters():
            if parameter.grad is not None:  # None if the layer's output is unused
                channel_change = (parameter * parameter.grad).reshape(len(parameter), -1).sum(1)
                loss_change.index_add_(0, self._group_ids[index], channel_change)
        if gradient_scale is not None:
            loss_change /= gradient_scale
        self._importance += loss_change.square().nan_to_num(0, 0, 0)  # fp16 gradients can overflow

    def drop_channels(self, target_fraction: float) -> None:
        """Drop the least important groups until `target_fraction` of the prunable cost remains."""
        self.pruner.drop_groups(self._importance.cpu().numpy(), target_fraction)
        self._importance /= 2  # decay, because importance changes as other channels are dropped
        device = self._importance.device
        self._keep_masks = {
            index: torch.from_numpy(~is_dropped).to(device)
            for index, is_dropped in self.pruner.get_dropped_channels().items()
        }

    @torch.no_grad()
    def zero_dropped_channels(self) -> None:
        """Zero the scale and bias of the dropped channels, which an optimizer step updates."""
        for index, parameter in self._iterate_gate_parameters():
            if index in self._keep_masks:
                parameter.mul_(self._keep_masks[index].view(-1, *[1] * (parameter.ndim - 1)))
