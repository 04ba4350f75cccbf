"""Comparison with outputs and gradients recorded from C Darknet. Does not require ../shared."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import REFERENCE_DIRECTORY, create_cfg_text, parse_graph
from numpy.random import RandomState

from darknet_py import Darknet, Loss

RECORDED_OUTPUTS = json.loads(
    gzip.decompress((REFERENCE_DIRECTORY / "outputs.json.gz").read_bytes())
)
RECORDED_STEPS = {
    **np.load(REFERENCE_DIRECTORY / "steps.npz"),
    **np.load(REFERENCE_DIRECTORY / "crowded_steps.npz"),
}


def create_recorded_input(channels, height, width):
    """Return the input of the recorded outputs: random 8x8 pixel squares plus uniform noise."""
    random = RandomState(1)
    squares = random.uniform(0, 0.7, (channels, height // 8 + 1, width // 8 + 1))
    noise = random.uniform(0, 0.3, (channels, height, width))
    return torch.tensor(np.kron(squares, np.ones((8, 8)))[:, :height, :width] + noise).float()


@pytest.mark.parametrize("name", RECORDED_OUTPUTS)
def test_darknet_forward_matches_recorded_outputs(name):
    case, random = RECORDED_OUTPUTS[name], RandomState(0)
    arrays = [
        random.uniform(low, high, int(value_count)).astype("<f4")
        for value_count, low, high in case["blocks"]
    ]
    Path("w.weights").write_bytes(b"".join([struct.pack("<3iq", 0, 2, 0, 0), *arrays]))
    model = Darknet(REFERENCE_DIRECTORY / name if name.endswith(".cfg") else name).eval()
    model.load_weights("w.weights")
    with torch.no_grad():
        maps = model(create_recorded_input(*case["input"])[None])
    for output_map, expected in zip(maps, case["outputs"], strict=True):
        assert output_map.numel() == np.prod(expected["shape"])
        actual = output_map.numpy().ravel()[RandomState(2).permutation(output_map.numel())[:400]]
        assert np.linalg.norm(actual - expected["sample"]) < 1e-3 * np.linalg.norm(
            expected["sample"]
        )


def compute_gradients(cfg_text, maps, targets, seen=None):
    """Return the gradients of `maps` for the loss summed over the images, as in Darknet."""
    maps = [torch.tensor(output_map, requires_grad=True) for output_map in maps]
    terms = Loss(Darknet(parse_graph(cfg_text)))(maps, torch.tensor(targets), seen=seen)
    (len(maps[0]) * terms.total).backward()
    return [output_map.grad for output_map in maps]


def test_loss_gradients_match_original_darknet():
    case = np.load(REFERENCE_DIRECTORY / "loss.npz")
    anchors = ",".join(map(str, case["anchors"].ravel()))
    layers = "[convolutional]"
    for mask, stride in zip(case["masks"], (32, 16), strict=True):
        layers += f" [route] layers=0 [convolutional] filters=27 stride={stride} [yolo] classes=4"
        layers += f" num=6 anchors={anchors} mask={','.join(map(str, mask))}"
        layers += f" ignore_thresh={case['ignore_thresh']}"
    cfg_text = create_cfg_text(layers, case["width"], case["height"])
    gradients = compute_gradients(cfg_text, [case["head0"], case["head1"]], case["truths"])
    for head_index, gradient in enumerate(gradients):
        np.testing.assert_allclose(gradient, case[f"gradient{head_index}"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name", [key.removesuffix("/cfg") for key in RECORDED_STEPS if key.endswith("/cfg")]
)
def test_loss_gradients_match_alexeyab_darknet(name):
    keys = sorted(key for key in RECORDED_STEPS if key.startswith(f"{name}/map"))
    gradients = compute_gradients(
        str(RECORDED_STEPS[f"{name}/cfg"]),
        [RECORDED_STEPS[key] for key in keys],
        RECORDED_STEPS[f"{name}/targets"],
        RECORDED_STEPS.get(f"{name}/seen"),
    )
    for key, gradient in zip(keys, gradients, strict=True):
        np.testing.assert_allclose(
            gradient, RECORDED_STEPS[key.replace("map", "gradient")], atol=1e-5, rtol=1e-5
        )
