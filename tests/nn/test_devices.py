import pytest
import torch
from builders import create_cfg_text, parse_graph

from darknet_py import Detector
from darknet_py.nn.devices import choose_detection_precision, choose_device, choose_precision
from darknet_py.nn.torch_devices import disable_tf32


@pytest.mark.parametrize(
    ("native_precisions", "bflops", "expected_for_inference", "expected_for_training"),
    [
        ([], 5, "fp32", "fp32"),
        (["bf16"], 5, "bf16", "bf16"),
        (["fp16"], 5, "fp16", "fp16"),
        (["fp16", "bf16"], 5, "fp16", "bf16"),
        (["fp16", "bf16"], 0.1, "fp16", "fp32"),
        (["fp16", "bf16"], 0.01, "fp32", "fp32"),
    ],
)
def test_choose_precision_resolves_auto_from_native_precisions_and_bflops(
    native_precisions, bflops, expected_for_inference, expected_for_training
):
    assert choose_precision("auto", native_precisions, bflops) == expected_for_inference
    assert (
        choose_precision("auto", native_precisions, bflops, is_training=True)
        == expected_for_training
    )


def test_detector_chooses_same_precision_for_torch_and_openvino(small_cfg):
    for size in (64, 2048):
        engines = [
            Detector(small_cfg, size=size, engine=engine_name, device="cpu").engine
            for engine_name in ("torch", "openvino")
        ]
        assert engines[0].precision == engines[1].precision


def test_disable_tf32_restores_precision_after_exception():
    conv_backend = torch.backends.cudnn.conv
    original_precision = conv_backend.fp32_precision
    with pytest.raises(KeyError), disable_tf32():
        assert conv_backend.fp32_precision == "ieee" != original_precision
        raise KeyError
    assert conv_backend.fp32_precision == original_precision


@pytest.mark.parametrize(("group_count", "expected"), [(1, "bf16"), (2, "bf16"), (64, "fp32")])
def test_choose_detection_precision_excludes_bf16_from_auto_for_depthwise_network(
    group_count, expected
):
    layers = f"[convolutional] filters=64 size=3 [convolutional] filters=64 groups={group_count}"
    graph = parse_graph(create_cfg_text(layers, 256, 256))
    assert choose_detection_precision("auto", ["bf16"], graph) == expected
    assert choose_detection_precision("auto", ["bf16", "fp16"], graph) == "fp16"
    assert choose_detection_precision("bf16", [], graph) == "bf16"


@pytest.mark.parametrize(
    ("capability", "builds", "expected"),
    [
        ((6, 1), ["sm_75", "sm_80", "compute_120"], "cpu"),
        ((12, 0), ["sm_75", "sm_90a"], "cpu"),
        ((8, 9), ["sm_75", "sm_86"], "cuda"),
        ((12, 0), ["sm_80", "compute_90"], "cuda"),
    ],
)
def test_choose_device_requires_kernels_for_gpu(monkeypatch, caplog, capability, builds, expected):
    monkeypatch.setattr("darknet_py.nn.devices._has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    assert choose_device() == expected
    assert ("no kernels" in caplog.text) == (expected == "cpu")
