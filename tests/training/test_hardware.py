"""Shared, resource-limited and uncommon hardware. Unavailable hardware is mocked."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import create_image, create_plan

from darknet_py import DarknetError, Detector, StopTraining, evaluate, resume, train
from darknet_py.nn.torch_devices import get_memory_format, get_native_precisions
from darknet_py.training.memory import get_free_bytes, read_cgroup_free_bytes
from darknet_py.training.trainer import Trainer


@pytest.mark.parametrize(
    ("device_name", "major_version", "expected"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", 7, set()),
        ("Quadro T1000", 7, set()),
        ("Tesla T4", 7, {"fp16"}),
        ("NVIDIA RTX A2000", 8, {"fp16", "bf16"}),
    ],
)
def test_get_native_precisions_requires_tensor_cores(
    monkeypatch, device_name, major_version, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: device_name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major_version, 5))
    assert get_native_precisions(torch.device("cuda")) == expected


def test_get_memory_format_is_contiguous_on_mps():
    assert get_memory_format(torch.device("mps")) == torch.contiguous_format


def test_detector_and_evaluate_reject_non_finite_maps(small_cfg, shapes_data):
    detector = Detector(small_cfg)
    engine = detector.engine

    def run_overflowing_engine(batch, throughput):
        return [raw_map * np.nan for raw_map in engine(batch)]

    run_overflowing_engine.precision, detector.engine = "fp16", run_overflowing_engine
    run_overflowing_engine.batch_size = 1
    for run_inference in (
        lambda: detector(create_image()),
        lambda: evaluate(detector, shapes_data),
    ):
        with pytest.raises(DarknetError, match="not finite\nhint: use --precision fp32"):
            run_inference()


def test_count_passes_keeps_pass_size_for_any_process_count():
    schedule = create_plan(batch=64, subdivisions=16).schedule
    assert [
        64 // process_count // schedule.count_passes(process_count)
        for process_count in (1, 2, 4, 16)
    ] == [4, 4, 4, 4]


@pytest.mark.parametrize(
    "file_contents",
    [
        {"@": "0::/\n", "memory.max": "900\n", "memory.stat": "anon 100\nfile 700\n"},
        {"@": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "800\n"},
        {
            "@": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n",
            "memory/memory.limit_in_bytes": "900\n",
            "memory/memory.stat": "rss 5\ntotal_rss 100\n",
        },
    ],
)
def test_read_cgroup_free_bytes_reads_container_memory_limit(file_contents):
    for name, text in file_contents.items():
        path = Path("proc/self/cgroup" if name == "@" else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(read_cgroup_free_bytes(Path())) == [800]


def test_train_increases_subdivisions_for_cgroup_memory_limit(
    small_cfg, shapes_data, monkeypatch, caplog
):
    monkeypatch.setattr("darknet_py.training.memory.read_cgroup_free_bytes", lambda: [1000])
    train(small_cfg, shapes_data / "test", settings={"max_batches": 1})
    assert "using subdivisions=4" in caplog.text and "if the run is killed" in caplog.text


def test_train_command_reports_out_of_memory_with_hint(
    run_cli, small_cfg, shapes_data, monkeypatch
):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    result = run_cli("train", small_cfg, shapes_data / "test", "--device", "cpu")
    assert result.status == 1 and "out of memory\nhint: double subdivisions" in result.err


def test_train_continues_when_metrics_file_is_locked(small_cfg, shapes_data, monkeypatch, caplog):
    original_replace = Path.replace

    def replace_unless_locked(self, target):
        """Fail as Windows does when another process has `target` open."""
        if Path(target).name in ("metrics.csv", "chart.png"):
            raise PermissionError(13, "Access is denied")
        return original_replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert (train(small_cfg, shapes_data / "test").folder / "best.weights").exists()
    assert "metrics.csv" in caplog.text


def test_train_command_limits_and_restores_thread_count(
    run_cli, small_cfg, shapes_data, monkeypatch
):
    original_train_step = Trainer.train_step
    thread_counts, initial_thread_count = set(), torch.get_num_threads()
    monkeypatch.setattr(
        Trainer,
        "train_step",
        lambda *arguments: (
            thread_counts.add(torch.get_num_threads()) or original_train_step(*arguments)
        ),
    )
    assert run_cli("train", small_cfg, shapes_data / "test", "--threads", 1).status == 0
    assert (thread_counts, torch.get_num_threads()) == ({1}, initial_thread_count)


@pytest.mark.skipif(sys.platform != "linux", reason="only torch for Linux has GNU OpenMP")
def test_darknet_import_limits_openmp_spin_count_without_changing_environment():
    code = "from darknet_py import Darknet; import os; print('GOMP_SPINCOUNT' in os.environ)"
    env = {"PATH": os.environ["PATH"], "OMP_DISPLAY_ENV": "verbose"}
    process = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert process.stdout == "False\n" and "GOMP_SPINCOUNT = '5000'" in process.stderr


def test_resume_runs_validation_postponed_by_sigterm(run_cli, small_cfg, shapes_data, monkeypatch):
    original_train_step = Trainer.train_step

    def raise_sigterm_in_last_step(self, *arguments):
        if self.step == 19:
            signal.raise_signal(signal.SIGTERM)
        return original_train_step(self, *arguments)

    monkeypatch.setattr(Trainer, "train_step", raise_sigterm_in_last_step)
    assert run_cli("train", small_cfg, shapes_data, "--out", "r", "--scratch").status == 143
    assert Path("r/last.weights").exists() and not Path("r/best.weights").exists()
    resume("r")
    assert Path("r/best.weights").read_bytes() == Path("r/last.weights").read_bytes()


def test_get_free_bytes_includes_unused_cache_of_torch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200)
    assert get_free_bytes(torch.device("cuda")) == 600


def test_rank_selects_its_gpu_before_it_uses_cuda(monkeypatch):
    calls = []

    def open_device(name):
        calls.append(("open", name))
        raise KeyboardInterrupt

    for name, value in (("WORLD_SIZE", "2"), ("LOCAL_RANK", "1")):
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda name: calls.append(("select", name)))
    monkeypatch.setattr("darknet_py.training.distributed.open_device", open_device)
    with pytest.raises(KeyboardInterrupt):
        train("yolov3-tiny", "data", device="cuda")
    assert calls == [("select", "cuda:1"), ("open", "cuda:1")]


def test_resume_converts_moments_from_memory_format_of_other_device(small_cfg, shapes_data):
    def stop_at_step_5(step):
        if step.number == 5:
            raise StopTraining

    train(small_cfg, shapes_data, settings={"adam": 1}, out="same", on_step=stop_at_step_5)
    Path("same").copy("other")
    state = torch.load("other/checkpoint.pt")
    for moments in state["optimiser"]["state"].values():  # as MPS stores them
        moments.update({name: moment.contiguous() for name, moment in moments.items()})
    torch.save(state, "other/checkpoint.pt")
    expected, actual = (resume(name).folder / "last.weights" for name in ("same", "other"))
    assert actual.read_bytes() == expected.read_bytes()
