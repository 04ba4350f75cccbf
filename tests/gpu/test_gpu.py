"""Tests that compare a GPU with the CPU. `make gpu` runs them; they need no ../shared or network.

DARKNET_PY_TEST_DEVICE selects another device, such as cuda:1, or cpu to check the tests themselves.
"""

import os
import shutil
import subprocess
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from builders import REFERENCE_DIRECTORY, create_random_weights, parse_graph

from darknet_py import Darknet, Detector, Loss, evaluate, open_model, resume, shrink, train
from darknet_py.compression.importance import ChannelGates
from darknet_py.models.model import Model
from darknet_py.network.config import get_bundled_path
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.nn.devices import choose_device
from darknet_py.nn.torch_devices import convert_to_input, disable_tf32
from darknet_py.training.memory import get_free_bytes
from darknet_py.training.optim import create_optimizer, load_optimizer_state

DETECTED_DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else ""
DEVICE = os.environ.get("DARKNET_PY_TEST_DEVICE", DETECTED_DEVICE)
REFERENCE_STEPS = {
    **np.load(REFERENCE_DIRECTORY / "steps.npz"),
    **np.load(REFERENCE_DIRECTORY / "crowded_steps.npz"),
}

pytestmark = pytest.mark.skipif(not DEVICE, reason="needs a GPU")


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolov3", "yolov4"])
def test_torch_engine_maps_on_gpu_match_cpu(name):
    graph = open_model(name, size=160).graph
    model = Model(graph, weights=create_random_weights(graph))
    batch = np.random.default_rng(0).integers(0, 256, (2, 160, 160, 3), np.uint8)
    expected = Detector(model, device="cpu", engine="torch", precision="fp32").engine(batch)
    for precision, max_error in (("fp32", 1e-3), ("auto", 5e-2)):
        engine = Detector(model, device=DEVICE, engine="torch", precision=precision).engine
        assert max(map(compute_relative_error, engine(batch), expected, strict=True)) < max_error


@pytest.mark.parametrize(
    "name", [key.removesuffix("/cfg") for key in REFERENCE_STEPS if key.endswith("/cfg")]
)
def test_loss_gradients_on_gpu_match_darknet_reference(name):
    keys = sorted(key for key in REFERENCE_STEPS if key.startswith(f"{name}/map"))
    maps = [torch.tensor(REFERENCE_STEPS[key], device=DEVICE, requires_grad=True) for key in keys]
    loss = Loss(Darknet(parse_graph(str(REFERENCE_STEPS[f"{name}/cfg"]))))
    terms = loss(maps, REFERENCE_STEPS[f"{name}/targets"], seen=REFERENCE_STEPS.get(f"{name}/seen"))
    (len(maps[0]) * terms.total).backward()
    for key, head_map in zip(keys, maps, strict=True):
        assert (
            compute_relative_error(
                head_map.grad.cpu().numpy(), REFERENCE_STEPS[key.replace("map", "gradient")]
            )
            < 1e-4
        )


@pytest.mark.parametrize("loss_name", ["darknet", "aligned"])
def test_darknet_parameter_gradients_on_gpu_match_cpu(loss_name):
    graph = open_model(get_bundled_path("demo")).graph
    batch = torch.randint(256, (4, 128, 128, 3), generator=torch.Generator().manual_seed(0)).byte()
    gradients = []
    for device in map(torch.device, ("cpu", DEVICE)):
        network = Darknet(Model(graph, weights=create_random_weights(graph))).move_to_device(device)
        with disable_tf32():
            maps = network(convert_to_input(batch, device, torch.float32))
            Loss(network, loss_name)(maps, np.array([[1, 2, 0.5, 0.4, 0.3, 0.2]])).total.backward()
        gradients.append(
            torch.cat(
                [parameter.grad.flatten().cpu() for parameter in network.parameters()]
            ).numpy()
        )
    # A few leaky ReLU inputs near 0 differ in sign between the devices, which changes their slope.
    assert compute_relative_error(*gradients) < 1e-2


@pytest.mark.parametrize("precision", ["fp32", "auto", *(["fp16"] if "cuda" in DEVICE else [])])
def test_train_and_resume_converge_on_gpu_and_evaluate_matches_cpu(shapes_data, precision):
    def copy_run_directory(run, step):
        if step >= 100 and not Path("copy").exists():
            shutil.copytree(run.directory, "copy", ignore=shutil.ignore_patterns(".*"))

    options = {"device": DEVICE, "precision": precision, "on_save": copy_run_directory}
    run = train(
        get_bundled_path("demo"),
        shapes_data,
        scratch=True,
        settings={"max_batches": 250},
        **options,
    )
    assert run.ap50 > 0.85 and resume("copy", device=DEVICE).ap50 > 0.85
    device_ap, cpu_ap = (
        evaluate(run.folder, shapes_data, device=device).ap for device in (DEVICE, "cpu")
    )
    assert device_ap == pytest.approx(cpu_ap, abs=0.005)


def test_shrink_keeps_accuracy_without_increasing_file_size_on_gpu(trained_run, shapes_data):
    result = shrink(trained_run, shapes_data, speedup=1.05, steps=120, device=DEVICE)
    assert result.after.file_bytes <= result.before.file_bytes and result.ap50 > 0.8


def test_train_converges_for_classifier_on_gpu(shapes_data):
    for image_path in (shapes_data / "train").glob("0[0-3]*.jpg"):
        for name, flags in (("colour", cv2.IMREAD_COLOR), ("grey", cv2.IMREAD_GRAYSCALE)):
            Path("d", name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"d/{name}/{image_path.name}", cv2.imread(image_path, flags))
    assert train("tiny-classifier", "d", size=64, epochs=8, scratch=True, device=DEVICE).top1 > 0.8


def test_detector_matches_serial_results_when_called_from_multiple_threads(small_cfg, shapes_data):
    detector = Detector(small_cfg, device=DEVICE, engine="torch", precision="fp32")
    image_paths = sorted((shapes_data / "train").glob("*.jpg"))
    with ThreadPoolExecutor(8) as pool:
        for image_path, actual in zip(image_paths, pool.map(detector, image_paths), strict=True):
            np.testing.assert_allclose(actual.xyxy, detector(image_path).xyxy, atol=1e-2)


@pytest.mark.parametrize("conf", [0.001, 0.25])
def test_stream_on_gpu_uses_batches_and_matches_cpu(trained_run, shapes_data, conf):
    detector, batch_sizes = Detector(trained_run, device=DEVICE, precision="fp32"), []
    detector.engine._network.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    source, cpu_detector = (
        shapes_data / "train",
        Detector(trained_run, device="cpu", precision="fp32"),
    )
    for actual, expected in zip(
        detector.stream(source, conf), cpu_detector.stream(source, conf), strict=True
    ):
        assert actual.source == expected.source
        np.testing.assert_allclose(actual[:1].xyxy, expected[:1].xyxy, atol=0.05)
        assert abs(len(actual) - len(expected)) <= 1  # a score may lie at the threshold
    assert sorted(batch_sizes) == [8, *[32] * 6]


@pytest.mark.skipif("cuda" not in DEVICE, reason="needs CUDA")
def test_auto_selects_gpu_and_free_memory_includes_cache(monkeypatch):
    monkeypatch.setattr("darknet_py.nn.devices._has_gpu_driver", lambda: True)
    device = torch.device(DEVICE)
    free_bytes = get_free_bytes(device)
    torch.empty(1 << 30, dtype=torch.uint8, device=device)  # freed at once, but cached
    assert choose_device() == "cuda" and get_free_bytes(device) > free_bytes - (1 << 29)


def test_resume_on_gpu_converts_moments_of_other_memory_format(small_cfg):
    plan = read_plan(build_graph(set_keys(open_model(small_cfg).graph.config, {"adam": 1})), [])
    network = Darknet(small_cfg).move_to_device(torch.device(DEVICE))
    optimizer = create_optimizer(network, plan)
    state, kernel = optimizer.state_dict(), optimizer.param_groups[0]["params"][0]
    moment = torch.rand(kernel.shape).transpose(2, 3)
    state["state"][0] = {"step": torch.tensor(1.0), "exp_avg": moment, "exp_avg_sq": moment}
    load_optimizer_state(optimizer, state)
    loaded_moment = optimizer.state[kernel]["exp_avg"]
    assert loaded_moment.stride() == kernel.stride() and loaded_moment.cpu().equal(moment)


def test_shrink_times_models_on_cpu(trained_run, shapes_data, monkeypatch):
    engine_names, repeat = set(), timeit.repeat

    def record_engine(function, **options):
        engine = function.func.engine
        engine_names.add(str(getattr(engine, "device", "cpu")))
        return repeat(function, **options)

    monkeypatch.setattr(timeit, "repeat", record_engine)
    shrink(trained_run, shapes_data, speedup=1.01, steps=40, device=DEVICE)
    assert engine_names == {"cpu"}


@pytest.mark.skipif("cuda" not in DEVICE, reason="needs CUDA's loss scaling")
def test_shrink_scores_channels_by_unscaled_gradients(trained_run, shapes_data, monkeypatch):
    totals = []

    def record_importance(gates, _):
        totals.append(gates._importance.sum().item())
        raise KeyboardInterrupt

    monkeypatch.setattr(ChannelGates, "drop_channels", record_importance)
    for precision in ("fp32", "fp16"):
        with pytest.raises(KeyboardInterrupt):
            shrink(trained_run, shapes_data, steps=800, device=DEVICE, precision=precision)
    # The loss scale is at least 256, and importance is quadratic in it.
    assert 0.01 < totals[1] / totals[0] < 100


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_train_command_converges_under_torchrun_on_two_gpus(shapes_data):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [
        "train",
        get_bundled_path("demo"),
        shapes_data,
        "--scratch",
        "--set",
        "max_batches=250",
        "--out",
        "r",
    ]
    subprocess.run([*torchrun, *loopback, "-m", "darknet_py", *arguments], check=True, timeout=180)
    assert evaluate("r", shapes_data).ap50 > 0.85
