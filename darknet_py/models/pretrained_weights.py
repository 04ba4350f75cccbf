"""Loading the weights of a related network, and transferring its compatible layers."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.base.errors import DarknetError, log
from darknet_py.models.model import Model, open_model, read_checked_names
from darknet_py.models.names import find_name
from darknet_py.models.resolver import ModelParts, detect_model_file_type, find_model
from darknet_py.models.torch_files import TorchFile
from darknet_py.models.weights_registry import OFFICIAL_WEIGHTS
from darknet_py.network.config_edits import set_classes
from darknet_py.network.file_types import EXPORTED_TYPES, FileType
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.heads import Head
from darknet_py.network.weights import Arrays, Weights, read_related_weights, read_weights
from darknet_py.network.weights_matcher import align_layers
from darknet_py.yolo.boxes import compute_shape_iou

SUPPRESSED_LOGIT = -20  # its probability is below any threshold, and its gradient is negligible


def load_pretrained_model(source: Path | TorchFile | Weights, default_parts: ModelParts) -> Model:
    """Load the weights of any related network. `default_parts` supplies a missing cfg or names."""
    if isinstance(source, Path):
        file_type = detect_model_file_type(source) if source.is_file() else None
        if file_type in (None, *EXPORTED_TYPES):  # a run directory, a bundled name or invalid input
            return open_model(source).load_into_memory()
        if file_type != FileType.TORCH:
            return _apply_official_config(
                _load_with_sibling_cfg(source) or _load_by_file_size(source, default_parts)
            )
        source = TorchFile(source)
    if isinstance(source, TorchFile) and source.has_cfg:
        default_parts = ModelParts(*source.read_description())
    graph = build_graph(set_classes(default_parts.config))
    if isinstance(source, Weights):
        weights = source
    elif source.has_cfg:
        weights = source.read_weights(graph)
    else:
        graph, weights = source.read_related_weights(graph)
    return _apply_official_config(_create_named_model(graph, default_parts, weights))


def _load_with_sibling_cfg(path: Path) -> Model | None:
    """Load `path` with the cfg in its directory, or return None if the file size does not match.

    That cfg may have been edited since the weights were saved.
    """
    with suppress(DarknetError):
        parts = find_model(path)
        graph = build_graph(parts.config)
        return _create_named_model(graph, parts, read_weights(path, graph))
    return None


def _load_by_file_size(path: Path, default_parts: ModelParts) -> Model:
    graph, weights = read_related_weights(path, build_graph(set_classes(default_parts.config)))
    return _create_named_model(graph, default_parts, weights)


def _create_named_model(graph: Graph, parts: ModelParts, weights: Weights) -> Model:
    with suppress(DarknetError):  # `parts.names` may describe the new classes, not those of `graph`
        return Model(graph, read_checked_names(parts.names, graph), weights)
    return Model(graph, None, weights)


def _apply_official_config(model: Model) -> Model:
    """Return `model` with the bundled graph and COCO's names if its weights are official."""
    weights = model.read_weights()
    if model.graph.classes == 80:
        digest = weights.compute_sha256()
        for name, official_weights in OFFICIAL_WEIGHTS.items():
            if official_weights.sha256 == digest:
                bundled_model = open_model(name)
                return Model(bundled_model.graph, bundled_model.names, weights)
    return model


def transfer_weights(source: Model, target: Model) -> Weights:
    """Return the layers of `source` that fit `target`, by their order and their array shapes.

    The layer before a head is copied row by row, so it transfers even if the classes differ.
    """
    source_weights, target_weights, graph = (
        source.read_weights(),
        target.read_weights(),
        target.graph,
    )
    source_class_ids = _map_class_ids(source, target)
    kept_layers, reset_indices = {}, []
    source_indices = align_layers(source.graph.array_shapes, graph.array_shapes)
    for node in graph.nodes:
        source_index = source_indices.get(node.index, -1)
        arrays = dict(source_weights.layers.get(source_index, {}))
        if node.index == 0 and graph.input.c == 1 and "kernel" in arrays:
            arrays["kernel"] = arrays["kernel"].sum(1, keepdims=True)  # grayscale is R = G = B
        heads = _HeadPair(source.graph, source_index + 1, graph, node.index + 1)
        if arrays and heads.is_compatible(arrays):
            row_mapping = heads.map_rows(source_class_ids)
            arrays = _copy_rows(target_weights.layers[node.index], arrays, row_mapping)
            if node.index + 1 not in graph.trainable_heads:  # its new rows would stay random
                new_class_ids = [
                    class_id
                    for class_id, source_id in enumerate(source_class_ids)
                    if source_id is None
                ]
                arrays = suppress_classes(arrays, graph.heads[node.index + 1], new_class_ids)
        if arrays and {name: array.shape for name, array in arrays.items()} == node.arrays:
            kept_layers[node.index] = arrays
        elif node.arrays:
            reset_indices.append(str(node.index))
    if not kept_layers:
        hint = "pass weights of the same network family, or train with --scratch"
        raise DarknetError(graph.config.source, "no layer of the weights matches this cfg", hint)
    log.info(
        "kept the weights of %d layers; reset: %s",
        len(kept_layers),
        ", ".join(reset_indices) or "none",
    )
    if any(index - 1 in kept_layers for index in graph.heads) and source_class_ids != [
        *range(graph.classes)
    ]:
        matched_count = sum(source_id is not None for source_id in source_class_ids)
        log.info(
            "kept the heads' weights for boxes, and for %d of the %d classes",
            matched_count,
            len(source_class_ids),
        )
    return Weights(kept_layers, source_weights.header)


def suppress_classes(arrays: Arrays, head: Head, class_ids: list[int]) -> Arrays:
    """Return a copy of `arrays`, of the layer before `head`, that never predicts `class_ids`."""
    rows = np.arange(head.channels).reshape(len(head.mask), -1)[:, head.layout.classes][
        :, class_ids
    ]
    arrays = {name: array.copy() for name, array in arrays.items()}
    arrays["scale" if "scale" in arrays else "kernel"][rows] = 0
    arrays["bias"][rows] = SUPPRESSED_LOGIT
    return arrays


def _map_class_ids(source: Model, target: Model) -> list[int | None]:
    """Return the id in `source` of each class of `target`, matched by name, or None.

    If the class counts are equal, an unmatched class keeps its id unless another class maps to it.
    """
    class_count = target.graph.classes
    source_ids: list[int | None] = [None] * class_count
    if source.names and target.names:
        source_ids = [find_name(name, source.names) for name in target.names]
    if source.graph.classes == class_count:
        return [
            class_id if source_id is None and class_id not in source_ids else source_id
            for class_id, source_id in enumerate(source_ids)
        ]
    return source_ids


class _HeadPair(NamedTuple):
    """The layer indices at which the source and the target graph may each have a head."""

    source: Graph
    source_index: int
    target: Graph
    target_index: int

    def is_compatible(self, arrays: Arrays) -> bool:
        """Return whether both are heads of one encoding, and the rows of `arrays` fit."""
        source_head = self.source.heads.get(self.source_index)
        target_head = self.target.heads.get(self.target_index)
        if source_head is None or target_head is None:
            return False
        shapes = self.target.nodes[self.target_index - 1].arrays
        return (
            (source_head.layout, source_head.new_coords)
            == (target_head.layout, target_head.new_coords)
            and len(arrays["kernel"]) == source_head.channels
            and {name: array.shape[1:] for name, array in arrays.items()}
            == {name: shape[1:] for name, shape in shapes.items()}
        )

    def map_rows(self, source_class_ids: list[int | None]) -> dict[int, int]:
        """Map each channel of the target head to the source channel that initializes it, if any."""
        source_head = self.source.heads[self.source_index]
        target_head = self.target.heads[self.target_index]
        class_offset = target_head.layout.classes.start
        offsets = {offset: offset for offset in range(class_offset)}  # the box and the objectness
        offsets |= {
            class_offset + class_id: class_offset + source_id
            for class_id, source_id in enumerate(source_class_ids)
            if source_id is not None
        }
        return {
            target_index * target_head.values_per_prediction + target_offset: (
                source_index * source_head.values_per_prediction + source_offset
            )
            for target_index, source_index in enumerate(self._match_anchors())
            for target_offset, source_offset in offsets.items()
        }

    def _match_anchors(self) -> list[int]:
        """Return, per anchor of the target head, the index of the source's with the highest IoU."""
        target_head = self.target.heads[self.target_index]
        if self.source.heads[self.source_index].masked_anchors == target_head.masked_anchors:
            return list(range(len(target_head.mask)))
        source_anchors, target_anchors = (
            np.array(graph.get_pixel_anchors(index))[list(graph.heads[index].mask)]
            for graph, index in ((self.source, self.source_index), (self.target, self.target_index))
        )
        return compute_shape_iou(target_anchors[:, None], source_anchors).argmax(1).tolist()


def _copy_rows(target: Arrays, source: Arrays, row_mapping: dict[int, int]) -> Arrays:
    """Return a copy of `target` in which each row `i` of `row_mapping` is `source`'s mapped row."""
    arrays = {name: array.copy() for name, array in target.items()}
    for name, array in arrays.items():
        array[list(row_mapping)] = source[name][list(row_mapping.values())]
    return arrays
