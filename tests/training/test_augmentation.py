from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from builders import create_plan

from darknet_py import open_dataset
from darknet_py.training.augment.detection import BoxedImage, DetectionAugmenter
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.loader import Loader
from darknet_py.yolo.boxes import to_corners


def create_loader(samples, plan):
    return Loader(
        DetectionAugmenter(samples, plan.graph, plan.augmentation),
        plan,
        ProcessGroup(torch.device("cpu")),
    )


def load_boxed_image(loader, example_index, size):
    image, labels = loader.load_example(example_index, size)
    return BoxedImage(
        image, to_corners(labels[:, 1:3], labels[:, 3:]) * (size * 2), labels[:, 0].astype(int)
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"mosaic": 1},
        {"letter_box": 1, "resize": 1.5},
        {"channels": 1},
        {"flip_vertical": 1},
        {"quarter_turns": 1, "mosaic": 1},
    ],
)
def test_detection_augmenter_keeps_boxes_aligned_with_objects(keys):
    image = np.zeros((150, 300, 3), np.uint8)
    image[30:90, 60:150] = 255
    Path("d").mkdir()
    cv2.imwrite("d/a.png", image)
    Path("d/a.txt").write_text("0 0.35 0.4 0.3 0.4")
    loader = create_loader(open_dataset("d").split("all").samples, create_plan(jitter=0.3, **keys))
    for example_index in range(40):
        augmented_image, boxes, _ = load_boxed_image(loader, example_index, (128, 96))
        box_mask = np.zeros((96, 128), np.uint8)
        for x1, y1, x2, y2 in boxes.round().astype(int):
            box_mask[y1:y2, x1:x2] = 1
        mismatch_mask = (box_mask != (augmented_image[..., 0] > 190)).astype(np.uint8)
        assert not cv2.erode(mismatch_mask, np.ones((3, 3)), borderValue=0).any()


def test_read_plan_treats_random_below_1_as_its_reciprocal():
    assert create_plan(random=0.5).augmentation == create_plan(random=2).augmentation


def create_examples(images, example_count=60, **keys):
    """Return examples of grayscale `images`, each with one box that covers its left half.

    Only the augmentations in `keys` are enabled.
    """
    Path("d").mkdir()
    for image_index, image in enumerate(images):
        cv2.imwrite(f"d/{image_index}.png", image)
        Path(f"d/{image_index}.txt").write_text(f"{image_index} 0.25 0.5 0.5 1")
    plan = create_plan(**({"hue": 0, "jitter": 0, "flip": 0} | keys))
    loader = create_loader(open_dataset("d").split("all").samples, plan)
    return [
        load_boxed_image(loader, example_index, (64, 64)) for example_index in range(example_count)
    ]


def is_mean_near_half(values):
    return 0.3 < np.mean(values) < 0.7


STRIPES = np.tile(np.uint8([0, 200]), (64, 32))


def test_detection_augmenter_never_flips_with_flip_0():
    for image, boxes, _ in create_examples([STRIPES], flip=0):
        assert np.array_equal(image[..., 0], STRIPES) and boxes.tolist() == [[0, 0, 32, 64]]


def test_detection_augmenter_flips_half_of_images_with_their_boxes():
    examples = create_examples([STRIPES], flip=1)
    flip_flags = [np.array_equal(image[..., 0], STRIPES[:, ::-1]) for image, _, _ in examples]
    assert is_mean_near_half(flip_flags)
    assert [boxes[0, 0] == 32 for _, boxes, _ in examples] == flip_flags


def test_detection_augmenter_mixup_averages_two_images_and_keeps_both_labels():
    gray_levels = (40, 200)
    examples = create_examples(
        [np.full((64, 64), level, np.uint8) for level in gray_levels], mixup=1
    )
    assert is_mean_near_half([len(class_ids) == 2 for _, _, class_ids in examples])
    for image, _, class_ids in examples:
        assert (image == np.mean([gray_levels[index] for index in class_ids])).all()
    assert 120 in {image[0, 0, 0] for image, _, _ in examples}


@pytest.mark.parametrize(("blur", "are_objects_sharp"), [(1, True), (10, False)])
def test_detection_augmenter_blur_smooths_stripes(blur, are_objects_sharp):
    images = [image[..., 0] for image, _, _ in create_examples([STRIPES], blur=blur)]
    blurred_images = [image for image in images if not np.array_equal(image, STRIPES)]
    assert is_mean_near_half([len(blurred_images) / len(images)])
    for image in blurred_images:
        assert abs(image[:, 32:].astype(int) - 100).max() <= 2
        assert np.array_equal(image[:, :32], STRIPES[:, :32]) == are_objects_sharp


def test_detection_augmenter_noise_has_configured_standard_deviation():
    examples = create_examples([np.full((64, 64), 128, np.uint8)], gaussian_noise=9)
    deviations = np.array([image.std() for image, _, _ in examples])
    assert is_mean_near_half(deviations > 0)
    np.testing.assert_allclose(deviations[deviations > 0], 9, rtol=0.05)


def test_loader_starts_at_largest_input_size_and_limits_box_count(shapes_data):
    plan = create_plan(mixup=1, random=2, max=2, max_batches=200)
    loader = create_loader(open_dataset(shapes_data).split("test").samples, plan)
    assert loader.get_input_size(1) == loader.get_input_size(10) == (128, 128)
    assert len({loader.get_input_size(step) for step in range(1, 200)}) > 2
    assert max(len(load_boxed_image(loader, index, (64, 64)).boxes) for index in range(20)) == 2


def test_read_plan_selects_mixing_methods_from_mixup_value():
    def get_mixing_methods(**keys):
        settings = create_plan(**keys).augmentation
        return [name for name in ("mixup", "cutmix", "mosaic") if getattr(settings, name)]

    assert [get_mixing_methods(mixup=value) for value in (1, 2, 3, 4)] == [
        ["mixup"],
        ["cutmix"],
        ["mosaic"],
        ["cutmix", "mosaic"],
    ]
    assert get_mixing_methods(mixup=1, mosaic=1) == ["mosaic"]


def test_detection_augmenter_only_shrinks_with_resize_below_1():
    widths = [np.ptp(example.boxes[0, ::2]) for example in create_examples([STRIPES], resize=0.5)]
    assert 16 <= min(widths) < 22 and 27 < max(widths) <= 32
