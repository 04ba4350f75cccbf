"""The overwrite policy of every command that writes files, when the output path exists."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import pytest
from builders import count_frames, requires_posix, write_random_image, write_video

from darknet_py import DarknetError
from darknet_py.base.atomic_write import write_text
from darknet_py.models.run_directory import reserve_run_directory

USER_CONTENT = b"irreplaceable user content"
DETECTOR_COMMAND_TEMPLATE = "detector {} obj.data small.cfg small.weights"
# Each row: the command, the existing file at its output path, and whether --force overwrites it.
OVERWRITE_CASES = [
    ("convert small.cfg o.weights", "o.weights", True),
    ("convert small.cfg o.weights", "o.cfg", False),
    ("convert small.cfg o.pt", "o.pt", True),
    ("convert small.cfg best.onnx", "best.onnx", True),
    ("partial small.cfg small.weights o.conv.2 2", "o.conv.2", True),
    ("cfg small.cfg --out o.cfg", "o.cfg", False),
    ("cfg small.cfg --names small.names --out o.cfg", "o.names", False),
    ("anchors data --model small.cfg --out o.cfg", "o.cfg", False),
    ("anchors data --out photo2.jpg", "photo2.jpg", True),
    ("anchors data --out o", "o/anchors.png", True),
    ("check data --out o", "o/samples.jpg", True),
    ("check data --out o", "o/train.txt", False),
    ("eval small.cfg data --out o", "o/detections.json", True),
    ("eval small.cfg data --out o", "o/confusion.png", True),
    ("explain small.cfg --out o", "o/network.png", True),
    ("detect small.cfg photo.jpg --out o", "o/photo.jpg", False),
    ("detect small.cfg photo.jpg --out o --labels", "o/labels/photo.txt", False),
    ("detect small.cfg photo.jpg --out o --labels", "o/images/photo.jpg", False),
    ("detect small.cfg clip.mp4 --out o", "o/clip.mp4", False),
    ("train small.cfg data --out o", "o/model.cfg", False),
    ("demo --out o", "o/notes.txt", False),
    (
        DETECTOR_COMMAND_TEMPLATE.format("test") + " photo.jpg -dont_show -out o.json",
        "o.json",
        True,
    ),
    (
        DETECTOR_COMMAND_TEMPLATE.format("test") + " photo.jpg -dont_show -save_labels",
        "photo.txt",
        False,
    ),
    (
        DETECTOR_COMMAND_TEMPLATE.format("demo") + " clip.mp4 -dont_show -out_filename o.mp4",
        "o.mp4",
        True,
    ),
    (
        DETECTOR_COMMAND_TEMPLATE.format("train") + " -dont_show",
        "backup/small_final.weights",
        False,
    ),
]


@pytest.fixture(autouse=True)
def project_files(small_cfg, shapes_data):
    shutil.copytree(shapes_data / "test", "data")
    write_random_image(Path("photo.jpg")), write_video(Path("clip.mp4"), 3)
    Path("list.txt").write_text("".join(f"{path}\n" for path in Path("data").glob("*.jpg")))
    Path("obj.data").write_text("names=small.names\ntrain=list.txt\nvalid=list.txt\n")


@pytest.mark.parametrize(("command", "output_path", "can_force"), OVERWRITE_CASES)
def test_cli_preserves_user_file_at_output_path(run_cli, command, output_path, can_force):
    Path(output_path).parent.mkdir(parents=True, exist_ok=True)
    Path(output_path).write_bytes(USER_CONTENT)
    result = run_cli(*command.split())
    assert USER_CONTENT in [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    if can_force:
        assert result.status == 1 and "--force" in result.err + result.out
        assert (
            run_cli(*command.split(), "--force").status == 0
            and Path(output_path).read_bytes() != USER_CONTENT
        )
        # The file is now a generated output, so --force is no longer required.
        assert run_cli(*command.split()).status == 0


@pytest.mark.parametrize(
    ("command", "input_path"),
    [
        ("convert small.cfg small.names --layers 1 --force", "small.names"),
        ("convert small.cfg link.weights --force", "small.weights"),
        ("anchors data --out data/000.jpg --force", "data/000.jpg"),
        ("detector test obj.data small.cfg -dont_show -out small.weights --force", "small.weights"),
        (
            DETECTOR_COMMAND_TEMPLATE.format("test")
            + " photo.jpg -dont_show -out list.txt --force",
            "list.txt",
        ),
        (
            DETECTOR_COMMAND_TEMPLATE.format("demo") + " clip.* -dont_show -out_filename clip.mp4",
            "clip.mp4",
        ),
    ],
)
def test_cli_rejects_output_that_is_also_input(run_cli, command, input_path):
    Path("link.weights").hardlink_to("small.weights")
    original_bytes = Path(input_path).read_bytes()
    assert "the output is also an input" in run_cli(*command.split()).err
    assert Path(input_path).read_bytes() == original_bytes


def test_detector_test_does_not_overwrite_stdin_list_or_listed_images():
    Path("stdin.txt").write_text("photo.jpg\npredictions.jpg\n")
    original_bytes = write_random_image(Path("predictions.jpg"), seed=3).read_bytes()
    command = [
        sys.executable,
        "-m",
        "darknet_py",
        *DETECTOR_COMMAND_TEMPLATE.format("test").split(),
        "-dont_show",
        "--force",
    ]
    for output_path, expected_status in (("stdin.txt", 1), ("result.json", 0)):
        with Path("stdin.txt").open() as list_file:
            assert (
                subprocess.run(
                    [*command, "-out", output_path], stdin=list_file, capture_output=True
                ).returncode
                == expected_status
            )
    assert Path("predictions.jpg").read_bytes() == original_bytes
    assert len(json.loads(Path("result.json").read_text())) == 2


def test_detector_commands_overwrite_default_and_previous_outputs(run_cli):
    write_random_image(Path("predictions.jpg"), 8, 8), write_video(Path("long.mp4"), 9)
    demo_arguments = [*DETECTOR_COMMAND_TEMPLATE.format("demo").split(), "-dont_show"]
    run_cli(*demo_arguments, "long.mp4", "-out_filename", "o.mp4")
    # long.mp4 is not a generated output.
    assert "--force" in run_cli(*demo_arguments, "clip.mp4", "-out_filename", "long.mp4").err
    Path("result.json").write_text('[\n{\n "frame_id":1')
    run_cli(
        *DETECTOR_COMMAND_TEMPLATE.format("test").split(),
        "photo.jpg",
        "-dont_show",
        "-out",
        "result.json",
    )
    run_cli(
        *DETECTOR_COMMAND_TEMPLATE.format("demo").split(),
        "clip.mp4",
        "-dont_show",
        "-out_filename",
        "o.mp4",
    )
    assert cv2.imread("predictions.jpg").shape == (60, 80, 3) and count_frames("o.mp4") == 3
    assert json.loads(Path("result.json").read_text())[0]["filename"] == "photo.jpg"


@requires_posix
def test_write_text_preserves_links_fifos_and_file_mode():
    Path("real").write_text("old"), Path("real").chmod(0o640), Path("soft").symlink_to("real")
    write_text("soft", "new")
    assert Path("soft").is_symlink() and stat.S_IMODE(Path("real").stat().st_mode) == 0o640
    Path("hard").hardlink_to("real"), write_text("hard", "newer")
    # The write replaces only the path "hard", so the other hard link remains a snapshot.
    assert (Path("real").read_text(), Path("hard").read_text()) == ("new", "newer")
    os.mkfifo("pipe")
    writer_thread = threading.Thread(target=write_text, args=("pipe", "through"))
    writer_thread.start()
    assert Path("pipe").read_text() == "through" and Path("pipe").is_fifo()
    writer_thread.join()


def test_reserve_run_directory_gives_concurrent_runs_distinct_directories():
    with (
        reserve_run_directory(None, "m") as first_directory,
        reserve_run_directory(None, "m") as second_directory,
    ):
        assert (first_directory, second_directory) == (Path("runs/m"), Path("runs/m-2"))
        with (
            pytest.raises(DarknetError, match="another process"),
            reserve_run_directory(first_directory, "m"),
        ):
            pass
    assert not list(Path().glob("runs/*"))
