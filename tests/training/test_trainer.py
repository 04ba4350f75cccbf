import numpy as np
import pytest
import torch
from builders import create_plan

from darknet_py import Loss, open_dataset
from darknet_py.datasets.holdout import Holdout
from darknet_py.network.config import Config, get_bundled_path
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.optim import compute_learning_rate
from darknet_py.training.trainer import Trainer


def create_trainer(shapes_data, plan, precision="fp32"):
    split = open_dataset(shapes_data).split("test")
    return Trainer(plan, None, Holdout(split, split), ProcessGroup(torch.device("cpu")), precision)


def create_trainer_and_batches(shapes_data, precision="fp32", **keys):
    """Return a trainer and the batches of its first step."""
    trainer = create_trainer(shapes_data, create_plan(**keys), precision)
    return trainer, next(trainer.task.loader.iterate_batches(1))


def test_train_step_matches_darknet_sgd_with_momentum_and_kernel_only_decay(shapes_data):
    keys = {"10.learning_rate": 2, "4.probability": 0}
    trainer, batches = create_trainer_and_batches(
        shapes_data, decay=0.5, learning_rate=0.01, momentum=0.8, subdivisions=2, **keys
    )
    network = trainer.network
    conv, velocities = network.module_list[10].conv, [0, 0]
    for _ in range(3):
        for batch in batches:  # batch=4 in 2 subdivisions
            maps = network(torch.tensor(batch.images).permute(0, 3, 1, 2) / 255)
            (Loss(network)(maps, batch.targets).total / 2).backward()
        gradients = conv.weight.grad + 0.5 * conv.weight, conv.bias.grad
        velocities = [
            0.8 * velocity + gradient
            for velocity, gradient in zip(velocities, gradients, strict=True)
        ]
        expected = [conv.weight - 0.02 * velocities[0], conv.bias - 0.02 * velocities[1]]
        network.zero_grad()
        trainer.train_step(batches)
        torch.testing.assert_close([conv.weight, conv.bias], expected)


def test_get_weights_returns_exponential_moving_average(shapes_data):
    trainer, batches = create_trainer_and_batches(shapes_data, ema_alpha=0.2, max_batches=8)
    biases = []
    for _ in range(8):
        trainer.train_step(batches)
        biases.append(trainer.network.module_list[10].conv.bias.detach().numpy().copy())
    # The EMA starts at step 5. Step 6 has the weight 9/11, and later steps have 1 - ema_alpha.
    expected = biases[4]
    for bias, rate in zip(biases[5:], (9 / 11, 0.8, 0.8), strict=True):
        expected = (1 - rate) * expected + rate * bias
    np.testing.assert_allclose(trainer.get_weights().layers[10]["bias"], expected, atol=1e-6)
    assert abs(expected - biases[-1]).max() > 1e-4


@pytest.mark.parametrize("model_name", ["yolov4-tiny", "yolov3"])
def test_train_step_reduces_loss_of_bundled_model(model_name, shapes_data):
    keys = {"classes": 3, "width": 64, "height": 64, "batch": 4, "subdivisions": 1, "random": 0}
    keys |= {"burn_in": 0, "adam": 1, "learning_rate": 3e-4}
    trainer = create_trainer(
        shapes_data,
        read_plan(build_graph(set_keys(Config.read(get_bundled_path(model_name)), keys)), []),
    )
    batches = next(trainer.task.loader.iterate_batches(1))
    losses = [trainer.train_step(batches).sum() for _ in range(8)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("keys", "step", "expected_factor"),
    [
        ({"burn_in": 10}, 5, 1 / 16),
        ({"policy": "steps", "steps": "5,10,15", "scales": ".1,.5,.1"}, 10, 0.05),
        ({"policy": "step", "step": 4, "scale": 0.5}, 9, 0.25),
        ({"policy": "exp", "gamma": 0.5}, 3, 0.125),
        ({"policy": "poly", "power": 2}, 15, 1 / 16),
        ({"policy": "sigmoid", "gamma": 0.5, "step": 4}, 6, 1 / (1 + np.e)),
        ({"policy": "sgdr", "sgdr_cycle": 4, "learning_rate_min": 0}, 8, 0.5),
    ],
)
def test_compute_learning_rate_matches_policy_formula(keys, step, expected_factor):
    assert compute_learning_rate(create_plan(**keys).schedule, step) == pytest.approx(
        0.001 * expected_factor
    )


def test_train_step_keeps_momentum_zero_after_fp16_overflow(shapes_data):
    trainer, batches = create_trainer_and_batches(shapes_data, "fp16")
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)  # guarantees an overflow
    trainer.train_step(batches)
    buffers = [state["momentum_buffer"] for state in trainer.optimizer.state.values()]
    assert trainer.scaler.get_scale() == 2.0**39
    assert buffers and not any(buffer.any() for buffer in buffers)


def test_train_step_updates_layer_with_sgd_after_stopbackward_expires(shapes_data):
    trainer, batches = create_trainer_and_batches(shapes_data, **{"0.stopbackward": 3})
    # A checkpoint saved before the first step may have an empty optimizer state.
    trainer.load_state_dict(
        trainer.state_dict() | {"optimiser": trainer.optimizer.state_dict() | {"state": {}}}
    )
    kernel = trainer.network.module_list[0].conv.weight
    initial_kernel, change_flags = kernel.clone(), []
    for _ in range(3):
        trainer.train_step(batches)
        change_flags.append(not kernel.equal(initial_kernel))
    assert change_flags == [False, False, True]


@pytest.mark.parametrize("edited_keys", [{"max_batches": 100}, {"ema_alpha": 0}])
def test_load_state_dict_discards_stale_ema_after_schedule_edit(shapes_data, edited_keys):
    initial_trainer, batches = create_trainer_and_batches(shapes_data, ema_alpha=0.9, max_batches=4)
    for _ in range(4):
        initial_trainer.train_step(batches)
    resumed_trainer, _ = create_trainer_and_batches(
        shapes_data, **({"ema_alpha": 0.9, "max_batches": 6} | edited_keys)
    )
    resumed_trainer.load_state_dict(initial_trainer.state_dict())
    resumed_trainer.train_step(batches)
    assert (
        resumed_trainer.get_weights().layers[0]["bias"].tolist()
        == resumed_trainer.network.module_list[0].norm.bias.tolist()
    )


@pytest.mark.parametrize(("fraction", "update_count"), [(0, 8), (0.25, 6), (1, 0)])
def test_frozen_statistics_stops_running_mean_updates_in_final_fraction(
    shapes_data, fraction, update_count
):
    trainer, batches = create_trainer_and_batches(
        shapes_data, frozen_statistics=fraction, max_batches=8
    )
    norm, change_flags = trainer.network.module_list[0].norm, []
    for _ in range(8):
        mean, scale = norm.running_mean.clone(), norm.weight.clone()
        trainer.train_step(batches)
        change_flags.append(not norm.running_mean.equal(mean))
        assert not norm.weight.equal(scale)
    assert change_flags == [True] * update_count + [False] * (8 - update_count)
