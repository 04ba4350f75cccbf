"""Files that the package wrote are read back whole, and corrupt ones give a message."""

import json
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from darknet_py import DarknetError, convert, evaluate, open_model, resume, shrink, train
from darknet_py.models.names import create_file_names, read_names, write_names
from darknet_py.models.torch_loader import load_torch_file

CLASS_NAMES = st.lists(st.text(max_size=8), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None)
@given(CLASS_NAMES)
@example(["[net]", "train=1", "names: x"])
@example(["<head>", "<body>"])
@example(["a.jpg", "a\u2028b", " c\n", "\udce9"])
@example(["GIF89a"])
def test_read_names_returns_names_that_were_written(tmp_path_factory, names):
    path, expected = tmp_path_factory.mktemp("names") / "m.names", read_names(names)
    write_names(path, expected)
    assert read_names(path) == expected and len(expected) == len(names)


def test_create_file_names_are_distinct_and_valid_on_windows_and_macos():
    names = "a/b", "a_b", "Cat", "cat", "NUL", "é", "e\u0301", "..", "dog."
    expected = ["a_b-2", "a_b", "Cat", "cat-2", "_NUL", "é", "e\u0301-2", "__", "dog_"]
    assert [create_file_names(names)[name] for name in names] == expected


def test_open_model_reads_its_weights_after_working_directory_changes(small_cfg):
    model, expected = open_model("small.cfg"), Path("small.weights").read_bytes()
    Path("other").mkdir()
    with chdir("other"):
        assert b"".join(model.read_weights().iterate_chunks()) == expected


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_load_torch_file_reads_every_pickle_protocol_and_numpy_values(protocol, is_zip):
    state = torch.nn.BatchNorm2d(300).state_dict()
    content = {"model": state, "epoch": np.int64(3), "ap": np.float16([0.5]), "ok": np.True_}
    content |= {"name": "torch", "names": np.array(["torch", "é"])}
    torch.save(content, "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    actual = load_torch_file(Path("m.pt"))
    torch.testing.assert_close(actual.pop("model"), content.pop("model"))
    np.testing.assert_equal(actual, content)


def test_load_torch_file_executes_no_code_in_protocol_4():
    class ExecutablePayload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"a": ExecutablePayload()}, "m.pt", pickle_protocol=4)
    with pytest.raises(DarknetError, match="contains Python objects"):
        load_torch_file(Path("m.pt"))
    assert not Path("ran").exists()


def test_load_torch_file_is_thread_safe():
    torch.save({"values": [np.float64(index) for index in range(2000)]}, "m.pt")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(load_torch_file, [Path("m.pt")] * 24))
    assert all(result["values"][-1] == 1999 for result in results)


def test_open_model_rejects_pt_with_wrong_checksum(small_cfg):
    convert(small_cfg, "m.pt")
    with zipfile.ZipFile("m.pt") as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data/0")))
    Path("m.pt").write_bytes(Path("m.pt").read_bytes().replace(data, bytes(len(data))))
    with pytest.raises(DarknetError, match="checksum"):
        open_model("m.pt")


def generate_corruptions(document, depth=2):
    """Yield copies of `document` in which one field is missing or has another type."""
    for key, value in document.items():
        yield {name: field for name, field in document.items() if name != key}
        for replacement in (None, "x", [[]]):
            yield document | {key: replacement}
        if isinstance(value, dict) and depth > 1 and len(value) < 10:
            yield from (document | {key: inner} for inner in generate_corruptions(value, depth - 1))


def assert_only_darknet_errors(path, read_file):
    is_torch = path.suffix == ".pt"
    document = torch.load(path) if is_torch else json.loads(path.read_text())
    error_count = 0
    for corrupt_document in generate_corruptions(document):
        if is_torch:
            torch.save(corrupt_document, path)
        else:
            path.write_text(json.dumps(corrupt_document))
        error_count += 1
        with suppress(DarknetError):
            read_file()
            error_count -= 1
    assert error_count > 0


@pytest.mark.parametrize("name", ["run.json", "pictures.json", "training.json", "checkpoint.pt"])
def test_resume_and_evaluate_give_message_for_corrupt_field(small_cfg, shapes_data, name):
    data = shutil.copytree(shapes_data / "test", "data")
    train(small_cfg, data, settings={"max_batches": 1}, out="run")
    assert_only_darknet_errors(Path("run", name), lambda: (resume("run"), evaluate("run", data)))


def test_resume_gives_message_for_corrupt_field_of_shrink_run(trained_run, shapes_data):
    shrink(trained_run, shapes_data, out="run", steps=1, speedup=1.01)
    assert_only_darknet_errors(Path("run/run.json"), lambda: str(resume("run")))


def test_open_model_gives_message_for_corrupt_field_of_pt(small_cfg):
    convert(small_cfg, "m.pt")
    assert_only_darknet_errors(Path("m.pt"), lambda: open_model("m.pt").read_weights())


def test_resume_finds_images_with_line_breaks_in_their_names(small_cfg, shapes_data, caplog):
    shutil.copytree(shapes_data / "test", "data")
    for index, stem in enumerate(["a\nb", "a\u2028b", " a\x85"]):
        for path in Path("data").glob(f"00{index}.*"):
            path.rename(path.with_stem(stem))
    train(small_cfg, "data", settings={"max_batches": 1}, out="run")
    caplog.clear()
    caplog.set_level("INFO", "darknet_py")
    expected = Path("run/training.json").read_text()
    resume("run")
    assert Path("run/training.json").read_text() == expected and "missing" not in caplog.text
