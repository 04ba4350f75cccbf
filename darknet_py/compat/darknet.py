"""A drop-in replacement for AlexeyAB's darknet.py and the C library that it wraps.

Python manages the memory, so the `free_*` functions do nothing. Programs use the ctypes names too.
"""

import os
import random
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_void_p, pointer  # noqa: F401
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError, log
from darknet_py.compat.arguments import create_unsupported_error, read_required_names
from darknet_py.compat.dynamic_shape_model import (
    DynamicShapeModel,
    NetworkOutput,
    open_cfg_and_weights,
)
from darknet_py.media.drawing import show_image
from darknet_py.media.images import read_image
from darknet_py.media.resizing import Resize
from darknet_py.models.model import read_checked_names
from darknet_py.nn.devices import get_gpu_device
from darknet_py.yolo.boxes import get_centres, get_sizes, to_corners
from darknet_py.yolo.candidates import find_candidates
from darknet_py.yolo.fast_nms import apply_fast_nms

type Text = str | bytes | os.PathLike
type Box = tuple[float, float, float, float]  # centre x, centre y, width, height
type Colour = tuple[int, ...]

_UNSUPPORTED_NAMES = {
    *("lib", "reset_rnn", "sample", "non_max_suppression_fast", "performBatchDetect"),
    *("make_network_boxes", "make_boxes", "make_probs", "num_boxes", "network_detect"),
    *("DETECTIONPtr", "DETNUMPAIRPtr", "hasGPU", "netMain", "metaMain", "altNames"),
}
FloatPtr, IntPtr = POINTER(c_float), POINTER(c_int)
_gpu_index = 0


def __getattr__(name: str) -> NoReturn:
    if name in _UNSUPPORTED_NAMES:
        raise create_unsupported_error(f"darknet.{name}")
    raise AttributeError(f"darknet.py has no attribute {name!r}")


class IMAGE(Structure):
    """RGB planes of floats in 0..1. Callers may also construct one from a pointer."""

    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float)))

    def __init__(self, w: int = 0, h: int = 0, c: int = 0, data: Any = None) -> None:
        super().__init__(w, h, c, data)
        # NumPy's pointer keeps its array alive, but the `data` field is only a copy of it.
        self._data_pointer = data


class BOX(NamedTuple):
    x: float
    y: float
    w: float
    h: float


@dataclass
class DETECTION:
    bbox: BOX
    prob: np.ndarray  # score per class; 0 if at most `thresh`, or suppressed by NMS
    objectness: float
    best_class_idx: int = -1  # before NMS

    @property
    def classes(self) -> int:
        return len(self.prob)


class DETNUMPAIR(NamedTuple):
    num: int
    dets: list[DETECTION]


class METADATA(NamedTuple):
    classes: int
    names: list[bytes]


class Network:
    def __init__(self, cfg: Text, weights: Text, may_expect_letterbox: bool = False) -> None:
        self.may_expect_letterbox = may_expect_letterbox
        model = open_cfg_and_weights(os.fsdecode(cfg), os.fsdecode(weights))
        self.graph, self.model = model.graph, DynamicShapeModel(model, get_gpu_device(_gpu_index))
        self.last_output: NetworkOutput | None = None


# Networks


def set_gpu(number: int) -> None:
    """Select GPU `number` for the networks that are loaded after this call."""
    global _gpu_index
    _gpu_index = number


def init_cpu() -> None:
    """Do nothing: the CPU needs no initialization."""


def load_network(
    config_file: Text, data_file: Text, weights: Text, batch_size: int = 1
) -> tuple[Network, list[str], dict[str, Colour]]:
    network, names = (
        Network(config_file, weights),
        read_required_names(Path(os.fsdecode(data_file))),
    )
    read_checked_names(names, network.graph)
    return network, list(names), class_colors(names)


def load_net(cfg: Text, weights: Text, clear: int = 0, batch: int = 1) -> Network:
    """Load a network. Programs for the original Darknet, which letterboxes, start like this too."""
    return Network(cfg, weights, may_expect_letterbox=True)


def load_net_custom(cfg: Text, weights: Text, clear: int = 0, batch: int = 1) -> Network:
    return Network(cfg, weights)


def load_meta(data_file: Text) -> METADATA:
    names = read_required_names(Path(os.fsdecode(data_file)))
    return METADATA(len(names), [name.encode() for name in names])


def network_width(network: Network) -> int:
    return network.graph.input.w


def network_height(network: Network) -> int:
    return network.graph.input.h


def _skip_free(*_: object) -> None:
    pass


free_image = free_detections = free_batch_detections = free_network_ptr = free_ptrs = _skip_free


# Images


def make_image(w: int, h: int, c: int) -> IMAGE:
    return _create_image(np.zeros((c, h, w), np.float32))


def copy_image_from_bytes(image: IMAGE, data: bytes) -> None:
    """Copy `data`, which holds (h, w, c) uint8 pixels of the same size, into `image`."""
    pixels = np.frombuffer(data, np.uint8)
    if pixels.size != image.h * image.w * image.c:
        message = f"expected {image.w}x{image.h}x{image.c} bytes in `data`, got {pixels.size}"
        raise DarknetError("copy_image_from_bytes", message, "resize the image to that size first")
    planes = pixels.reshape(image.h, image.w, image.c).transpose(2, 0, 1)
    np.divide(planes, np.float32(255), out=_get_planes(image))


def c_array(ctype: Any, values: Sequence) -> Any:
    return (ctype * len(values))(*values)


def array_to_image(arr: np.ndarray) -> tuple[IMAGE, np.ndarray]:
    """Return the image of (H, W, C) pixels in 0..255, and the flat array that holds its data."""
    image = _create_image((arr.transpose(2, 0, 1) / 255).astype(np.float32))
    return image, _get_planes(image).ravel()


def load_image(path: Text, w: int = 0, h: int = 0) -> IMAGE:
    planes = read_image(os.fsdecode(path)).transpose(2, 0, 1)[::-1] / np.float32(255)
    return _create_image(_resize_planes(planes, (w, h), False) if w and h else planes)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    return _create_image(_resize_planes(_get_planes(image), (w, h), True))


def rgbgr_image(image: IMAGE) -> None:
    planes = _get_planes(image)
    planes[[0, 2]] = planes[[2, 0]]


def _create_image(planes: np.ndarray) -> IMAGE:
    data = np.ascontiguousarray(planes).ctypes.data_as(POINTER(c_float))
    return IMAGE(planes.shape[2], planes.shape[1], len(planes), data)


def _get_planes(image: IMAGE) -> np.ndarray:
    return np.ctypeslib.as_array(image.data, (image.c, image.h, image.w))


def _resize_planes(planes: np.ndarray, size: tuple[int, int], letter_box: bool) -> np.ndarray:
    _, height, width = planes.shape
    if (width, height) == size:
        return planes
    pixels = np.ascontiguousarray(planes.transpose(1, 2, 0)) * 255
    return (
        Resize.from_sizes(width, height, size, letter_box).resize_image(pixels).transpose(2, 0, 1)
        / 255
    )


# Low-level detection


def predict_image(network: Network, image: IMAGE, letter_box: bool = False) -> np.ndarray:
    """Run the network and return its last output, flattened: a classifier's probabilities."""
    width, height = network.graph.input.size
    if network.may_expect_letterbox and not letter_box and image.w * height != image.h * width:
        network.may_expect_letterbox = False
        log.warning(
            "the image is stretched, as by AlexeyAB's darknet.py; the original letterboxes it\n"
            "hint: import original_darknet for that, or call load_net_custom to keep this"
        )
    planes = _resize_planes(_get_planes(image), (width, height), letter_box)
    network.last_output = network.model(planes[None])
    return network.last_output.maps[-1].ravel()


def network_predict(network: Network, data: Any) -> np.ndarray:
    """Run the network on `data`, which points to RGB planes of its input size."""
    return predict_image(network, IMAGE(*network.graph.input.size, network.graph.input.c, data))


predict = network_predict


def predict_image_letterbox(network: Network, image: IMAGE) -> np.ndarray:
    return predict_image(network, image, letter_box=True)


def get_network_boxes(
    network: Network,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: object,
    relative: int,
    count: Any,
    letter: int = 0,
) -> list[DETECTION]:
    """Return the candidates of the last forward pass, and write their count to `count[0]`."""
    if network.last_output is None:
        raise DarknetError(
            "get_network_boxes", "the network has no output yet", "call predict_image first"
        )
    detections = _decode_candidates(
        network, network.last_output, 0, (w, h), thresh, relative, letter
    )
    if count:
        count[0] = len(detections)
    return detections


def network_predict_batch(
    network: Network,
    images: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: object,
    relative: int,
    letter: int,
) -> list[DETNUMPAIR]:
    """Return the candidates of each image in the batch.

    `images.data` holds the batch at the network's input size. `w` and `h` are the source size.
    """
    output = network.model(np.ctypeslib.as_array(images.data, (batch_size, *network.graph.input)))
    batch_detections = (
        _decode_candidates(network, output, image_index, (w, h), thresh, relative, letter)
        for image_index in range(batch_size)
    )
    return [DETNUMPAIR(len(detections), detections) for detections in batch_detections]


def _decode_candidates(
    network: Network,
    output: NetworkOutput,
    image_index: int,
    source_size: tuple[int, int],
    thresh: float,
    relative: int,
    letter: int,
) -> list[DETECTION]:
    candidates = find_candidates(
        [raw_map[image_index] for raw_map in output.maps], output.grids, thresh
    )
    boxes = Resize.from_sizes(
        *source_size, network.graph.input.size, bool(letter)
    ).map_boxes_to_source(candidates.boxes)
    boxes = boxes / (source_size * 2) if relative else boxes
    rows = np.hstack([get_centres(boxes), get_sizes(boxes)]).tolist()
    scores = np.where(candidates.scores > thresh, candidates.scores, 0).astype(float)
    fields = zip(rows, scores, candidates.objectness.ravel().tolist(), strict=True)
    return [
        DETECTION(BOX(*row), prob, objectness, int(prob.argmax()) if prob.any() else -1)
        for row, prob, objectness in fields
    ]


def do_nms_sort(detections: list[DETECTION], num: int, classes: int, thresh: float) -> None:
    """Apply per-class NMS in place, with the IoU threshold `thresh`."""
    if detections:
        scores = np.array([detection.prob for detection in detections])
        for detection, keep_mask in zip(
            detections, _compute_keep_mask(detections, scores, thresh), strict=True
        ):
            detection.prob *= keep_mask


def do_nms_obj(detections: list[DETECTION], num: int, classes: int, thresh: float) -> None:
    """Apply class-agnostic NMS by objectness in place, with the IoU threshold `thresh`."""
    detections.sort(key=lambda detection: -detection.objectness)
    if detections:
        scores = np.array([[detection.objectness] for detection in detections])
        for detection, (is_kept,) in zip(
            detections, _compute_keep_mask(detections, scores, thresh), strict=True
        ):
            detection.prob, detection.objectness = (
                detection.prob * is_kept,
                detection.objectness * is_kept,
            )


def _compute_keep_mask(
    detections: list[DETECTION], scores: np.ndarray, thresh: float
) -> np.ndarray:
    boxes = np.array([detection.bbox for detection in detections])
    keep_mask = np.zeros(scores.shape, bool)
    keep_mask[apply_fast_nms(to_corners(boxes[:, :2], boxes[:, 2:]), scores, 0, thresh)] = True
    return keep_mask


def remove_negatives(detections: list[DETECTION], class_names: Sequence, num: int) -> list[tuple]:
    """Return (name, score, box) for each nonzero class score of the first `num` detections."""
    return [
        (class_names[class_id], float(detection.prob[class_id]), tuple(detection.bbox))
        for detection in detections[:num]
        for class_id in np.flatnonzero(detection.prob[: len(class_names)]).tolist()
    ]


def remove_negatives_faster(
    detections: list[DETECTION], class_names: Sequence, num: int
) -> list[tuple]:
    """Return (name, score, box) for the best class of each detection, even if NMS has zeroed it."""
    return [
        (class_names[class_id], float(detection.prob[class_id]), tuple(detection.bbox))
        for detection in detections[:num]
        if (class_id := detection.best_class_idx) >= 0
    ]


def decode_detection(detections: list[tuple]) -> list[tuple[str, str, Box]]:
    """Return `detections` with each score converted to a percentage string."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


# High-level detection


def detect_image(
    network: Network,
    class_names: Sequence[str] | METADATA,
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[tuple]:
    """Return (name, percentage string, box in image pixels) tuples, sorted by that string.

    If `class_names` is METADATA, return darknet.py's format before 2020: (name in bytes, score in
    0..1, box), by descending score. `debug` prints nothing.
    """
    predict_image(network, image)
    detections = get_network_boxes(network, image.w, image.h, thresh, hier_thresh, None, 0, None)
    if nms:
        do_nms_sort(detections, len(detections), network.graph.classes, nms)
    if isinstance(class_names, METADATA):
        results = remove_negatives(detections, class_names.names, len(detections))
        return sorted(results, key=lambda result: -result[1])
    results = decode_detection(remove_negatives(detections, class_names, len(detections)))
    return sorted(results, key=lambda result: result[1])


def detect(
    net: Network,
    meta: METADATA,
    image: Text,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[tuple]:
    return detect_image(net, meta, load_image(image), thresh, hier_thresh, nms)


def classify(net: Network, meta: METADATA, im: IMAGE, letter_box: bool = False) -> list[tuple]:
    """Return (name in bytes, probability) for each class, by descending probability."""
    probabilities = predict_image(net, im, letter_box).tolist()
    return sorted(zip(meta.names, probabilities, strict=False), key=lambda result: -result[1])


def performDetect(
    imagePath: str = "data/dog.jpg",
    thresh: float = 0.25,
    configPath: str = "./cfg/yolov4.cfg",
    weightPath: str = "yolov4.weights",
    metaPath: str = "./cfg/coco.data",
    showImage: bool = True,
    makeImageOnly: bool = False,
    initOnly: bool = False,
) -> Any:
    """Return (name, score, box) tuples, or with `showImage` a dict that also has an RGB drawing."""
    network, meta = _load_cached_network(configPath, weightPath), load_meta(metaPath)
    if initOnly:
        return None
    results = [(name.decode(), *rest) for name, *rest in detect(network, meta, imagePath, thresh)]
    if not showImage:
        return results
    colours = class_colors([name for name, *_ in results])
    image = draw_boxes(decode_detection(results), read_image(imagePath).copy(), colours)
    if not makeImageOnly:
        show_image(image, wait=True)
    caption = "\n<br/>".join(f"{name}: {np.rint(100 * score)}%" for name, score, _ in results)
    return {"detections": results, "image": image[..., ::-1], "caption": caption}


_load_cached_network = lru_cache(1)(Network)


# Display


def bbox2points(bbox: Box) -> tuple[int, ...]:
    """Return `bbox` as (left, top, right, bottom) in integer pixels."""
    return tuple(map(round, to_corners(np.array(bbox[:2]), np.array(bbox[2:])).tolist()))


def class_colors(names: Sequence[str]) -> dict[str, Colour]:
    """Return a colour per name from `random`, which callers seed for reproducible colours."""
    return {name: tuple(random.randint(0, 255) for _ in "BGR") for name in names}


def print_detections(detections: list[tuple], coordinates: bool = False) -> None:
    """Print `detections`. As in darknet.py, `left_x` and `top_y` are the box centre."""
    box_format = "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})"
    print("\nObjects:")
    for name, percent, box in detections:
        print(f"{name}: {percent}%{box_format.format(*box) if coordinates else ''}")


def draw_boxes(detections: list[tuple], image: np.ndarray, colors: dict[str, Colour]) -> np.ndarray:
    """Draw `detections` on `image` in place, and return `image`."""
    for name, percent, box in detections:
        corners, colour = bbox2points(box), colors[name]
        caption, caption_origin = f"{name} [{float(percent):.2f}]", (corners[0], corners[1] - 5)
        cv2.rectangle(image, corners[:2], corners[2:], colour)
        cv2.putText(
            image, caption, caption_origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, colour, thickness=2
        )
    return image
