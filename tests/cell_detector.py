"""A one-layer detector with known scores, and data sets for it.

It reports each 8x8 cell of its 64x64 input that is red (class 0) or green (class 1). The score is
sigmoid((brightness - 128) / 16).
"""

from pathlib import Path

import cv2
import numpy as np
from builders import create_cfg_text, parse_graph

from darknet_py.network.weights import Header, Weights

CLASS_NAMES = ("red", "green")


def write_cell_detector(stem="cells", names=CLASS_NAMES, box_side=8, objectness_bias=-8):
    text = create_cfg_text(
        "batch=2 max_batches=2 learning_rate=0.0000001 "
        "[convolutional] filters=7 size=8 stride=8 activation=linear "
        f"[yolo] classes=2 num=1 mask=0 anchors={box_side},{box_side} jitter=0",
        64,
        64,
    )
    kernel, bias = np.zeros((7, 3, 8, 8), "f"), np.zeros(7, "f")
    kernel[4, :2], bias[4] = 255 / 16 / 64, objectness_bias
    kernel[5, 0] = kernel[6, 1] = 4
    bias[5:] = -30
    assert parse_graph(text).nodes[0].arrays["kernel"] == kernel.shape
    Weights({0: {"bias": bias, "kernel": kernel}}, Header()).save(Path(f"{stem}.weights"))
    Path(f"{stem}.names").write_text("\n".join(names), "utf-8")
    Path(f"{stem}.cfg").write_text(text)
    return f"{stem}.cfg"


def write_cell_image(path, cells, grid=(8, 8), cell_side=8, seed=0):
    """Write an image and labels from rows of (column, row, class id, brightness, is_labelled)."""
    shape = grid[1] * cell_side, grid[0] * cell_side, 3
    image, lines = np.zeros(shape, np.uint8), []
    image[..., 0] = np.random.default_rng(seed).integers(0, 256, shape[:2])  # blue is not detected
    for column, row, class_id, brightness, is_labelled in cells:
        cell = image[row * cell_side :, column * cell_side :][:cell_side, :cell_side]
        cell[..., 2 - class_id] = brightness
        box = np.array([column + 0.5, row + 0.5, 1, 1]) / (grid * 2)
        lines += [f"{class_id} {' '.join(map(str, box))}\n"] * is_labelled
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, image)
    Path(path).with_suffix(".txt").write_text("".join(lines))


def write_cell_dataset(directory, image_count=24, names=CLASS_NAMES, cell_side=8, seed=0):
    """Write images with one bright cell of class 0 each."""
    for index in range(image_count):
        cells = [(index % 8, index // 8 % 8, 0, 255, True)]
        path = f"{directory}/{index}.png"
        write_cell_image(path, cells, cell_side=cell_side, seed=1000 * seed + index)
    Path(directory, "classes.txt").write_text("\n".join(names))
    return directory
