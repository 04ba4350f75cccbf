"""Models, images and videos for the benchmarks, generated once and cached under build/."""

import gzip
import json
import shutil
import sys
from functools import wraps
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

from darknet_py import Detector, convert, demo, draw_shapes, open_model
from darknet_py.media.resizing import prepare_network_input

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"
CACHE_DIRECTORY = REPOSITORY_ROOT / "build/benchmarks"
IMAGE_PATH = DATA_DIRECTORY / "photos/people.jpg"  # 640x480
COCO_IMAGE_PATHS = sorted(DATA_DIRECTORY.glob("coco-val/images/*.jpg"))
UNTRAINED_CFGS = {name: f"alexeyab/{name}.cfg" for name in ("yolov3", "yolov4", "yolov4-tiny")}


def cache_on_disk(make_files):
    """Wrap `make_files(directory, *arguments)` to run once per `arguments`.

    The wrapper takes only `arguments`, and returns the directory.
    """

    @wraps(make_files)
    def get_directory(*arguments):
        directory = CACHE_DIRECTORY / "-".join(map(str, (make_files.__name__, *arguments)))
        if not (directory / ".done").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            make_files(directory, *arguments)
            (directory / ".done").touch()
        return directory

    return get_directory


def load_conformance_references():
    with gzip.open(DATA_DIRECTORY.parent / "conformance/networks.json.gz") as file:
        return json.load(file)


def write_synthetic_weights(reference, path):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(DATA_DIRECTORY.parent / "conformance"))
    import_module("synthetic").write_weights(reference["blocks"], path)


def get_cfg_path(name):
    """Return the path of a cfg that has a sibling .weights file."""
    return (
        make_synthetic_model(name) / "model.cfg"
        if name in UNTRAINED_CFGS
        else DATA_DIRECTORY / f"models/{name}/{name}.cfg"
    )


@cache_on_disk
def make_synthetic_model(directory, name):
    """Write synthetic weights, with head biases that give a realistic number of detections."""
    config = open_model(DATA_DIRECTORY / "cfg" / UNTRAINED_CFGS[name], size=416).graph.config
    config.save(directory / "model.cfg")
    reference = load_conformance_references()[UNTRAINED_CFGS[name]]
    write_synthetic_weights(reference, directory / "model.weights")
    model = open_model(directory).load_into_memory()
    batch = prepare_network_input(cv2.imread(IMAGE_PATH), model.graph)[0][None]
    for head_index, raw in zip(
        model.graph.heads, Detector(model, precision="fp32").engine(batch), strict=True
    ):
        bias = model.weights.layers[head_index - 1]["bias"].reshape(3, -1)
        raw = raw.reshape(3, 85, -1)
        bias[:, 4] -= np.sort(raw[:, 4].ravel())[-15] + 1
        bias[:, 5:] -= np.quantile(raw[:, 5:], 0.98) + 1
    model.weights.save(directory / "model.weights")


@cache_on_disk
def make_coco_half(directory, parity):
    """Copy the coco-val images whose index has `parity`, with their labels."""
    shutil.copy(DATA_DIRECTORY / "coco-val/coco.names", directory)
    for path in COCO_IMAGE_PATHS[parity::2]:
        shutil.copy(path, directory)
        shutil.copy(DATA_DIRECTORY / f"coco-val/labels/{path.stem}.txt", directory)


@cache_on_disk
def make_int8_model(directory, name, parity):
    images = DATA_DIRECTORY / "photos" if name in UNTRAINED_CFGS else make_coco_half(parity)
    convert(get_cfg_path(name), directory / "model.onnx", precision="int8", images=images)


@cache_on_disk
def make_onnx_model(directory, name, layout):
    convert(get_cfg_path(name), directory / "model.onnx", layout=layout)


@cache_on_disk
def make_jpegs(directory, image_count):
    for image_index, path in enumerate(islice(cycle(COCO_IMAGE_PATHS), image_count)):
        shutil.copy(path, directory / f"{image_index:05d}.jpg")


@cache_on_disk
def make_large_jpegs(directory, image_count):
    """Write 12-megapixel images, with noise so that they decode as slowly as real photographs."""
    noise = np.random.default_rng(0).integers(0, 10, (3000, 4000, 3), np.uint8)
    for path in COCO_IMAGE_PATHS[:image_count]:
        image = cv2.resize(cv2.imread(path), (4000, 3000))
        cv2.imwrite(directory / path.name, cv2.add(image, noise))


@cache_on_disk
def make_video(directory, frame_count, width, height):
    """Write clip.mp4, which pans slowly across COCO images."""
    writer = cv2.VideoWriter(
        directory / "clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 30, (width, height)
    )
    for frame_index in range(frame_count):
        if frame_index % 50 == 0:
            image_path = COCO_IMAGE_PATHS[frame_index // 50]
            image = cv2.resize(cv2.imread(image_path), (width + 200, height))
        writer.write(image[:, frame_index % 50 * 4 :][:, :width])
    writer.release()


@cache_on_disk
def make_mosaics(directory, grid_size):
    """Write mosaics of `grid_size` x `grid_size` COCO images, with their labels."""
    shutil.copy(DATA_DIRECTORY / "coco-val/coco.names", directory)
    for start_index in range(0, len(COCO_IMAGE_PATHS) - grid_size**2 + 1, grid_size**2):
        mosaic, rows = np.zeros((480 * grid_size, 640 * grid_size, 3), np.uint8), []
        cells = np.ndindex(grid_size, grid_size)
        for (y, x), path in zip(cells, COCO_IMAGE_PATHS[start_index:], strict=False):
            mosaic[480 * y :, 640 * x :][:480, :640] = cv2.resize(cv2.imread(path), (640, 480))
            label_path = DATA_DIRECTORY / f"coco-val/labels/{path.stem}.txt"
            for line in label_path.read_text().splitlines():
                shifted_row = np.array(line.split(), float) + np.array([0, x, y, 0, 0])
                rows.append(shifted_row / (1, *[grid_size] * 4))
        cv2.imwrite(directory / f"{start_index}.jpg", mosaic)
        np.savetxt(directory / f"{start_index}.txt", rows)


@cache_on_disk
def make_random_dataset(directory, image_count, boxes_per_image, class_count):
    """Write small images with random labels. The image files differ only in trailing bytes."""
    rng = np.random.default_rng(0)
    jpeg = cv2.imencode(".jpg", cv2.resize(cv2.imread(IMAGE_PATH), (64, 48)))[1].tobytes()
    for image_index in range(image_count):
        (directory / f"{image_index}.jpg").write_bytes(jpeg + str(image_index).encode() + jpeg[-2:])
        rows = rng.uniform(
            (0, 0.3, 0.3, 0.02, 0.02), (class_count, 0.7, 0.7, 0.5, 0.5), (boxes_per_image, 5)
        )
        text = "".join(
            "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(int(class_id), *box)
            for class_id, *box in rows.tolist()
        )
        (directory / f"{image_index}.txt").write_text(text)


@cache_on_disk
def make_demo_model(directory):
    demo(directory)


@cache_on_disk
def make_shapes_dataset(directory, image_count):
    """Write train and valid splits of `image_count` images each, disjoint from the demo's data."""
    draw_shapes(directory, {"train": image_count, "valid": image_count}, seed=image_count)
    for split in ("train", "valid"):
        paths = sorted((directory / split).glob("*.jpg"))
        (directory / f"{split}.txt").write_text("".join(f"{path}\n" for path in paths))
    (directory / "shapes.data").write_text("train=train.txt\nvalid=valid.txt\nnames=classes.txt\n")


@cache_on_disk
def make_shapes_mosaic(directory, image_count):
    """Write mosaic.jpg, a grid of `image_count` images of the shapes dataset in 20 columns."""
    image_paths = sorted(make_shapes_dataset(2000).glob("valid/*.jpg"))[:image_count]
    images = [cv2.imread(path) for path in image_paths]
    rows = [np.hstack(images[start : start + 20]) for start in range(0, image_count, 20)]
    cv2.imwrite(directory / "mosaic.jpg", np.vstack(rows))


@cache_on_disk
def make_classification_dataset(directory, image_count):
    """Write a directory per class. An image's class is that of its first box."""
    for path in make_shapes_dataset(image_count).glob("train/*.jpg"):
        class_directory = directory / path.with_suffix(".txt").read_text()[0]
        class_directory.mkdir(exist_ok=True)
        shutil.copy(path, class_directory)


@cache_on_disk
def make_csv_dataset(directory, image_count):
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for path in make_random_dataset(image_count, 7, 80).glob("*.jpg"):
        shutil.copy(path, directory)
        rows += (
            f"{path.name},class {index},{index},{index},{20 + index},{30 + index}"
            for index in range(7)
        )
    (directory / "labels.csv").write_text("\n".join(rows))
