"""Fitting a step into the available memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from darknet_py.base.dependency_errors import is_out_of_memory
from darknet_py.base.errors import DarknetError, log
from darknet_py.base.process import reserve_heap
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import TrainingPlan, read_plan
from darknet_py.nn.devices import choose_precision
from darknet_py.nn.torch_devices import get_free_gpu_bytes, get_native_precisions
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.loader import scale_input_size

# For cgroup version 2 and then 1: the controller's name, the limit's file, and the key in
# memory.stat of the memory that cannot be reclaimed. Docker, Kubernetes and Slurm set these limits.
CGROUP_VERSIONS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def choose_training_precision(name: str, plan: TrainingPlan, device: torch.device) -> str:
    step_bflops = plan.graph.bflops * plan.schedule.batch  # independent of subdivisions
    return choose_precision(name, get_native_precisions(device), step_bflops, is_training=True)


def fit_into_memory(plan: TrainingPlan, precision: str, group: ProcessGroup) -> TrainingPlan:
    """Return `plan` with enough subdivisions for a pass to fit in the free memory."""
    precision = choose_training_precision(precision, plan, group.device)
    free_bytes = group.run_on_rank_zero(lambda: get_free_bytes(group.device))
    subdivision_count = choose_subdivisions(plan, precision, free_bytes, group.world_size)
    if subdivision_count == plan.schedule.subdivisions:
        return plan
    log.warning("using subdivisions=%d, so that a pass fits in memory", subdivision_count)
    return read_plan(
        build_graph(set_keys(plan.graph.config, {"subdivisions": subdivision_count})), []
    )


def choose_subdivisions(
    plan: TrainingPlan, precision: str, free_bytes: int, world_size: int = 1
) -> int:
    """Return the cfg's subdivisions, doubled until a pass takes at most 80% of `free_bytes`."""
    schedule = plan.schedule
    while (
        schedule.subdivisions < schedule.batch
        and estimate_pass_bytes(plan, precision, schedule.get_max_pass_size(world_size))
        > 0.8 * free_bytes
    ):
        schedule = replace(schedule, subdivisions=min(2 * schedule.subdivisions, schedule.batch))
    return schedule.subdivisions


@contextmanager
def reserve_memory(
    plan: TrainingPlan, precision: str, group: ProcessGroup, hint: str
) -> Iterator[None]:
    """Reserve heap for the block's steps. If memory runs out, raise DarknetError with `hint`."""
    required_bytes = estimate_pass_bytes(
        plan, precision, plan.schedule.get_max_pass_size(group.world_size)
    )
    # Warn in advance, because the operating system may kill the process without an error.
    if required_bytes > (free_bytes := get_free_bytes(group.device)):
        message = "a pass may need %.1f GB of memory, and %.1f GB are free"
        advice = "if the run is killed, raise subdivisions or lower the size"
        log.warning(f"{message}\nhint: {advice}", required_bytes / 1e9, free_bytes / 1e9)
    try:
        with reserve_heap(2 * required_bytes) if group.device.type == "cpu" else nullcontext():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise DarknetError(group.device, "out of memory", hint) from error


def estimate_pass_bytes(plan: TrainingPlan, precision: str, image_count: int) -> int:
    """Estimate the memory for a pass of `image_count` images at the largest input size."""
    graph = plan.graph.resize_input(*scale_input_size(plan, plan.augmentation.random))
    # A block keeps up to three maps for the backward pass. Gradients and fragmentation add one.
    value_count = sum(math.prod(node.shape) * (4 if node.arrays else 2) for node in graph.nodes)
    state_bytes = 24 * graph.float_count  # weights, gradients, optimizer, EMA and copies
    return state_bytes + image_count * value_count * (4 if precision == "fp32" else 2)


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return get_free_gpu_bytes(device)
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun's, on this machine
    # Within a cgroup, the system still reports the host's memory as available.
    return min([psutil.virtual_memory().available, *read_cgroup_free_bytes()]) // process_count


def read_cgroup_free_bytes(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes of this process's cgroup and of each ancestor, if it has a limit."""
    cgroup_paths: dict[str, Path] = {}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
            _, controllers, path = line.split(":", 2)
            cgroup_paths |= dict.fromkeys(controllers.split(","), Path(path.lstrip("/")))
    for controller, limit_file_name, usage_key in CGROUP_VERSIONS:
        for cgroup_path in (
            (cgroup_paths[controller], *cgroup_paths[controller].parents)
            if controller in cgroup_paths
            else ()
        ):
            directory = root / "sys/fs/cgroup" / controller / cgroup_path
            with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                limit = int((directory / limit_file_name).read_text("ascii"))
                yield max(limit - _read_memory_statistic(directory, usage_key), 0)


def _read_memory_statistic(directory: Path, name: str) -> int:
    with suppress(OSError, ValueError):
        tokens = (directory / "memory.stat").read_text("ascii").split()
        return int(tokens[tokens.index(name) + 1])
    return 0
