"""The process group of a run: torchrun's, the caller's, or a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from darknet_py.base.errors import collect_errors, report_problems, suppress_logging
from darknet_py.base.parallel import using_threads
from darknet_py.nn.darknet import Darknet
from darknet_py.nn.devices import choose_device
from darknet_py.nn.torch_devices import fork_generators, limit_torch_threads, open_device

TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank zero validates


@dataclass(frozen=True)
class ProcessGroup:
    """Only rank zero writes files and logs."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    message_group: Any = None  # a Gloo group, so that messages need no GPU synchronization

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank zero. Every rank gets its result, or raises its DarknetError."""
        if self.world_size == 1:
            return function()
        message: list[Any] = [None, []]  # the result and the problems
        if self.rank == 0:
            with collect_errors(message[1]):
                message[0] = function()
        distributed.broadcast_object_list(message, group=self.message_group)
        report_problems(message[1])
        return message[0]

    def reduce_sum(self, values: Tensor) -> list[float]:
        """Return the sum of `values` over all ranks."""
        values = values.to("cpu", copy=True)
        if self.world_size > 1:
            distributed.all_reduce(values, group=self.message_group)
        return values.tolist()

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Return for each flag whether any rank has set it."""
        return [count > 0 for count in self.reduce_sum(torch.tensor(flags).float())]

    def wrap_network(self, network: Darknet, has_custom_loss: bool) -> nn.Module:
        """With several ranks, wrap `network` so that a backward pass averages their gradients."""
        if self.world_size == 1:
            return network
        graph = network.graph
        used_indices = {source for node in graph.nodes for source in node.inputs}
        used_indices |= {node.index for node in graph.outputs}
        has_unused_layer = any(node.index not in used_indices for node in graph.nodes)
        return DistributedDataParallel(
            network, find_unused_parameters=has_unused_layer or has_custom_loss
        )


@contextmanager
def open_process_group(device_name: str, thread_count: int | None) -> Iterator[ProcessGroup]:
    """Yield this process's group. Its thread counts and random state are restored afterwards."""
    with using_threads(thread_count), limit_torch_threads(), ExitStack() as stack:
        is_initialized = distributed.is_available() and distributed.is_initialized()
        world_size = (
            distributed.get_world_size() if is_initialized else int(os.environ.get("WORLD_SIZE", 1))
        )
        group = (
            _join_processes(device_name, stack)
            if world_size > 1
            else ProcessGroup(open_device(device_name))
        )
        with fork_generators(group.device), suppress_logging() if group.rank else nullcontext():
            yield group


def _join_processes(device_name: str, stack: ExitStack) -> ProcessGroup:
    """Use the caller's default group, or start torchrun's. `stack` destroys what is started."""
    device_name = choose_device(device_name)
    if device_name.startswith("cuda") and "LOCAL_RANK" in os.environ:
        device_name = f"cuda:{os.environ['LOCAL_RANK']}"
        # First, and never undone: CUDA creates a context on each device that becomes current.
        if int(os.environ["LOCAL_RANK"]) < torch.cuda.device_count():  # `open_device` reports it
            torch.cuda.set_device(device_name)
    device = open_device(device_name)
    if not distributed.is_initialized():
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # Windows has none
        backend, device_id = ("nccl", device) if has_nccl else ("gloo", None)
        distributed.init_process_group(backend, timeout=TIMEOUT, device_id=device_id)
        stack.callback(distributed.destroy_process_group)
    message_group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
    stack.callback(distributed.destroy_process_group, message_group)
    return ProcessGroup(device, distributed.get_rank(), distributed.get_world_size(), message_group)
