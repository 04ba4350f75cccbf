"""Training with a custom loss, a transform and callbacks."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import run_with_torchrun

from darknet_py import (
    Darknet,
    DarknetError,
    DetectionDataset,
    Loss,
    StopTraining,
    open_model,
    resume,
    train,
)


def read_rows(run_directory):
    with Path(run_directory, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def read_first_kernel(model):
    return open_model(model).read_weights().layers[0]["kernel"]


def create_stop_callback(step_number):
    def stop_training(step, *_):
        if step.number == step_number:
            raise StopTraining

    return stop_training


def compute_squared_output(maps, targets):
    return {"first": maps[0].square().mean(), "second": maps[1].square().mean()}


def test_train_with_loss_module_takes_same_steps_as_named_loss(small_cfg, shapes_data):
    settings = {"max_batches": 3, "subdivisions": 2}
    named_loss_directory, custom_loss_directory = (
        train(small_cfg, shapes_data / "test", loss=loss, settings=settings).folder
        for loss in ("mse", Loss(Darknet(small_cfg), "mse"))
    )
    initial, expected, actual = map(
        read_first_kernel, (small_cfg, named_loss_directory, custom_loss_directory)
    )
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial)


def test_train_reports_named_terms_of_custom_loss(small_cfg, shapes_data):
    steps = []
    result = train(
        small_cfg, shapes_data / "test", loss=compute_squared_output, on_step=steps.append
    )
    assert [step.number for step in steps] == list(range(1, 21))
    assert all(step.loss == step.terms["first"] + step.terms["second"] for step in steps)
    expected = np.mean([step.terms["second"] for step in steps[:10]])
    assert float(read_rows(result.folder)[0]["second"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda maps, targets: maps[0]}, "expected a scalar tensor"),
        ({"loss": lambda maps, targets: 1.0}, "got float"),
        ({"loss": lambda maps, targets: torch.ones(())}, "no term has a gradient"),
        ({"loss": lambda maps, targets: {"ap": maps[0].mean()}}, "cannot be named 'ap'"),
        ({"transform": lambda image, labels: image}, "expected (image, labels)"),
        ({"transform": lambda image, labels: (image / 255, labels)}, "uint8 image"),
        ({"transform": lambda image, labels: (image, labels[:, 1:])}, "expected (N, 5)"),
        ({"transform": lambda image, labels: (image, labels * [1, 64, 64, 64, 64])}, "0..1"),
        ({"transform": lambda image, labels: (image, [[0], [0, 1]])}, "finite numbers"),
        ({"on_step": "print"}, "expected a callable"),
    ],
)
def test_train_rejects_invalid_callable(small_cfg, shapes_data, options, message):
    with pytest.raises(DarknetError, match=re.escape(message)):
        train(small_cfg, shapes_data / "test", **options)


def test_train_passes_transformed_labels_to_loss(small_cfg, shapes_data):
    input_formats, batch_targets = set(), []

    def transform_example(image, labels):
        input_formats.add((image.shape, image.dtype.name, labels.shape[1]))
        return image[:40, ::-1], [[2, 0.5, 0.25, 0.5, 0.125]]

    def compute_loss(maps, targets):
        batch_targets.append(targets.tolist())
        return maps[0].square().mean()

    train(
        small_cfg,
        shapes_data / "test",
        transform=transform_example,
        loss=compute_loss,
        settings={"max_batches": 2},
    )
    assert input_formats == {((64, 64, 3), "uint8", 5)}
    assert batch_targets == [[[index, 2, 0.5, 0.25, 0.5, 0.125] for index in range(4)]] * 2


def test_stop_training_in_on_step_validates_saves_and_resumes_to_same_weights(
    small_cfg, shapes_data
):
    validations = []
    result = train(
        small_cfg,
        shapes_data,
        on_step=create_stop_callback(7),
        on_validation=lambda *arguments: validations.append(arguments),
    )
    ((step, metrics),) = validations
    assert (step.number, list(step.terms)) == (7, ["box", "objectness", "class"])
    assert metrics == {"ap50": result.ap50, "ap": result.ap}
    assert open_model(result.folder / "best.weights").read_weights().header.seen == 7 * 4
    resumed, uninterrupted = resume(result.folder).folder, train(small_cfg, shapes_data).folder
    assert (resumed / "last.weights").read_bytes() == (uninterrupted / "last.weights").read_bytes()


def test_stop_training_in_on_validation_ends_run(small_cfg, shapes_data):
    settings = {"batch": 20, "max_batches": 40}
    result = train(
        small_cfg,
        shapes_data,
        settings=settings,
        validate_every=1,
        on_validation=create_stop_callback(20),
    )
    assert [row["step"] for row in read_rows(result.folder)] == ["10", "20"]


def test_resume_requires_callables_of_run(run_cli, small_cfg, shapes_data):
    callables = {"loss": compute_squared_output, "transform": lambda *example: example}
    train(small_cfg, shapes_data / "test", out="run", on_step=create_stop_callback(3), **callables)
    assert json.loads(Path("run/run.json").read_text())["format"] == 2
    assert "resume(directory, loss=..., transform=...)" in run_cli("train", "run", "--resume").err
    with pytest.raises(DarknetError, match="callable as transform"):
        resume("run", loss=compute_squared_output)
    assert read_rows(resume("run", **callables).folder)[-1]["step"] == "20"


def test_detection_dataset_calls_augment_function(small_cfg, shapes_data):
    def invert_image(image, labels):
        return 255 - image, labels[:1]

    (image, labels), (actual_image, actual_labels) = (
        DetectionDataset(shapes_data, Darknet(small_cfg), augment=augment)[0]
        for augment in (False, invert_image)
    )
    torch.testing.assert_close([actual_image, actual_labels], [1 - image, labels[:1]])


def test_train_leaves_callers_process_group_initialized(small_cfg, shapes_data):
    shutil.copytree(shapes_data / "test", "data")
    Path("program.py").write_text(PROGRAM_WITH_PROCESS_GROUP)
    assert run_with_torchrun("program.py").stdout.count("steps 3 ranks 2") == 2


PROGRAM_WITH_PROCESS_GROUP = """
import torch
from darknet_py import StopTraining, open_model, train

def stop_training(step):
    if step.number == 3:
        raise StopTraining

torch.distributed.init_process_group("gloo")
compute_loss = lambda maps, targets: maps[0].mean()
on_step = stop_training if torch.distributed.get_rank() == 0 else None
result = train("small.cfg", "data", device="cpu", loss=compute_loss, on_step=on_step)
torch.distributed.all_reduce(rank_count := torch.ones(1))
seen_count = open_model(result.folder).read_weights().header.seen
print(f"steps {seen_count // 4} ranks {int(rank_count)}")
torch.distributed.destroy_process_group()
"""
