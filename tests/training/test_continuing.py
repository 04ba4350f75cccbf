"""Training that starts from an existing model, or resumes with an edited cfg."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from builders import CONV_SECTION, SMALL_CFG_TEXT, create_cfg_text, run_with_torchrun, write_model

from darknet_py import (
    Darknet,
    DarknetError,
    StopTraining,
    open_dataset,
    open_model,
    resume,
    train,
    write_cfg,
)
from darknet_py.datasets.holdout import create_holdout
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_classes


@pytest.fixture
def data(shapes_data):
    (
        shutil.copytree(shapes_data / "test", "d/train"),
        shutil.copytree(shapes_data / "valid", "d/val"),
    )
    (shapes_data / "classes.txt").copy_into("d")
    return Path("d")


def test_train_keeps_class_ids_if_data_has_same_classes_in_another_order(small_cfg, data, caplog):
    Path("d/classes.txt").write_text("triangle\ncircle\nsquare")
    assert open_model(train(small_cfg, data, epochs=1).folder).names == open_model(small_cfg).names
    Path("d/classes.txt").write_text("triangle\ncircle\nring")
    train(small_cfg, data, epochs=1)
    assert "triangle 2 to 0, circle 0 to 1" in caplog.text


def test_train_keeps_initial_weights_as_best_if_training_is_worse(trained_run, data, caplog):
    result = train(trained_run, data, epochs=1, settings={"learning_rate": 0.1}, out="r")
    assert result.ap50 > 0.9 and "training did not improve the model" in caplog.text
    expected = (trained_run / "best.weights").read_bytes()[20:]
    assert Path("r/best.weights").read_bytes()[20:] == expected


def test_resume_does_not_compare_metrics_across_input_sizes(trained_run, data):
    old_result = train(trained_run, data, epochs=1, out="r")
    text = Path("r/model.cfg").read_text()
    Path("r/model.cfg").write_text(re.sub(r"(width|height)=\d+", r"\1=32", text))
    result = resume("r")
    assert result.ap50 < old_result.ap50 / 2 and resume("r") == result


def test_create_holdout_validates_only_on_valid_splits_of_joined_data(data, shapes_data):
    shutil.copytree(shapes_data / "train", "more"), Path("d/classes.txt").copy_into("more")
    for path in Path("d/val").glob("000.*"):
        path.copy(Path("more", f"copy{path.suffix}"))
    holdout = create_holdout(open_dataset(data), open_dataset("more"))
    assert {sample.image for sample in holdout.valid.samples} == set(Path("d/val").glob("*.jpg"))
    assert len(holdout.train.samples) == 20 + 200


def test_train_rejects_epochs_with_max_batches(small_cfg, data):
    with pytest.raises(DarknetError, match="--epochs: conflicts with --set max_batches"):
        train(small_cfg, data, epochs=3, settings={"max_batches": 2})


def test_train_warns_about_settings_without_effect(small_cfg, data, caplog):
    train(small_cfg, data, epochs=1, settings={"angle": 30, "momentum": 0.8, "steps": 3, "hue": 0})
    assert "angle has no effect on a detector" in caplog.text
    assert re.findall(r"the setting (\w+) has no effect", caplog.text) == ["momentum", "steps"]


def test_resume_completes_diverged_run_after_learning_rate_is_lowered(data):
    body = "[convolutional] filters=8 size=3 stride=2 pad=1 activation=leaky " * 3
    head = "[convolutional] filters=8 activation=linear [yolo] classes=3 anchors=20,20"
    diverged_count = 0
    for rate in (0.05, 0.1, 0.2, 0.3, 0.4, 0.5):
        keys = f"batch=4 max_batches=60 learning_rate={rate}"
        Path("m.cfg").write_text(create_cfg_text(f"{keys} {body} {head}", 64, 64))
        try:
            train("m.cfg", data, out=f"r{rate}")
        except DarknetError:
            diverged_count += 1
            cfg_path = Path(f"r{rate}/model.cfg")
            cfg_path.write_text(cfg_path.read_text().replace(f"rate={rate}", "rate=0.001"))
            resume(f"r{rate}")
            assert open_model(f"r{rate}/last.weights").read_weights().header.seen == 60 * 4
    assert diverged_count


def get_kernels(network):
    return [parameter for parameter in network.parameters() if parameter.ndim == 4]


@pytest.mark.parametrize("inserted_layer", ["[dropout]", "[convolutional] filters=8 size=5 pad=1"])
def test_load_weights_partial_matches_layers_after_inserted_layer(inserted_layer):
    first, rest = (
        CONV_SECTION,
        f"{CONV_SECTION} [convolutional] filters=4 [convolutional] filters=5",
    )
    source = write_model(Path("a.cfg"), create_cfg_text(f"{first} {rest}"))
    Path("b.cfg").write_text(create_cfg_text(f"{first} {inserted_layer} {rest}"))
    network = Darknet("b.cfg")
    network.load_weights(source.with_suffix(".weights"), partial=True)
    torch.testing.assert_close(get_kernels(network)[-3:], get_kernels(Darknet("a.weights"))[-3:])


def test_load_weights_partial_takes_state_dict_with_other_keys_and_classes(small_cfg):
    source = Darknet("small.weights")
    state = {f"backbone.{key.replace('conv', 'c')}": x for key, x in source.state_dict().items()}
    torch.save({"model": state}, "other.pth")
    set_classes(Config(SMALL_CFG_TEXT), 1).save("one.cfg")
    network, expected = Darknet("one.cfg"), Darknet("one.cfg")
    expected.load_state_dict(network.state_dict())
    network.load_weights("other.pth", partial=True)
    expected.load_weights("small.weights", partial=True)
    torch.testing.assert_close(network.state_dict(), expected.state_dict())
    with pytest.raises(DarknetError, match="they are for 3 classes, and the cfg has 1"):
        network.load_weights("other.pth")
    with pytest.raises(DarknetError, match="the shapes fit, but the keys"):
        source.load_weights("other.pth")


def test_write_cfg_spells_adam_keys_as_darknet_does(small_cfg):
    write_cfg(small_cfg, "o.cfg", settings={"B1": 0.8, "b2": 0.95})
    assert re.findall(r"(?im)^b\d=.*", Path("o.cfg").read_text()) == ["B1=0.8", "B2=0.95"]


SEPARATE_DIRECTORIES_PROGRAM = """
import os, sys
from darknet_py.cli import main
os.chdir(f"machine{os.environ['RANK']}")
sys.exit(main(["train", "run", "--resume", "--device", "cpu"]))
"""


def test_resume_needs_run_directory_only_on_rank_zero(small_cfg, shapes_data):
    def stop_training(step):
        raise StopTraining

    train(small_cfg, shapes_data, out="machine0/run", on_step=stop_training)
    Path("machine1").mkdir()
    Path("program.py").write_text(SEPARATE_DIRECTORIES_PROGRAM)
    run_with_torchrun("program.py")
    assert open_model("machine0/run/last.weights").read_weights().header.seen == 20 * 4
