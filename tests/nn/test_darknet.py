import re
import weakref
from pathlib import Path

import pytest
import torch
from builders import CONV_SECTION, create_cfg_text, create_random_weights, parse_graph

from darknet_py import Darknet, DarknetError, Detector, convert, evaluate, open_model, write_cfg
from darknet_py.models.state_dict import to_state_dict
from darknet_py.network.config_edits import rebuild_with_classes


@pytest.fixture(scope="module")
def yolov3():
    with torch.device("meta"):
        return Darknet("yolov3")


@pytest.mark.parametrize(("height", "width"), [(256, 256), (416, 416), (608, 608), (480, 640)])
def test_darknet_returns_maps_at_strides_32_16_and_8_for_yolov3(yolov3, height, width):
    maps = yolov3(torch.zeros(2, 3, height, width, device="meta"))
    assert [head_map.shape for head_map in maps] == [
        (2, 255, height // stride, width // stride) for stride in (32, 16, 8)
    ]


def test_darknet_has_reference_counts_and_shapes_for_yolov3(yolov3):
    graph = yolov3.graph
    assert (len(yolov3.module_list), graph.box_count, graph.weights_bytes) == (
        107,
        10_647,
        248_007_048,
    )
    assert sum(parameter.numel() for parameter in yolov3.parameters()) == 61_949_149
    assert sum(node.parameter_count for node in graph.nodes) == 61_949_149
    assert round(graph.bflops, 3) == 65.864
    backbone_shapes = [graph.resize_input(640, 640).nodes[index].shape for index in (74, 61, 36)]
    assert backbone_shapes == [(1024, 20, 20), (512, 40, 40), (256, 80, 80)]
    assert [node.shape.c for node in rebuild_with_classes(graph, 3).outputs] == [24, 24, 24]


def test_darknet_rejects_invalid_input_shape_and_reports_valid_shape(yolov3):
    with pytest.raises(DarknetError, match="use width=512 and height=512"):
        yolov3(torch.zeros(1, 3, 500, 500, device="meta"))
    with pytest.raises(DarknetError, match=r"expected an \(N, 3, H, W\) input"):
        yolov3(torch.zeros(1, 416, 416, 3, device="meta"))


def test_maxpool_pads_right_and_bottom_with_negative_infinity():
    images = -torch.tensor([[[[1.0, 2], [3, 4]]]])
    (pooled,) = Darknet(parse_graph(create_cfg_text("[maxpool] size=2 stride=1", 2, 2, 1)))(images)
    assert pooled.tolist() == images.tolist()


def test_darknet_frees_activation_after_last_use():
    network, is_alive_by_layer, first_output_references = (
        Darknet(parse_graph(create_cfg_text(f"{CONV_SECTION} " * 4, channels=5))),
        [],
        [],
    )
    network.module_list[0].register_forward_hook(
        lambda module, inputs, output: first_output_references.append(weakref.ref(output))
    )
    for module in network.module_list[1:]:
        module.register_forward_pre_hook(
            lambda module, inputs: is_alive_by_layer.append(
                first_output_references[0]() is not None
            )
        )
    with torch.no_grad():
        network(torch.zeros(1, 5, 8, 12))
    assert is_alive_by_layer == [True, False, False]


def test_darknet_loads_weights_from_file_run_directory_or_model_but_not_from_cfg(trained_run):
    expected_bytes = (trained_run / "best.weights").read_bytes()
    convert(trained_run, "m.pt")
    for source in (trained_run, trained_run / "best.weights", "m.pt", open_model(trained_run)):
        model = Darknet(source)
        model.save_weights("copy.weights")
        assert Path("copy.weights").read_bytes() == expected_bytes
        assert model.names == ("circle", "square", "triangle")
    convert(trained_run, "m.weights")
    Darknet("m.cfg").save_weights("copy.weights")
    assert Path("copy.weights").read_bytes() != expected_bytes


def test_darknet_raises_instead_of_using_random_weights_when_weights_are_unloadable(small_cfg):
    convert(small_cfg, "m.onnx")
    with pytest.raises(DarknetError, match="can only be run"):
        Darknet("m.onnx")
    small_cfg.with_suffix(".weights").unlink()
    with pytest.raises(DarknetError, match="no weights were found"):
        Darknet(small_cfg.parent)


def test_darknet_ignores_mismatched_sibling_names_file_but_rejects_mismatched_names(
    small_cfg, caplog
):
    small_cfg.with_suffix(".names").write_text("one\n")
    assert Darknet(small_cfg).names is None and re.search(
        r"expected 3 class names to match .+, got 1\b", caplog.text
    )
    with pytest.raises(DarknetError, match=r"expected 3 class names to match .+, got 2\b"):
        Darknet(small_cfg, names=["a", "b"])


def test_detector_evaluate_and_convert_use_snapshot_of_darknet_module(trained_run, shapes_data):
    model, image_path = Darknet(trained_run).train(), shapes_data / "test/000.jpg"
    detector = Detector(model)
    assert (
        evaluate(model, shapes_data, split="test").ap
        == evaluate(trained_run, shapes_data, split="test").ap
    )
    convert(model, "m.weights")
    assert Path("m.weights").read_bytes() == (trained_run / "best.weights").read_bytes()
    assert model.training
    torch.nn.init.zeros_(model.module_list[0].conv.weight)  # the detector has a copy
    assert detector(image_path).to_dict() == Detector(trained_run)(image_path).to_dict()


def test_detector_rejects_non_darknet_module():
    with pytest.raises(DarknetError, match="expected a model, got Linear"):
        Detector(torch.nn.Linear(1, 1))


def test_to_state_dict_matches_darknet_module_keys_and_shapes():
    graph = parse_graph(
        create_cfg_text(f"{CONV_SECTION} [convolutional] [connected] batch_normalize=1 [connected]")
    )
    actual, expected = (
        to_state_dict(create_random_weights(graph), graph),
        Darknet(graph).state_dict(),
    )
    assert {key: tensor.shape for key, tensor in actual.items()} == {
        key: tensor.shape for key, tensor in expected.items()
    }


def test_load_weights_loads_matching_layers_with_partial_and_different_class_count(small_cfg):
    write_cfg(small_cfg, "one.cfg", classes=1)
    convert(small_cfg, "m.pt")
    source_model = Darknet(small_cfg, small_cfg.with_suffix(".weights"))
    for path in (small_cfg.with_suffix(".weights"), "m.pt"):
        model = Darknet("one.cfg")
        model.load_weights(path, partial=True)
        assert model.module_list[3].conv.weight.equal(source_model.module_list[3].conv.weight)
    with pytest.raises(DarknetError, match="use convert"):
        model.save_weights("m.pt")


def test_load_weights_corrects_mask_for_official_tiny_weights(shared_directory, tiny_weights):
    model = Darknet(shared_directory / "cfg/original/yolov3-tiny.cfg")
    model.load_weights(tiny_weights)
    assert model.graph.heads[23].mask == (1, 2, 3)
