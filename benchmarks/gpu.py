"""Images per second on a GPU through each entry point, beside the network alone.

python -m benchmarks.gpu [DEVICE [NETWORK...]]

It requires no data files and no network access.
"""

import sys
import tempfile
from collections import deque
from pathlib import Path
from statistics import median

import cv2
import torch

from benchmarks.timing import format_speedup, make_call_timer, run_interleaved
from darknet_py import Darknet, Detector, draw_shapes, evaluate, open_dataset, open_model
from darknet_py.datasets.holdout import split_for_training
from darknet_py.network.config_edits import rebuild_with_classes
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.nn.torch_devices import DTYPES, convert_to_input, open_device
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.recipe import fit_to_data
from darknet_py.training.trainer import Trainer

BATCH_SIZE, ROUND_COUNT, IMAGE_SIZE = 16, 5, (640, 480)


def create_input(graph, image_count, device, precision):
    pixels = torch.randint(256, (image_count, graph.input.h, graph.input.w, 3), dtype=torch.uint8)
    return convert_to_input(pixels, device, DTYPES[precision])


def make_detection_cases(name, device, dataset):
    """Yield each row's title, its images per call, and functions for the network and for it."""
    graph = rebuild_with_classes(open_model(name).graph, len(dataset.names))
    detector = Detector(Darknet(graph), names=dataset.names, device=str(device), engine="torch")
    precision, batch_size = detector.engine.precision, detector.engine.batch_size
    network = Darknet(graph).fold_batch_norm().to(DTYPES[precision]).move_to_device(device)
    paths = [sample.image for sample in dataset.split("valid").samples]
    image, batch = cv2.imread(paths[0]), create_input(graph, batch_size, device, precision)

    @torch.inference_mode()
    def run_network(image_count):
        for start in range(0, image_count, batch_size):
            maps = network(batch[: image_count - start])
        maps[0][0, 0, 0, 0].item()  # waits for the device

    yield f"`Detector`, {precision}", 1, lambda: run_network(1), lambda: detector(image)
    for title, function in (
        ("`stream`", lambda: deque(detector.stream(paths), 0)),
        ("`eval`", lambda: evaluate(detector, dataset, conf=0.25)),  # the weights are random
    ):
        yield f"{title}, {precision}", len(paths), lambda: run_network(len(paths)), function


def make_training_cases(name, device, dataset):
    holdout, settings = split_for_training([dataset]), {"batch": BATCH_SIZE, "max_batches": 10_000}
    config = fit_to_data(open_model(name).graph.config, holdout.train.samples, 3, None, settings)
    graph, step_count = build_graph(config), 1 if device.type == "cpu" else 10
    trainer = Trainer(read_plan(graph, []), dataset.names, holdout, ProcessGroup(device), "auto")
    network, steps = Darknet(graph).move_to_device(device), trainer.iterate_steps()
    batch, dtype = (
        create_input(graph, BATCH_SIZE, device, trainer.precision),
        DTYPES[trainer.precision],
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)

    def run_network_steps():
        """Train on a batch that is on the device, with a dummy loss."""
        for _ in range(step_count):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = sum(raw.float().square().mean() for raw in network(batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()

    def run_trainer_steps():
        [next(steps) for _ in range(step_count)][-1].tolist()

    yield (
        f"`train`, {trainer.precision}",
        BATCH_SIZE * step_count,
        run_network_steps,
        run_trainer_steps,
    )


def main():
    gpu_type = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else ""
    requested_device, *model_names = sys.argv[1:] or [gpu_type]
    if not requested_device:
        print("skipped: no CUDA or MPS device is available")
        return
    device = open_device(requested_device)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"| images per second on {device_name} | the network alone | darknet_py | ratio |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        draw_shapes(directory, {"train": 160, "valid": 8 if device.type == "cpu" else 512})
        for path in Path(directory).rglob("*.jpg"):
            cv2.imwrite(path, cv2.resize(cv2.imread(path), IMAGE_SIZE))
        dataset = open_dataset(directory)
        for name in model_names or ("yolov3-tiny", "yolov3"):
            for make_cases in (make_detection_cases, make_training_cases):
                for title, image_count, *functions in make_cases(name, device, dataset):
                    timers = {function: make_call_timer(function, 1) for function in functions}
                    run_interleaved(timers, 1)  # warm-up
                    times = list(run_interleaved(timers, ROUND_COUNT).values())
                    rates = " | ".join(f"{image_count / median(x):.1f}" for x in times)
                    print(
                        f"| {name}, {title} | {rates} | {format_speedup(*times, 2)} |", flush=True
                    )


if __name__ == "__main__":
    main()
