"""Tests of the manual. Every `sh` and `python` example runs on a model trained on `shapes_data`."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import cv2
import numpy as np
import pytest
from builders import SMALL_CFG_TEXT, draw_moving_shapes, write_video

from darknet_py import Detector, write_cfg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def example_files(trained_run, shapes_data, monkeypatch):
    for source_name, copy_name in (
        ("model.cfg", "my.cfg"),
        ("model.names", "my.names"),
        ("best.weights", "my.weights"),
    ):
        shutil.copy(trained_run / source_name, copy_name)
    shutil.copytree(shapes_data, "data", ignore=shutil.ignore_patterns("0[2-9]*", "1*"))
    shutil.copytree(shapes_data / "test", "photos", ignore=shutil.ignore_patterns("01*"))
    shutil.copy(shapes_data / "test/000.jpg", "photo.jpg")
    write_video(Path("clip.mp4"), 44, size=(256, 256), draw=draw_moving_shapes)
    Path("valid.txt").write_text("".join(f"{path}\n" for path in Path("data/valid").glob("*.jpg")))
    Path("obj.data").write_text("names=my.names\nvalid=valid.txt\n")
    for image_index, image_path in enumerate(sorted(Path("photos").glob("*.jpg"))[:4]):
        Path(f"kinds/{image_index % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, f"kinds/{image_index % 2}")
    # The official model requires a download and minutes of training, so `trained_run` replaces it.
    shutil.copytree(ROOT / "cfg", "cfg")
    Path("cache").mkdir()
    shutil.copy("my.weights", "cache/yolov3-tiny.weights")
    shutil.copy("my.cfg", "cache/yolov3-tiny.cfg")
    shutil.copy("my.names", "cache/coco.names")
    shutil.copy(ROOT / "cfg/tiny-classifier.cfg", "cache")
    write_cfg(ROOT / "cfg/yolov3.cfg", "cache/yolov3.cfg", classes=3)
    monkeypatch.setattr("darknet_py.network.config.BUNDLED_DIRECTORY", Path("cache"))
    monkeypatch.setattr("darknet_py.training.recipe.MAX_EPOCHS", 2)
    monkeypatch.setattr("darknet_py.compression.stages.plan_next_stage", lambda *_: None)


def extract_examples(page):
    return re.findall(
        r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name
)
def test_manual_examples_run_without_error(example_files, run_cli, page):
    namespaces = []
    if page.name == "devices.md":
        pytest.importorskip("pnnx")
    for language, code in extract_examples(page):
        if language == "python":
            exec(code, namespace := {})
            namespaces.append(namespace)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("darknet-py "):
                result = run_cli(*shlex.split(line, comments=True)[1:])
                assert result.status == 0, (line, result.err)
    if page.name == "yolov3.md":
        assert namespaces[-1]["scores"].ap50 > 0.9
        assert not list(Path().glob("runs")) and not list(Path().glob("*.pt"))
    if page.name == "video.md":  # the circle moves right, and the square moves left
        assert namespaces[0]["crossings"] == {("circle", "A to B"): 1, ("square", "B to A"): 1}
        assert len(namespaces[0]["zone_ids"]) == 1
    if page.name == "converting.md":
        # The example's image is 256x256 pixels, and is resized with OpenCV's interpolation.
        (opencv_namespace,) = namespaces
        detections = Detector("my.cfg", precision="fp32")(
            cv2.resize(opencv_namespace["image"], (128, 128))
        )
        assert sorted(detections.class_id) == sorted(opencv_namespace["class_ids"])
        left_edges = (
            np.sort(boxes[:, 0])
            for boxes in (2 * detections.xyxy, opencv_namespace["boxes"].clip(0))
        )
        np.testing.assert_allclose(*left_edges, atol=3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


NEW_LAYER_PROGRAM = """
import numpy as np
from darknet_py import Darknet, Detector, convert, open_model, train

result = train("m.cfg", "data", scratch=True, settings={"learning_rate": 0.01})
slopes = open_model(result.folder).read_weights().layers[1]["slope"]
assert slopes.shape == (8, 1, 1) and (slopes != 0.25).all()
assert np.array_equal(Darknet(result.folder).module_list[1].slope.detach(), slopes)
assert convert(result.folder, "m.pt").difference == 0
assert convert(result.folder, "m.onnx").difference < 1e-4  # compared with the torch engine
assert len(Detector("m.onnx")("data/000.jpg", conf=0))
"""


def test_manual_steps_add_layer_with_parameters(shapes_data):
    for name in ("darknet_py", "cfg"):
        (ROOT / name).copy_into(".")
    text = (ROOT / "docs/yolov3.md").read_text("utf-8")
    steps = re.findall(
        r"\d\. Add the .*? to `(\S+)`.*? and `(.*?)` to .*?```py\n(.*?)```", text, re.DOTALL
    )
    for (file_name, entry, code), table_name in zip(
        steps, ("LAYER_TYPES", "MODULES", "RULES"), strict=True
    ):
        path = Path("darknet_py", file_name)
        prefix, separator, suffix = path.read_text("utf-8").partition(f"\n{table_name}:")
        path.write_text(f"{prefix}\n{dedent(code)}{separator}{suffix}", "utf-8")
        path = Path("darknet_py/network/graph.py") if table_name == "LAYER_TYPES" else path
        path.write_text(
            re.sub(r"(?m)^(?= +layers\.Conv[,:])", entry, path.read_text("utf-8")), "utf-8"
        )
    Path("m.cfg").write_text(SMALL_CFG_TEXT.replace("[maxpool]\nsize=2\nstride=2", "[prelu]"))
    shutil.copytree(shapes_data / "test", "data")
    subprocess.run([sys.executable, "-c", NEW_LAYER_PROGRAM], check=True)
