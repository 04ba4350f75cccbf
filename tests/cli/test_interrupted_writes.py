"""Every command that writes files, interrupted before each rename and with a failing write."""

import os
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
from builders import (
    SMALL_CFG_TEXT,
    create_random_weights,
    parse_graph,
    simulate_full_disk,
    write_random_image,
    write_video,
)

from darknet_py import Darknet, convert, open_model, resume, shrink, train
from darknet_py.models.training_metadata import TrainingMetadata

# Each command writes one result in the directory o. {} is the stem of the old or the new model.
COMMANDS = [
    "convert {}.cfg o/m.weights --force",
    "convert {}.cfg o/m.pt --force",
    "convert {}.cfg o/m.onnx --force",
    "convert {}.cfg o/m.xml --force",
    "convert {}.cfg o/m.param --force",
    "partial {0}.cfg {0}.weights o/m.conv.2 2 --force",
    "cfg {}.cfg --names small.names --out o/m.cfg",
    "eval {}.cfg data --out o",
    "check {}.cfg data --out o",
    "anchors data --model {}.cfg --out o/m.cfg",
    "explain {}.cfg --out o",
    "detect {}.cfg photo.jpg --out o",
    "detect {}.cfg clip.mp4 --out o",
    "detector valid obj.data {0}.cfg {0}.weights",
    "detector test obj.data {0}.cfg {0}.weights photo.jpg -dont_show -out o/m.json",
    "detector demo obj.data {0}.cfg {0}.weights clip.mp4 -dont_show -out_filename o/m.mp4",
]


@pytest.fixture(autouse=True)
def project_files(small_cfg, shapes_data):
    Path("data").mkdir()
    for path in [*shapes_data.glob("test/00[0-2].*"), shapes_data / "classes.txt"]:
        path.copy_into("data")
    write_random_image(Path("photo.jpg"), 300, 200), write_video(Path("clip.mp4"), 9)
    Path("list.txt").write_text("".join(f"{path}\n" for path in Path("data").glob("*.jpg")))
    Path("obj.data").write_text("names=small.names\nvalid=list.txt\nresults=o\n")
    for seed, stem in enumerate(("old", "new")):
        small_cfg.copy(f"{stem}.cfg"), small_cfg.with_suffix(".names").copy(f"{stem}.names")
        create_random_weights(parse_graph(SMALL_CFG_TEXT), seed).save(f"{stem}.weights")
        TrainingMetadata((stem,)).save(Path(f"{stem}.training.json"))


def read_result():
    paths = (path for path in Path("o").rglob("[!.]*") if path.suffix != ".bak")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@contextmanager
def call_before_renames(callback):
    """Call `callback` before each rename to or from a visible path under the directory o."""

    def wrap_function(rename):
        def rename_path(*paths):
            paths = [Path(path).absolute() for path in paths]
            visible_paths = [path for path in paths if "/." not in path.as_posix()]
            if any(path.is_relative_to(Path("o").absolute()) for path in visible_paths):
                callback()
            rename(*paths)

        return rename_path

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", wrap_function(os.replace))
        patch.setattr(os, "rename", wrap_function(os.rename))
        yield


def create_interrupter(rename_index, exception):
    indices = count()

    def interrupt_rename():
        if next(indices) == rename_index:
            raise exception

    return interrupt_rename


@pytest.mark.parametrize("command", COMMANDS)
def test_command_leaves_old_or_new_result_when_interrupted(run_cli, command):
    if ".param" in command:
        pytest.importorskip("pnnx")
    if command.startswith(("cfg", "anchors", "explain")):
        Path("new.cfg").write_text(SMALL_CFG_TEXT.replace("filters=8", "filters=9", 1))
    assert run_cli(*command.format("old").split()).status == 0
    old_result, arguments = read_result(), command.format("new").split()
    shutil.copytree("o", "backup")

    def restore_old_result():
        shutil.rmtree("o"), shutil.copytree("backup", "o")

    states = []  # what SIGKILL would leave
    with call_before_renames(lambda: states.append(read_result())):
        assert run_cli(*arguments).status == 0
    new_result = read_result()
    assert states
    for state in states:
        assert state.items() <= old_result.items() or state.items() <= new_result.items()

    restore_old_result()
    for rename_index in range(len(states)):
        exception = OSError(5, "I/O error") if rename_index % 2 else KeyboardInterrupt()
        with call_before_renames(create_interrupter(rename_index, exception)):
            assert run_cli(*arguments).status == (1 if rename_index % 2 else 130)
        assert read_result() == old_result
    with simulate_full_disk(300):
        assert run_cli(*arguments).status == 1
    assert read_result() == old_result and not list(Path("o").glob(".partial*"))
    assert run_cli(*arguments).status == 0 and read_result().keys() == new_result.keys()


@pytest.mark.parametrize("command", ["convert old.cfg o/m.weights", "convert old.cfg o/m.xml"])
def test_convert_leaves_no_file_of_first_result_when_interrupted(run_cli, command):
    for rename_index in count():
        with call_before_renames(create_interrupter(rename_index, KeyboardInterrupt())):
            if run_cli(*command.split()).status == 0:
                break
        assert read_result() == {}
    assert rename_index > 1


def test_convert_keeps_weights_loadable_before_each_rename():
    convert("old.cfg", "o/m.weights")
    with call_before_renames(lambda: open_model("o/m.weights").read_weights()):
        convert("new.cfg", "o/m.weights", force=True)
    assert open_model("o/m.weights").training_metadata.image_hashes == ("new",)


def test_train_leaves_resumable_run_or_none_when_interrupted():
    options = {"settings": {"max_batches": 2}, "out": "o"}
    expected = (train("old.cfg", "data", **options).folder / "last.weights").read_bytes()
    for rename_index in count():
        shutil.rmtree("o", ignore_errors=True)
        with call_before_renames(create_interrupter(rename_index, KeyboardInterrupt())):
            try:
                train("old.cfg", "data", **options)
                break
            except KeyboardInterrupt:
                pass
        if read_result():
            assert (resume("o").folder / "last.weights").read_bytes() == expected
    assert rename_index > 5


def test_shrink_keeps_model_loadable_before_each_rename(trained_run, shapes_data):
    sizes = set()

    def load_model():
        if Path("o/run.json").exists():
            sizes.add(Darknet("o").graph.float_count)

    with call_before_renames(load_model):
        shrink(trained_run, shapes_data, out="o", steps=4, speedup=50)
    assert len(sizes) > 1
