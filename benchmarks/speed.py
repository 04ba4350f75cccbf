"""Run time and memory use. Each `measure_` function yields the rows of one table."""

import sys
import tempfile
import time
from functools import partial
from statistics import median

import cv2
import numpy as np
import torch

from benchmarks import inputs
from benchmarks.timing import (
    DARKNET_PY_CLI,
    OPENCV_BASELINE,
    format_milliseconds,
    format_speedup,
    make_call_timer,
    make_process_timer,
    profile_process,
    run_interleaved,
)
from darknet_py import Darknet, Detector, open_dataset, open_model
from darknet_py.base.process import reserve_heap
from darknet_py.datasets.holdout import split_for_training
from darknet_py.media.resizing import prepare_network_input
from darknet_py.network.config import get_bundled_path
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.nn.loss import Loss
from darknet_py.nn.torch_devices import open_device
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.memory import choose_training_precision, estimate_pass_bytes
from darknet_py.training.recipe import fit_to_data
from darknet_py.training.trainer import Trainer
from darknet_py.yolo.anchors import cluster_anchors


def replace_engine(detector, stub_engine):
    stub_engine.precision, detector.engine = "fp32", stub_engine


def measure_processing_overhead():
    yield "ms", "threshold 0.25", "threshold 0.001"
    image = cv2.imread(inputs.IMAGE_PATH)
    for name in ("yolov3-tiny", "yolo-fastest-xl"):
        detector = Detector(inputs.get_cfg_path(name))
        maps = detector.engine(prepare_network_input(image, detector.graph)[0][None])
        replace_engine(detector, lambda batch, throughput, maps=maps: maps)
        timers = {
            conf: make_call_timer(partial(detector, image, conf), 50) for conf in (0.25, 0.001)
        }
        yield name, *map(format_milliseconds, run_interleaved(timers, 7).values())


def measure_video():
    yield "seconds", "OpenCV loop", "`detect`", "speedup"
    cfg_path = inputs.get_cfg_path("yolov3-tiny")
    video_path = inputs.make_video(150, 1920, 1080) / "clip.mp4"
    with tempfile.TemporaryDirectory() as output_directory:
        baseline_command = *OPENCV_BASELINE, cfg_path, 416, video_path
        detect_command = *DARKNET_PY_CLI, "detect", cfg_path, video_path
        baseline_output = f"{output_directory}/baseline.mp4"
        detect_output = f"{output_directory}/detect"
        timers = {
            "baseline": make_process_timer(*baseline_command),
            "detect": make_process_timer(*detect_command),
            "medium": make_process_timer(*baseline_command, baseline_output, "medium"),
            "ultrafast": make_process_timer(*baseline_command, baseline_output, "ultrafast"),
            "detect --out": make_process_timer(*detect_command, "--out", detect_output),
        }
        times = run_interleaved(timers, 2)
    for title, baseline_key, detect_key in (
        ("not saved", "baseline", "detect"),
        ("saved, OpenCV loop at x264's default preset", "medium", "detect --out"),
        ("saved, OpenCV loop at `detect`'s preset, ultrafast", "ultrafast", "detect --out"),
    ):
        cells = (f"{median(times[key]):.1f}" for key in (baseline_key, detect_key))
        yield title, *cells, format_speedup(times[baseline_key], times[detect_key])


def measure_startup():
    yield "command, including startup", "seconds"
    cfg_path, dataset_path = inputs.get_cfg_path("yolov3-tiny"), inputs.DATA_DIRECTORY / "coco-val"
    make_cli_timer = partial(make_process_timer, *DARKNET_PY_CLI)
    timers = {
        '`python -c "import torch"`': make_process_timer(sys.executable, "-c", "import torch"),
        "`detect`, one image": make_cli_timer("detect", cfg_path, inputs.IMAGE_PATH),
        "`--help`": make_cli_timer("--help"),
        "`info yolov3`": make_cli_timer("info", "yolov3"),
        "`eval` on 206 images": make_cli_timer("eval", cfg_path, dataset_path),
    }
    for title, times in run_interleaved(timers, 5).items():
        yield title, f"{median(times):.2f}"


def measure_memory():
    yield "MB", "peak", "at 25% of the run", "at 90% of the run"
    yolov3_path, image_directory = inputs.get_cfg_path("yolov3"), inputs.make_jpegs(100)
    video_path = inputs.make_video(5000, 640, 360) / "clip.mp4"
    with tempfile.TemporaryDirectory() as output_directory:
        for title, arguments in {
            "yolov3, 100 images": [yolov3_path, image_directory],
            "yolov3, 100 images, fp32": [yolov3_path, image_directory, "--precision", "fp32"],
            "yolo-fastest-xl, 5,000 frames, saved": [
                inputs.get_cfg_path("yolo-fastest-xl"),
                video_path,
                "--out",
                output_directory,
            ],
        }.items():
            rss_samples = profile_process(*DARKNET_PY_CLI, "detect", *arguments)[1]
            yield (
                title,
                f"{max(rss_samples):.0f}",
                f"{rss_samples[len(rss_samples) // 4]:.0f}",
                f"{rss_samples[len(rss_samples) * 9 // 10]:.0f}",
            )


def measure_training():
    yield (
        "images per second",
        "plain fp32 step",
        "darknet_py training loop",
        "speedup",
        "loss time at 100 boxes per image",
    )
    for name, step_count, round_count in (("yolov3-tiny", 4, 7), ("yolov3", 1, 3)):
        yield _measure_training_row(name, step_count, round_count)


def _measure_training_row(name, step_count, round_count):
    holdout = split_for_training([open_dataset(inputs.DATA_DIRECTORY / "bccd")])
    device = open_device()
    graph = build_graph(
        fit_to_data(open_model(name).graph.config, holdout.train.samples, 3, None, {"batch": 8})
    )
    plan = read_plan(graph, [])
    precision = choose_training_precision("auto", plan, device)
    network, batch = Darknet(graph).to(device), torch.rand(8, *graph.input, device=device)
    optimizer = torch.optim.SGD(network.parameters(), 1e-5, 0.9)
    training_steps = Trainer(plan, None, holdout, ProcessGroup(device), precision).iterate_steps()

    def run_baseline_step():
        loss = sum(raw.square().mean() for raw in network(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def time_trainer_step():
        with reserve_heap(2 * estimate_pass_bytes(plan, precision, 8)):
            for _ in range(3):  # warm-up: the heap size stabilizes, as it does early in a real run
                next(training_steps)
            return make_call_timer(lambda: next(training_steps).tolist(), step_count + 1)()

    rng = np.random.default_rng(0)
    box_centres, box_sizes = rng.uniform(0.1, 0.9, (800, 2)), rng.uniform(0.02, 0.3, (800, 2))
    targets = np.column_stack(
        [np.repeat(range(8), 100), rng.integers(0, 3, 800), box_centres, box_sizes]
    )
    maps = [
        torch.randn(8, *node.shape, device=device, requires_grad=True) for node in graph.outputs
    ]
    criterion = Loss(network)
    timers = {
        "baseline": make_call_timer(run_baseline_step, step_count),
        "trainer": time_trainer_step,
        "loss": make_call_timer(lambda: criterion(maps, targets).total.backward(), 5),
    }
    baseline_times, trainer_times, loss_times = run_interleaved(timers, round_count).values()
    return (
        name,
        *(f"{8 / median(times):.3g}" for times in (baseline_times, trainer_times)),
        format_speedup(baseline_times, trainer_times),
        f"{median(loss_times) / median(trainer_times):.1%} of a step",
    )


def measure_train_eval_scaling():
    yield "images, boxes per image, classes", "`train`, one epoch", "`eval`"
    for image_count, boxes_per_image, class_count in (
        (1000, 7, 80),
        (10_000, 7, 80),
        (1000, 70, 80),
        (1000, 7, 800),
    ):
        data = inputs.make_random_dataset(image_count, boxes_per_image, class_count)
        cfg_path = get_bundled_path("demo")
        with tempfile.TemporaryDirectory() as run_directory:
            options = "--scratch", "--epochs", 1, "--set", "batch=16", "--out", run_directory
            profiles = [profile_process(*DARKNET_PY_CLI, "train", cfg_path, data, *options)]
            # All images have the same pixels, so each has 100 detections above this threshold.
            detector = Detector(run_directory, precision="fp32")
            threshold = detector(data / "0.jpg", 0.001 / class_count).confidence[100]
            options = "--split", "all", "--conf", threshold
            profiles.append(profile_process(*DARKNET_PY_CLI, "eval", run_directory, data, *options))
        yield (
            f"{image_count:,}, {boxes_per_image}, {class_count}",
            *(f"{seconds:.1f} s, {max(rss_samples):.0f} MB" for seconds, rss_samples in profiles),
        )


def measure_large_datasets():
    yield "workload", "seconds", "peak MB"
    for image_count, boxes_per_image, class_count in (
        (10_000, 7, 80),
        (100_000, 7, 80),
        (10_000, 70, 80),
        (10_000, 7, 800),
    ):
        data = inputs.make_random_dataset(image_count, boxes_per_image, class_count)
        seconds, rss_samples = profile_process(*DARKNET_PY_CLI, "check", data)
        title = (
            f"`check`: {image_count:,} images, {boxes_per_image} boxes per image, "
            f"{class_count} classes"
        )
        yield title, f"{seconds:.1f}", f"{max(rss_samples):.0f}"
    box_sizes = np.random.default_rng(0).lognormal(4, 0.7, (1_000_000, 2))
    start_time = time.perf_counter()
    cluster_anchors(box_sizes, 9)
    yield "fitting 9 anchors to a million boxes", f"{time.perf_counter() - start_time:.1f}", ""
    data = inputs.make_random_dataset(10_000, 100, 80)
    seconds, rss_samples = profile_process(*DARKNET_PY_CLI, "anchors", data)
    yield "`anchors`: a million boxes in 10,000 files", f"{seconds:.1f}", f"{max(rss_samples):.0f}"
