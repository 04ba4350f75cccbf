import io
import json
import re
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import (
    CONV_SECTION,
    DOG_DETECTIONS,
    count_frames,
    create_cfg_text,
    create_image,
    write_video,
)

from darknet_py import Detector
from darknet_py.cli import main

DETECTION_PATTERN = (
    r"(\w+): (\d+)%\t\(left_x: (.{4})   top_y: (.{4})   width: (.{4})   height: (.{4})\)"
)


@pytest.fixture
def data_path(shapes_data):
    for split in ("train", "valid"):
        Path(f"{split}.txt").write_text(
            "".join(f"{path}\n" for path in sorted(shapes_data.glob(f"{split}/*.jpg")))
        )
    text = f"classes = 3\ntrain = train.txt\nvalid = valid.txt\nnames = {shapes_data}/classes.txt\n"
    Path("obj.data").write_text(text + "backup = backup/\n")
    return "obj.data"


@pytest.fixture
def model_paths(trained_run):
    return trained_run / "model.cfg", trained_run / "best.weights"


def test_detector_test_matches_darknet_boxes_for_yolov3_tiny(
    run_cli, shared_directory, tiny_weights
):
    Path("coco.data").write_text(
        f"classes=80\ntrain=/gone.txt\nnames={tiny_weights.with_suffix('.names')}"
    )
    input_paths = (
        "coco.data",
        tiny_weights.with_suffix(".cfg"),
        tiny_weights,
        shared_directory / "photos/dog.jpg",
    )
    output = run_cli(
        "detector", "test", *input_paths, "-dont_show", "-ext_output", "-out", "result.json"
    ).out
    rows = re.findall(DETECTION_PATTERN, output)
    assert [row[0] for row in rows] == ["dog", "bicycle", "car", "truck"]
    for name, *values in rows:
        errors = abs(np.array(values, int) - np.multiply(DOG_DETECTIONS[name], (100, 1, 1, 1, 1)))
        assert errors[0] <= 2 and errors[1:].max() <= 3
    (frame,) = json.loads(Path("result.json").read_text())
    assert (frame["frame_id"], Path(frame["filename"]).name) == (1, "dog.jpg")
    assert list(frame["objects"][0]) == ["class_id", "name", "relative_coordinates", "confidence"]
    expected = {
        "center_x": 253 / 768,
        "center_y": 369 / 576,
        "width": 258 / 768,
        "height": 298 / 576,
    }
    assert frame["objects"][0]["relative_coordinates"] == pytest.approx(expected, abs=0.003)


def test_detector_test_reads_paths_from_stdin_and_preserves_existing_labels(
    run_cli, data_path, model_paths, shapes_data, monkeypatch
):
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(shapes_data / "test/000.jpg", name)
    Path("a.txt").write_text("mine")
    monkeypatch.setattr("sys.stdin", io.StringIO("a.jpg\r\n\ngone.jpg\nb.jpg"))
    result = run_cli(
        "detector",
        "test",
        data_path,
        *model_paths,
        "-dont_show",
        "-save_labels",
        "-letter_box",
        "-thresh",
        0.5,
    )
    assert (result.status, result.out.count("Predicted in")) == (1, 2)
    assert Path("a.txt").read_text() == "mine" and Path("predictions.jpg").is_file()
    assert re.fullmatch(r"(\d( 0\.\d{4}){4}\n)+", Path("b.txt").read_text())


def test_detector_map_valid_and_calc_anchors_use_darknet_output_formats(
    run_cli, data_path, model_paths
):
    output = run_cli(
        "detector", "map", data_path, *model_paths, "-points", 11, "-iou_thresh", 0.4
    ).out
    assert float(re.search(r"mean average precision \(mAP@0.40\) = ([\d.]+), or", output)[1]) > 0.9
    assert "class_id = 2, name = triangle, ap = " in output and "used 11 Recall-points" in output
    run_cli("detector", "valid", data_path, *model_paths)
    assert re.match(r"000( [\d.]+){5}\n", Path("results/comp4_det_test_circle.txt").read_text())
    Path(data_path).write_text(Path(data_path).read_text() + "eval=coco")
    run_cli("detector", "valid", data_path, *model_paths)
    assert set(json.loads(Path("results/coco_results.json").read_text())[0]) == {
        "image_id",
        "category_id",
        "bbox",
        "score",
    }
    Path("results/truth.json").write_text('{"images": []}')
    assert (
        "has other content"
        in run_cli("detector", "valid", data_path, *model_paths, "-out", "truth").err
    )
    assert run_cli("detector", "valid", data_path, *model_paths).status == 0
    output = run_cli(
        "detector", "calc_anchors", data_path, "-num_of_clusters", 6, "-width", 128, "-height", 128
    ).out
    assert f"anchors = {Path('anchors.txt').read_text()}" in output and output.count(",") == 11


def test_detector_demo_prints_objects_and_writes_every_frame(run_cli, data_path, model_paths):
    output = run_cli(
        "detector",
        "demo",
        data_path,
        *model_paths,
        write_video(Path("v.mp4"), 5),
        "-dont_show",
        "-out_filename",
        "o.avi",
    ).out
    assert output.count("Objects:") == count_frames("o.avi") == 5


def test_partial_writes_backbone_and_detector_train_loads_backbone_and_resumes(
    run_cli, data_path, small_cfg
):
    run_cli("partial", small_cfg, small_cfg.with_suffix(".weights"), "small.conv.2", 2)
    layer_bytes = small_cfg.with_suffix(".weights").read_bytes()[20 : 20 + 4 * (32 + 216)]
    assert Path("small.conv.2").read_bytes() == struct.pack("<3iq", 0, 2, 0, 0) + layer_bytes
    assert (
        run_cli(
            "detector", "train", data_path, small_cfg, "small.conv.2", "-map", "-dont_show"
        ).status
        == 0
    )
    assert {path.name for path in Path("backup").glob("*.weights")} == {
        f"small_{suffix}.weights" for suffix in ("last", "best", "final")
    }
    first_run_weights = Path("backup/small_final.weights").read_bytes()
    small_cfg.write_text(small_cfg.read_text().replace("max_batches=20", "max_batches=30"))
    assert (
        "from step 20"
        in run_cli("detector", "train", data_path, small_cfg, "backup/small_last.weights").err
    )
    assert Path("backup/small_run-2/replaced/small_final.weights").read_bytes() == first_run_weights


@pytest.mark.parametrize("flag", ["-mjpeg_port", "-hier", "-chart", "-json_port"])
def test_detector_test_rejects_unsupported_flag_by_name(run_cli, flag):
    assert (
        f"{flag}: this Darknet flag is not supported"
        in run_cli("detector", "test", "a", "b", flag, 1).err
    )


def test_detector_test_rejects_output_path_that_is_input(run_cli, small_cfg):
    Path("o.data").write_text("classes=3")
    weights = small_cfg.with_suffix(".weights")
    assert (
        "the output is also an input"
        in run_cli("detector", "test", "o.data", small_cfg, weights, "-out", weights).err
    )


def test_detector_train_logs_saves_and_validates_at_requested_intervals(
    run_cli, data_path, small_cfg
):
    Path(data_path).write_text(Path(data_path).read_text() + "saveweights = 8\nsavelast = 3\n")
    Path("chart.png").write_text("mine")
    small_cfg.write_text(small_cfg.read_text().replace("batch=4", "batch=20"))
    flags = "-map", "-mAP_epochs", 1, "-mjpeg_port", 8090, "-i", 0, "-dont_show"
    result = run_cli("detector", "train", data_path, small_cfg, *flags)
    lines = re.findall(r"^ (\d+): ([\d.]+), ([\d.]+) avg loss, 0.001000 rate, ", result.out, re.M)
    (step, loss, average_loss), (_, next_loss, next_average_loss) = np.array(lines, float)[:2]
    assert len(lines) == 20 and (step, loss) == (1, average_loss)
    assert next_average_loss == pytest.approx(0.9 * loss + 0.1 * next_loss, abs=1e-5)
    assert {path.stem[6:] for path in Path("backup").glob("*_[0-9]*")} == {"8", "16"}
    assert re.findall(r"step (\d+)/20", result.err) == ["10", "20"] and "chart.png" in result.err
    assert Path("chart.png").read_bytes() == Path("backup/small_run/chart.png").read_bytes()
    assert Path("backup/small_run/replaced/chart.png").read_text() == "mine"


def test_detector_train_logs_and_saves_once_with_multiple_gpus(data_path, small_cfg, capfd):
    assert main(["detector", "train", data_path, str(small_cfg), "-gpus", "0,1", "-nogpu"]) == 0
    assert capfd.readouterr().out.count("avg loss") == 20
    assert [path.name for path in Path("backup").glob("*run*")] == ["small_run"]
    assert Path("backup/small_final.weights").is_file()


def test_detect_command_prints_same_detections_as_detector_test(
    run_cli, data_path, model_paths, shapes_data
):
    arguments = *model_paths, shapes_data / "test/000.jpg", "-thresh", 0.5
    detect_result, detector_test_result = (
        run_cli("-nogpu", "detect", *arguments, "-i", 0),
        run_cli("detector", "test", data_path, *arguments),
    )
    assert (
        "%" in detect_result.out
        and detect_result.out.splitlines()[1:] == detector_test_result.out.splitlines()[1:]
    )


def test_detector_recall_counts_every_labelled_object(run_cli, data_path, model_paths, shapes_data):
    last_line = run_cli("detector", "recall", data_path, *model_paths).err.splitlines()[-1]
    object_count = sum(
        len(path.read_text().splitlines()) for path in shapes_data.glob("valid/*.txt")
    )
    assert (
        last_line.split()[:3] == ["19", str(object_count), str(object_count)]
        and "Recall:100.00%" in last_line
    )


def test_detector_demo_writes_json_and_prints_only_fps_with_benchmark_flag(
    run_cli, data_path, model_paths
):
    video_path = write_video(Path("v.mp4"), 5)
    output = run_cli(
        "detector",
        "demo",
        data_path,
        *model_paths,
        video_path,
        "-benchmark",
        "-json_file_output",
        "r.json",
    ).out
    assert output.count("AVG_FPS:") == 5 and "Objects" not in output
    assert [list(frame) for frame in json.loads(Path("r.json").read_text())] == [
        ["frame_id", "objects"]
    ] * 5


def test_detector_test_writes_json_output_after_keyboard_interrupt(
    run_cli, data_path, model_paths, shapes_data, monkeypatch
):
    def generate_paths_then_interrupt():
        yield str(shapes_data / "test/000.jpg")
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "darknet_py.compat.inference_commands.prompt_for_paths", generate_paths_then_interrupt
    )
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert (
        run_cli("detector", "test", data_path, *model_paths, "-dont_show", "-out", "r.json").status
        == 130
    )
    assert len(json.loads(Path("r.json").read_text())) == 1


def test_detector_calc_anchors_writes_scatter_plot_with_show_flag(run_cli, data_path):
    run_cli(
        "detector", "calc_anchors", data_path, "-width", 64, "-height", 64, "-show", "-dont_show"
    )
    assert Path("cloud.png").read_bytes().startswith(b"\x89PNG")


def test_classifier_train_valid_and_predict_use_darknet_output_formats(run_cli):
    for image_index in range(8):
        name = ("dark", "pale")[image_index % 2]
        cv2.imwrite(
            f"{image_index}_{name}.png",
            create_image(seed=image_index) // 4 + 190 * (image_index % 2),
        )
    Path("all.list").write_text("".join(f"{path}\n" for path in sorted(Path().glob("*.png"))))
    Path("labels.txt").write_text("dark\npale\n")
    Path("c.data").write_text("classes=2\ntrain=all.list\nvalid=all.list\nlabels=labels.txt\ntop=2")
    layers = f"batch=8 max_batches=60 learning_rate=0.05 {CONV_SECTION} [convolutional] filters=2"
    Path("c.cfg").write_text(
        create_cfg_text(f"{layers} activation=linear [avgpool] [softmax]", 16, 16)
    )
    assert re.search(
        r"60, 60.000: [\d.]+, [\d.]+ avg, ", run_cli("classifier", "train", "c.data", "c.cfg").out
    )
    input_paths = "c.data", "c.cfg", "backup/c_final.weights"
    assert (
        run_cli("classifier", "valid", *input_paths).out == "7: top 1: 1.000000, top 2: 1.000000\n"
    )
    assert re.search(
        r"\npale: [01].\d{6}\ndark: ",
        run_cli("classifier", "predict", *input_paths, "1_pale.png").out,
    )


def test_detector_test_omits_dont_show_classes(run_cli, data_path, model_paths, shapes_data):
    names = (shapes_data / "classes.txt").read_text().split()
    Path("obj.names").write_text("\n".join(f"dont_show {name}" for name in names))
    Path("hidden.data").write_text("names=obj.names")
    arguments = *model_paths, shapes_data / "test/000.jpg", "-dont_show", "-out", "r.json"
    assert "%" in run_cli("detector", "test", data_path, *arguments, "--threads", 1).out
    assert "%" not in run_cli("detector", "test", "hidden.data", *arguments).out
    assert json.loads(Path("r.json").read_text())[0]["objects"] == []


def test_detector_train_prints_map_that_detector_map_gives(run_cli, data_path, model_paths):
    Path("m.cfg").write_text(
        re.sub(r"max_batches=\d+", "max_batches=2", model_paths[0].read_text())
    )
    flags = "-iou_thresh", 0.75, "-dont_show"
    output = run_cli("detector", "train", data_path, "m.cfg", model_paths[1], "-map", *flags).out
    (mean_ap,) = re.findall(r"\n mean_average_precision \(mAP@0.75\) = ([\d.]+) ", output)
    output = run_cli("detector", "map", data_path, "m.cfg", "backup/m_best.weights", *flags).out
    assert float(mean_ap) > 0 and f"(mAP@0.75) = {mean_ap}" in output


def test_detector_valid_writes_coco_ids_for_any_names(run_cli, data_path, model_paths):
    Path(data_path).write_text(Path(data_path).read_text() + "eval=coco")
    run_cli("detector", "valid", data_path, *model_paths)
    rows = json.loads(Path("results/coco_results.json").read_text())
    assert {row["category_id"] for row in rows} == {1, 2, 3}


@pytest.mark.parametrize(("suffix", "offset"), [(".txt", 1), (".xml", 0)])
def test_detector_valid_counts_voc_pixels_as_labels_do(
    run_cli, model_paths, shapes_data, suffix, offset
):
    Path("d").mkdir()
    image_path = Path(shutil.copy(shapes_data / "test/000.jpg", "d"))
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    labels = {
        ".txt": "0 .5 .5 .1 .1",
        ".xml": f"<annotation><object><name>circle</name>{box}</object></annotation>",
    }
    image_path.with_suffix(suffix).write_text(labels[suffix])
    Path("valid.txt").write_text("d/000.jpg")
    Path("obj.data").write_text(f"valid=valid.txt\nnames={shapes_data / 'classes.txt'}")
    run_cli("detector", "valid", "obj.data", *model_paths)
    best = Detector(*model_paths, precision="fp32")(image_path)[:1]
    row = Path(f"results/comp4_det_test_{best.class_name[0]}.txt").read_text().split()
    np.testing.assert_allclose(np.array(row[2:6], float), best.xyxy[0] + offset, atol=0.01)


@pytest.mark.parametrize(("mode", "key"), [("map", "difficult"), ("valid", "map")])
def test_detector_rejects_unsupported_data_key_by_name(run_cli, data_path, model_paths, mode, key):
    Path(data_path).write_text(Path(data_path).read_text() + f"{key}=list.txt")
    error = run_cli("detector", mode, data_path, *model_paths).err
    assert f"obj.data:6: the key {key} is not supported" in error
