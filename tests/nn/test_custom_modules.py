"""Tests of `Darknet` with hooks, changed layers, torch.compile, torch.export and tensor inputs."""

import re

import cv2
import numpy as np
import pytest
import torch
from builders import CONV_SECTION, create_cfg_text, create_image, parse_graph

from darknet_py import Darknet, DarknetError, Detector, Loss, convert, evaluate, open_model, train


def test_detector_and_evaluate_run_forward_hook(trained_run, shapes_data):
    model, image_path = Darknet(trained_run), shapes_data / "test/000.jpg"
    handle = model.register_forward_hook(
        lambda module, inputs, maps: [head_map * 0 - 20 for head_map in maps]
    )
    assert len(Detector(model)(image_path)) == 0 and evaluate(model, shapes_data).ap == 0
    assert all(module.training for module in model.modules())
    handle.remove()
    assert len(Detector(model)(image_path)) > 0


def test_detector_with_passive_hook_matches_plain_detector(trained_run, shapes_data):
    model, outputs = Darknet(trained_run), []
    model.module_list[1].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    actual, expected = (
        Detector(model_source, precision="fp32")(shapes_data / "test/000.jpg")
        for model_source in (model, trained_run)
    )
    assert len(outputs) == 1 and len(expected)
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)


def replace_activation(small_cfg):
    model = Darknet(small_cfg)
    model.module_list[0].activation = torch.nn.ReLU()
    return model


class NormalizingDarknet(Darknet):
    def forward(self, x):
        return super().forward(x - 0.5)


@pytest.mark.parametrize("create_model", [replace_activation, NormalizingDarknet])
def test_modified_darknet_runs_in_torch_but_is_rejected_by_convert_train_and_openvino(
    small_cfg, shapes_data, create_model
):
    model, batch = create_model(small_cfg).eval(), create_image(64, 64)[None]
    expected = model(torch.tensor(batch).permute(0, 3, 1, 2) / 255)
    for actual_map, expected_map in zip(Detector(model).engine(batch), expected, strict=True):
        np.testing.assert_allclose(actual_map, expected_map.detach(), atol=1e-5)
    for function in (
        lambda: convert(model, "m.onnx"),
        lambda: train(model, shapes_data, scratch=True),
    ):
        with pytest.raises(DarknetError, match="the module differs from it"):
            function()
    with pytest.raises(DarknetError, match="runs only in torch"):
        Detector(model, engine="openvino")


def test_save_weights_rejects_changed_layer_but_accepts_equivalent_layer(small_cfg):
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(Darknet(small_cfg))
    model.module_list[0].activation = torch.nn.LeakyReLU(0.1)
    model.save_weights("same.weights")
    with pytest.raises(DarknetError, match=r"module_list\.0\.activation was"):
        replace_activation(small_cfg).save_weights("changed.weights")


@pytest.mark.parametrize("name", ["yolov3-tiny", "yolov4-tiny", "tiny-classifier"])
def test_torch_export_accepts_dynamic_batch_and_input_size(name):
    model, dimension = Darknet(name).eval(), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        model,
        (torch.rand(2, 3, 64, 96),),
        dynamic_shapes=({0: dimension, 2: dimension, 3: dimension},),
    )
    for shape in ((3, 3, 128, 64), (1, 3, 96, 160)):
        images = torch.rand(shape)
        torch.testing.assert_close(program.module()(images), model(images))


def test_torch_compile_creates_single_graph_for_all_batch_and_input_sizes():
    layers = f"{CONV_SECTION} [maxpool] size=2 stride=2 {CONV_SECTION} [shortcut] from=-2 "
    layers += "[maxpool] size=2 stride=1 [upsample]"
    model, graphs = Darknet(parse_graph(create_cfg_text(layers))).eval(), []
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for shape in ((2, 3, 32, 48), (5, 3, 64, 16), (4, 3, 21, 33)):
        images = torch.rand(shape)
        torch.testing.assert_close(compiled(images), model(images))
    assert len(graphs) == 1


def test_loss_created_before_load_weights_uses_corrected_mask(shared_directory, tiny_weights):
    model, images = (
        Darknet(shared_directory / "cfg/original/yolov3-tiny.cfg").eval(),
        torch.rand(1, 3, 416, 416),
    )
    loss, targets = Loss(model), torch.tensor([[0, 0, 0.5, 0.5, 0.09, 0.14]])
    model.load_weights(tiny_weights)
    maps = model(images)
    assert loss(maps, targets).total == Loss(Darknet(tiny_weights))(maps, targets).total
    assert not list(loss.parameters())


def test_save_weights_preserves_corrected_mask_after_weight_change(shared_directory, tiny_weights):
    cfg_path = shared_directory / "cfg/original/yolov3-tiny.cfg"
    model = Darknet(cfg_path, tiny_weights)
    model.save_weights("unchanged.weights")
    assert (
        open_model(cfg_path, "unchanged.weights").read_weights().compute_sha256()
        == open_model(tiny_weights).read_weights().compute_sha256()
    )
    model.module_list[0].norm.bias.data += 1e-6
    model.save_weights("changed.weights")
    actual, expected = (
        Detector(cfg_path, path, precision="fp32")(shared_directory / "photos/kite.jpg")
        for path in ("changed.weights", tiny_weights)
    )
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.05)


def test_detector_accepts_channels_first_rgb_tensors(trained_run, shapes_data):
    detector, image = Detector(trained_run), cv2.imread(shapes_data / "test/000.jpg")
    expected = detector(image).to_dict()
    tensor = torch.tensor(image[..., ::-1].copy()).permute(2, 0, 1)
    for source in (tensor, tensor[None], (tensor / 255).requires_grad_()):
        assert detector(source).to_dict() == expected
    results = detector.stream([torch.stack([tensor, tensor]), tensor])
    assert [detections.to_dict() for detections in results] == [expected] * 3
    for source, hint in ((torch.stack([tensor] * 2), "stream()"), (torch.tensor(image), "permute")):
        with pytest.raises(DarknetError, match=re.escape(hint)):
            detector(source)
