"""An opened model: its graph, its class names, and its weights or their path."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from darknet_py.base.errors import DarknetError, Problem, log, report_problems
from darknet_py.base.files import PathLike
from darknet_py.models.names import Names, create_numeric_names, read_names
from darknet_py.models.resolver import (
    ModelParts,
    ModelSource,
    NamesLike,
    detect_model_file_type,
    find_model,
)
from darknet_py.models.run_directory import Run
from darknet_py.models.training_metadata import TrainingMetadata, read_run_metadata
from darknet_py.models.weights_registry import OFFICIAL_WEIGHTS, fetch_official_weights
from darknet_py.network.file_types import EXPORTED_TYPES, FileType
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.sizes import Size

if TYPE_CHECKING:  # `info` imports neither NumPy nor torch
    from darknet_py.models.torch_files import TorchFile
    from darknet_py.network.weights import Weights


@dataclass(frozen=True)
class Model:
    """The complete description of a model, which an engine or a `Darknet` module runs."""

    graph: Graph
    names: Names | None = None
    weights: Path | TorchFile | Weights | None = None
    bundled_name: str = ""
    names_path: Path | None = None
    run: Run | None = None  # the training run that produced it
    module: Any = None  # a `Darknet` module with hooks or changed layers, run unmodified
    cfg_graph: Graph | None = None  # the cfg file's graph, if `graph` has a corrected mask
    metadata: TrainingMetadata | None = None  # stored with the weights

    @cached_property
    def training_metadata(self) -> TrainingMetadata:
        """The hashes and the scale of the training images. It is empty if they are unknown."""
        return self.metadata or read_run_metadata(self.run)

    @property
    def files(self) -> list[Path]:
        """The paths of the source files, which no command may overwrite."""
        paths = [Path(self.graph.config.source), self.names_path, self.weights_path]
        if self.export_path and detect_model_file_type(self.export_path) == FileType.OPENVINO:
            paths.append(self.export_path.with_suffix(".bin"))
        return [path for path in paths if path]

    @property
    def labels(self) -> Names:
        """The class names, or the class ids as strings if `names` is None."""
        return self.names or create_numeric_names(self.graph.classes)

    @property
    def weights_path(self) -> Path | None:
        return (
            self.weights if isinstance(self.weights, Path) else getattr(self.weights, "path", None)
        )

    @cached_property
    def export_path(self) -> Path | None:
        if (
            isinstance(self.weights, Path)
            and detect_model_file_type(self.weights) in EXPORTED_TYPES
        ):
            return self.weights
        return None

    def read_weights(self) -> Weights:
        """Read the weights, downloading a bundled network's if they are not cached.

        Returns:
            The arrays of each layer. Weights that are already in memory are not copied.

        Raises:
            DarknetError: The weights are missing, corrupt, in an export, or do not match the
                graph, or the download fails.
        """
        from darknet_py.network.weights import Weights, read_weights

        source = self.weights
        if source is None and self.bundled_name:
            source = fetch_official_weights(self.bundled_name)
        if source is None:
            cfg_path = Path(self.graph.config.source)
            hint = f"pass --weights FILE, or put {cfg_path.stem}.weights in the cfg's directory"
            raise DarknetError(cfg_path, "no weights were found for this cfg", hint)
        if isinstance(source, Weights):
            return source
        if not isinstance(source, Path):
            return source.read_weights(self.graph)
        if self.export_path:
            hint = "use the .cfg and .weights that it was converted from"
            raise DarknetError(
                source, "an exported file can only be run, and only by openvino", hint
            )
        if detect_model_file_type(source) == FileType.TORCH:
            from darknet_py.models.torch_files import TorchFile

            return TorchFile(source).read_weights(self.graph)
        return read_weights(source, self.graph)

    def load_into_memory(self, correct_mask: bool = True) -> Model:
        """Return the model with its weights in memory, and the mask that they were trained with.

        Args:
            correct_mask: Replace the cfg's mask=0,1,2 with 1,2,3 for the official yolov3-tiny
                weights. If False, only log a warning.

        Returns:
            A new model, or this one if it is an export or a custom module.

        Raises:
            DarknetError: `read_weights` fails.
        """
        if self.export_path or self.module:
            return self
        weights = self.read_weights()
        model = replace(self, weights=weights)
        if (head_index := _find_incorrect_mask(self.graph, weights)) is None:
            return model
        location = self.graph.get_section_reader(head_index).format_location("mask")
        if not correct_mask:
            message = "%s: the official yolov3-tiny weights were trained with mask=1,2,3"
            log.warning(f"{message}, and are more accurate with it", location)
            return model
        message = "%s: using mask=1,2,3, with which the official yolov3-tiny weights were trained"
        log.warning(message, location)
        graph = build_graph(self.graph.config.replace_values({(head_index + 1, "mask"): "1,2,3"}))
        return replace(model, graph=graph, cfg_graph=self.graph)


type ModelLike = ModelSource | Model


def open_model(
    model: ModelLike,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    *,
    allow_custom: bool = False,
) -> Model:
    """Open a model: `find_model` locates its parts, and `build_model` checks them.

    Args:
        model: A bundled name, a .cfg, .weights, .pt, .onnx or .xml file, a run or a module.
        weights: A file that overrides the model's weights.
        names: Class names, or a file of them, that override the model's.
        size: An input size that overrides the cfg's.
        allow_custom: Accept a module with hooks or changed layers, which only torch can run.

    Returns:
        The model. `Model.read_weights` reads its weights on demand.

    Raises:
        DarknetError: A part is missing or invalid, or does not match another.
    """
    if not isinstance(model, Model):
        return build_model(find_model(model, weights, names, size, allow_custom))
    if any(part is not None for part in (weights, names, size)):
        raise DarknetError(
            "model",
            "cannot override the weights, names or size of a model that is already open",
            "pass them to the open_model call that opens it",
        )
    return model


def build_model(parts: ModelParts, problems: list[Problem] | None = None) -> Model:
    """Build the graph and read the names. Append recoverable errors to `problems`, if passed."""
    graph = build_graph(parts.config, problems)
    if problems is None:
        report_problems(graph.problems)
    names_path = parts.names if isinstance(parts.names, Path) else None
    # Weights and run files are read on demand, when the working directory may have changed.
    model = Model(
        graph,
        None,
        parts.weights.absolute() if isinstance(parts.weights, Path) else parts.weights,
        parts.bundled_name,
        names_path,
        parts.run and Run(parts.run.directory.absolute()),
        parts.module,
        metadata=parts.metadata,
    )
    try:
        return replace(model, names=read_checked_names(parts.names, graph))
    except DarknetError as error:
        if problems is not None:
            problems.append(error.problem)
            return model
        if parts.weights is not None:
            model.load_into_memory()  # mismatched weights are the root cause, so they raise first
        raise


def read_checked_names(source: NamesLike | None, graph: Graph) -> Names | None:
    """Read the class names in `source`. Raise DarknetError unless there are `graph.classes`."""
    if source is None:
        return None
    names = read_names(source, graph.classes)
    if len(names) != graph.classes:
        location = source if isinstance(source, Path) else "names"
        cfg_location = (
            graph.get_section_reader(min(graph.heads)).format_location("classes")
            if graph.heads
            else graph.config.source
        )
        message = f"expected {graph.classes} class names to match {cfg_location}, got {len(names)}"
        hint = "pass the model's names file with --names, one name per line"
        raise DarknetError(location, message, hint)
    return names


def _find_incorrect_mask(graph: Graph, weights: Weights) -> int | None:
    """Return the index of the head with mask=0,1,2 if `weights` are the official yolov3-tiny's.

    Upstream cfgs have that mask, but those weights were trained with mask=1,2,3.
    """
    if len(graph.heads) != 2:
        return None
    index, head = list(graph.heads.items())[1]
    is_candidate = head.mask == (0, 1, 2) and len(head.anchors) == 6 and head.classes == 80
    return (
        index
        if is_candidate and weights.compute_sha256() == OFFICIAL_WEIGHTS["yolov3-tiny"].sha256
        else None
    )


def adapt_weights_to_cfg(weights: Weights, graph: Graph, cfg_graph: Graph) -> Weights:
    """Return weights that give the same boxes under `cfg_graph` as `weights` give under `graph`.

    A .weights file cannot store a corrected mask. A box's size is anchor * exp(t), so adding
    log(trained anchor / cfg anchor) to the bias of t compensates exactly for the cfg's mask.
    """
    if _find_incorrect_mask(cfg_graph, weights) is not None:  # loading corrects the mask again
        return weights
    message = "%s: the saved weights are adapted to this cfg's mask=0,1,2, and require it"
    log.warning(message, cfg_graph.config.source)
    weights, (index, head) = weights.copy(), list(graph.heads.items())[1]
    bias = weights.layers[index - 1]["bias"].reshape(len(head.mask), -1)
    for row, anchor, cfg_anchor in zip(
        bias, head.masked_anchors, cfg_graph.heads[index].masked_anchors, strict=True
    ):
        row[2:4] += [
            math.log(side / cfg_side) for side, cfg_side in zip(anchor, cfg_anchor, strict=True)
        ]
    return weights
