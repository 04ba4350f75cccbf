import pytest

from darknet_py import open_model


@pytest.mark.parametrize(
    ("model_name", "official_cfg_path"),
    [
        ("yolov3", "cfg/alexeyab/yolov3.cfg"),
        ("yolov3-tiny", "models/yolov3-tiny/yolov3-tiny.cfg"),
        ("yolov3-spp", "cfg/original/yolov3-spp.cfg"),
        ("yolov4", "cfg/alexeyab/yolov4.cfg"),
        ("yolov4-tiny", "cfg/alexeyab/yolov4-tiny.cfg"),
        ("darknet53", "cfg/original/darknet53.cfg"),
    ],
)
def test_open_model_builds_official_graph_for_bundled_cfg(
    shared_directory, model_name, official_cfg_path
):
    actual, expected = (
        open_model(model_name).graph,
        open_model(shared_directory / official_cfg_path).graph,
    )
    assert (actual.input, actual.nodes) == (expected.input, expected.nodes)


def test_info_rounds_size_option_to_stride_multiple_but_keeps_cfg_size(run_cli):
    for model_name in ("yolov3-tiny", "yolov3"):
        result = run_cli("info", model_name, "--size", "500x403")
        assert "using 512x416" in result.err and "input 512x416x3" in result.out
    run_cli("cfg", "yolov3-tiny", "--set", "width=500", "--out", "custom.cfg")
    result = run_cli("info", "custom.cfg")
    assert "use width=512 and height=416" in result.err and "input 500x416x3" in result.out
    assert not run_cli("info", "yolov3-tiny", "--size", "608x320").err
