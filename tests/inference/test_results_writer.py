import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import count_frames, simulate_full_disk, write_random_image, write_video

from darknet_py import check, train
from darknet_py.media.drawing import draw_boxes


@pytest.fixture
def run_detect(run_cli, trained_run):
    return lambda *arguments: run_cli("detect", trained_run, *arguments, "--labels", "--crops")


def read_files(directory):
    """Return the contents of the non-hidden files in `directory`, keyed by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("[!.]*.*")
    }


def test_detect_writes_jpegs_without_trailing_data(run_detect, shapes_data):
    run_detect(shapes_data / "test/000.jpg", "--out", "o")
    assert all(
        data.endswith(b"\xff\xd9") for name, data in read_files("o").items() if ".jpg" in name
    )


def test_detect_replaces_labels_on_rerun_only_with_force(run_detect, shapes_data):
    image_path = shapes_data / "test/000.jpg"
    (
        run_detect(image_path, "--out", "o", "--conf", 0.01),
        run_detect(image_path, "--out", "fresh", "--conf", 0.9),
    )
    assert read_files("o") != read_files("fresh")
    old_labels = read_files("o/labels")
    assert "--force" in run_detect(image_path, "--out", "o", "--conf", 0.9).err
    assert read_files("o/labels") == old_labels and read_files("o/crops") == read_files(
        "fresh/crops"
    )
    run_detect(image_path, "--out", "o", "--conf", 0.9, "--force")
    assert read_files("o") == read_files("fresh")


def test_detect_preserves_user_modified_labels(run_detect, shapes_data):
    run_detect(shapes_data / "test/000.jpg", "--out", "o")
    Path("o/labels/000.txt").write_text("2 0.5 0.5 0.1 0.1\n")
    assert "not overwritten" in run_detect(shapes_data / "test/000.jpg", "--out", "o").err
    assert Path("o/labels/000.txt").read_text() == "2 0.5 0.5 0.1 0.1\n"
    assert not Path("o/000-2.jpg").exists()


def test_detect_preserves_outputs_of_different_image_with_same_name(run_detect, shapes_data):
    shutil.copy(shapes_data / "test/000.jpg", "IMG_0001.jpg")
    run_detect("IMG_0001.jpg", "--out", "o")
    original_files = read_files("o")
    shutil.copy(shapes_data / "test/001.jpg", "IMG_0001.jpg")
    for _ in range(2):
        run_detect("IMG_0001.jpg", "--out", "o")
    all_files = read_files("o")
    assert original_files.items() < all_files.items() and "IMG_0001-3.jpg" not in all_files
    assert all_files["images/IMG_0001-2.jpg"] == Path("IMG_0001.jpg").read_bytes()
    assert all_files["labels/IMG_0001-2.txt"] != all_files["labels/IMG_0001.txt"]


def test_check_and_detect_exclude_detect_outputs_from_inputs(
    run_cli, run_detect, trained_run, shapes_data
):
    shutil.copytree(shapes_data / "test", "data")
    run_detect("data", "--out", "data/results")
    report = check(data="data")
    assert report.parts["all"]["images"] == 20
    assert [problem.where for problem in report.problems] == [str(Path("data/results"))]
    for source in ("data", "data/**/*.jpg"):
        assert len(run_cli("detect", trained_run, source, "--json").out.splitlines()) == 20


def test_detect_labels_writes_trainable_dataset(run_detect, shapes_data, small_cfg):
    run_detect(shapes_data / "test", write_video(Path("v.mp4"), 4), "--every", 2, "--out", "o")
    report = check(data="o")
    assert report.problems == [] and report.parts["all"]["picture_folders"] == [
        str(Path("o/images"))
    ]
    assert report.parts["all"]["images"] == 22
    assert list(report.parts["all"]["boxes"]) == ["circle", "square", "triangle"]
    assert Path("o/images/000.jpg").read_bytes() == (shapes_data / "test/000.jpg").read_bytes()
    assert train(small_cfg, "o").folder.exists()


def test_detect_rejects_label_directory_with_different_class_names(run_cli, small_cfg):
    arguments = "detect", small_cfg, write_random_image(Path("a.jpg")), "--out", "o", "--labels"
    run_cli(*arguments)
    small_cfg.with_suffix(".names").write_text("a\nb\nc")
    assert "class names differ from the model's" in run_cli(*arguments).err


def test_detect_saves_two_outputs_for_duplicate_video_source(run_cli, small_cfg):
    run_cli("detect", small_cfg, write_video(Path("v.mp4"), 5), "v.mp4", "--out", "o")
    assert [count_frames(path) for path in Path("o").glob("*.mp4")] == [5, 5]


def test_draw_boxes_separates_labels_of_overlapping_boxes():
    def count_text_pixels(box_count):
        boxes, class_id = np.tile([100, 100, 300, 200], (box_count, 1)), np.zeros(box_count, int)
        annotated_image = draw_boxes(
            np.full((300, 400, 3), 255, np.uint8), boxes, class_id, ["truck"]
        )
        return (annotated_image.max(2) < 100).sum()

    assert count_text_pixels(3) == 3 * count_text_pixels(1) > 0


def test_detect_does_not_overwrite_image_with_video_frame_of_same_name(run_detect, shapes_data):
    shutil.copy(shapes_data / "test/000.jpg", "clip_000000.jpg")
    run_detect("clip_000000.jpg", "--out", "o")
    original_files = read_files("o")
    for _ in range(2):
        run_detect(write_video(Path("clip.mp4"), 2), "--out", "o")
    assert original_files.items() <= read_files("o").items()
    expected_stems = ["clip_000000", "clip_000000-2", "clip_000001"]
    assert sorted(path.stem for path in Path("o/images").iterdir()) == expected_stems


def test_detect_rejects_output_files_as_inputs(run_detect, shapes_data):
    run_detect(shapes_data / "test/000.jpg", "--out", "o")
    crop_path = next(Path("o/crops").rglob("*.jpg"))
    assert (
        "contains the input files"
        in run_detect(shapes_data / "test/000.jpg", crop_path, "--out", "o").err
    )
    assert (
        "cannot label an output file" in run_detect("o/000.jpg", "--out", "p").err
        and crop_path.exists()
    )


def test_detect_requires_existing_class_list_to_start_with_model_names(run_detect, shapes_data):
    Path("o").mkdir()
    Path("o/classes.txt").write_text("thing\n")
    assert "class names differ" in run_detect(shapes_data / "test/000.jpg", "--out", "o").err
    Path("o/classes.txt").write_text("circle\nsquare\ntriangle\nadded\n")
    assert run_detect(shapes_data / "test/000.jpg", "--out", "o").status == 0


def test_detect_keeps_earlier_frames_on_rerun_with_fewer_frames(run_detect):
    run_detect(write_video(Path("v.mp4"), 6), "--out", "o")
    expected = read_files("o/images"), read_files("o/labels")
    run_detect("v.mp4", "--out", "o", "--every", 3, "--conf", 0.001)
    assert (read_files("o/images"), read_files("o/labels")) == expected


def test_detect_saves_each_frame_once_after_killed_run(run_detect, trained_run):
    program = (
        "import os, sys; from darknet_py.cli import main; "
        "sys.addaudithook(lambda event, args: event == 'os.rename' "
        "and str(args[1]).endswith('v_000012.txt') and os._exit(9)); main(sys.argv[1:])"
    )
    arguments = "detect", trained_run, write_video(Path("v.mp4"), 20), "--out", "o", "--labels"
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 9
    assert run_detect("v.mp4", "--out", "o").status == 0
    assert sorted(read_files("o/images")) == [f"v_{index:06d}.jpg" for index in range(20)]
    assert len(read_files("o/labels")) == 21 and count_frames("o/v.mp4") == 20


def test_detect_keeps_images_of_two_concurrent_processes(small_cfg):
    for seed in range(60):
        Path(f"camera{seed % 2}").mkdir(exist_ok=True)
        write_random_image(Path(f"camera{seed % 2}/{seed // 2}.jpg"), seed=seed)
    command = [sys.executable, "-m", "darknet_py", "detect", small_cfg, "--out", "o", "--labels"]
    processes = [
        subprocess.Popen([*command, f"camera{index}"], stdout=subprocess.DEVNULL)
        for index in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    expected = sorted(path.read_bytes() for path in Path().glob("camera*/*"))
    assert sorted(read_files("o/images").values()) == expected


def test_detect_saves_crops_of_similar_class_names_in_separate_directories(run_cli, small_cfg):
    small_cfg.with_suffix(".names").write_text("a/b\na_b\nA_B\n")
    image_path = write_random_image(Path("a.jpg"))
    result = run_cli(
        "detect", small_cfg, image_path, "--out", "o", "--crops", "--json", "--conf", 0.2
    )
    names = [row["name"] for row in json.loads(result.out)["detections"]]
    actual = {(path.parent.name, names[int(path.stem[2:])]) for path in Path("o").glob("crops/*/*")}
    assert actual == {("a_b", "a_b"), ("A_B-2", "A_B"), ("a_b-3", "a/b")}


def test_detect_keeps_hard_link_and_mode_of_replaced_video(run_cli, small_cfg):
    arguments = "detect", small_cfg, write_video(Path("v.mp4"), 4), "--out", "o"
    run_cli(*arguments)
    Path("backup.mp4").hardlink_to("o/v.mp4"), Path("o/v.mp4").chmod(0o640)
    mode = Path("o/v.mp4").stat().st_mode
    run_cli(*arguments, "--every", 2)
    assert (count_frames("backup.mp4"), count_frames("o/v.mp4")) == (4, 2)
    assert Path("o/v.mp4").stat().st_mode == mode


def test_detect_labels_previously_saved_frames_without_duplicates(run_detect):
    run_detect(write_video(Path("v.mp4"), 3), "--out", "o")
    for source in ("o/images", "v.mp4", "o/images"):
        assert run_detect(source, "--out", "o", "--force").status == 0
    assert len(read_files("o/images")) == 3


def test_detect_deletes_only_stale_crops_of_same_source(run_cli, small_cfg):
    options = "--out", "o", "--crops", "--conf"
    run_cli("detect", small_cfg, write_random_image(Path("v_000001.jpg")), *options, 0.35)
    image_crops = read_files("o/crops")
    run_cli("detect", small_cfg, write_video(Path("v.mp4"), 3), *options, 0.3)
    assert image_crops and image_crops.items() < read_files("o/crops").items()
    run_cli("detect", small_cfg, "v.mp4", "--every", 3, *options, 1)
    assert read_files("o/crops") == image_crops


def test_detect_keeps_video_that_user_edited_after_failed_rerun(run_cli, small_cfg):
    arguments = "detect", small_cfg, write_video(Path("v.mp4"), 40), "--out", "o"
    run_cli(*arguments)
    with simulate_full_disk(1500):
        assert run_cli(*arguments).status == 1
    Path("o/v.mp4").write_text("edited")
    assert "--force" in run_cli(*arguments).err and Path("o/v.mp4").read_text() == "edited"


def test_detect_labels_writes_layout_of_label_studio_and_labelimg(run_detect):
    write_random_image(Path("a.webp")), write_random_image(Path("b.JPG"))
    run_detect("a.webp", "b.JPG", "--out", "o")
    assert sorted(read_files("o/images")) == ["a.png", "b.jpg"]
    for path in ("o/classes.txt", "o/labels/classes.txt"):
        assert Path(path).read_text() == "circle\nsquare\ntriangle\n"
    Path("o/labels/classes.txt").write_text("circle\nsquare\ntriangle\nadded\n")
    Path("o/labels/a.txt").write_text("3 .5 .5 .2 .2\n")
    assert check(data="o").parts["all"]["boxes"]["added"] == 1
