"""Augmentation. This module has the code common to detection.py and classification.py.

To add an augmentation, add its cfg key to `Augmentation` in network/settings.py, and apply it in
the augmenter's `__call__`, or in its `_crop_sample` for each part of a mosaic. Draw random numbers
only from `rng`, so that a run is reproducible.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError, log
from darknet_py.datasets.samples import Sample
from darknet_py.media.arrays import swap_red_and_blue
from darknet_py.media.images import read_image
from darknet_py.models.names import Names
from darknet_py.network.graph import Graph
from darknet_py.network.settings import Augmentation
from darknet_py.training.callbacks import Transform
from darknet_py.training.image_cache import ImageCache


class Example(NamedTuple):
    image: np.ndarray  # (H, W, C) RGB uint8
    # For a detector, (N, 5) rows of class, cx, cy, w, h in fractions of the image.
    # For a classifier, the (classes,) target probabilities.
    labels: np.ndarray


class Batch(NamedTuple):
    images: np.ndarray  # (N, H, W, C) RGB uint8
    targets: np.ndarray  # in the format of the task's loss


class Augmenter(ABC):
    def __init__(self, samples: list[Sample], graph: Graph, settings: Augmentation) -> None:
        self.samples, self.graph, self.settings = samples, graph, settings
        self.channel_count, self._corrupt_paths = graph.input.c, set[Path]()
        self._cache: ImageCache | None = None

    def enable_cache(self, max_bytes: int) -> None:
        self._cache = ImageCache(self.channel_count, self.get_max_scale, max_bytes)

    @abstractmethod
    def get_max_scale(self, sample: Sample) -> float:
        """Return the largest factor by which `sample` is resized, at the largest input size."""

    @abstractmethod
    def __call__(self, index: int, size: tuple[int, int], rng: np.random.Generator) -> Example:
        """Return sample `index` at `size` (width, height), possibly mixed with random samples."""

    @abstractmethod
    def collate_examples(self, examples: list[Example]) -> Batch: ...

    @abstractmethod
    def draw_example(self, example: Example, names: Names) -> np.ndarray:
        """Return a BGR image of `example` with its labels."""

    @abstractmethod
    def check_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a transform's `labels` in the form of `Example.labels`, or raise DarknetError."""

    def apply_transform(self, example: Example, transform: Transform | None) -> Example:
        """Apply a caller's `transform`, and resize its image back to the example's size."""
        if transform is None:
            return example
        result = transform(*example)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DarknetError(
                "transform", f"expected (image, labels) as its result, got {type(result).__name__}"
            )
        image, (height, width, channel_count) = np.atleast_3d(result[0]), example.image.shape
        if image.dtype != np.uint8 or image.shape[2:] != (channel_count,) or not image.size:
            message = (
                f"expected an (H, W, {channel_count}) uint8 image, got {image.shape} {image.dtype}"
            )
            raise DarknetError(
                "transform", message, "do not normalize it or convert it to a tensor"
            )
        image = cv2.resize(image, (width, height)).reshape(example.image.shape)
        try:
            labels = np.asarray_chkfinite(result[1], example.labels.dtype).copy()
        except (TypeError, ValueError) as error:
            message = f"expected an array of finite numbers as labels: {error}"
            raise DarknetError("transform", message) from error
        return Example(image, self.check_labels(labels))

    def read_sample(self, index: int) -> tuple[Sample, np.ndarray]:
        """Return a sample and its BGR or grayscale image. A corrupt one is replaced by the next."""
        for offset in range(len(self.samples)):
            sample = self.samples[(index + offset) % len(self.samples)]
            try:
                if self._cache:
                    return sample, self._cache.read_image(sample)
                return sample, read_image(sample.image, self.channel_count)
            except DarknetError as error:
                if sample.image not in self._corrupt_paths:
                    log.warning("%s: %s; skipped", sample.image, error.problem.message)
                self._corrupt_paths.add(sample.image)
        raise DarknetError(sample.image.parent, "no training image is readable any more")

    def _draw_sample_indices(self, count: int, rng: np.random.Generator) -> list[int]:
        return rng.integers(len(self.samples), size=count).tolist()

    def _jitter_colors(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Change the hue, saturation and exposure of a BGR or grayscale image; return RGB."""
        settings = self.settings
        if (settings.hue, settings.saturation, settings.exposure) == (0, 1, 1):
            return self._convert_to_rgb(image)
        levels = np.arange(256)
        hue = (levels + round(rng.uniform(-settings.hue, settings.hue) * 180)) % 180
        gains = [
            draw_random_factor(limit, rng) for limit in (settings.saturation, settings.exposure)
        ]
        saturation, value = (np.rint(levels * gain).clip(0, 255).astype(np.uint8) for gain in gains)
        if image.shape[2] != 3:
            return self._convert_to_rgb(cv2.LUT(image, value).reshape(image.shape))
        table = np.stack([hue.astype(np.uint8), saturation, value], -1)
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        return cv2.cvtColor(cv2.LUT(hsv, table[None], hsv), cv2.COLOR_HSV2RGB, hsv)

    def _convert_to_rgb(self, image: np.ndarray) -> np.ndarray:
        if image.shape[2] < self.channel_count:
            return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
        return swap_red_and_blue(image)


def draw_random_factor(max_factor: float, rng: np.random.Generator) -> float:
    """Return a factor between 1 and `max_factor`, or with equal probability its inverse."""
    return (1 + (max_factor - 1) * rng.random()) ** (-1, 1)[rng.integers(2)]


def draw_mosaic_regions(size: tuple[int, int], rng: np.random.Generator) -> list[list[int]]:
    """Return the corners of a mosaic's four regions, which meet at 20% to 80% of each side."""
    (width, height), (x, y) = size, (rng.uniform(0.2, 0.8, 2) * size).astype(int).tolist()
    return [[0, 0, x, y], [x, 0, width, y], [0, y, x, height], [x, y, width, height]]


def blur_image(image: np.ndarray, kernel_size: int) -> np.ndarray:
    odd_size = kernel_size // 2 * 2 + 1
    return cv2.GaussianBlur(image, (odd_size, odd_size), 0).reshape(image.shape)
