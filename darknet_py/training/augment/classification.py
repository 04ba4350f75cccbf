"""Darknet's augmentations for a classifier. Scale, rotation, crop and flip are one affine warp."""

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.samples import Sample
from darknet_py.media.arrays import swap_red_and_blue
from darknet_py.media.drawing import draw_boxes
from darknet_py.models.names import Names
from darknet_py.network.graph import Graph
from darknet_py.network.settings import Augmentation, ClassifierSettings
from darknet_py.training.augment import (
    Augmenter,
    Batch,
    Example,
    blur_image,
    draw_mosaic_regions,
    draw_random_factor,
)


class ClassificationAugmenter(Augmenter):
    def __init__(self, samples: list[Sample], graph: Graph, settings: Augmentation) -> None:
        super().__init__(samples, graph, settings)
        self.crop_settings = ClassifierSettings.read(graph.get_section_reader())

    def __call__(self, index: int, size: tuple[int, int], rng: np.random.Generator) -> Example:
        settings, example = self.settings, self._crop_sample(index, size, rng)
        if (settings.mixup or settings.cutmix or settings.mosaic) and rng.random() < 0.5:
            example = self._mix_examples(example, size, rng)
        if settings.blur and rng.random() < 0.25:
            kernel_size = 15 if settings.blur == 1 else settings.blur
            example = example._replace(image=blur_image(example.image, kernel_size))
        return example

    def get_max_scale(self, sample: Sample) -> float:
        crop, (width, height) = self.crop_settings, self.graph.input.size
        zoom = crop.max_crop / width * max(crop.aspect, 1 / crop.aspect)
        return zoom * max(width / sample.width, height / sample.height)

    def collate_examples(self, examples: list[Example]) -> Batch:
        images, labels = zip(*examples, strict=True)
        return Batch(np.stack(images), np.stack(labels))

    def draw_example(self, example: Example, names: Names) -> np.ndarray:
        height, width, _ = example.image.shape
        boxes, class_ids = (
            np.array([[0, 0, width, height]]),
            example.labels.argmax(0, keepdims=True),
        )
        return draw_boxes(swap_red_and_blue(example.image), boxes, class_ids, names)

    def check_labels(self, labels: np.ndarray) -> np.ndarray:
        if labels.shape != (self.graph.classes,):
            raise DarknetError(
                "transform",
                f"expected {self.graph.classes} class probabilities, got shape {labels.shape}",
            )
        return labels

    def _mix_examples(
        self, example: Example, size: tuple[int, int], rng: np.random.Generator
    ) -> Example:
        """Apply mixup, cutmix or mosaic. Each image's labels are weighted by its pixel fraction."""
        settings = self.settings
        if settings.mixup:
            donor = self._crop_sample(self._draw_sample_indices(1, rng)[0], size, rng)
            image = cv2.addWeighted(example.image, 0.5, donor.image, 0.5, 0).reshape(
                example.image.shape
            )
            return Example(image, (example.labels + donor.labels) / 2)
        if settings.mosaic and not (settings.cutmix and rng.random() < 0.5):
            patches = draw_mosaic_regions(size, rng)[1:]
        else:
            patch_size = (rng.uniform(0.3, 0.8, 2) * size).astype(int)
            start = rng.integers(size - patch_size)
            patches = [[*start, *(start + patch_size)]]
        image, labels = example.image.copy(), example.labels.copy()
        for (x1, y1, x2, y2), index in zip(
            patches, self._draw_sample_indices(len(patches), rng), strict=True
        ):
            donor = self._crop_sample(index, size, rng)
            image[y1:y2, x1:x2] = donor.image[y1:y2, x1:x2]
            labels += (donor.labels - example.labels) * (x2 - x1) * (y2 - y1) / (size[0] * size[1])
        return Example(image, labels)

    def _crop_sample(self, index: int, size: tuple[int, int], rng: np.random.Generator) -> Example:
        sample, source_image = self.read_sample(index)
        matrix = self._draw_crop_matrix(np.array(source_image.shape[1::-1]), size, rng)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        image = cv2.warpAffine(
            source_image, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
        image = image.reshape(size[1], size[0], -1)
        class_count, smoothing = self.graph.classes, self.crop_settings.label_smooth_eps
        labels = np.full(class_count, smoothing / max(class_count - 1, 1), np.float32)
        labels[sample.class_id] = 1 - smoothing
        return Example(self._jitter_colors(image, rng), labels)

    def _draw_crop_matrix(
        self, source_size: np.ndarray, size: tuple[int, int], rng: np.random.Generator
    ) -> np.ndarray:
        """Return a random (2, 3) affine matrix from input pixels to source image pixels."""
        crop, aspect = self.crop_settings, draw_random_factor(self.crop_settings.aspect, rng)
        # If the crop size equals the input width, the scaled image exactly covers the input.
        zoom = rng.integers(crop.min_crop, crop.max_crop + 1) / size[0]
        scale = np.array([aspect, 1]) * min(source_size / (aspect, 1) / size) / zoom
        max_offset = np.maximum(source_size - scale * size, 0) / 2
        angle = np.radians(rng.uniform(-crop.angle, crop.angle))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        centre = (source_size - 1) / 2 + rotation @ rng.uniform(-max_offset, max_offset)
        if self.settings.flip and rng.random() < 0.5:
            scale[0] = -scale[0]
        axes = rotation * scale
        return np.column_stack([axes, centre - axes @ (np.array(size) - 1) / 2])
