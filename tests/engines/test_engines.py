import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from builders import CONV_SECTION, create_cfg_text, create_image, create_random_weights, parse_graph

from darknet_py import Darknet, open_model
from darknet_py.engines import onnx_graph, winograd
from darknet_py.engines.engine import open_engine
from darknet_py.models.model import Model
from darknet_py.network.graph import LAYER_TYPES
from darknet_py.network.layers import ACTIVATIONS
from darknet_py.nn import devices, modules


def test_modules_and_onnx_rules_cover_every_layer_type_and_activation():
    assert set(LAYER_TYPES.values()) == set(modules.MODULES) == set(onnx_graph.RULES)
    assert set(ACTIVATIONS) == set(modules.ACTIVATIONS) == set(onnx_graph.ACTIVATIONS)


LAYER_CASES = [
    *(f"[convolutional] filters=8 activation={name}" for name in ACTIVATIONS),
    f"{CONV_SECTION} dilation=2 {CONV_SECTION} groups=4 stride_x=2",
    "[maxpool] size=2 stride=1 [maxpool] size=3 stride=2 [maxpool] size=2 stride=5",
    "[maxpool] size=5",
    f"{CONV_SECTION} [maxpool] size=3 padding=4 [maxpool] size=3 stride=2 padding=0",
    f"{CONV_SECTION} [convolutional] filters=4 stride=2 [shortcut] from=-2 activation=leaky",
    f"{CONV_SECTION} {CONV_SECTION} [convolutional] filters=12 [shortcut] from=0,1",
    (
        f"{CONV_SECTION} {CONV_SECTION} [route] layers=0,1 groups=2 group_id=1 "
        "[upsample] stride=3 scale=0.5"
    ),
    f"{CONV_SECTION} [reorg] stride=2 [reorg3d] stride=2 [dropout]",
    f"{CONV_SECTION} [avgpool] [scale_channels] from=0 {CONV_SECTION} [sam] from=2",
    f"{CONV_SECTION} [convolutional] filters=1 [scale_channels] from=0 scale_wh=1",
    (
        f"{CONV_SECTION} [connected] output=6 batch_normalize=1 "
        "[softmax] groups=2 temperature=2 [cost]"
    ),
]


@pytest.mark.parametrize("layers", LAYER_CASES)
def test_open_engine_output_matches_darknet_module_for_torch_and_openvino(layers):
    graph = parse_graph(create_cfg_text(layers))
    weights = create_random_weights(graph)
    batch = np.random.default_rng(0).integers(0, 256, (2, 24, 32, 3), np.uint8)
    network = Darknet(graph).eval()
    network.set_weights(weights)
    (expected,) = network(torch.tensor(batch).permute(0, 3, 1, 2) / 255)
    assert expected.shape[1:] == graph.nodes[-1].shape
    for engine_name in ("torch", "openvino"):
        (actual,) = open_engine(Model(graph, None, weights), engine_name, "cpu", "fp32")(batch)
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


@pytest.mark.parametrize(("height", "width"), [(13, 13), (11, 18), (24, 24), (26, 37)])
@pytest.mark.parametrize("filter_count", [96, 128])
def test_winograd_convolution_matches_direct_convolution(monkeypatch, height, width, filter_count):
    monkeypatch.setattr(winograd, "MIN_FLOPS", 0)
    layers = f"[convolutional] filters=80 [convolutional] filters={filter_count} size=3 pad=1"
    graph = parse_graph(create_cfg_text(f"{layers} activation=linear", width, height))
    model = Model(graph, None, create_random_weights(graph))
    batch = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    expected = open_engine(model, "torch", "cpu", "fp32")(batch)[0]
    winograd_precisions, convolve = [], winograd._convolve_tiles
    monkeypatch.setattr(
        winograd,
        "_convolve_tiles",
        lambda *arguments: winograd_precisions.append(arguments[3]) or convolve(*arguments),
    )
    monkeypatch.setitem(devices.MIN_BFLOPS_FOR_16_BITS, "inference", 0)
    for precision in ("fp32", "auto"):
        engine = open_engine(model, "openvino", "cpu", precision)
        relative_error = np.linalg.norm(engine(batch)[0] - expected) / np.linalg.norm(expected)
        # bf16 has 8 significant bits.
        assert relative_error < (1e-5 if engine.precision == "fp32" else 0.03)
    assert "fp32" in winograd_precisions or platform.machine().lower() not in ("x86_64", "amd64")


def test_openvino_engine_distinguishes_adjacent_grey_levels_at_default_precision(monkeypatch):
    monkeypatch.setitem(devices.MIN_BFLOPS_FOR_16_BITS, "inference", 0)
    graph = parse_graph(create_cfg_text("[convolutional] filters=1 activation=linear", 16, 16))
    weights = create_random_weights(graph)
    weights.layers[0]["kernel"][0, :, 0, 0] = 255, -255, 0  # red minus green, in grey levels
    weights.layers[0]["bias"][:] = 0
    levels = np.arange(256).reshape(1, 16, 16).clip(1)
    batch = np.stack([levels, levels - 1, levels], -1).astype(np.uint8)
    (actual,) = open_engine(Model(graph, None, weights), "openvino", "cpu")(batch)
    np.testing.assert_allclose(actual, 1, atol=1e-3)


def test_openvino_engine_keeps_single_compiled_model_for_large_network(small_cfg, monkeypatch):
    monkeypatch.setattr("darknet_py.engines.openvino_engine.MAX_FLOATS_TO_COMPILE_TWICE", 0)
    engine, batch = open_engine(open_model(small_cfg), "openvino"), create_image(64, 64)[None]
    maps = [engine(batch, throughput)[0] for throughput in (True, False, True)]
    assert len(engine._inference_functions[os.getpid()]) == 1
    np.testing.assert_allclose(maps[1:], [maps[0]] * 2, atol=1e-5)


def test_detector_preserves_sigint_handler_after_garbage_collection(small_cfg):
    code = f"""
import gc, signal
from darknet_py import Detector
signal.signal(signal.SIGINT, lambda *_: print("handled"))
first_detector = Detector({str(small_cfg)!r}, device="cpu")
second_detector = Detector({str(small_cfg)!r}, device="cpu")
del first_detector
gc.collect()
del second_detector
gc.collect()
signal.raise_signal(signal.SIGINT)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "handled\n")
