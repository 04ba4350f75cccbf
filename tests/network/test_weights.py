import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import (
    SMALL_CFG_TEXT,
    create_cfg_text,
    create_random_weights,
    parse_graph,
    seeded_settings,
)
from hypothesis import given
from hypothesis import strategies as st

from darknet_py import Darknet, DarknetError
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.weights import read_weights

GRAPH = parse_graph(SMALL_CFG_TEXT)
BODY = b"".join(create_random_weights(GRAPH).iterate_chunks())[20:]
HEADER = struct.pack("<3iq", 0, 2, 5, 2**33)
WEIGHTS_PATH = Path("w.weights")


@pytest.mark.parametrize("header", [HEADER, struct.pack("<4i", 0, 1, 0, 640)])
def test_save_weights_round_trips_both_header_formats(header):
    WEIGHTS_PATH.write_bytes(header + BODY)
    network = Darknet(GRAPH)
    network.load_weights(WEIGHTS_PATH)
    network.move_to_device(torch.device("cpu")).save_weights("copy.weights")
    assert Path("copy.weights").read_bytes() == header + BODY


def test_read_weights_reads_arrays_in_darknet_order():
    graph = parse_graph(
        create_cfg_text("[convolutional] batch_normalize=1 [connected] batch_normalize=1", 1, 1, 1)
    )
    WEIGHTS_PATH.write_bytes(HEADER + np.arange(10, dtype="<f4").tobytes())
    conv_arrays, connected_arrays = read_weights(WEIGHTS_PATH, graph).layers.values()
    assert {name: array.item() for name, array in conv_arrays.items()} == {
        "bias": 0,
        "scale": 1,
        "mean": 2,
        "variance": 3,
        "kernel": 4,
    }
    assert {name: array.item() for name, array in connected_arrays.items()} == {
        "bias": 5,
        "kernel": 6,
        "scale": 7,
        "mean": 8,
        "variance": 9,
    }


def test_read_weights_corrects_20_byte_header_with_16_byte_version(caplog):
    WEIGHTS_PATH.write_bytes(struct.pack("<5i", 0, 0, 0, 7, 0) + BODY)
    assert (
        b"".join(read_weights(WEIGHTS_PATH, GRAPH).iterate_chunks())
        == struct.pack("<3iq", 0, 2, 0, 7) + BODY
    )
    assert "PyTorch-YOLOv3" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (HEADER + BODY[:1001], "is truncated"),
        (HEADER + BODY + b"\0" * 4, "another cfg"),
        (HEADER + BODY[: 4 * (32 + 216)], "first 1 layers"),
        (
            b"".join(create_random_weights(rebuild_with_classes(GRAPH, 80)).iterate_chunks()),
            "match this cfg with classes=80",
        ),
        (b"\n<!DOCTYPE html><html>" + b" " * 99, "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"PK\3\4" + b"x" * 99, "an archive"),
        (b"", "only 0 bytes"),
        (HEADER + b"\xff" * len(BODY), "layer 0 contains NaN"),
    ],
    ids=range(9),
)
def test_load_weights_explains_invalid_or_mismatched_file(content, expected_message):
    WEIGHTS_PATH.write_bytes(content)
    with pytest.raises(DarknetError, match=expected_message):
        Darknet(GRAPH).load_weights(WEIGHTS_PATH)


def test_read_weights_names_bundled_network_that_matches_file_size():
    with WEIGHTS_PATH.open("wb") as file:
        file.write(HEADER)
        file.truncate(35_434_956)
    with pytest.raises(DarknetError, match="match yolov3-tiny with classes=80"):
        read_weights(WEIGHTS_PATH, GRAPH)


def test_load_weights_loads_only_backbone_layers_with_partial():
    WEIGHTS_PATH.write_bytes(HEADER + BODY[: 4 * (32 + 216)])
    network = Darknet(GRAPH)
    initial_kernel = network.module_list[2].conv.weight.clone()
    network.load_weights(WEIGHTS_PATH, partial=True)
    assert network.module_list[0].norm.bias.detach().numpy().tobytes() == BODY[:32]
    assert network.module_list[2].conv.weight.equal(initial_kernel)


@seeded_settings
@given(st.binary(max_size=24) | st.builds(struct.Struct("<4i").pack, *[st.integers(-1, 3)] * 4))
def test_read_weights_succeeds_or_raises_darknet_error_for_any_header(header):
    WEIGHTS_PATH.write_bytes(header + BODY)
    try:
        assert b"".join(read_weights(WEIGHTS_PATH, GRAPH).iterate_chunks())[-len(BODY) :] == BODY
    except DarknetError as error:
        assert str(error).startswith("w.weights: ")
