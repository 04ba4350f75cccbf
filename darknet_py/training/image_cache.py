"""Decoded training images, at no more than the size that augmentation needs."""

import threading
from collections.abc import Callable

import cv2
import numpy as np

from darknet_py.datasets.samples import Sample
from darknet_py.media.images import read_image

MAX_REDUCTION_FACTOR = 0.7  # a smaller reduction saves too little to justify resampling twice


class ImageCache:
    """Keeps images in memory, up to `max_bytes`. An image is the same whether or not it is kept."""

    def __init__(
        self, channel_count: int, get_max_scale: Callable[[Sample], float], max_bytes: int
    ) -> None:
        """`get_max_scale` gives the largest factor by which augmentation resizes a sample."""
        self._channel_count, self._get_max_scale = channel_count, get_max_scale
        self._images: dict[object, np.ndarray] = {}
        self._free_bytes, self._lock = max_bytes, threading.Lock()

    def read_image(self, sample: Sample) -> np.ndarray:
        """Return a read-only BGR image. It has one channel if its three would be equal."""
        if (image := self._images.get(sample.image)) is not None:
            return image
        image = read_image(sample.image, self._channel_count)
        if (scale := self._get_max_scale(sample)) < MAX_REDUCTION_FACTOR:
            size = [max(1, round(scale * side)) for side in image.shape[1::-1]]
            # Bilinear, as in inference, so that the network sees the same aliasing.
            image = cv2.resize(image, size).reshape(*size[::-1], -1)
        if image.shape[2] == 3 and _is_grayscale(image[::8, ::8]) and _is_grayscale(image):
            image = image[..., :1].copy()
        image.flags.writeable = False
        with self._lock:
            if image.nbytes <= self._free_bytes:
                self._images[sample.image] = image
                self._free_bytes -= image.nbytes
        return image


def _is_grayscale(image: np.ndarray) -> bool:
    blue, green, red = cv2.split(image)
    return np.array_equal(blue, green) and np.array_equal(blue, red)
