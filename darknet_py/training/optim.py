"""The optimizer, the learning-rate policies and the exponential moving average (EMA) of weights."""

import math
import random
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from darknet_py.network.settings import Schedule
from darknet_py.network.training_config import TrainingPlan
from darknet_py.nn.darknet import Darknet


def compute_learning_rate(schedule: Schedule, step: int) -> float:
    """Return Darknet's learning rate at `step`, which counts from 1.

    A new policy is a case here, and its name in POLICIES of network/settings.py. A fitted
    cfg has policy=poly (see recipe.py), unless `settings` names another.
    """
    rate = schedule.learning_rate
    if step < schedule.burn_in:
        return rate * (step / schedule.burn_in) ** schedule.power
    match schedule.policy:
        case "steps":
            pairs = zip(schedule.steps, schedule.scales, strict=False)
            return rate * math.prod(scale for start, scale in pairs if start <= step)
        case "step":
            return rate * schedule.scale ** (step // schedule.step)
        case "exp":
            return rate * schedule.gamma**step
        case "poly":
            return rate * (1 - step / schedule.max_batches) ** schedule.power
        case "sigmoid":
            return rate * (1 - math.tanh(schedule.gamma * (step - schedule.step) / 2)) / 2
        case "random":
            return rate * random.Random(f"{schedule.seed} {step}").random() ** schedule.power
        case "sgdr":
            period, min_rate = schedule.sgdr_cycle, schedule.learning_rate_min
            while step > period:
                step, period = step - period, period * schedule.sgdr_mult
            return min_rate + (rate - min_rate) * (1 + math.cos(math.pi * step / period)) / 2
    return rate  # constant


def create_optimizer(network: Darknet, plan: TrainingPlan) -> torch.optim.Optimizer:
    """Create SGD or Adam, with decay on kernels only. A group's "factor" multiplies its rate."""
    schedule = plan.schedule
    parameters: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for module, update in zip(network.module_list, plan.updates, strict=True):
        for parameter in (tensor for tensor in module.parameters() if tensor.requires_grad):
            parameters[update.learning_rate, schedule.decay if parameter.ndim > 1 else 0].append(
                parameter
            )
    groups = [
        {"params": tensors, "factor": factor, "weight_decay": decay}
        for (factor, decay), tensors in parameters.items()
    ]
    if schedule.adam:
        return torch.optim.Adam(
            groups, betas=(schedule.b1, schedule.b2), eps=schedule.eps, fused=True
        )
    optimizer = torch.optim.SGD(groups, momentum=schedule.momentum, fused=True)
    _initialize_momentum(optimizer)
    return optimizer


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load the moments in `state`, but keep the settings of the cfg, which may have been edited."""
    groups = optimizer.state_dict()["param_groups"]
    expected, actual = (
        [(group["params"], "betas" in group) for group in param_groups]
        for param_groups in (groups, state["param_groups"])
    )
    if actual != expected:
        raise ValueError(
            "the checkpoint's optimizer type or trainable layers differ from the cfg's"
        )
    optimizer.load_state_dict({"state": state["state"], "param_groups": groups})
    # A fused kernel ignores strides, and those of the checkpoint's device may differ.
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items():
            if moment is not None and moment.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(moment)
    if isinstance(optimizer, torch.optim.SGD):
        _initialize_momentum(optimizer)


def _initialize_momentum(optimizer: torch.optim.SGD) -> None:
    """Set the missing momentum buffers to zero.

    The fused kernel creates all buffers in its first call. It leaves them uninitialized if fp16
    skips that step, and creates none for a layer that is unfrozen later.
    """
    for parameter in (tensor for group in optimizer.param_groups for tensor in group["params"]):
        if optimizer.state[parameter].get("momentum_buffer") is None:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


class ExponentialMovingAverage:
    """Averages a network's weights over the second half of a run, if `ema_alpha` is set."""

    def __init__(self, network: Darknet, schedule: Schedule) -> None:
        self._network, self._schedule = network, schedule
        self.tensors: list[Tensor] = []  # in the order of the state dict

    def update_average(self, step: int) -> None:
        if (count := self._count_averaged_steps(step)) > 0:
            current = list(self._get_network_state().values())
            self.tensors = self.tensors or [tensor.clone() for tensor in current]
            # The rate starts high, or a short run would end with its half-way weights.
            torch._foreach_lerp_(
                self.tensors, current, max(1 - self._schedule.ema_alpha, 9 / (count + 9))
            )

    def state_dict(self) -> dict[str, Tensor]:
        """Return the average, or the network's weights before it has started."""
        state = self._get_network_state()
        return dict(zip(state, self.tensors, strict=True)) if self.tensors else state

    def restore_average(self, tensors: list[Tensor], step: int, device: torch.device) -> None:
        """Load a checkpoint's average, unless `max_batches` has been raised past its start."""
        self.tensors = [
            tensor.to(device) for tensor in tensors if self._count_averaged_steps(step) > 0
        ]

    def _count_averaged_steps(self, step: int) -> int:
        return step - self._schedule.max_batches // 2 if self._schedule.ema_alpha else 0

    def _get_network_state(self) -> dict[str, Tensor]:
        state = self._network.state_dict()
        return {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
