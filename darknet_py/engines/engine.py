"""The `Engine` protocol, and the selection of an engine for a model."""

from importlib.util import find_spec
from typing import Protocol

import numpy as np

from darknet_py.base.dependency_errors import require_modules
from darknet_py.base.errors import DarknetError
from darknet_py.models.model import Model
from darknet_py.network.graph import Graph
from darknet_py.nn.devices import FLOAT_PRECISIONS, choose_device
from darknet_py.yolo.candidates import Selection

ENGINES = ("auto", "torch", "openvino")
PRECISIONS = ("auto", *FLOAT_PRECISIONS, "int8")


class NotFiniteError(DarknetError):
    """The network's output has NaN or infinite values. The cause is the model, not the image."""


class Engine(Protocol):
    name: str
    precision: str
    batch_size: int  # the number of images that it should get at once, if there are many

    def __call__(self, batch: np.ndarray, throughput: bool = False) -> list[np.ndarray]:
        """Return float32 (N, C, H, W) maps for an (N, H, W, C) uint8 RGB `batch`. Thread-safe.

        With `throughput`, optimize for many images instead of the latency of each.
        """
        ...


class DeviceEngine(Engine, Protocol):
    """An engine with a `batch_size` above 1, whose maps are expensive to copy."""

    def select_predictions(
        self, batch: np.ndarray, conf: float
    ) -> list[tuple[Selection, ...]] | None:
        """Run the network, and return only each image's predictions with objectness > `conf`.

        Return None if an output is not finite.
        """
        ...


def open_engine(
    model: Model,
    engine: str = "auto",
    device: str = "auto",
    precision: str = "auto",
    has_uint8_input: bool = True,
) -> Engine:
    """Create an engine. Without `has_uint8_input`, its input is (N, C, H, W) float32."""
    for parameter_name, value, supported_values in (
        ("engine", engine, ENGINES),
        ("precision", precision, PRECISIONS),
    ):
        if value not in supported_values:
            raise DarknetError(
                parameter_name, f"expected one of {', '.join(supported_values)}, got {value!r}"
            )
    if precision == "int8" and not model.export_path:
        hint = "run `darknet-py convert MODEL int8.onnx --precision int8 --images DIRECTORY`"
        raise DarknetError("precision", "int8 requires a calibrated model", hint)
    if model.module and engine == "openvino":
        raise DarknetError("engine", "a module with hooks or changed layers runs only in torch")
    if model.module:
        from darknet_py.engines.torch_engine import ModuleEngine

        return ModuleEngine(model.module, device, precision)
    if engine == "auto":
        has_openvino = find_spec("openvino") is not None
        is_openvino_preferred = model.export_path or (
            has_openvino and choose_device(device) == "cpu"
        )
        engine = "openvino" if is_openvino_preferred else "torch"
    if engine == "torch":
        require_modules("engine", "the torch engine", "torch")
        from darknet_py.engines.torch_engine import TorchEngine

        return TorchEngine(model, device, precision)
    require_modules("engine", "the openvino engine", "openvino")
    if device not in ("auto", "cpu"):
        raise DarknetError("device", f"expected cpu for the openvino engine, got {device}")
    from darknet_py.engines.openvino_engine import OpenVinoEngine

    return OpenVinoEngine(model, precision, has_uint8_input)


def require_finite(maps: list[np.ndarray], graph: Graph, precision: str) -> None:
    """Raise NotFiniteError if any of `maps` has a NaN or an infinite value.

    NaN passes no threshold, so the result would otherwise be that of an image without objects.
    """
    if not all(np.isfinite(raw).all() for raw in maps):
        raise create_not_finite_error(graph, precision)


def create_not_finite_error(graph: Graph, precision: str) -> NotFiniteError:
    hint = "the weights have diverged" if precision == "fp32" else "use --precision fp32"
    return NotFiniteError(
        graph.config.source, f"the network's {precision} outputs are not finite", hint
    )
