import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import (
    count_frames,
    create_cfg_text,
    requires_posix,
    write_model,
    write_random_image,
    write_video,
)

from darknet_py.media.output_manifest import LOCK_NAME, MANIFEST_NAME
from darknet_py.yolo.boxes import compute_iou


def test_detect_handles_directory_with_name_collisions_and_invalid_file(run_cli, small_cfg):
    for name in ("in/a/x.jpg", "in/b/X.JPG", "in/数据 é.png", "in/.hidden.jpg"):
        write_random_image(Path(name))
    Path("in/invalid.jpg").write_text("not an image")
    small_cfg.with_suffix(".names").write_text('../x\n=1+1\n"猫"\n', "utf-8")
    for _ in range(2):  # the second run must not read the first run's outputs as inputs
        result = run_cli(
            "detect",
            small_cfg,
            "in",
            "--out",
            "in/out",
            "--json",
            "--labels",
            "--crops",
            "--conf",
            0.3,
        )
        assert result.status == 1 and "invalid.jpg" in result.err
        records = [json.loads(line) for line in result.out.splitlines()]
        assert [Path(record["source"]).name for record in records] == [
            "数据 é.png",
            "x.jpg",
            "X.JPG",
        ]
    assert set(records[0]) == {"source", "width", "height", "detections"}
    assert set(records[0]["detections"][0]) == {"class_id", "name", "confidence", "xyxy"}
    assert {path.name for path in Path("in/out").iterdir()} - {LOCK_NAME} == {
        "x.jpg",
        "X-2.JPG",
        "数据 é.png",
        "labels",
        "crops",
        "images",
        "classes.txt",
        MANIFEST_NAME,
    }
    assert {path.name for path in Path("in/out/crops").iterdir()} <= {"_._x", "=1+1", "_猫_"}
    assert list(Path("in/out/crops").glob("*/x_0.jpg"))
    assert (
        "contains the input files"
        in run_cli("detect", small_cfg, "in/a/*.jpg", "--out", "in/a").err
    )


def test_detect_labels_overlap_ground_truth_boxes(run_cli, trained_run, shapes_data):
    run_cli(
        "detect", trained_run, shapes_data / "test/000.jpg", "--out", "o", "--labels", "--conf", 0.5
    )
    actual_labels, expected_labels = (
        np.loadtxt(path, ndmin=2) for path in ("o/labels/000.txt", shapes_data / "test/000.txt")
    )
    actual_boxes, expected_boxes = (
        np.hstack([labels[:, 1:3] - labels[:, 3:] / 2, labels[:, 1:3] + labels[:, 3:] / 2])
        for labels in (actual_labels, expected_labels)
    )
    assert (compute_iou(actual_boxes[:, None], expected_boxes).max(1) > 0.5).all()


def test_detect_saves_valid_video_and_rejects_invalid_video(run_cli, small_cfg):
    result = run_cli("detect", small_cfg, write_video(Path("片 1.mp4"), 30), "--out", "o", "--json")
    assert [json.loads(line)["frame"] for line in result.out.splitlines()] == list(range(30))
    assert count_frames("o/片 1.mp4") == 30
    assert cv2.VideoCapture("o/片 1.mp4").get(cv2.CAP_PROP_FPS) == 12.5
    Path("invalid.mp4").write_text("x")
    assert "invalid.mp4: cannot open the video" in run_cli("detect", small_cfg, "invalid.mp4").err


@requires_posix
@pytest.mark.parametrize(
    ("signal_name", "expected_status", "max_lost_frame_count"),
    [("SIGINT", 130, 0), ("SIGTERM", 143, 0), ("SIGKILL", -9, 15)],
)
def test_detect_leaves_playable_video_after_signal(
    small_cfg, signal_name, expected_status, max_lost_frame_count
):
    write_video(Path("v.mp4"), 1500)
    command = [
        sys.executable,
        "-m",
        "darknet_py",
        "detect",
        small_cfg,
        "v.mp4",
        "--out",
        "o",
        "--json",
    ]
    # Background jobs ignore SIGINT, so restore the default handler in the child process.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=restore_sigint, **pipes) as process:
        for _ in range(60):
            process.stdout.readline()
        process.send_signal(getattr(signal, signal_name))
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == expected_status
    assert 60 - max_lost_frame_count <= count_frames("o/v.mp4") < 1500


def test_detect_show_reports_missing_display(run_cli, small_cfg, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert (
        "there is no display"
        in run_cli("detect", small_cfg, write_random_image(Path("a.jpg")), "--show").err
    )


def test_classify_uses_center_crop_and_detect_rejects_classifier(run_cli):
    cfg = write_model(Path("c.cfg"), create_cfg_text("[avgpool] [softmax]", 8, 8))
    cfg.with_suffix(".names").write_text("red\ngreen\nblue\n")
    image = np.zeros((8, 24, 3), np.uint8)
    image[:, 8:16, 2] = 255  # only the center crop is classified
    image[:, :8, 1] = image[:, 16:, 1] = 255
    cv2.imwrite("a.png", image)
    (top_class,) = json.loads(run_cli("classify", cfg, "a.png", "--json", "--top", 1).out)[
        "classes"
    ]
    assert (top_class["name"], top_class["confidence"]) == ("red", pytest.approx(np.e / (np.e + 2)))
    assert "classify" in run_cli("detect", cfg, "a.png").err


AUDIT_SCRIPT = """
import os, sys
def reject_forbidden_event(event, args):
    if event.startswith(("socket.", "subprocess.", "os.fork", "os.posix_spawn")):
        print("FORBIDDEN", event, flush=True)
        os._exit(9)
sys.addaudithook(reject_forbidden_event)
from darknet_py.cli import main
status = main(sys.argv[1:])
module_names = "numpy", "torch", "av", "openvino_telemetry", "multiprocessing.resource_tracker"
print([name for name in module_names if sys.modules.get(name)])
sys.exit(status)
"""


@pytest.mark.parametrize(
    ("arguments", "expected_modules"),
    [(["detect", "small.cfg", "a.jpg", "--out", "o"], ["numpy"]), (["info", "small.cfg"], [])],
)
def test_cli_avoids_heavy_imports_sockets_and_home_directory_writes(
    small_cfg, tmp_path, arguments, expected_modules
):
    write_random_image(Path("a.jpg"))
    (home_directory := tmp_path / "home").mkdir()
    env = {
        "PATH": os.defpath if not shutil.which("nvidia-smi") else "",
        "HOME": str(home_directory),
    }  # the CI variable is deliberately unset
    env |= {name: os.environ[name] for name in ("SYSTEMROOT", "PYTHONPATH") if name in os.environ}
    process = subprocess.run(
        [sys.executable, "-c", AUDIT_SCRIPT, *arguments], env=env, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout.splitlines()[-1]) == (0, str(expected_modules))
    assert not list(home_directory.iterdir())


def test_detect_preserves_user_image_in_output_directory(run_cli, small_cfg):
    write_random_image(Path("photos/day1/a.jpg"))
    original_bytes = write_random_image(Path("photos/day2/a.jpg"), seed=1).read_bytes()
    assert (
        "contains the input files"
        in run_cli("detect", small_cfg, "photos", "--out", "photos/day2").err
    )
    for _ in range(2):
        arguments = (
            small_cfg,
            small_cfg.with_suffix(".weights"),
            "photos/day1",
            "--out",
            "photos/day2",
        )
        assert run_cli("detect", *arguments).status == 0
    assert sorted(path.name for path in Path("photos/day2").glob("*.jpg")) == ["a-2.jpg", "a.jpg"]
    assert Path("photos/day2/a.jpg").read_bytes() == original_bytes


def test_detect_crops_does_not_overwrite_user_modified_file(run_cli, small_cfg):
    arguments = (
        "detect",
        small_cfg,
        write_random_image(Path("p.jpg")),
        "--conf",
        0.1,
        "--out",
        "o",
        "--crops",
    )
    run_cli(*arguments)
    crop_path = next(Path("o/crops").rglob("*.jpg"))
    crop_path.write_text("user content")
    assert "not overwritten" in run_cli(*arguments).err and crop_path.read_text() == "user content"


def test_detect_accepts_tile_flag_without_size_before_source(run_cli, small_cfg):
    image_path = write_random_image(Path("photo.jpg"), 200, 100)
    results = [
        run_cli("detect", small_cfg, *arguments)
        for arguments in (
            ["--tile", image_path],
            [image_path, "--tile"],
            ["--tile", 64, image_path],
            [image_path],
        )
    ]
    assert results[0].out == results[1].out == results[2].out != results[3].out
