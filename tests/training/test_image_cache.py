from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import create_image, create_plan

from darknet_py import open_dataset
from darknet_py.training.augment.detection import DetectionAugmenter


def create_augmenter(max_bytes, **keys):
    plan = create_plan(saturation=1.5, exposure=1.5, **keys)
    augmenter = DetectionAugmenter(
        open_dataset("d").split("all").samples, plan.graph, plan.augmentation
    )
    if max_bytes is not None:
        augmenter.enable_cache(max_bytes)
    return augmenter


def augment_image(augmenter, seed=0):
    return augmenter(0, (64, 64), np.random.default_rng(seed))


def write_labelled_image(image):
    Path("d").mkdir()
    cv2.imwrite("d/a.png", image)
    Path("d/a.txt").write_text("0 0.5 0.5 0.4 0.2")


@pytest.mark.parametrize("side", [60, 1200])
def test_examples_do_not_depend_on_cache_size_or_on_file_once_cached(side):
    write_labelled_image(create_image(side, side))
    expected = augment_image(create_augmenter(0))
    augmenter = create_augmenter(100_000)  # a 1200x1200 image fits only if it is reduced
    augment_image(augmenter, seed=1)
    Path("d/a.png").unlink()
    actual = augment_image(augmenter)
    assert np.array_equal(actual.image, expected.image)
    assert np.array_equal(actual.labels, expected.labels)


def test_reduced_image_keeps_its_labels():
    write_labelled_image(create_image(1500, 900))
    actual, expected = (augment_image(create_augmenter(size, letter_box=1)) for size in (0, None))
    np.testing.assert_allclose(actual.labels, expected.labels, atol=0.005)


def test_grayscale_content_is_augmented_as_its_three_channels_would_be():
    write_labelled_image(create_image()[..., [0, 0, 0]])
    actual, expected = (augment_image(create_augmenter(size)).image for size in (0, None))
    np.testing.assert_allclose(actual.astype(int), expected, atol=2)
