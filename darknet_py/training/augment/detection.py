"""Darknet's augmentations for a detector. Crop, scale and flip are one affine warp."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.samples import Sample
from darknet_py.media.arrays import swap_red_and_blue
from darknet_py.media.drawing import draw_boxes
from darknet_py.media.resizing import PADDING_VALUE, warp_image
from darknet_py.models.names import Names
from darknet_py.training.augment import Augmenter, Batch, Example, blur_image, draw_mosaic_regions
from darknet_py.yolo.boxes import get_centres, get_sizes, to_corners
from darknet_py.yolo.targets import Targets


class BoxedImage(NamedTuple):
    image: np.ndarray  # (H, W, C) RGB uint8
    boxes: np.ndarray  # (N, 4) corners in pixels of `image`
    class_id: np.ndarray

    def rotate_clockwise(self) -> BoxedImage:
        x1, y1, x2, y2 = self.boxes.T
        height = len(self.image)
        boxes = np.column_stack([height - y2, x1, height - y1, x2])
        return BoxedImage(np.ascontiguousarray(np.rot90(self.image, -1)), boxes, self.class_id)

    def to_example(self) -> Example:
        height, width, _ = self.image.shape
        boxes = self.boxes / (width, height, width, height)
        return Example(
            self.image, np.column_stack([self.class_id, get_centres(boxes), get_sizes(boxes)])
        )


class DetectionAugmenter(Augmenter):
    def __call__(self, index: int, size: tuple[int, int], rng: np.random.Generator) -> Example:
        settings = self.settings
        create_image: Callable[..., BoxedImage] = self._crop_sample
        if (settings.mosaic or settings.mixup) and rng.random() < 0.5:
            create_image = self._create_mosaic if settings.mosaic else self._create_mixup
        turn_count = rng.integers(4) if settings.quarter_turns else 0
        boxed_image = create_image(index, size[::-1] if turn_count % 2 else size, rng)
        for _ in range(turn_count):
            boxed_image = boxed_image.rotate_clockwise()
        image, boxes, class_id = boxed_image
        kept_indices = rng.permutation(len(boxes))[: settings.max]
        image = self._add_blur_and_noise(image, boxes, rng)
        return BoxedImage(image, boxes[kept_indices], class_id[kept_indices]).to_example()

    def get_max_scale(self, sample: Sample) -> float:
        settings, (width, height) = self.settings, self.graph.input.size
        # The smallest window of `_draw_crop_window`, as a fraction of the image.
        window = max(1 / max(settings.resize, 1) - 2 * settings.jitter, 0.1)
        if settings.quarter_turns:
            width = height = max(width, height)
        return settings.random * max(width / sample.width, height / sample.height) / window

    def collate_examples(self, examples: list[Example]) -> Batch:
        images = np.stack([example.image for example in examples])
        return Batch(images, concat_labels([example.labels for example in examples]))

    def draw_example(self, example: Example, names: Names) -> np.ndarray:
        image, labels = example
        boxes = to_corners(labels[:, 1:3], labels[:, 3:]) * (image.shape[1::-1] * 2)
        return draw_boxes(  # class -1 indexes the last name
            swap_red_and_blue(image), boxes, labels[:, 0].astype(int), (*names, "(ignored)")
        )

    def check_labels(self, labels: np.ndarray) -> np.ndarray:
        if labels.size and labels.shape[1:] != (5,):
            raise DarknetError(
                "transform",
                f"expected (N, 5) labels, got {labels.shape}",
                "a row is class, cx, cy, w, h",
            )
        Targets.from_rows(
            concat_labels([labels.reshape(-1, 5)]), 1, self.graph.classes, "transform"
        )
        return labels.reshape(-1, 5)

    def _create_mixup(
        self, index: int, size: tuple[int, int], rng: np.random.Generator
    ) -> BoxedImage:
        indices = index, *self._draw_sample_indices(1, rng)
        crops = [self._crop_sample(sample_index, size, rng) for sample_index in indices]
        images, boxes, class_ids = zip(*crops, strict=True)
        image = cv2.addWeighted(images[0], 0.5, images[1], 0.5, 0).reshape(images[0].shape)
        return BoxedImage(image, np.vstack(boxes), np.hstack(class_ids))

    def _create_mosaic(
        self, index: int, size: tuple[int, int], rng: np.random.Generator
    ) -> BoxedImage:
        (width, height), regions = size, draw_mosaic_regions(size, rng)
        indices = rng.permutation([index, *self._draw_sample_indices(3, rng)])
        image, boxes, class_ids = np.empty((height, width, self.channel_count), np.uint8), [], []
        for sample_index, (left, top, right, bottom) in zip(indices, regions, strict=True):
            crop = self._crop_sample(sample_index, size, rng, (right - left, bottom - top))
            image[top:bottom, left:right] = crop.image
            boxes.append(np.add(crop.boxes, (left, top, left, top)))
            class_ids.append(crop.class_id)
        return BoxedImage(image, np.vstack(boxes), np.hstack(class_ids))

    def _crop_sample(
        self,
        index: int,
        size: tuple[int, int],
        rng: np.random.Generator,
        region_size: tuple[int, int] | None = None,
    ) -> BoxedImage:
        """Return sample `index` jittered to `size`, or a random `region_size` crop of that."""
        (sample, source_image), region_size = self.read_sample(index), region_size or size
        source_size = np.array(source_image.shape[1::-1])
        start, window_size = self._draw_crop_window(source_size, size, rng)
        scale = window_size / size  # source pixels per output pixel
        start = start + scale * rng.uniform(0, 1, 2) * np.subtract(size, region_size)
        for axis, can_flip in enumerate((self.settings.flip, self.settings.flip_vertical)):
            if can_flip and rng.random() < 0.5:
                start[axis], scale[axis] = (
                    start[axis] + scale[axis] * region_size[axis],
                    -scale[axis],
                )
        fill = (PADDING_VALUE,) * 4 if self.graph.letter_box else cv2.mean(source_image[::16, ::16])
        # The origin is the centre of the first output pixel.
        image = warp_image(source_image, start + scale / 2 - 0.5, scale, region_size, fill)

        boxes, class_id = sample.get_targets()
        corners = np.sort((boxes.reshape(-1, 2, 2) * source_size - start) / scale, axis=1)
        boxes = corners.clip(0, region_size).reshape(-1, 4)
        is_visible = (get_sizes(boxes) >= 1).all(1)
        return BoxedImage(self._jitter_colors(image, rng), boxes[is_visible], class_id[is_visible])

    def _draw_crop_window(
        self, source_size: np.ndarray, size: tuple[int, int], rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a random window's top left corner and size. It may extend beyond the image."""
        jitter, zoom = self.settings.jitter, self.settings.resize
        inset = rng.uniform(-jitter, jitter, (2, 2))  # left and top; right and bottom
        # Above 1, `resize` shrinks or enlarges the image. Below 1 it only shrinks it.
        low, high = (1 - max(zoom, 1 / zoom)) / 2, max((1 - 1 / zoom) / 2, 0)
        inset += rng.uniform(low, high, (2, 1))
        start, window_size = inset[0] * source_size, np.maximum(1 - inset.sum(0), 0.1) * source_size
        if self.graph.letter_box:
            margin = window_size * ((source_size / size).max() / (source_size / size) - 1)
            start, window_size = start - margin / 2, window_size + margin
        return start, window_size

    def _add_blur_and_noise(
        self, image: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        blur, noise = self.settings.blur, self.settings.gaussian_noise
        if blur and rng.random() < 0.5:
            original, image = image, blur_image(image, 17 if blur == 1 else blur)
            if blur == 1:  # the background only
                for x1, y1, x2, y2 in boxes.astype(int):
                    image[y1:y2, x1:x2] = original[y1:y2, x1:x2]
        if noise and rng.random() < 0.5:
            noisy = image + noise * rng.standard_normal(image.shape, np.float32)
            image = noisy.clip(0, 255).astype(np.uint8)
        return image


def concat_labels(labels: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the images' (N, 5) labels, with the image index as a new first column."""
    return np.vstack([np.insert(rows, 0, index, axis=1) for index, rows in enumerate(labels)])
