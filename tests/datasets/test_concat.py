import json
import shutil
from pathlib import Path

import pytest
from builders import write_random_image

from darknet_py import DarknetError, open_dataset, open_model, resume
from darknet_py.datasets.holdout import create_holdout


def create_dataset(directory, names, **splits):
    """Write and open a dataset; each of `splits` maps an image number to its class ids.

    The image number determines the image content.
    """
    for split, images in splits.items():
        Path(directory, split).mkdir(parents=True)
        for image_number, class_ids in images.items():
            write_random_image(Path(directory, split, f"{image_number}.png"), 40 + image_number, 40)
            rows = (f"{class_id} 0.5 0.5 0.{class_id + 2} 0.4\n" for class_id in class_ids)
            Path(directory, split, f"{image_number}.txt").write_text("".join(rows))
    if names:
        Path(directory, "classes.txt").write_text("\n".join(names))
    return open_dataset(directory)


def get_class_names_by_image(samples, names):
    return {
        int(sample.image.stem): [names[class_id] for class_id in sample.class_id]
        for sample in samples
    }


def test_create_holdout_merges_classes_by_name_without_split_leakage():
    first_dataset = create_dataset(
        "a", ["cat", "dog"], train={1: [0], 2: [1], 6: [0]}, valid={3: [1], 4: [0]}
    )
    second_dataset = create_dataset(
        "b", ["Fox", "DOG"], train={2: [0, 1], 4: [0], 5: [1]}, valid={7: [0]}, test={6: [0]}
    )
    holdout = create_holdout(first_dataset, second_dataset)
    names = holdout.train.names
    assert names == ("cat", "dog", "Fox")
    assert get_class_names_by_image(holdout.train.samples, names) == {
        1: ["cat"],
        2: ["dog", "Fox"],
        4: ["Fox"],
        5: ["dog"],
    }
    assert get_class_names_by_image(holdout.valid.samples, names) == {3: ["dog"], 7: ["Fox"]}


def test_create_holdout_rejects_concatenation_without_class_names():
    datasets = [
        create_dataset("a", ["cat"], train={1: [0]}),
        create_dataset("deep/b", [], train={2: [0]}),
    ]
    with pytest.raises(DarknetError, match="b: the data set has no class names"):
        create_holdout(*datasets)


def test_train_command_resumes_on_two_datasets_after_move(run_cli, small_cfg):
    create_dataset("a", ["cat"], train={1: [0], 2: [0]}, valid={3: [0]})
    create_dataset("b", ["dog"], train={4: [0], 5: [0]}, valid={6: [0]})
    result = run_cli("train", small_cfg, "a", "b", "--epochs", 2, "--out", "r")
    assert "on 4 images, validating on 2" in result.err
    assert open_model("r").names == ("cat", "dog")
    assert [
        Path(data_path).name for data_path in json.loads(Path("r/run.json").read_text())["data"]
    ] == [
        "a",
        "b",
    ]
    assert resume("r").folder == Path("r")
    shutil.move("a", "c")
    assert "on 4 images, validating on 2" in run_cli("train", "r", "b", "c", "--resume").err


def test_create_holdout_keeps_other_objects_of_same_class_and_distinct_numbered_classes():
    create_dataset("b", ["cat", "bolt_12"], train={1: [0]})
    Path("b/train/1.txt").write_text("0 0.5 0.5 0.21 0.4\n0 0.1 0.1 0.1 0.1\n")
    holdout = create_holdout(
        create_dataset("a", ["cat", "bolt-1-2"], train={1: [0]}), open_dataset("b")
    )
    assert holdout.train.names == ("cat", "bolt-1-2", "bolt_12")
    assert holdout.train.samples[0].class_id.tolist() == [0, 0]
