"""Matching a .weights file to a network by its length, and layers to layers by their shapes."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import accumulate
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.network import limits
from darknet_py.network.config import BUNDLED_NETWORKS, Config, get_bundled_path
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.layers import ArrayShapes


def count_stored_layers(graph: Graph, float_count: float) -> int:
    """Return the number of leading layers that have exactly `float_count` floats, or else 0."""
    cumulative_counts = list(accumulate(node.float_count for node in graph.nodes))
    return (
        cumulative_counts.index(int(float_count)) + 1
        if float_count in cumulative_counts and float_count
        else 0
    )


def _match_class_count(graph: Graph, float_count: float) -> Graph | None:
    """Return `graph` with the class count at which it has `float_count` floats, or None."""
    if not graph.heads and not graph.softmax:
        return graph if graph.float_count == float_count else None
    try:
        one_class_size, two_class_size = (
            rebuild_with_classes(graph, class_count).float_count for class_count in (1, 2)
        )
    except DarknetError:
        return None
    extra_class_count, remainder = divmod(
        float_count - one_class_size, two_class_size - one_class_size or 1
    )
    is_match = (
        remainder == 0
        and 0 <= extra_class_count < limits.MAX_CLASSES
        and float_count <= limits.MAX_PARAMETERS
    )
    return (
        rebuild_with_classes(graph, int(extra_class_count) + 1)
        if is_match and two_class_size > one_class_size
        else None
    )


def find_matching_graph(graph: Graph, float_count: float) -> Graph | None:
    """Return a variant of `graph` or a bundled network that matches `float_count`, or None."""
    if matching_graph := _match_class_count(graph, float_count):
        return matching_graph
    configs = [Config.read(get_bundled_path(name)) for name in BUNDLED_NETWORKS]
    if graph.input.c == 1:
        configs.insert(0, graph.config.replace_values({(0, "channels"): 3}))
    for candidate in map(build_graph, configs):
        if count_stored_layers(candidate, float_count):
            return candidate
        # A classifier with a variable class count would match too many file lengths.
        if candidate.heads and (matching_graph := _match_class_count(candidate, float_count)):
            return matching_graph
    return None


def explain_size_mismatch(graph: Graph, float_count: float) -> str:
    if layer_count := count_stored_layers(graph, float_count):
        return (
            f"the file has only the first {layer_count} layers, a backbone for training; "
            "pass it to `train --weights`, or load it with partial=True"
        )
    if match := find_matching_graph(graph, float_count):
        is_same_cfg = match.config.source == graph.config.source
        hint = (
            f"these weights match {'this cfg' if is_same_cfg else Path(match.config.source).stem}"
        )
        if match.float_count != float_count:
            return f"{hint}, as a backbone for training"
        hint += f" with classes={match.classes}" if match.heads or match.softmax else ""
        return hint + (f" and channels={match.input.c}" if match.input.c != graph.input.c else "")
    truncation_hint = (
        "the file is truncated (download or copy it again), or "
        if float_count < graph.float_count
        else ""
    )
    return f"{truncation_hint}it was trained with another cfg"


def align_layers(
    source: Mapping[int, ArrayShapes], target: Mapping[int, ArrayShapes]
) -> dict[int, int]:
    """Return the index in `source` of each layer of `target` that corresponds to one.

    Layers correspond by their order and their array shapes, so inserting or removing a layer does
    not shift the others. A pair may still differ in shape, as the layers before a head do.
    """
    source_indices, target_indices = list(source), list(target)
    if len(source) == len(target):
        return dict(zip(target_indices, source_indices, strict=True))
    a, b = ([tuple(sorted(shapes.items())) for shapes in x.values()] for x in (source, target))
    pairs: dict[int, int] = {}
    for _, start, stop, target_start, target_stop in SequenceMatcher(
        None, a, b, autojunk=False
    ).get_opcodes():
        pairs.update(
            zip(target_indices[target_start:target_stop], source_indices[start:stop], strict=False)
        )
    return pairs
