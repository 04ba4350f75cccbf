"""Runs whose files another program has open, so that Windows refuses to replace them."""

import os
from pathlib import Path

import pytest

from darknet_py import resume, train

SETTINGS = {"max_batches": 40}
FILE_NAMES = ("best.weights", "last.weights", "checkpoint.pt")


@pytest.fixture
def locked_names(monkeypatch):
    """Return a set of file names. An existing file with one of them cannot be replaced."""
    names, replace_file = set(), os.replace

    def replace_unless_locked(source, target):
        if Path(target).name in names and Path(target).exists():
            raise PermissionError(13, "Access is denied")
        replace_file(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr("darknet_py.training.run_files.FINAL_TIMEOUT", 0.2)
    return names


def assert_same_weights_as_unlocked_run(small_cfg, shapes_data):
    train(small_cfg, shapes_data, settings=SETTINGS, out="expected", save_every=[5])
    for name in FILE_NAMES[:2]:
        assert Path("run", name).read_bytes() == Path("expected", name).read_bytes()
    assert not list(Path("run").glob("*pending*"))


def test_train_continues_while_files_are_locked(small_cfg, shapes_data, locked_names, caplog):
    def lock_files_temporarily(step):
        locked_names.clear()
        locked_names.update(FILE_NAMES if 7 <= step.number < 33 else ())

    options = {"save_every": [5], "on_step": lock_files_temporarily}
    train(small_cfg, shapes_data, settings=SETTINGS, out="run", **options)
    assert "last.weights is in use" in caplog.text
    assert_same_weights_as_unlocked_run(small_cfg, shapes_data)


def test_resume_publishes_files_that_stayed_locked(small_cfg, shapes_data, locked_names, caplog):
    locked_names.update(FILE_NAMES)
    train(small_cfg, shapes_data, settings=SETTINGS, out="run", save_every=[5])
    assert "--resume" in caplog.text
    locked_names.clear()
    resume("run", on_step=lambda step: pytest.fail("the run had finished"))
    assert_same_weights_as_unlocked_run(small_cfg, shapes_data)
