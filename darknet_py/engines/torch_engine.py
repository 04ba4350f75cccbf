"""The engine for GPUs, and for CPUs without OpenVINO: the torch model, with batch norm folded."""

import math
import threading
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from darknet_py.base.errors import DarknetError
from darknet_py.base.native_threads import FIRST_USE_LOCK, serialize_first_call
from darknet_py.engines.device_selection import DeviceSelector
from darknet_py.models.model import Model
from darknet_py.network.graph import Graph
from darknet_py.nn.darknet import Darknet
from darknet_py.nn.devices import choose_detection_precision
from darknet_py.nn.torch_devices import (
    DTYPES,
    convert_to_input,
    disable_tf32,
    get_free_gpu_bytes,
    get_native_precisions,
    limit_torch_threads,
    open_device,
)
from darknet_py.yolo.box_coder import make_head_grids
from darknet_py.yolo.candidates import Selection

MAX_BATCH_SIZE = 32
SHARED_MEMORY_BYTES = 4 << 30  # assumed to be free on a GPU that uses the main memory
_MPS_LOCK = threading.Lock()  # calls from several threads abort the process (pytorch#167541)
_MODULE_LOCK = threading.Lock()  # held while a caller's module is switched to evaluation mode


class TorchEngine:
    name = "torch"

    def __init__(self, model: Model, device: str, precision: str) -> None:
        with FIRST_USE_LOCK, _MPS_LOCK if device.startswith("mps") else limit_torch_threads():
            self._load_network(model, device, precision)

    def _load_network(self, model: Model, device: str, precision: str) -> None:
        self.device = open_device(device)
        self.precision = choose_detection_precision(
            precision, get_native_precisions(self.device), model.graph
        )
        weights = model.read_weights()
        with torch.random.fork_rng([]):  # creating layers must not change the caller's RNG state
            network = Darknet(model.graph)
        network.set_weights(weights)
        self._network = (
            network.fold_batch_norm().to(DTYPES[self.precision]).move_to_device(self.device)
        )
        self._selector, self.batch_size = DeviceSelector(make_head_grids(model.graph)), 1
        if self.device.type != "cpu":
            self.batch_size = _choose_batch_size(model.graph, self.device, DTYPES[self.precision])

    @serialize_first_call
    @torch.inference_mode()
    def __call__(self, batch: np.ndarray, throughput: bool = False) -> list[np.ndarray]:
        with self._get_device_context():
            return [raw.float().contiguous().cpu().numpy() for raw in self._compute_maps(batch)]

    @serialize_first_call
    @torch.inference_mode()
    def select_predictions(
        self, batch: np.ndarray, conf: float
    ) -> list[tuple[Selection, ...]] | None:
        with self._get_device_context():
            return self._selector(self._compute_maps(batch), conf)

    def _compute_maps(self, batch: np.ndarray) -> list[torch.Tensor]:
        images, dtype = (
            torch.from_numpy(np.require(batch, requirements=["C", "W"])),
            DTYPES[self.precision],
        )
        if images.is_floating_point():
            return self._network(images.to(self.device, dtype))
        return self._network(convert_to_input(images, self.device, dtype))

    def _get_device_context(self) -> AbstractContextManager:
        """Return the context manager that a forward pass requires on this device type."""
        if self.device.type == "cuda":
            return disable_tf32() if self.precision == "fp32" else nullcontext()
        return _MPS_LOCK if self.device.type == "mps" else limit_torch_threads()


def _choose_batch_size(graph: Graph, device: torch.device, dtype: torch.dtype) -> int:
    """Return how many images fit in a quarter of the free memory, since batches overlap."""
    free_bytes = get_free_gpu_bytes(device) if device.type == "cuda" else SHARED_MEMORY_BYTES
    # A layer needs its input, its output, a workspace and the maps that later layers will read.
    image_bytes = 4 * dtype.itemsize * max(math.prod(node.shape) for node in graph.nodes)
    return min(max(free_bytes // 4 // image_bytes, 1), MAX_BATCH_SIZE)


class ModuleEngine:
    """Runs the caller's module itself, with its hooks, on its device and in its dtype."""

    name, batch_size = "torch", 1

    def __init__(self, module: Darknet, device: str, precision: str) -> None:
        self._module, parameter = module, next(module.parameters())
        self.precision = (
            str(parameter.dtype).replace("torch.bfloat", "bf").replace("torch.float", "fp")
        )
        is_other_device = (
            device != "auto"
            and torch.empty(0, device=open_device(device)).device != parameter.device
        )
        if is_other_device or precision not in ("auto", "fp32", self.precision):
            message = f"a customized module runs only on {parameter.device} in {self.precision}"
            raise DarknetError("model", message, "move or convert it with model.to()")

    @torch.no_grad()
    def __call__(self, batch: np.ndarray, throughput: bool = False) -> list[np.ndarray]:
        parameter = next(self._module.parameters())
        images = convert_to_input(
            torch.tensor(batch), parameter.device, parameter.dtype
        ).contiguous()
        with _MODULE_LOCK, limit_torch_threads(), disable_tf32():
            modes = {module: module.training for module in self._module.modules()}
            try:
                return [raw.float().numpy(force=True) for raw in self._module.eval()(images)]
            finally:
                for module, is_training in modes.items():
                    module.training = is_training
