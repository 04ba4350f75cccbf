"""PyTorch files: this package's .pt, with a complete model, and other ports' state dicts."""

import struct
from pathlib import Path
from typing import Any

import torch

from darknet_py.base.atomic_write import write_atomically
from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import (
    check_format_version,
    parse_record,
)
from darknet_py.models.names import Names, clean_names, format_name_list
from darknet_py.models.state_dict import (
    from_state_dict,
    infer_class_count,
    read_layers_in_order,
    to_state_dict,
)
from darknet_py.models.torch_loader import load_torch_file
from darknet_py.models.training_metadata import TrainingMetadata
from darknet_py.network.config import Config
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.graph import Graph
from darknet_py.network.weights import Header, Weights
from darknet_py.network.weights_matcher import align_layers

FORMAT = 1
ULTRALYTICS_EPS = 1e-4  # earlier versions used Darknet's eps; a file does not record which
_STATE_KEYS = ("state_dict", "model", "model_state_dict")


def save_torch_file(content: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch's zip writer raises this for a failed write
            raise DarknetError(
                path, "the file could not be written completely", "is the disk full?"
            ) from error


class TorchFile:
    """A .pt or .pth file, loaded once."""

    def __init__(self, path: Path, batch_norm_eps: float | None = None) -> None:
        self.path, self._content, self.batch_norm_eps = path, load_torch_file(path), batch_norm_eps
        if "checkpoint_format" in self._content:
            hint = "use its directory as the model"
            raise DarknetError(path, "expected a model, got a checkpoint for --resume", hint)

    @property
    def has_cfg(self) -> bool:
        """Whether the file is in this package's format, rather than a plain state dict."""
        return "darknet_py_format" in self._content

    def read_description(self) -> tuple[Config, Names | None]:
        content = self._content
        check_format_version(self.path, content["darknet_py_format"], FORMAT)
        try:
            config = Config(content["cfg"], str(self.path), content["cfg_encoding"])
            config.encode()
            return config, clean_names(parse_record(content["names"], list[str], self.path)) or None
        except (LookupError, TypeError, ValueError) as error:
            raise DarknetError(self.path, f"the file is corrupt: {error!r}") from error

    def read_metadata(self) -> TrainingMetadata | None:
        document = self._content.get("training")
        return None if document is None else TrainingMetadata.from_dict(document, self.path)

    def read_weights(self, graph: Graph) -> Weights:
        """Return the weights of every layer of `graph`, found by their keys."""
        try:
            header = Header(**self._content.get("header", {}))
            header.pack_bytes()
        except (TypeError, struct.error) as error:
            raise DarknetError(self.path, f"the file is corrupt: {error}") from error
        try:
            return self._adjust_weights(from_state_dict(self._state, graph, header))
        except (ValueError, TypeError, AttributeError) as error:
            cause, hint = self._explain_mismatch(graph, str(error))
            message = f"the weights do not match {graph.config.source}: {cause}"
            raise DarknetError(self.path, message, hint) from error

    def read_related_weights(self, graph: Graph) -> tuple[Graph, Weights]:
        """Return `graph` with this file's class count, and the layers that correspond to it."""
        weights = self._adjust_weights(read_layers_in_order(self._state))
        if class_count := infer_class_count(weights, graph):
            graph = rebuild_with_classes(graph, class_count)
        pairs = align_layers(weights.array_shapes, graph.array_shapes).items()
        layers = {}
        for index, source_index in pairs:
            arrays, shapes = weights.layers[source_index], graph.nodes[index].arrays
            if arrays.keys() == shapes.keys():
                layers[index] = {name: arrays[name] for name in shapes}  # in the file's order
        return graph, Weights(layers)

    @property
    def _state(self) -> dict[str, Any]:
        states = (self._content.get(key) for key in _STATE_KEYS)
        return next((state for state in states if isinstance(state, dict)), self._content)

    def _explain_mismatch(self, graph: Graph, key_error: str) -> tuple[str, str]:
        """Return the cause of a mismatch and a hint. `key_error` is about the first wrong key."""
        weights = read_layers_in_order(self._state)
        partial_hint = "`train --weights` and load_weights(partial=True) take the layers that fit"
        cfg_hint = (
            "pass the cfg that it was trained with as the model, and this file with --weights"
        )
        shapes = list(weights.array_shapes.values())
        if not shapes:
            keys = format_name_list([str(key) for key in self._state])
            return f"the file has no layers, only {keys}", "save the model's state_dict()"
        if len(shapes) != len(graph.array_shapes):
            return (
                f"expected {len(graph.array_shapes)} layers with weights, got {len(shapes)}",
                cfg_hint,
            )
        if (class_count := infer_class_count(weights, graph)) not in (None, graph.classes):
            cause = f"they are for {class_count} classes, and the cfg has {graph.classes}"
            return cause, f"write a cfg with `cfg --classes {class_count}`; {partial_hint}"
        for (index, expected), actual in zip(graph.array_shapes.items(), shapes, strict=True):
            if expected != actual:
                return f"expected {expected} for layer {index}, got {actual}", cfg_hint
        return f"the shapes fit, but the keys are those of another port ({key_error})", partial_hint

    def _adjust_weights(self, weights: Weights) -> Weights:
        """Check the values, and convert them from the batch norm epsilon of another port."""
        eps = self.batch_norm_eps
        if eps is None and any(".BatchNorm2d." in key for key in map(str, self._state)):
            eps = ULTRALYTICS_EPS
            log.warning(
                "%s: assuming batch norm eps=1e-4, as in the last ultralytics/yolov3\n"
                "hint: if its models.py sets no eps, run `convert` with --batch-norm-eps 1e-5",
                self.path,
            )
        weights = weights if eps is None else weights.convert_from_eps(eps)
        weights.check_values(self.path)
        return weights


def write_torch_file(
    path: Path, graph: Graph, names: Names | None, metadata: TrainingMetadata, weights: Weights
) -> None:
    content = {
        "darknet_py_format": FORMAT,
        "cfg": graph.config.text,
        "cfg_encoding": graph.config.encoding,
        "names": list(names or ()),
        "training": metadata.to_dict(),
        "header": vars(weights.header),
        "state_dict": to_state_dict(weights, graph),
    }
    save_torch_file(content, path)
