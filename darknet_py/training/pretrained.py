"""The initial weights of a run, and for `--keep-classes` the frozen model with new heads."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import PathLike, compute_sha256
from darknet_py.datasets.samples import BoxType, Sample, Split
from darknet_py.inference.detector import Detector
from darknet_py.models.model import Model, read_checked_names
from darknet_py.models.names import Names, find_class_ids, find_name, merge_names
from darknet_py.models.pretrained_weights import load_pretrained_model, suppress_classes
from darknet_py.models.resolver import ModelParts, find_model, read_weights_metadata
from darknet_py.models.training_metadata import TrainingMetadata, read_run_metadata
from darknet_py.models.weights_registry import OFFICIAL_WEIGHTS, fetch_official_weights
from darknet_py.network.config import Config
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.graph import INPUT_INDEX, Graph, Node, build_graph
from darknet_py.network.layers import Route
from darknet_py.network.weights import Weights
from darknet_py.nn.darknet import Darknet
from darknet_py.yolo.boxes import compute_iou

# For a bundled classifier, the detector whose backbone it is.
RELATED_DETECTORS = {"darknet53": "yolov3", "tiny-classifier": "yolov3-tiny"}
KEEP_CLASSES_FLAG = "--keep-classes"

BRANCH_COMMENT = "heads for added classes. All the layers above are frozen."
MAX_BRANCH_COST_FRACTION = 0.35  # of the network's BFLOPs, for the layers that a branch copies

RECALL_IMAGE_COUNT, RECALL_CONF, RECALL_IOU = 48, 0.1, 0.5


class InitialWeights(NamedTuple):
    model: Model
    origin: dict[str, str | None]  # the path (None for a module) and the SHA-256, for run.json
    metadata: TrainingMetadata


def find_initial_weights(
    parts: ModelParts, requested_path: PathLike | None
) -> InitialWeights | None:
    """Return the weights at `requested_path`, or else the model's, or else None."""
    source = parts.weights if requested_path is None else Path(requested_path)
    if isinstance(source, Path) and not source.is_file():  # a run directory or a bundled name
        parts = find_model(source)
        source = parts.weights
        if source is None and parts.bundled_name not in OFFICIAL_WEIGHTS:
            raise DarknetError(requested_path, "the model has no weights", "pass a .weights file")
    if source is None and parts.bundled_name in OFFICIAL_WEIGHTS:
        source = fetch_official_weights(parts.bundled_name)
    if source is None:
        suggestion = RELATED_DETECTORS.get(parts.bundled_name, "FILE")
        log.warning(
            "no pretrained weights; --weights %s trains faster and gives a more accurate model",
            suggestion,
        )
        return None
    if isinstance(source, Weights):
        return InitialWeights(
            load_pretrained_model(source, parts),
            {"path": None, "sha256": source.compute_sha256()},
            parts.metadata or read_run_metadata(parts.run),
        )
    path = source if isinstance(source, Path) else source.path
    log.info("starting from %s", path)
    return InitialWeights(
        load_pretrained_model(source, parts),
        {"path": str(path.absolute()), "sha256": compute_sha256(path)},
        read_weights_metadata(path),
    )


def measure_recall(model: Model, samples: list[Sample], device: str) -> float | None:
    """Return the fraction of the objects in some of `samples` that `model` detects as any class.

    Return None for a backbone, which has no heads to measure with.
    """
    samples = [sample for sample in samples if len(sample.get_objects()[1])]
    if not (samples and model.graph.heads and _has_all_weights(model)):
        return None
    samples = samples[:: math.ceil(len(samples) / RECALL_IMAGE_COUNT)]
    samples_by_path = {str(sample.image): sample for sample in samples}
    detector = Detector(model, device=device, precision="fp32")
    is_detected: list[bool] = []
    # Training reports an unreadable image.
    for detections in detector.stream([*samples_by_path], RECALL_CONF, on_error=lambda error: None):
        sample = samples_by_path[detections.source]
        boxes = sample.boxes[sample.box_type == BoxType.OBJECT]
        is_detected += list((compute_iou(boxes[:, None], detections.xyxy) >= RECALL_IOU).any(1))
    return sum(is_detected) / max(len(is_detected), 1)


def _has_all_weights(model: Model) -> bool:
    return model.read_weights().array_shapes == model.graph.array_shapes


def keep_class_order(names: Names, initial_names: Names | None) -> Names:
    """Return `initial_names` if they are the classes `names` in any order, to keep their ids."""
    class_ids = find_class_ids(names, initial_names or ())
    is_same_set = initial_names and sorted(class_ids or ()) == list(range(len(initial_names)))
    return initial_names if initial_names and is_same_set else names


def report_changed_ids(initial_names: Names | None, names: Names | None) -> None:
    changes = [
        f"{name} {initial_id} to {class_id}"
        for class_id, name in enumerate(names or ())
        if (initial_id := find_name(name, initial_names or ())) not in (None, class_id)
    ]
    if changes:
        log.warning("class ids differ from those of the initial weights: %s", ", ".join(changes))


def has_same_classes(initial: Model, network: Darknet) -> bool:
    """Return whether `initial` is a complete model for the classes of `network`."""
    if not _has_all_weights(initial) or initial.graph.classes != network.graph.classes:
        return False
    return not (initial.names and network.names) or bool(
        find_class_ids(network.names, initial.names)
    )


def add_head_branch(
    parts: ModelParts,
    initial: InitialWeights | None,
    names: Names | None,
    split: Split,
    first_index: int,
) -> tuple[InitialWeights, Names]:
    """Freeze the initial model, and append a copy of its layers from `first_index` on.

    Return the new model, and its class names followed by the new names in `split`. `names`
    overrides the model's names, unless it equals `split.names`.
    """
    if initial is None:
        raise DarknetError(
            KEEP_CLASSES_FLAG, "the model's weights are required", "pass them with --weights"
        )
    model = _load_complete_model(parts, initial.model)
    if names is not None and names != split.names:
        model = replace(model, names=read_checked_names(names, model.graph))
    if split.names is None or model.names is None:  # an id could be an old class or a new one
        location = split.source if split.names is None else model.graph.config.source
        hint = "list them in the data's classes.txt, or in a .names file in the cfg's directory"
        raise DarknetError(location, f"no class names, which {KEEP_CLASSES_FLAG} requires", hint)
    data_ids = {
        class_id for sample in split.samples for class_id in sample.get_objects()[1].tolist()
    }
    labelled_ids = {find_name(split.names[class_id], model.names) for class_id in data_ids}
    unlabelled_ids = [index for index in range(len(model.names)) if index not in labelled_ids]
    all_names = merge_names([model.names, split.names])
    log.info(
        "keeping %d classes, and adding %d", len(model.names), len(all_names) - len(model.names)
    )
    return initial._replace(model=_copy_head_layers(model, unlabelled_ids, first_index)), all_names


def check_frozen_layers(initial_graph: Graph, graph: Graph) -> None:
    """Raise DarknetError if a setting has changed a layer that `add_head_branch` froze."""
    initial_layers = rebuild_with_classes(initial_graph, graph.classes).layers
    for index in range(max(initial_graph.heads.keys() - initial_graph.trainable_heads.keys()) + 1):
        if graph.layers[index] != initial_layers[index]:
            hint = f"name a new layer in the key; the new heads are {[*graph.trainable_heads]}"
            raise DarknetError(
                "--set", f"a setting changes layer {index}, which {KEEP_CLASSES_FLAG} freezes", hint
            )


def _load_complete_model(parts: ModelParts, pretrained: Model) -> Model:
    """Return the cfg of `parts` with the weights of `pretrained`, which must match every layer."""
    graph, weights = build_graph(parts.config), pretrained.read_weights()
    if not graph.heads:
        raise DarknetError(
            KEEP_CLASSES_FLAG, "expected a detector, got a model with no detection head"
        )
    if weights.array_shapes != graph.array_shapes:
        message = f"the weights do not match every layer of {graph.config.source}"
        raise DarknetError(
            KEEP_CLASSES_FLAG, message, "pass the unedited cfg that they were trained with"
        )
    names = pretrained.names if parts.bundled_name or not parts.names else parts.names
    return Model(graph, read_checked_names(names, graph), weights).load_into_memory()


def _copy_head_layers(model: Model, unlabelled_ids: list[int], first_index: int) -> Model:
    nodes, weights = select_layers_to_copy(model.graph, first_index), model.read_weights()
    config, copy_indices = append_branch(model.graph, nodes)
    layers = dict(weights.layers)
    for node in (candidate for candidate in nodes if candidate.arrays):
        arrays, head = layers[node.index], model.graph.heads.get(node.index + 1)
        # Objects of the old classes are unlabelled in this data, so only old heads may detect them.
        layers[copy_indices[node.index]] = (
            suppress_classes(arrays, head, unlabelled_ids) if head else arrays
        )
    graph = build_graph(config)
    message = "the new heads are on a copy of layers %d to %d, which adds %.0f%% to the BFLOPs"
    log.info(
        message, nodes[0].index, nodes[-1].index, 100 * (graph.bflops / model.graph.bflops - 1)
    )
    return replace(model, graph=graph, weights=Weights(layers, weights.header))


def select_layers_to_copy(graph: Graph, first_index: int = 0) -> list[Node]:
    """Return the heads and the layers that they depend on, from `first_index` on.

    With `first_index` 0, MAX_BRANCH_COST_FRACTION determines the first layer. Of heads that differ
    only in their weights, as after an earlier branch, the last is selected.
    """
    last_head_indices = {
        (graph.nodes[index].shape.size, head.masked_anchors): index
        for index, head in graph.heads.items()
    }
    head_indices = sorted(graph.trainable_heads.keys() & last_head_indices.values())
    required_indices = set(head_indices)
    for node in reversed(graph.nodes):
        required_indices.update(node.inputs if node.index in required_indices else ())
    nodes = [graph.nodes[index] for index in sorted(required_indices - {INPUT_INDEX})]
    if first_index >= head_indices[0]:
        message = f"the new heads need a trainable copy of layer {head_indices[0] - 1}"
        raise DarknetError("--freeze", message, f"freeze at most {head_indices[0] - 1} layers")
    first_index = first_index or min(_find_branch_start(nodes), head_indices[0] - 1)
    return [node for node in nodes if node.index >= first_index]


def _find_branch_start(nodes: list[Node]) -> int:
    """Return the first index from which `nodes` cost at most MAX_BRANCH_COST_FRACTION of all."""
    remaining_bflops = total_bflops = sum(node.bflops for node in nodes)
    for node in nodes:
        if remaining_bflops <= MAX_BRANCH_COST_FRACTION * total_bflops and node.arrays:
            return node.index
        remaining_bflops -= node.bflops
    return nodes[-1].index


def append_branch(graph: Graph, nodes: list[Node]) -> tuple[Config, dict[int, int]]:
    """Freeze the layers of `graph`, and append copies of `nodes`.

    Return the new cfg, and a map from each original's layer index to its copy's.
    """
    index, copy_indices = len(graph.nodes), dict[int, int]()
    lines = ["", f"# ---- Layer {index}: {BRANCH_COMMENT}"]

    def format_references(sources: tuple[int, ...]) -> str:
        return ",".join(
            str(copy_indices[source] - index if source in copy_indices else source)
            for source in sources
        )

    for node in nodes:
        section = graph.config.sections[node.index + 1]
        values = {key: option.value for key, option in section.options.items()}
        values.pop("stopbackward", None)
        if isinstance(node.layer, Route):
            values["layers"] = format_references(node.inputs)
        elif copy_indices.get(node.index - 1) != index - 1:  # its input is not the previous copy
            lines += ["[route]", f"layers={format_references((node.index - 1,))}", ""]
            index += 1
        if "from" in values:
            references = graph.get_section_reader(node.index).read_references("from")
            values["from"] = format_references(
                tuple(
                    reference + node.index if reference < 0 else reference
                    for reference in references
                )
            )
        lines += [f"[{section.name}]", *(f"{key}={value}" for key, value in values.items()), ""]
        copy_indices[node.index], index = index, index + 1
    frozen_config = graph.config.replace_values({(len(graph.nodes), "stopbackward"): 1})
    return frozen_config.append_lines(lines), copy_indices


def unfreeze_branches(config: Config) -> Config:
    """Undo the freezing of `append_branch`, so that a new run trains every layer."""
    if BRANCH_COMMENT not in config.text:
        return config
    log.info("unfreezing the layers that --keep-classes froze; add that option to keep them")
    # `append_branch` froze the last section before each of its comments.
    frozen_indices = [
        sum(section.line <= line_index for section in config.sections) - 1
        for line_index, line in enumerate(config.lines)
        if BRANCH_COMMENT in line
    ]
    config = config.replace_values({(index, "stopbackward"): 0 for index in frozen_indices})
    text = config.text.replace(BRANCH_COMMENT, "heads for added classes.")
    return Config(text, config.source, config.encoding)
