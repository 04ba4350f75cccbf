import cv2
import numpy as np
import torch
from builders import create_image, seeded_settings
from hypothesis import given
from hypothesis import strategies as st

from darknet_py.media.resizing import Resize


@seeded_settings
@given(st.integers(1, 90), st.integers(1, 90))
def test_resize_matches_bilinear_interpolation_with_aligned_corners(width, height):
    image = create_image(width, height)
    input_tensor = torch.tensor(image).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(
        input_tensor, (32, 48), mode="bilinear", align_corners=True
    )
    actual = Resize.from_sizes(width, height, (48, 32), letter_box=False).resize_image(image)
    # The output is 8-bit. OpenCV 4 also rounds sample coordinates to 1/32 pixel in x and y.
    max_gradient_sum = sum(
        abs(np.diff(image.astype(int), axis=axis)).max(initial=0) for axis in (0, 1)
    )
    tolerance = 1 + (max_gradient_sum / 64 if cv2.__version__.startswith("4.") else 0)
    assert abs(actual - expected[0].permute(1, 2, 0).numpy()).max() < tolerance


def test_resize_letterbox_pads_image_and_maps_boxes_to_source():
    resize = Resize.from_sizes(200, 90, (64, 64), letter_box=True)
    first_column = resize.resize_image(np.zeros((90, 200, 3), np.uint8))[:, 0, 0]
    assert first_column.tolist() == [128] * 18 + [0] * 28 + [128] * 18
    np.testing.assert_allclose(
        resize.map_boxes_to_source(np.array([[0, 18, 32, 46]]) / 64), [[0, 0, 100, 90]], atol=1e-4
    )


def test_resize_accepts_image_wider_than_opencv_warp_limit():
    image = np.repeat(np.uint8([[0, 255]]), 20_000, axis=1)[..., None]
    assert Resize.from_sizes(40_000, 1, (4, 1), False).resize_image(image).ravel().tolist() == [
        0,
        0,
        255,
        255,
    ]
