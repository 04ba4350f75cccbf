"""Cfg edits that update dependent keys: classes with filters, anchors with masks, and any key."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from darknet_py.base.errors import DarknetError, log, suggest_match
from darknet_py.network.config import Config
from darknet_py.network.graph import Graph, build_graph, read_layers
from darknet_py.network.heads import Head
from darknet_py.network.layers import Connected, Conv, Layer, Sam, Softmax
from darknet_py.network.section_reader import SectionReader
from darknet_py.network.settings import get_training_keys
from darknet_py.network.sizes import Size, find_nearest_size, parse_size

type Changes = dict[tuple[int, str], object]
NET_KEYS = {"width", "height", "channels", "letter_box"}
HEAD_KEYS = {
    "classes",
    "anchors",
    "num",
    "mask",
    "scale_x_y",
    "new_coords",
    "nms_kind",
    "beta_nms",
}


PROTECTED_OUTPUT_KEYS = {"activation", "filters", "output", "batch_normalize", "groups"}


def set_classes(config: Config, classes: int | None = None) -> Config:
    """Set `classes` in every head (None keeps its value), and `filters` in the layer before it.

    In a classifier, set the output count of the last layer that has weights.
    """
    layers = read_layers(config, [])
    changes: Changes = {}
    for index, head in enumerate(layers):
        if isinstance(head, Head):
            head = replace(head, classes=head.classes if classes is None else classes)
            changes[index + 1, "classes"] = head.classes
            if index and isinstance(layers[index - 1], Conv):
                changes[index, "filters"] = head.channels
    if not changes and classes is not None:
        last_indices = _find_last_weighted_layer(layers)
        if not last_indices or not any(
            isinstance(layer, Softmax) for layer in layers[last_indices[0] :]
        ):
            raise DarknetError(
                config.source, "cannot set classes: the cfg has no head and no [softmax]"
            )
        changes[
            last_indices[0] + 1,
            "filters" if isinstance(layers[last_indices[0]], Conv) else "output",
        ] = classes
    return config.replace_values(changes)


def set_anchors(graph: Graph, anchors: Sequence[Sequence[float]]) -> Config:
    """Distribute `anchors` (input pixels, ascending); the coarsest head gets the largest."""
    changes: Changes = {}
    start_index = 0
    for index in sorted(graph.trainable_heads, key=lambda index: -graph.nodes[index].shape.w):
        head, grid = graph.heads[index], graph.nodes[index].shape
        mask = range(start_index, start_index + len(head.mask))
        start_index = mask.stop
        unit_width, unit_height = head.get_anchor_unit(grid, graph.input)
        cfg_anchors = [
            (round(width / unit_width, 3), round(height / unit_height, 3))
            for width, height in anchors
        ]
        if head.has_mask:
            changes[index + 1, "mask"] = ",".join(map(str, mask))
            changes[index + 1, "num"] = len(anchors)
        else:
            cfg_anchors = cfg_anchors[mask.start : mask.stop]
        changes[index + 1, "anchors"] = format_anchors(cfg_anchors)
    return graph.config.replace_values(changes)


def format_anchors(anchors: Sequence[Sequence[float]]) -> str:
    return ", ".join(f"{width:g},{height:g}" for width, height in anchors)


def set_keys(config: Config, values: Mapping[str, object]) -> Config:
    """Return a copy of `config` with `values` set by key name.

    A bare key goes to the sections in which Darknet reads it: `batch` to [net], and `jitter` to
    every head. A prefix selects a section type (`yolo.jitter`) or a layer index (`12.filters`).
    """
    layers = read_layers(config, [])
    section_names = ["net", *(layer.section for layer in layers)]
    head_section_indices = [
        index + 1 for index, layer in enumerate(layers) if isinstance(layer, Head)
    ]
    net_keys = NET_KEYS | get_training_keys("net")
    head_keys = set[str]().union(
        *(HEAD_KEYS | get_training_keys(section_names[index]) for index in head_section_indices)
    )
    head_keys -= get_training_keys("convolutional")
    changes: Changes = {}
    for name, value in values.items():
        prefix, _, key = name.strip().lower().rpartition(".")
        if prefix.isdecimal():
            section_indices = [int(prefix) + 1] if int(prefix) < len(layers) else []
        elif prefix:
            section_indices = [
                index for index, section_name in enumerate(section_names) if section_name == prefix
            ]
            if key in PROTECTED_OUTPUT_KEYS:
                section_indices = _exclude_output_layers(section_indices, layers, name)
        elif key in head_keys:
            section_indices = head_section_indices
        else:
            section_indices = [0] if key in net_keys else []
        if not section_indices:
            hint = "add a layer or section prefix: 12.filters=64 or convolutional.activation=mish"
            hint = suggest_match(key, sorted(net_keys | head_keys), hint) if not prefix else hint
            raise DarknetError(config.source, f"no section accepts the key {name}", hint)
        changes |= {(section_index, key): value for section_index in section_indices}
    edited = config.replace_values(changes)
    if {key for _, key in changes} & {"classes", "mask", "num"}:
        edited = set_classes(edited)
    if any(key == "new_coords" for _, key in changes):
        edited = _set_head_activations(edited)
    return edited


def _exclude_output_layers(
    section_indices: list[int], layers: list[Layer], key_name: str
) -> list[int]:
    """Filter out the layers that feed a head or a gate, or that output a classifier's logits."""
    output_indices = {
        index - 1 for index, layer in enumerate(layers) if isinstance(layer, Head | Sam)
    }
    if not any(isinstance(layer, Head) for layer in layers):
        output_indices.update(_find_last_weighted_layer(layers))
    if skipped_layers := [
        str(section_index - 1)
        for section_index in section_indices
        if section_index - 1 in output_indices
    ]:
        message = "%s is not applied to layers %s, which feed a head, a gate or the output"
        log.info(message, key_name, ", ".join(skipped_layers))
    return [
        section_index
        for section_index in section_indices
        if section_index - 1 not in output_indices
    ]


def _find_last_weighted_layer(layers: list[Layer]) -> list[int]:
    """Return the index of the last layer that has weights as a list, which is empty if none has."""
    return [index for index, layer in enumerate(layers) if isinstance(layer, Conv | Connected)][-1:]


def _set_head_activations(config: Config) -> Config:
    layers = read_layers(config, [])
    changes: Changes = {}
    for index, (previous_layer, head) in enumerate(pairwise(layers), 1):
        if isinstance(head, Head) and isinstance(previous_layer, Conv):
            changes[index, "activation"] = head.input_activation
    return config.replace_values(changes)


def set_input_size(config: Config, size: Size) -> Config:
    """Set the input size. For a detector, round `size` to a multiple of the network's stride."""
    requested_size = parse_size(size)
    resized, layers = config.replace_size(*requested_size), list[Layer]()
    with suppress(DarknetError):  # build_graph reports the error later
        layers = read_layers(config, [])
    is_unchanged = resized.text == config.text  # as in Darknet, the cfg's size is not rounded
    if is_unchanged:
        return resized
    if not any(isinstance(layer, Head) for layer in layers):
        return _scale_crops(resized, config) if layers else resized
    nearest_size = find_nearest_size(layers, *requested_size)
    if nearest_size != requested_size:
        message = (
            "using %dx%d, because %dx%d is not a multiple of the stride and would shift the boxes"
        )
        log.warning(message, *nearest_size, *requested_size)
    return config.replace_size(*nearest_size)


def _scale_crops(resized: Config, original: Config) -> Config:
    """Scale a classifier's `min_crop` and `max_crop` (pixels) by the change in its width."""
    resized_reader, original_reader = (
        SectionReader(config, config.sections[0], []) for config in (resized, original)
    )
    width = resized_reader.read_integer("width", 0)
    factor = width / (original_reader.read_integer("width", 0) or width)
    crops = {
        key: original_reader.read_integer(key, 0)
        for key in ("min_crop", "max_crop")
        if key in original_reader
    }
    return resized.replace_values({(0, key): round(crop * factor) for key, crop in crops.items()})


def rebuild_with_classes(graph: Graph, classes: int) -> Graph:
    return build_graph(set_classes(graph.config, classes))
