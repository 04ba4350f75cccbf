import numpy as np
import pytest
from builders import SMALL_CFG_TEXT, create_random_weights, parse_graph, write_model

from darknet_py import Darknet, convert, open_model
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph


def load_partial_weights(source, names, cfg_text=SMALL_CFG_TEXT, **overrides):
    config = set_keys(Config(cfg_text), {"classes": len(names), **overrides})
    model = Darknet(build_graph(config))
    model.names = tuple(names)
    model.load_weights(source, partial=True)
    return model.get_weights()


def get_head_rows(weights, layer_index, anchor_count=2):
    """Return the bias and kernel of a head's convolution, indexed by anchor and output value."""
    arrays = weights.layers[layer_index]
    table = np.column_stack([arrays["bias"], arrays["kernel"][:, :, 0, 0]])
    return table.reshape(anchor_count, -1, table.shape[1])


@pytest.fixture
def source_path(tmp_path):
    cfg_path = write_model(tmp_path / "old.cfg", SMALL_CFG_TEXT)
    cfg_path.with_suffix(".names").write_text("cat\nPotted plant\ndog\n")
    return cfg_path.with_suffix(".weights")


@pytest.mark.parametrize("as_torch", [False, True])
def test_load_weights_keeps_box_objectness_and_same_name_class_rows(source_path, as_torch):
    source_weights = open_model(source_path).read_weights()
    if as_torch:
        convert(source_path, "other.pt")
    loaded_weights = load_partial_weights(
        "other.pt" if as_torch else source_path, ["DOG", "fox", "pottedplant", "hen"]
    )
    for layer_index in (5, 10):
        source_rows, loaded_rows = (
            get_head_rows(source_weights, layer_index),
            get_head_rows(loaded_weights, layer_index),
        )
        np.testing.assert_array_equal(
            loaded_rows[:, [0, 1, 2, 3, 4, 5, 7]], source_rows[:, [0, 1, 2, 3, 4, 7, 6]]
        )
        # The bias of a new class is initialized to the logit of 1/4.
        assert loaded_rows[:, [6, 8], 0] == pytest.approx(np.full((2, 2), -np.log(3)))


def test_load_weights_maps_classes_by_name_then_index_if_counts_are_equal(source_path):
    source_rows = get_head_rows(open_model(source_path).read_weights(), 5)
    loaded_rows = get_head_rows(load_partial_weights(source_path, ["dog", "Topfpflanze", "cat"]), 5)
    np.testing.assert_array_equal(loaded_rows[:, 5:], source_rows[:, [7, 6, 5]])


def test_load_weights_initializes_anchors_from_nearest_source_anchor(source_path):
    # The source's anchors are 18x18 and 26x26.
    source_rows = get_head_rows(open_model(source_path).read_weights(), 5)
    weights = load_partial_weights(
        source_path, "abc", **{"anchors": "30,28, 9,9, 17,20, 24,24", "6.mask": "0,1,3"}
    )
    np.testing.assert_array_equal(get_head_rows(weights, 5, 3), source_rows[[1, 0, 1]])


def test_load_weights_keeps_box_rows_without_source_cfg(tmp_path):
    source_weights = create_random_weights(parse_graph(SMALL_CFG_TEXT))
    source_weights.save("bare.weights")
    loaded_rows = get_head_rows(load_partial_weights("bare.weights", ["one"]), 10)
    np.testing.assert_array_equal(loaded_rows[:, :5], get_head_rows(source_weights, 10)[:, :5])


def test_load_weights_uses_official_anchors_and_names_for_renamed_file(tiny_weights, tmp_path):
    (tmp_path / "renamed.weights").write_bytes(tiny_weights.read_bytes())
    cfg_text = open_model("yolov3-tiny").graph.config.text
    weights = load_partial_weights("renamed.weights", ["dog"], cfg_text, **{"23.mask": "0,1,2"})
    loaded_rows = get_head_rows(weights, 22, 3)
    # The official head was trained with anchors 1, 2 and 3.
    source_rows = get_head_rows(open_model(tiny_weights).read_weights(), 22, 3)
    np.testing.assert_array_equal(loaded_rows, source_rows[[0, 0, 1]][:, [0, 1, 2, 3, 4, 5 + 16]])
