"""`cv2.dnn.Net` for Darknet's files, and the functions that read one."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike
from darknet_py.compat.arguments import create_unsupported_error
from darknet_py.compat.dynamic_shape_model import DynamicShapeModel, open_cfg_and_weights
from darknet_py.compat.opencv_layers import Layer, decode_head_rows, list_layers
from darknet_py.models.model import Model
from darknet_py.nn.devices import get_gpu_device

BATCH_NORM_EPS = 1e-6  # OpenCV's value, which differs from Darknet's
_REMOVED_METHODS = ("quantize", "getInputDetails", "getOutputDetails", "setHalideScheduler")


def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = "", *, bufferCfg: Any = None, bufferModel: Any = b""
) -> Net:
    """Load a network from the paths of a cfg and its weights, or from their bytes."""
    if bufferCfg is not None:
        cfgFile, darknetModel = bufferCfg, bufferModel
    if not isinstance(cfgFile, str | os.PathLike):
        with TemporaryDirectory() as temporary_directory:
            paths = (
                Path(temporary_directory, "buffer.cfg"),
                Path(temporary_directory, "buffer.weights"),
            )
            for path, content in zip(paths, (cfgFile, darknetModel), strict=True):
                path.write_bytes(bytes(content))
            return readNetFromDarknet(*paths)
    if not darknetModel:
        raise DarknetError(
            cfgFile, "the weights are missing", "pass them as the second argument, `darknetModel`"
        )
    model = open_cfg_and_weights(cfgFile, darknetModel, ("thresh", "nms_threshold"))
    return Net(replace(model, weights=model.read_weights().convert_from_eps(BATCH_NORM_EPS)))


def readNet(model: PathLike, config: Any = "", framework: Any = "") -> Any:
    """Load a cfg and its weights, in either order. Delegate other model formats to OpenCV."""
    if not isinstance(config, str | os.PathLike):  # (framework, bufferModel, bufferConfig)
        if str(model).lower() == "darknet":
            return readNetFromDarknet(framework, config)
        return cv2.dnn.readNet(str(model), config, framework)
    suffixes = [Path(path).suffix.lower() for path in (model, config)]
    if framework.lower() != "darknet" and not {".cfg", ".weights"} & {*suffixes}:
        return cv2.dnn.readNet(os.fspath(model), os.fspath(config), framework)
    is_cfg_first = suffixes[0] == ".cfg" or suffixes[1] == ".weights"
    return readNetFromDarknet(*((model, config) if is_cfg_first else (config, model)))


class Net:
    def __init__(self, model: Model) -> None:
        self._network, self.graph = DynamicShapeModel(model, "cpu"), model.graph
        self._layers, self._output_ids = list_layers(model.graph)
        self._input: np.ndarray | None = None
        self._tick_count = 0

    def __getattr__(self, name: str) -> NoReturn:
        if name[0] != "_" and (name in _REMOVED_METHODS or hasattr(cv2.dnn.Net, name)):
            raise create_unsupported_error(f"Net.{name}")
        raise AttributeError(f"Net has no attribute {name!r}")

    def setInput(
        self, blob: np.ndarray, name: str = "", scalefactor: float = 1, mean: Any = 0
    ) -> None:
        batch = np.array(blob, np.float32)
        if np.any(mean):
            batch -= np.pad(np.ravel(mean), (0, 4))[: batch.shape[1], None, None].astype(np.float32)
        self._input = batch if scalefactor == 1 else batch * np.float32(scalefactor)

    def forward(
        self, outputName: str | Sequence[str] = "", *, outBlobNames: Sequence[str] = ()
    ) -> Any:
        """Return the rows of head `outputName` (default: the last), or a tuple for a name list."""
        outputName = outBlobNames or outputName
        if self._input is None:
            raise DarknetError("forward", "the input is not set", "call setInput first")
        if not isinstance(outputName, str):
            return self.compute_outputs(self._input, outputName, suppress=True)
        name = outputName or self.getUnconnectedOutLayersNames()[-1]
        return self.compute_outputs(self._input, [name], suppress=True)[0]

    def compute_outputs(
        self, batch: np.ndarray, names: Sequence[str], suppress: bool
    ) -> tuple[np.ndarray, ...]:
        output_names = self.getUnconnectedOutLayersNames()
        if unknown_names := [name for name in names if name not in output_names]:
            hint = (
                f"request {', '.join(output_names)}; "
                "Darknet(MODEL).module_list has the inner layers"
            )
            raise DarknetError("forward", f"{unknown_names[0]} is not one of the outputs", hint)
        start_tick = cv2.getTickCount()
        maps, grids = self._network(batch)
        if self.graph.heads:
            heads = zip(maps, grids, self.graph.heads, strict=True)
            maps = [
                decode_head_rows(
                    raw_map, *grid, self.graph.get_section_reader(layer_index), suppress
                )
                for raw_map, grid, layer_index in heads
            ]
            maps = [rows[0] if len(rows) == 1 else rows for rows in maps]
        self._tick_count = cv2.getTickCount() - start_tick
        return tuple(maps[output_names.index(name)] for name in names)

    def setPreferableBackend(self, backendId: int) -> None:
        """Do nothing: only the target selects the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Select GPU 0, if available, for a CUDA target, and the CPU for any other target."""
        is_cuda = targetId in (cv2.dnn.DNN_TARGET_CUDA, cv2.dnn.DNN_TARGET_CUDA_FP16)
        self._network = DynamicShapeModel(self._network.model, get_gpu_device(0 if is_cuda else -1))

    def enableWinograd(self, useWinograd: bool) -> None:
        """Do nothing: the engine selects Winograd convolution per layer."""

    def enableFusion(self, fusion: bool) -> None:
        """Do nothing: the engine always fuses layers, which does not change the outputs."""

    def getFLOPS(self, *arguments: Any) -> int:
        """Take (N, C, H, W) or a list of one such shape, after an optional layer id."""
        batch_size, _, height, width = np.ravel(arguments[-1]).tolist()
        layers, _ = list_layers(self.graph.resize_input(width, height))
        selected_layers = [layers[arguments[0]]] if arguments[1:] else layers
        return batch_size * sum(layer.flops for layer in selected_layers)

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._layers)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array(self._output_ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[layer_id].name for layer_id in self._output_ids)

    def getLayerId(self, layer: str) -> int:
        return next(
            (index for index, entry in enumerate(self._layers) if entry.name == layer),
            -1,
        )

    def getLayer(self, layerId: int | str) -> Layer:
        layer_id = self.getLayerId(layerId) if isinstance(layerId, str) else layerId
        if not 0 <= layer_id < len(self._layers):
            raise DarknetError("getLayer", f"layer {layerId} does not exist")
        return self._layers[layer_id]

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """Return the last forward pass's total and per-layer times, in `cv2.getTickCount` ticks.

        Layers are fused, so all the time is attributed to the last layer.
        """
        timings = np.zeros(len(self._layers) - 1)
        timings[-1] = self._tick_count
        return self._tick_count, timings

    def empty(self) -> bool:
        return False
