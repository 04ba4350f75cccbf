import shutil
from pathlib import Path

import pytest

from darknet_py import DarknetError, convert, open_model


def test_open_model_resolves_sibling_files_and_validates_names(small_cfg):
    weights_path = small_cfg.with_suffix(".weights").rename(Path("small_best.WEIGHTS").absolute())
    for source in (small_cfg, weights_path, small_cfg.parent):
        model = open_model(source)
        assert (model.weights.name, model.names[0]) == (weights_path.name, "circle")
    assert open_model(weights_path, small_cfg).weights == weights_path
    small_cfg.with_suffix(".names").write_text("a\nb\n")
    with pytest.raises(
        DarknetError, match=r"expected 3 class names to match .*small.cfg:49, got 2"
    ):
        open_model(small_cfg)
    small_cfg.with_suffix(".names").write_bytes("狗\n猫\n鱼\n".encode("gbk"))
    with pytest.raises(DarknetError, match=r"small.names:1: the class name is not UTF-8"):
        open_model(small_cfg)
    small_cfg.with_suffix(".names").unlink()
    assert open_model(small_cfg).labels == ("0", "1", "2")


def test_detect_command_reports_weights_mismatch_before_names_mismatch(run_cli, small_cfg):
    run_cli("cfg", small_cfg, "--classes", 1, "--out", "one.cfg")
    message = run_cli(
        "detect", "one.cfg", small_cfg, "--weights", small_cfg.with_suffix(".weights")
    ).err
    assert "these weights match this cfg with classes=3" in message


@pytest.mark.parametrize(
    ("file_name", "content", "type_description"),
    [
        ("obj.data", b"classes=3\ntrain=train.txt", "a Darknet .data file"),
        ("obj.names", b"cat\ndog", "a list of class names"),
        ("photo.jpg", b"\xff\xd8\xff\xe0", "an image"),
        ("model.h5", b"\x89HDF\r\n", "a Keras"),
        ("model.weights", b"\x1f\x8b\x08", "an archive"),
        ("yolov5s.yaml", b"nc: 80\nbackbone:\n", "an Ultralytics model"),
    ],
)
def test_open_model_reports_type_of_non_model_file(file_name, content, type_description):
    Path(file_name).write_bytes(content)
    with pytest.raises(
        DarknetError, match=f"{file_name}: expected a Darknet model, got {type_description}"
    ):
        open_model(file_name)


def test_open_model_reports_type_of_invalid_names_file(small_cfg):
    Path("obj.data").write_text("classes=3\ntrain=train.txt\nnames=obj.names")  # 1 line per class
    for path, type_description in (
        ("obj.data", "data file"),
        (small_cfg, "cfg"),
        (small_cfg.with_suffix(".weights"), "weights file"),
    ):
        pattern = f"expected a list of class names, got a Darknet .?{type_description}"
        with pytest.raises(DarknetError, match=pattern):
            open_model(small_cfg, names=path)


def test_open_model_prefers_names_of_weights_to_names_of_cfg(small_cfg):
    expected_names = ("c", "b", "a")
    weights_path = small_cfg.with_suffix(".weights").rename("custom.weights")
    Path("custom.names").write_text("\n".join(expected_names))
    convert(small_cfg, "packed.pt", weights=weights_path)
    for arguments in (
        (weights_path,),
        (small_cfg, weights_path),
        (small_cfg, "packed.pt"),
        ("packed.pt",),
    ):
        assert open_model(*arguments).names == expected_names


@pytest.mark.parametrize("names", [("<blank>", "<s>", "</s>"), ("a" * 253, "b", "mustard")])
def test_open_model_accepts_names_resembling_file_signatures(small_cfg, names):
    small_cfg.with_suffix(".names").write_text("\n".join(names))
    assert open_model(small_cfg).names == names


def test_open_model_selects_model_cfg_in_run_directory_with_second_cfg(trained_run):
    shutil.copytree(trained_run, "run"), shutil.copy("run/model.cfg", "run/edited.cfg")
    for source in ("run", "run/best.weights"):
        assert Path(open_model(source).graph.config.source).name == "model.cfg"
