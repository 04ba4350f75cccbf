"""The graph as an nn.Module, with one entry of an nn.ModuleList for each layer of the cfg."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from darknet_py.base.atomic_write import write_files
from darknet_py.base.errors import DarknetError, handle_errors, log
from darknet_py.base.files import PathLike
from darknet_py.models.model import (
    Model,
    ModelLike,
    adapt_weights_to_cfg,
    build_model,
    open_model,
    read_checked_names,
)
from darknet_py.models.pretrained_weights import load_pretrained_model, transfer_weights
from darknet_py.models.resolver import (
    TORCH_SUFFIXES,
    ModelParts,
    NamesLike,
    find_model,
    is_weights_source,
)
from darknet_py.models.run_directory import find_run
from darknet_py.models.state_dict import from_state_dict, get_state_keys
from darknet_py.models.training_metadata import (
    get_metadata_writers,
    read_metadata_file,
    read_run_metadata,
)
from darknet_py.network.graph import INPUT_INDEX, Graph
from darknet_py.network.layers import Shape
from darknet_py.network.sizes import Size
from darknet_py.network.weights import Header, Weights, fold_batch_norm
from darknet_py.nn.modules import MODULES, ConvBlock
from darknet_py.nn.torch_devices import get_memory_format

OBJECT_PRIOR = 0.01  # the initial objectness of every prediction of an untrained head


class Darknet(nn.Module):
    """A cfg's network, in which `module_list[i]` is layer i.

    Args:
        model: A cfg or a bundled name, for random weights; or a .weights file, a .pt file or a
            run directory, whose weights are loaded.
        weights: A weights file to load instead.
        names: Class names, or a file of them.
        size: The input size, which overrides the cfg's.

    Raises:
        DarknetError: The cfg, the weights or the names are invalid, or do not match.
    """

    def __init__(
        self,
        model: ModelLike | Graph,
        weights: PathLike | None = None,
        *,
        names: NamesLike | None = None,
        size: Size | None = None,
    ) -> None:
        super().__init__()
        model = _resolve_model(model, weights, names, size)
        self.graph, self.names, self.header = model.graph, model.names, Header()
        self._cfg_graph, self._run = model.cfg_graph or model.graph, model.run
        self._metadata = model.metadata
        nodes = self.graph.nodes
        self.module_list = nn.ModuleList(MODULES[type(node.layer)](node) for node in nodes)
        self._last_consumer_indices = {
            source: node.index for node in nodes for source in node.inputs
        }
        self._valid_shapes: set[tuple[int, ...]] = {self.graph.input}
        self._original_layers = self._describe_modules()
        self._initialize_head_biases()
        if model.weights is not None:
            self.set_weights(model.read_weights())

    def forward(self, x: Tensor) -> list[Tensor]:
        """Run the network.

        Args:
            x: (N, C, H, W) RGB images in 0..1.

        Returns:
            Each head's raw feature map, or the last layer's output if there is no head.

        Raises:
            DarknetError: The network does not accept the shape of `x`.
        """
        if not torch.compiler.is_compiling():  # the check would fix the size in a traced graph
            self._check_input(x)
        maps = {INPUT_INDEX: x}
        for node, module in zip(self.graph.nodes, self.module_list, strict=True):
            maps[node.index] = module(*(maps[source] for source in node.inputs))
            for source in node.inputs:
                if self._last_consumer_indices[source] == node.index:
                    maps.pop(source, None)  # frees its memory
        return [maps[node.index] for node in self.graph.outputs]

    def load_weights(self, path: PathLike, partial: bool = False) -> None:
        """Load a weights file.

        Args:
            path: The weights file.
            partial: Load only the layers that match, and leave the rest unchanged. This is for a
                backbone such as darknet53.conv.74, or for a model with different classes.

        Raises:
            DarknetError: The file is invalid or, without `partial`, does not match the cfg.
        """
        if partial:
            self.load_pretrained(
                load_pretrained_model(Path(path), ModelParts(self.graph.config, self.names))
            )
        else:
            model = Model(self._cfg_graph, weights=Path(path)).load_into_memory()
            self.set_weights(model.read_weights())
            self.graph = model.graph  # with the mask that the weights were trained with
            self._run = find_run(Path(path).parent) or self._run
            self._metadata = read_metadata_file(Path(path))

    def load_pretrained(self, pretrained: Model) -> None:
        """Copy the weights of `pretrained` into the layers that match."""
        self.set_weights(
            transfer_weights(pretrained, Model(self.graph, self.names, self.get_weights()))
        )

    def save_weights(self, path: PathLike) -> None:
        """Write the weights in Darknet's .weights format.

        Args:
            path: The output file.

        Raises:
            DarknetError: `path` has a torch or ONNX suffix, or a layer differs from the cfg.
        """
        if Path(path).suffix.lower() in (*TORCH_SUFFIXES, ".onnx"):
            raise DarknetError(
                path, "save_weights writes only the .weights format", "use convert(model, path)"
            )
        if change := self._find_layer_change():
            raise self._create_mismatch_error(change)
        weights = self.get_weights()
        if self.graph is not self._cfg_graph:
            weights = adapt_weights_to_cfg(weights, self.graph, self._cfg_graph)
        metadata = self._metadata or read_run_metadata(self._run)
        write_files({Path(path): weights.save} | get_metadata_writers(metadata, Path(path)))

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        state = self.state_dict()
        for index, arrays in weights.layers.items():
            for name, key in get_state_keys(self.graph.nodes[index]).items():
                state[key].copy_(torch.from_numpy(arrays[name]).reshape(state[key].shape))
        self.header = weights.header

    def get_weights(self) -> Weights:
        """Return the weights as arrays, which on the CPU may share memory with the module."""
        try:
            return from_state_dict(self.state_dict(), self.graph, self.header)
        except ValueError as error:
            raise self._create_mismatch_error(error) from error

    def create_snapshot(self, allow_custom: bool = False) -> ModelParts:
        """Return the cfg, the names and a copy of the weights, for use as a MODEL argument.

        Args:
            allow_custom: If the module differs from its cfg, return it instead of its weights.

        Raises:
            DarknetError: The module differs from its cfg, and `allow_custom` is False.
        """
        parts = ModelParts(self.graph.config, self.names, run=self._run, metadata=self._metadata)
        if change := self._find_layer_change() or self._find_custom_code():
            if allow_custom:
                return replace(parts, module=self)
            raise self._create_mismatch_error(change)
        weights = self.get_weights().copy()
        weights.check_values("model")
        return replace(parts, weights=weights)

    def get_conv_blocks(self) -> dict[int, ConvBlock]:
        """Return the convolutional and connected layers, by layer index."""
        return {
            index: module
            for index, module in enumerate(self.module_list)
            if isinstance(module, ConvBlock)
        }

    def fold_batch_norm(self) -> Self:
        """Merge each batch norm into its convolution. The result is for inference only."""
        weights = self.get_weights()
        for index, block in self.get_conv_blocks().items():
            if hasattr(block, "norm"):
                kernel, bias = map(torch.from_numpy, fold_batch_norm(weights.layers[index]))
                block.conv.weight = nn.Parameter(kernel.view_as(block.conv.weight))
                block.conv.bias = nn.Parameter(bias)
                del block.norm
        return self.eval()

    def move_to_device(self, device: torch.device) -> Self:
        """Move the module to `device`, in the memory format for that device."""
        return self.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]

    @torch.no_grad()
    def _initialize_head_biases(self) -> None:
        """Bias the heads to background, the usual target, to avoid large initial gradients."""
        for index, head in self.graph.heads.items():
            if key := get_state_keys(self.graph.nodes[index - 1]).get("bias"):
                bias = (
                    self.get_parameter(key).view(len(head.mask), head.values_per_prediction).zero_()
                )
                bias[:, head.layout.objectness] = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
                bias[:, head.layout.classes] = -math.log(max(head.classes - 1, 0.1))

    def _check_input(self, x: Tensor) -> None:
        shape = tuple(map(int, x.shape[1:]))
        if shape not in self._valid_shapes:
            if len(shape) != 3 or shape[0] != self.graph.input.c:
                message = f"expected an (N, {self.graph.input.c}, H, W) input, got {tuple(x.shape)}"
                raise DarknetError(self.graph.config.source, message)
            self.graph.resize_input(*Shape(*shape).size)  # raises if layer shapes mismatch
            self._valid_shapes.add(shape)

    def _describe_modules(self) -> dict[str, str]:
        """Describe each submodule's computation. SyncBatchNorm and `inplace` do not change it."""
        return {
            name: f"norm {module.eps}"
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)
            else f"{type(module)} {re.sub('(, )?inplace=True', '', module.extra_repr())}"
            for name, module in self.module_list.named_modules()
        }

    def _find_layer_change(self) -> str | None:
        changes = self._describe_modules().items() ^ self._original_layers.items()
        return f"module_list.{min(changes)[0]} was added, removed or changed" if changes else None

    def _find_custom_code(self) -> str | None:
        if type(self).forward is not Darknet.forward:
            return "its class overrides forward"
        for name, module in self.named_modules():
            if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
                return f"{name or 'the module'} has a forward hook or a replaced forward method"
        return None

    def _create_mismatch_error(self, reason: object) -> DarknetError:
        hint = "saving, conversion and training use the cfg; undo the change, or make it in the cfg"
        return DarknetError(self.graph.config.source, f"the module differs from it: {reason}", hint)


def _resolve_model(
    model: ModelLike | Graph, weights: PathLike | None, names: NamesLike | None, size: Size | None
) -> Model:
    """Return the model, with weights only if `model` or `weights` specifies them."""
    if isinstance(model, Graph):
        model = Model(model)
    if isinstance(model, Model):
        model = open_model(model, weights, names, size)
        return (
            model.load_into_memory() if model.weights is not None or model.bundled_name else model
        )
    if weights is not None or not isinstance(model, str | os.PathLike) or is_weights_source(model):
        return open_model(model, weights, names, size).load_into_memory()
    parts = replace(
        find_model(model, None, names, size), weights=None, bundled_name="", metadata=None
    )
    if names is not None:
        return build_model(parts)
    # A cfg that was edited for new classes may still have its old .names file.
    model = build_model(replace(parts, names=None))
    with handle_errors(
        lambda error: log.warning("%s; using numeric class names", replace(error.problem, hint=""))
    ):
        return replace(model, names=read_checked_names(parts.names, model.graph))
    return model


def unwrap_model(model: nn.Module) -> Darknet:
    """Return the Darknet module in `model`, which may be a DDP or torch.compile wrapper."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, Darknet):
                return module
    raise DarknetError(
        "model",
        f"expected a Darknet module, got {type(model).__name__}",
        "create one with Darknet(MODEL)",
    )
