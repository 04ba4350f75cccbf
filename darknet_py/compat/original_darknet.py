"""A drop-in replacement for python/darknet.py of the original Darknet, by Joseph Redmon.

It differs from AlexeyAB's in that it letterboxes each image, and its NMS ignores classes.
"""

from functools import partial
from typing import Any

from darknet_py.compat import darknet
from darknet_py.compat.darknet import *  # noqa: F403 (the other names are the same)

predict_image = darknet.predict_image_letterbox  # type: ignore[assignment]
get_network_boxes = partial(darknet.get_network_boxes, letter=1)
classify = partial(darknet.classify, letter_box=True)


def __getattr__(name: str) -> Any:
    return getattr(darknet, name)


def detect(  # type: ignore[no-redef]
    net: darknet.Network,
    meta: darknet.METADATA,
    image: darknet.Text,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple]:
    """Return (name in bytes, score in 0..1, box in image pixels) tuples, by descending score."""
    pixels = darknet.load_image(image)
    predict_image(net, pixels)
    detections = get_network_boxes(net, pixels.w, pixels.h, thresh, hier_thresh, None, 0, None)
    if nms:
        darknet.do_nms_obj(detections, len(detections), meta.classes, nms)
    results = darknet.remove_negatives(detections, meta.names, len(detections))
    return sorted(results, key=lambda result: -result[1])
