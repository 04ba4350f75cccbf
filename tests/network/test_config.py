import re
from pathlib import Path

import pytest
from builders import SMALL_CFG_TEXT, create_cfg_text, parse_graph, seeded_settings
from hypothesis import given
from hypothesis import strategies as st

from darknet_py import DarknetError, open_model, write_cfg
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_classes, set_keys
from darknet_py.network.graph import build_graph

CFG_VARIANTS = {
    "crlf": SMALL_CFG_TEXT.replace("\n", "\r\n").encode(),
    "cr": SMALL_CFG_TEXT.replace("\n", "\r").encode(),
    "bom": SMALL_CFG_TEXT.encode("utf-8-sig"),
    "utf-16": SMALL_CFG_TEXT.encode("utf-16"),
    "upper case": SMALL_CFG_TEXT.upper().encode(),
    "spaces": SMALL_CFG_TEXT.replace("=", " \t= ").replace("\n", " \t\n\n").encode(),
    "no final newline": SMALL_CFG_TEXT.rstrip().encode(),
    "inline comments": SMALL_CFG_TEXT.replace("\n", " # a, b = [c]\n").encode(),
    "gbk": SMALL_CFG_TEXT.replace("\n", " # 卷积层\n").encode("gbk"),
    "latin-1": ("; r\xe9seau \x85 x\n" + SMALL_CFG_TEXT).encode("latin-1"),
    "integer-valued floats": SMALL_CFG_TEXT.replace("filters=16", "filters=16.0").encode(),
    "aliases": SMALL_CFG_TEXT.replace("convolutional", "conv")
    .replace("[net]", "[network]")
    .encode(),
}


@pytest.mark.parametrize("variant_name", CFG_VARIANTS)
def test_config_read_builds_same_graph_and_round_trips_for_any_encoding_or_formatting(variant_name):
    Path("a.cfg").write_bytes(CFG_VARIANTS[variant_name])
    config = Config.read("a.cfg")
    graph = build_graph(config)
    assert graph.nodes == parse_graph(SMALL_CFG_TEXT).nodes
    assert not graph.problems
    assert config.encode() == CFG_VARIANTS[variant_name]
    assert build_graph(set_classes(config, 7)).nodes[5].shape.c == 24


@pytest.mark.parametrize(
    ("old_text", "new_text", "line_number", "expected_fragments"),
    [
        (
            "classes=3",
            "classes=1",
            41,
            ["needs 12 = 2 anchors x (5 + 1 classes)", "set filters=12"],
        ),
        ("[maxpool]", "[maxpol]", 17, ["did you mean maxpool"]),
        ("[maxpool]", "[lstm]", 17, ["[lstm] layers are not supported"]),
        ("[maxpool]", "[maxpool", 17, ["expected a section"]),
        ("[maxpool]", "maxpool]", 17, ["missing = or ["]),
        ("filters=8", "filters 8", 11, ["missing = or ["]),
        ("activation=leaky", "activation=leeky", 15, ["did you mean leaky"]),
        ("filters=8", "filters=8\nxnor=1", 12, ["xnor=1 is not supported"]),
        ("filters=8", "filters=8\nshare_index=0", 12, ["share_index=0 is not supported"]),
        ("filters=8", "filters=2000000000", 11, ["exceeds the limit"]),
        ("filters=8", "filters=$FILTERS", 11, ["expected a number"]),
        ("filters=8", "filters=0", 11, ["at least 1"]),
        ("layers=3", "layers=30", 52, ["30 refers to no layer before layer 7"]),
        ("layers=3", "layers=3,", 52, ["layer 0"]),
        ("layers=3", "layers=-1", 52, ["reads the head"]),
        ("mask=2,3", "mask=2,4", 46, ["mask has index 4"]),
        ("8,8, 12", "8,8 12", 47, ["7 numbers"]),
        ("num=4", "num=4\nscale_x_y=1,05", 49, ["write scale_x_y=1.05"]),
        ("width=64", "width=100000", 2, ["at most 8,192"]),
        ("width=64", "width=72", 57, ["use width=64 and height=64"]),
    ],
)
def test_build_graph_reports_line_and_hint_for_invalid_cfg(
    old_text, new_text, line_number, expected_fragments
):
    with pytest.raises(DarknetError) as error_info:
        parse_graph(SMALL_CFG_TEXT.replace(old_text, new_text, 1))
    assert str(error_info.value).startswith(f"t.cfg:{line_number}: ")
    assert all(fragment in str(error_info.value) for fragment in expected_fragments)


def test_build_graph_warns_and_follows_darknet_for_duplicate_malformed_or_unknown_key():
    graph = parse_graph(create_cfg_text("[convolutional] filters=4 filters=9 size=3s strid=2"))
    assert graph.nodes[0].shape == (4, 22, 30)
    warnings = "\n".join(map(str, graph.problems))
    assert "t.cfg:7: duplicate key filters" in warnings
    assert "'3s' in size is read as 3" in warnings
    assert "did you mean stride?" in warnings


def test_set_keys_preserves_bytes_outside_edited_values():
    text = "[net]\r\nwidth = 32  # wide\r\nheight=32\r\nchannels=3\r\n# c\r\n[maxpool]"
    edited_config = set_keys(Config(text), {"width": 64, "batch": 2, "0.size": 3})
    assert edited_config.text == (
        "[net]\r\nwidth = 64  # wide\r\nheight=32\r\nchannels=3\r\n"
        "batch=2\r\n# c\r\n[maxpool]\r\nsize=3\r\n"
    )


@pytest.mark.parametrize(
    ("head_type", "expected_filter_count"), [("yolo", 14), ("region", 14), ("Gaussian_yolo", 22)]
)
def test_set_classes_updates_filters_for_every_head_type(head_type, expected_filter_count):
    config = Config(create_cfg_text(f"[convolutional] filters=1 [{head_type}] num=2 classes=80"))
    assert build_graph(set_classes(config, 2)).nodes[0].shape.c == expected_filter_count


def test_cfg_command_applies_valid_edits_and_rejects_invalid_keys_and_values(run_cli):
    Path("pets.txt").write_text("猫\ndog\nfish\n", "utf-8")
    arguments = (
        "--names",
        "pets.txt",
        "--size",
        "608x352",
        "--set",
        "jitter=0.1",
        "--set",
        "batch=8",
    )
    assert run_cli("cfg", "yolov3", *arguments, "--out", "my.cfg").status == 0
    model = open_model("my.cfg")
    assert [node.shape for node in model.graph.outputs] == [
        (24, 11, 19),
        (24, 22, 38),
        (24, 44, 76),
    ]
    assert model.names == ("猫", "dog", "fish")
    assert Path("my.cfg").read_text().count("jitter=0.1\n") == 3
    assert (
        "did you mean batch?" in run_cli("cfg", "yolov3", "--set", "bach=1", "--out", "x.cfg").err
    )
    assert (
        "not a valid cfg line"
        in run_cli("cfg", "yolov3", "--set", "batch=1\n[x]", "--out", "x.cfg").err
    )


@seeded_settings
@given(st.data())
def test_build_graph_raises_only_darknet_error_for_corrupt_cfg(data):
    tokens = re.split(r"([=\n,])", SMALL_CFG_TEXT)
    invalid_tokens = st.sampled_from(
        ["", "-1", "0", "1e999", "9" * 30, "nan", ",", "[", "\0", "-99", "1.5", "٣"]
    )
    for _ in range(data.draw(st.integers(1, 4))):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(
            invalid_tokens | st.text(max_size=4)
        )
    try:
        assert parse_graph("".join(tokens)).config.text == "".join(tokens)
    except DarknetError as error:
        assert str(error).startswith("t.cfg")


def test_config_loading_rejects_layer_count_or_file_size_above_limit():
    with pytest.raises(DarknetError, match="layers exceeds the limit"):
        parse_graph(create_cfg_text("[maxpool] " * 2001))
    Path("big.cfg").write_text(SMALL_CFG_TEXT + "#" * 1_000_000)
    with pytest.raises(DarknetError, match="bytes exceeds the limit"):
        open_model("big.cfg")


def test_write_cfg_creates_single_backup_when_overwriting_cfg_with_weights(small_cfg):
    original_bytes = small_cfg.read_bytes()
    write_cfg(small_cfg, small_cfg, settings={"steps": [100, 200]})
    write_cfg(small_cfg, small_cfg, settings={"steps": [100, 200]})
    assert "steps=100,200\n" in small_cfg.read_text()
    assert [path.read_bytes() for path in small_cfg.parent.glob("*.bak")] == [original_bytes]


def get_activations(config):
    return [layer.activation for layer in build_graph(config).layers if hasattr(layer, "filters")]


def test_set_keys_skips_head_and_gate_inputs_when_setting_all_activations():
    overrides = {"convolutional.activation": "mish"}
    assert (
        get_activations(set_keys(Config(SMALL_CFG_TEXT), overrides))
        == ["mish"] * 3 + ["linear"] * 2
    )
    gated_cfg_text = create_cfg_text(
        "[convolutional] [convolutional] [sam] from=0 [convolutional] activation=linear [softmax]"
    )
    assert get_activations(set_keys(Config(gated_cfg_text), overrides)) == [
        "mish",
        "logistic",
        "linear",
    ]


def test_set_keys_sets_logistic_head_activation_for_new_coords():
    assert (
        get_activations(set_keys(Config(SMALL_CFG_TEXT), {"new_coords": 1}))[3:] == ["logistic"] * 2
    )


def test_check_and_train_report_error_but_info_succeeds_for_invalid_head_activation(
    run_cli, small_cfg, shapes_data
):
    small_cfg.write_text(SMALL_CFG_TEXT.replace("activation=linear", "activation=mish", 1))
    assert "error: small.cfg:43: activation=mish" in run_cli("check", "small.cfg").out
    assert (
        "set activation=linear" in run_cli("train", small_cfg, shapes_data).err
        and not Path("runs").exists()
    )
    assert run_cli("info", small_cfg).status == 0


def test_config_rejects_anchors_written_as_multiline_array():
    with pytest.raises(DarknetError, match=r"t\.cfg:47: anchors is a multi-line array"):
        parse_graph(SMALL_CFG_TEXT.replace("8,8, 12,12, 18,18, 26,26", "[[8 8]\n [9 9]\n [12 12]]"))


@pytest.mark.parametrize("activation", ["hardswish", "silu", "prelu", "hardtanh"])
def test_build_graph_suggests_no_spelling_correction_for_unsupported_activation(activation):
    with pytest.raises(DarknetError, match="is not supported") as error_info:
        parse_graph(SMALL_CFG_TEXT.replace("leaky", activation))
    assert "did you mean" not in str(error_info.value)
