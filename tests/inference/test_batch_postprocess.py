import cv2
import numpy as np
import pytest
import torch

from darknet_py import Darknet, DarknetError, Detector, decode, suppress


def test_decode_and_suppress_match_detector_on_batch(trained_run, shapes_data):
    model, detector = (
        Darknet(trained_run).eval(),
        Detector(trained_run, size=(160, 96), precision="fp32"),
    )
    images = [
        cv2.resize(cv2.imread(shapes_data / f"test/00{index}.jpg"), (160, 96)) for index in range(3)
    ]
    batch = torch.tensor(np.stack(images)[..., ::-1].copy()).permute(0, 3, 1, 2) / 255
    predictions = decode(model, model(batch))
    assert predictions.xyxy.shape == (3, 900, 4) and predictions.scores.shape == (3, 900, 3)
    for actual, image in zip(suppress(predictions, conf=0.1), images, strict=True):
        expected = detector(image, conf=0.1)
        assert len(expected) and actual.class_name.tolist() == expected.class_name.tolist()
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
    assert [len(detections) for detections in suppress(predictions, conf=1)] == [0, 0, 0]


def test_decode_rejects_maps_with_unexpected_shape(small_cfg):
    model = Darknet(small_cfg)
    with pytest.raises(DarknetError, match="pass the list that the model returns"):
        decode(model, model(torch.rand(2, 3, 64, 64))[0])
