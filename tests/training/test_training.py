import csv
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from builders import (
    SMALL_CFG_TEXT,
    create_cfg_text,
    create_random_weights,
    parse_graph,
    run_with_torchrun,
    simulate_full_disk,
    write_model,
    write_random_image,
)

from darknet_py import (
    Darknet,
    DarknetError,
    Detector,
    evaluate,
    open_dataset,
    open_model,
    resume,
    train,
)
from darknet_py.cli import main
from darknet_py.datasets.holdout import restore_holdout
from darknet_py.models.run_directory import Run
from darknet_py.network.config import Config, get_bundled_path
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.graph import build_graph
from darknet_py.network.loss_settings import LossSettings
from darknet_py.network.training_config import read_plan
from darknet_py.training.augment.detection import DetectionAugmenter
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.loader import Loader
from darknet_py.training.memory import choose_subdivisions
from darknet_py.training.recipe import fit_to_data
from darknet_py.training.tasks import DetectionTask

RESUME_SETTINGS = {
    "adam": 1,
    "ema_alpha": 0.9,
    "mosaic": 1,
    "random": 1,
    "subdivisions": 2,
    "max_batches": 60,
}


def read_metric_rows(run_directory):
    with Path(run_directory, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_train_learns_shapes_and_writes_complete_run_directory(trained_run, shapes_data):
    assert {path.name for path in trained_run.iterdir()} >= {
        "model.cfg",
        "model.names",
        "best.weights",
        "last.weights",
        "checkpoint.pt",
        "run.json",
        "metrics.csv",
        "chart.png",
        "samples.jpg",
        "train.txt",
        "valid.txt",
    }
    assert evaluate(trained_run, shapes_data, split="test").ap50 > 0.9
    assert open_model(trained_run / "last.weights").read_weights().header.seen == 250 * 16
    with pytest.raises(DarknetError, match="add --resume"):
        train("yolov3-tiny", shapes_data, out=trained_run)


def test_choose_subdivisions_increases_count_when_pass_exceeds_memory():
    plan = read_plan(open_model("yolov3").graph, [])
    subdivision_counts = [
        choose_subdivisions(plan, "fp32", gigabytes * 2**30) for gigabytes in (80, 4)
    ]
    assert subdivision_counts == [16, 64]


def test_train_command_fits_bundled_model_to_data(run_cli, shapes_data, tmp_path):
    (tmp_path / "cache").mkdir()
    official_weights = create_random_weights(open_model("yolov3-tiny").graph)
    official_weights.save(tmp_path / "cache/yolov3-tiny.weights")
    result = run_cli(
        "train",
        "yolov3-tiny",
        shapes_data / "test",
        "--epochs",
        2,
        "--size",
        64,
        "--freeze",
        3,
        "--loss",
        "l1",
    )
    assert "reset: none" in result.err
    model = open_model("runs/yolov3-tiny")
    assert [(head.classes, head.mask) for head in model.graph.heads.values()] == [
        (3, (3, 4, 5)),
        (3, (0, 1, 2)),
    ]
    assert read_plan(model.graph, []).schedule.loss == "l1"
    layers = model.read_weights().layers
    unchanged_indices = [
        index
        for index in layers
        if all(
            np.array_equal(array, official_weights.layers[index][name])
            for name, array in layers[index].items()
        )
    ]
    assert unchanged_indices == [0, 2]


def test_fit_to_data_converts_epochs_to_steps_with_overridden_batch(shapes_data):
    samples = open_dataset(shapes_data).split("train").samples
    graph = build_graph(fit_to_data(Config(SMALL_CFG_TEXT), samples, 3, 5, {"batch": 50}))
    assert read_plan(graph, []).schedule.max_batches == 5 * 200 / 50


def test_train_command_keeps_custom_cfg_with_weights_of_different_model(
    run_cli, small_cfg, shapes_data
):
    source_weights = create_random_weights(rebuild_with_classes(parse_graph(SMALL_CFG_TEXT), 80))
    replace(source_weights, header=replace(source_weights.header, seen=10**8)).save("coco.weights")
    small_cfg.write_text(SMALL_CFG_TEXT.replace("channels=3", "channels=1"))
    result = run_cli("train", small_cfg, shapes_data, "--weights", "coco.weights", "--out", "r")
    assert result.status == 0 and "should take about" in result.err and "reset: none" in result.err
    assert (Path("r/model.cfg").read_text(), read_metric_rows("r")[-1]["step"]) == (
        small_cfg.read_text(),
        "20",
    )
    small_cfg.with_suffix(".names").write_text("a\nb\nc\n")
    assert "add --epochs N" in run_cli("train", small_cfg, shapes_data).err


def test_train_command_rejects_unsupported_cfg_before_creating_run(run_cli, shapes_data):
    write_model(
        Path("v2.cfg"), create_cfg_text("loss=l1 [convolutional] filters=8 [region] classes=3")
    )
    assert (
        "v2.cfg:5: loss=l1 supports only [yolo] heads"
        in run_cli("train", "v2.cfg", shapes_data).err
    )
    write_model(Path("f.cfg"), SMALL_CFG_TEXT + "truth_thresh=0.5\n")
    assert (
        "f.cfg:69: truth_thresh=0.5 is not supported" in run_cli("train", "f.cfg", shapes_data).err
    )
    write_model(Path("c.cfg"), SMALL_CFG_TEXT + "counters_per_class=5,6\n")
    assert (
        "expected 3 numbers in counters_per_class, got 2"
        in run_cli("train", "c.cfg", shapes_data).err
    )
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "head", ["[region] softmax=1 anchors=1,1,2,2", "[Gaussian_yolo] anchors=8,8,20,20"]
)
def test_train_learns_with_region_and_gaussian_yolo_heads(shapes_data, head):
    block = "[convolutional] batch_normalize=1 filters=16 size=3 stride=2 pad=1 activation=leaky "
    Path("m.cfg").write_text(
        create_cfg_text(f"{3 * block}[convolutional] activation=linear {head} num=2", 64, 64)
    )
    result = train("m.cfg", shapes_data, epochs=5, scratch=True, settings={"learning_rate": 0.01})
    assert result.ap50 > 0.3


def test_train_has_finite_loss_on_background_batches(small_cfg, shapes_data):
    shutil.copytree(shapes_data / "test", "d")
    for path in sorted(Path("d").glob("*.txt"))[2:]:
        path.write_text("")
    rows = read_metric_rows(train(small_cfg, "d").folder)
    assert np.isfinite([float(row["objectness"]) for row in rows]).all()


def test_train_raises_on_divergence_and_keeps_valid_checkpoint(small_cfg, shapes_data):
    with pytest.raises(DarknetError, match="loss is not finite"):
        train(small_cfg, shapes_data, settings={"learning_rate": 1e12}, out="r")
    Path("r/model.cfg").write_text(SMALL_CFG_TEXT)
    assert len(Detector(resume("r").folder).names) == 3


@pytest.mark.parametrize(
    ("statement", "saved_step"), [("signal.raise_signal(signal.SIGINT)", 53), ("os._exit(9)", 50)]
)
def test_resume_after_interrupt_or_crash_matches_uninterrupted_run(
    small_cfg, shapes_data, statement, saved_step
):
    code = f"""
import os
import signal
from darknet_py import train
from darknet_py.training.trainer import Trainer
original_train_step = Trainer.train_step
def signal_and_run_step(self, *arguments):
    if self.step == 52:
        {statement}
    return original_train_step(self, *arguments)
Trainer.train_step = signal_and_run_step
train(
    {str(small_cfg)!r}, {str(shapes_data)!r}, settings={RESUME_SETTINGS}, out="interrupted", seed=3
)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode != 0
    assert torch.load("interrupted/checkpoint.pt")["step"] == saved_step
    resume("interrupted")
    train(small_cfg, shapes_data, settings=RESUME_SETTINGS, out="uninterrupted", seed=3)
    for name in ("last.weights", "best.weights"):
        assert Path("interrupted", name).read_bytes() == Path("uninterrupted", name).read_bytes()
    with pytest.raises(DarknetError, match="images are not in the data set"):
        resume("interrupted", shapes_data / "test")


def test_resume_warns_of_unknown_key_in_edited_cfg(small_cfg, shapes_data, caplog):
    run_directory = train(small_cfg, shapes_data / "test", settings={"max_batches": 2}).folder
    (run_directory / "model.cfg").write_text(SMALL_CFG_TEXT.replace("hue=0.1", "learning_rat=0.1"))
    resume(run_directory)
    assert "model.cfg:7: unknown key learning_rat in [net]" in caplog.text


def test_loader_rejects_batch_norm_over_single_value():
    cfg_text = create_cfg_text(
        "batch=2 subdivisions=2 max_batches=1 [avgpool] [convolutional] batch_normalize=1"
    )
    plan = read_plan(parse_graph(cfg_text + "\nfilters=6\n[yolo]\nclasses=1\nanchors=4,4"), [])
    with pytest.raises(DarknetError, match=r"t\.cfg:6: layer 1 normalises a 1x1 map"):
        Loader(
            DetectionAugmenter([], plan.graph, plan.augmentation),
            plan,
            ProcessGroup(torch.device("cpu")),
        )


def test_fit_to_data_resets_mosaic_and_iou_loss_and_scales_burn_in(shapes_data):
    samples, bundled_config = (
        open_dataset(shapes_data).split("train").samples,
        Config.read(get_bundled_path("yolov4")),
    )
    config = fit_to_data(bundled_config, samples, 3, None, {"max_batches": 60, "loss": "l1"})
    plan = read_plan(build_graph(config), [])
    assert (plan.schedule.burn_in, plan.augmentation.mosaic) == (60 // 15, False)
    settings = [
        LossSettings.read(plan.graph.get_section_reader(index), head)
        for index, head in plan.graph.heads.items()
    ]
    assert {
        (head_settings.iou_loss, head_settings.iou_normalizer) for head_settings in settings
    } == {(None, 1)}


DISTRIBUTED_PROGRAM = """
import os, sys, torch
from darknet_py.cli import main
from darknet_py.training.trainer import Trainer
rank, original_fit, renamed_paths = os.environ["RANK"], Trainer.fit, []
sys.addaudithook(
    lambda event, args: renamed_paths.append(args[1]) if event == "os.rename" else None
)
def fit_and_save_state(self, *arguments):
    result = original_fit(self, *arguments)
    run_paths = [str(path) for path in renamed_paths if "runs" in str(path)]
    torch.save([list(self.network.parameters()), run_paths], f"rank{rank}.pt")
    return result
Trainer.fit = fit_and_save_state
sys.exit(main(sys.argv[1:]))
"""


def test_train_command_synchronizes_ranks_and_writes_only_on_rank_zero(small_cfg, shapes_data):
    Path("program.py").write_text(DISTRIBUTED_PROGRAM)
    # A layer that no head depends on gets no gradient.
    unused_layer = "[convolutional]\n[route]\nlayers=3\n"
    write_model(small_cfg, SMALL_CFG_TEXT.replace("[upsample]", f"{unused_layer}[upsample]"))
    arguments = ["train", small_cfg, shapes_data, "--set", "subdivisions=2", "--device", "cpu"]
    process = run_with_torchrun("program.py", *arguments)
    (rank0_parameters, rank0_paths), (rank1_parameters, rank1_paths) = (
        torch.load("rank0.pt"),
        torch.load("rank1.pt"),
    )
    assert all(
        expected.equal(actual)
        for expected, actual in zip(rank0_parameters, rank1_parameters, strict=True)
    )
    assert rank0_paths and not rank1_paths
    assert [path.name for path in Path("runs").iterdir()] == ["small"]
    assert process.stdout.count("validation AP50") == 1


def test_train_handles_corrupt_image_and_run_inside_flat_dataset(small_cfg, shapes_data, caplog):
    shutil.copytree(shapes_data / "test", "d")
    for name in ("x", "y", "z"):
        png_bytes = cv2.imencode(".png", cv2.imread("d/000.jpg"))[1].tobytes()
        Path(f"d/{name}.png").write_bytes(png_bytes[:500] + bytes(400) + png_bytes[900:])
        Path(f"d/{name}.txt").touch()
    run_directory = train(small_cfg, "d", out="d/run").folder
    assert "x.png: the image is corrupt" in caplog.text
    valid_names = {
        Path(line).name for line in (run_directory / "valid.txt").read_text().splitlines()
    }
    assert {sample.image.name for sample in evaluate(run_directory, "d").samples} <= valid_names
    Path("d/x.png").unlink()
    assert resume(run_directory).folder == run_directory
    assert len(open_dataset("d").split("all").samples) == 22


@pytest.mark.parametrize("directory_exists", [False, True])
def test_train_leaves_run_directory_reusable_after_full_disk_at_start(
    small_cfg, shapes_data, directory_exists
):
    if directory_exists:
        Path("r").mkdir()
    with simulate_full_disk(), pytest.raises(DarknetError, match=r"^r.checkpoint\.pt: "):
        train(small_cfg, shapes_data / "test", out="r")
    assert train(small_cfg, shapes_data / "test", out="r").folder.joinpath("best.weights").exists()
    assert not list(Path().rglob(".partial*"))


def test_restore_holdout_distinguishes_nested_images_after_dataset_move(small_cfg):
    for image_index, site in enumerate(["a"] * 12 + ["b"] * 12):
        path = write_random_image(
            Path(f"d/{site}/day/images/{image_index % 12}.jpg"), seed=image_index
        )
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    run_directory = train(small_cfg, "d", settings={"max_batches": 2}).folder
    manifest_rows = [
        (run_directory / f"{name}.txt").read_text().split() for name in ("train", "valid")
    ]
    Path("d").rename("moved")
    expected = [[Path("moved", *Path(row).parts[-4:]) for row in rows] for rows in manifest_rows]
    holdout = restore_holdout([open_dataset("moved")], Run(run_directory))
    assert [
        [sample.image for sample in split.samples] for split in (holdout.train, holdout.valid)
    ] == expected
    assert {sample.image for sample in evaluate(run_directory, "moved").samples} == set(expected[1])


def test_evaluate_includes_different_images_with_training_file_names(small_cfg):
    for seed, (directory, image_index) in enumerate(product("de", range(24))):
        path = write_random_image(Path(f"{directory}/{image_index}.jpg"), seed=seed)
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2")
    run_directory = train(small_cfg, "d", settings={"max_batches": 2}).folder
    assert len(evaluate(run_directory, "e").samples) == 24


def test_train_accepts_darknet_module(small_cfg, shapes_data):
    model = Darknet(small_cfg.with_suffix(".weights"))
    run_directory = train(model, shapes_data / "test", freeze=1).folder
    assert Darknet(run_directory).module_list[0].conv.weight.equal(model.module_list[0].conv.weight)


def test_train_shows_progress_and_metrics_in_notebook(small_cfg, shapes_data, monkeypatch, capsys):
    train(small_cfg, shapes_data / "test")
    assert "20/20" not in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    train(small_cfg, shapes_data / "test")
    assert re.search(r"20/20.*AP50 \d", capsys.readouterr().err)


PROCESS_STATE_PROGRAM = """
import resource, signal, sys
import numpy as np, torch
from darknet_py import train

def measure_minflt_count():
    # ru_minflt counts minor page faults.
    for block_count in (3, 20):  # the first 3 allocations let glibc adapt its thresholds
        initial_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(block_count):
            bytearray(8 << 20)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_count

def get_state():
    return torch.get_rng_state().tolist(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)

initial_state = get_state()
train(*sys.argv[1:])
print(get_state() == initial_state, measure_minflt_count())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="page fault counts depend on glibc")
def test_train_restores_process_state(small_cfg, shapes_data):
    command = [sys.executable, "-c", PROCESS_STATE_PROGRAM, small_cfg, shapes_data / "test"]
    is_state_unchanged, minflt_count = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.split()
    # 2048 is the page count of one 8 MiB block; the program allocates 20 blocks.
    assert is_state_unchanged == "True" and int(minflt_count) < 2048


@pytest.mark.parametrize(
    "arguments", [["--epochs", 9], ["--seed", 0], ["--scratch"], ["--set", "flip=0"]]
)
def test_train_command_rejects_new_run_options_with_resume(run_cli, trained_run, arguments):
    result = run_cli("train", trained_run, "--resume", *arguments)
    assert result.status == 1 and f"{arguments[0]}: cannot be combined with --resume" in result.err


def test_train_command_takes_same_sgd_step_with_one_or_two_processes(small_cfg, shapes_data):
    # Without batch statistics or dropout, the division of a batch does not change its gradient.
    settings = ["frozen_statistics=1", "4.probability=0", "max_batches=1", "learning_rate=0.01"]
    arguments = ["train", str(small_cfg), str(shapes_data), "--device=cpu", "--precision=fp32"]
    arguments += [f"--set={setting}" for setting in settings]
    assert main([*arguments, "--out=single"]) == 0
    run_with_torchrun("-m", "darknet_py", *arguments, "--out=distributed")
    initial, expected, actual = (
        open_model(path).read_weights().layers[0]["kernel"]
        for path in (small_cfg, "single/last.weights", "distributed/last.weights")
    )
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial)


def test_train_saves_latest_weights_with_highest_metric_sum_as_best(
    small_cfg, shapes_data, monkeypatch
):
    scripted_metrics = iter([(0.875, 0.0), (0.75, 0.25), (0.5, 0.5), (0.125, 0.625)])

    def get_scripted_metrics(task, weights):
        return dict(zip(task.metric_names, next(scripted_metrics), strict=True))

    monkeypatch.setattr(DetectionTask, "validate_weights", get_scripted_metrics)
    result = train(
        small_cfg,
        shapes_data,
        settings={"batch": 20, "max_batches": 40},
        validate_every=1,
        scratch=True,
    )
    assert (result.ap50, result.ap) == (0.5, 0.5)
    assert open_model(result.folder / "best.weights").read_weights().header.seen == 30 * 20
