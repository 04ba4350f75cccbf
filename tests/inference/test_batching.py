"""The batched pipeline of a GPU, run on the CPU's torch engine with a `batch_size` above 1."""

from pathlib import Path

import numpy as np
import pytest
from builders import create_image, write_random_image, write_video

from darknet_py import DarknetError, Detector, open_model
from darknet_py.models.model import Model


def create_detector(model, batch_size):
    """Return a detector, and a list that receives the size of each batch that it runs."""
    detector, batch_sizes = Detector(model, device="cpu", engine="torch", precision="fp32"), []
    detector.engine.batch_size = batch_size
    detector.engine._network.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    return detector, batch_sizes


@pytest.mark.parametrize("conf", [0.001, 0.3, 0.999])
def test_stream_in_batches_matches_single_images(small_cfg, conf):
    sources = [write_random_image(Path(f"{seed}.png"), 60 + seed, 50, seed) for seed in range(7)]
    sources.append(write_video(Path("clip.mp4"), 3))
    detector, batch_sizes = create_detector(small_cfg, 4)
    expected_results = create_detector(small_cfg, 1)[0].stream(sources, conf)
    for actual, expected in zip(detector.stream(sources, conf), expected_results, strict=True):
        assert (actual.source, actual.frame) == (expected.source, expected.frame)
        np.testing.assert_allclose(
            np.sort(actual.confidence), np.sort(expected.confidence), atol=1e-4
        )
        np.testing.assert_allclose(np.sort(actual.xyxy, 0), np.sort(expected.xyxy, 0), atol=0.01)
    assert sorted(batch_sizes) == [2, 4, 4]


def test_stream_in_batches_yields_images_before_and_after_unreadable_file(small_cfg):
    paths = [write_random_image(Path(f"{index}.png")) for index in range(6)]
    paths[2].write_text("not an image")
    detector, errors, sources = create_detector(small_cfg, 4)[0], [], []
    assert len(list(detector.stream(paths, on_error=errors.append))) == 5 and len(errors) == 1
    with pytest.raises(DarknetError, match=r"2\.png"):
        sources.extend(detections.source for detections in detector.stream(paths))
    assert sources == ["0.png", "1.png"]


def test_stream_does_not_hold_generator_items_for_batch(small_cfg):
    detector, batch_sizes = create_detector(small_cfg, 4)
    next(detector.stream(create_image() for _ in range(8)))
    assert batch_sizes == [1]


def test_tiles_fill_batches(small_cfg):
    detector, batch_sizes = create_detector(small_cfg, 16)
    detector(create_image(640, 640), tile=128)
    assert max(batch_sizes) == 16


def test_batched_detector_rejects_non_finite_maps(small_cfg):
    model = open_model(small_cfg)
    weights = model.read_weights().copy()
    weights.layers[0]["kernel"][:] = 3e38
    with pytest.raises(DarknetError, match="not finite"):
        create_detector(Model(model.graph, weights=weights), 4)[0](create_image())
