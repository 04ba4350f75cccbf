"""The base class of Detector and Classifier: a picklable model with its inference engine."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike
from darknet_py.engines.engine import open_engine
from darknet_py.models.model import ModelLike, open_model
from darknet_py.models.resolver import NamesLike
from darknet_py.network.graph import Graph
from darknet_py.network.sizes import Size


class Runner(ABC):
    """A model and its engine. Pickling stores the model and weights, and recreates the engine."""

    def __init__(
        self,
        model: ModelLike,
        weights: PathLike | None = None,
        *,
        names: NamesLike | None = None,
        size: Size | None = None,
        device: str = "auto",
        engine: str = "auto",
        precision: str = "auto",
    ) -> None:
        """Open a model as `open_model` does, and an engine for it.

        Args:
            model: Any MODEL. A module with hooks or modified layers runs unchanged, in torch.
            weights: A file that overrides the model's weights.
            names: Class names, or a file of them, that override the model's.
            size: The input size, which overrides the cfg's.
            device: "auto", or a torch device.
            engine: "auto", "openvino" or "torch".
            precision: "auto", "fp32", "bf16", "fp16" or "int8".

        Raises:
            DarknetError: The model is invalid or for another task, or an option is unavailable.
        """
        model = open_model(model, weights, names, size, allow_custom=True)
        self._check_graph(model.graph)
        loaded_model, self._options = model.load_into_memory(), (engine, str(device), precision)
        self.graph, self.names, self.has_names = loaded_model.graph, model.labels, bool(model.names)
        self.engine = open_engine(loaded_model, *self._options)
        # The engine has a copy of the weights, so they are read again only for pickling.
        self.model = replace(model, graph=loaded_model.graph)
        self._weights_signature = self._get_weights_signature()

    @abstractmethod
    def _check_graph(self, graph: Graph) -> None:
        """Raise DarknetError unless this class can run `graph`."""

    def __getstate__(self) -> dict[str, Any]:
        if self._get_weights_signature() != self._weights_signature:
            message = "cannot pickle the model: the weights file has changed since it was opened"
            raise DarknetError(self.model.weights_path, message, "reopen the model")
        return vars(self) | {"engine": None, "model": self.model.load_into_memory()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.engine, self._weights_signature = (
            open_engine(self.model, *self._options),
            self._get_weights_signature(),
        )

    def _get_weights_signature(self) -> tuple[int, int] | None:
        path = self.model.weights_path
        return (path.stat().st_size, path.stat().st_mtime_ns) if path and path.exists() else None
