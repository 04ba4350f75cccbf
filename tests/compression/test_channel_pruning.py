"""A channel with zero scale and bias outputs zero, so pruning it must not change the outputs."""

import numpy as np
import pytest
import torch
from builders import (
    CONV_SECTION,
    REFERENCE_DIRECTORY,
    create_cfg_text,
    create_random_weights,
    parse_graph,
    seeded_settings,
)
from hypothesis import given
from hypothesis import strategies as st

from darknet_py import Darknet
from darknet_py.compression.importance import Pruner
from darknet_py.models.model import Model
from darknet_py.network.channel_groups import find_channel_groups, find_residual_units
from darknet_py.network.config import Config, get_bundled_path
from darknet_py.network.graph import build_graph

OUTPUT_SECTION = "[convolutional] filters=3 activation=linear"
RESIDUAL_UNIT = f"{CONV_SECTION} {CONV_SECTION} [shortcut] from=-3"


def compute_outputs(graph, weights):
    batch = torch.rand(1, *graph.input, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return Darknet(Model(graph, None, weights)).eval()(batch)


def prune_random_channels(graph, target_fraction=0.4, seed=0):
    """Zero and prune random channels, assert unchanged outputs, and return the pruned graph."""
    pruner, weights = Pruner(graph), create_random_weights(graph)
    pruner.drop_groups(np.random.default_rng(seed).random(len(pruner.is_kept)), target_fraction)
    for layer_index, dropped_channels in pruner.get_dropped_channels().items():
        arrays = weights.layers[layer_index]
        arrays["bias"][dropped_channels] = arrays["scale" if "scale" in arrays else "kernel"][
            dropped_channels
        ] = 0
    pruned_graph, pruned_weights = pruner.build_pruned_model(weights)
    for actual, expected in zip(
        compute_outputs(pruned_graph, pruned_weights), compute_outputs(graph, weights), strict=True
    ):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()
    return pruned_graph


def parse_widened_graph(layers):
    return parse_graph(create_cfg_text(layers.replace("filters=8", "filters=48"), 8, 8))


BLOCKS = (
    CONV_SECTION,
    f"{CONV_SECTION} [convolutional] filters=8 activation=logistic {CONV_SECTION}",
    f"{CONV_SECTION} [convolutional] filters=8 activation=relu",
    f"{CONV_SECTION} {RESIDUAL_UNIT}",
    f"{CONV_SECTION} {CONV_SECTION} [dropout] {CONV_SECTION} [dropout] [shortcut] from=-5",
    f"{CONV_SECTION} {CONV_SECTION} groups=48",
    f"{CONV_SECTION} [convolutional] batch_normalize=1 filters=96 groups=48 activation=mish",
    f"{CONV_SECTION} {CONV_SECTION} groups=3",
    f"{CONV_SECTION} [route] layers=-1 groups=2 group_id=1 {CONV_SECTION} [route] layers=-1,-3",
    f"{CONV_SECTION} [convolutional] filters=20 activation=leaky [route] layers=-1,-2 groups=2",
    f"{CONV_SECTION} [convolutional] filters=20 activation=leaky [shortcut] from=-2",
    f"[convolutional] filters=20 activation=leaky {CONV_SECTION} "
    "[shortcut] from=-2 activation=leaky",
    f"{CONV_SECTION} {CONV_SECTION} [shortcut] from=-2 activation=logistic",
    f"{CONV_SECTION} [avgpool] {CONV_SECTION} [convolutional] filters=8 [scale_channels] from=-4",
    f"{CONV_SECTION} [convolutional] filters=1 [scale_channels] from=-2 scale_wh=1",
    f"{CONV_SECTION} [convolutional] filters=8 [sam] from=-2",
    f"{CONV_SECTION} [maxpool] size=3 stride=1 [route] layers=-1,-2",
    f"{CONV_SECTION} [upsample] [reorg3d] stride=2",
    f"{CONV_SECTION} [route] layers=-1,0",
)


@seeded_settings
@given(
    st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=4), st.floats(0, 0.9), st.integers(0, 99)
)
def test_pruner_preserves_outputs_for_any_block_sequence(blocks, target_fraction, seed):
    graph = parse_widened_graph(f"{CONV_SECTION} {' '.join(blocks)} {OUTPUT_SECTION}")
    assert prune_random_channels(graph, target_fraction, seed).float_count < graph.float_count


@pytest.mark.parametrize(
    "path", sorted(REFERENCE_DIRECTORY.glob("corners/*.cfg")), ids=lambda path: path.stem
)
def test_pruner_preserves_outputs_for_corner_case_cfgs(path):
    prune_random_channels(build_graph(Config.read(path)))


@pytest.mark.parametrize("name", ["enet-coco", "yolov3"])
def test_pruner_preserves_outputs_for_darknet_cfgs_with_attention_and_residual_units(
    shared_directory, name
):
    graph = build_graph(
        Config.read(shared_directory / f"cfg/alexeyab/{name}.cfg").replace_size(64, 64)
    )
    assert prune_random_channels(graph).float_count < 0.7 * graph.float_count


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolov4-tiny"])
def test_pruner_changes_only_filters_lines_of_cfg(name):
    graph = build_graph(Config.read(get_bundled_path(name)).replace_size(64, 64))
    pruned_graph = prune_random_channels(graph, 0.2)
    changed_lines = [
        pruned_line
        for original_line, pruned_line in zip(
            graph.config.lines, pruned_graph.config.lines, strict=True
        )
        if original_line != pruned_line
    ]
    assert changed_lines and all(line.startswith("filters=") for line in changed_lines)
    assert pruned_graph.float_count < 0.3 * graph.float_count


def test_find_channel_groups_marks_input_output_and_logistic_channels_unprunable():
    channel_groups = find_channel_groups(
        parse_widened_graph(
            f"{CONV_SECTION} [convolutional] filters=8 activation=logistic {OUTPUT_SECTION}"
        )
    )
    assert [
        channel_groups.is_prunable[channel_groups.by_layer[layer_index]].sum()
        for layer_index in (-1, 0, 1, 2)
    ] == [0, 48, 0, 0]


def test_pruner_removes_residual_units_and_updates_layer_references():
    graph = parse_widened_graph(
        f"{CONV_SECTION} {RESIDUAL_UNIT} {RESIDUAL_UNIT} {CONV_SECTION} "
        f"[route] layers=-1,3 [route] layers=-1,-6,7 {OUTPUT_SECTION}"
    )
    assert find_residual_units(graph) == [range(1, 4), range(4, 7)]
    pruned_graph = prune_random_channels(graph, 0)
    assert [layer.get_references() for layer in pruned_graph.layers] == [
        (-1,),
        (-1,),
        (-1, 0),
        (-1, -3, 1),
        (-1,),
    ]


def test_find_residual_units_excludes_unit_with_externally_referenced_layer():
    assert (
        find_residual_units(
            parse_widened_graph(
                f"{CONV_SECTION} {RESIDUAL_UNIT} [route] layers=-1,1 {OUTPUT_SECTION}"
            )
        )
        == []
    )


def test_config_remove_sections_preserves_comment_before_next_section():
    config = Config("[net]\r\n[a]\r\nx=1\r\n\r\n# the next\r\n[b]\r\ny=2\r\n")
    assert config.remove_sections({1}).text == "[net]\r\n# the next\r\n[b]\r\ny=2\r\n"
