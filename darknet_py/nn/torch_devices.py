"""Torch devices: opening one, and its precisions, memory format, threads and random state."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import torch

from darknet_py.base.errors import DarknetError
from darknet_py.base.native_threads import NativeThreadPool
from darknet_py.base.parallel import get_core_count
from darknet_py.nn.devices import choose_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_PAGEABLE_BYTES = 65_536  # CUDA copies this much asynchronously without pinned memory
_OPENMP_POOL = NativeThreadPool()
_CUDNN_SETTINGS_LOCK = threading.Lock()
# Turing's TU116 and TU117 chips report compute capability 7.5, but cuDNN's fp16 gives NaN on them.
_NO_TENSOR_CORES_PATTERN = re.compile(r"GTX 16|\bT([456]\d0|1[02]00|2000)\b|MX ?[45]50")


def open_device(name: object = "auto") -> torch.device:
    try:
        device = torch.device(choose_device(name))
        torch.ones(1, device=device)  # runs a kernel, which this build of torch may lack
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise DarknetError("device", f"{name} cannot be used: {reason}", "try cpu") from error
    return device


def get_native_precisions(device: torch.device) -> set[str]:
    """Return the 16-bit formats for which `device` has instructions."""
    if device.type == "cuda" and torch.version.hip:  # AMD GPUs with matrix instructions
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return {"fp16", "bf16"} if re.match(r"gfx(90[8a]|9[45]|1[12])", architecture) else set()
    if device.type == "cuda":
        if _NO_TENSOR_CORES_PATTERN.search(torch.cuda.get_device_name(device)):
            return set()
        major, _ = torch.cuda.get_device_capability(device)
        return {name for name, min_major in (("fp16", 7), ("bf16", 8)) if major >= min_major}
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return {"bf16"} if device.type == "cpu" and has_bf16() else set()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make cuDNN's convolutions use IEEE fp32 instead of TF32's 10-bit mantissa.

    The setting is process-wide, so it is guarded by a lock and restored on exit.
    """
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _CUDNN_SETTINGS_LOCK:
        previous_precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
        try:
            yield
        finally:
            convolutions.fp32_precision = previous_precision


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels-last, the fastest format, except on MPS.

    On MPS, it corrupts batch norm's gradients (pytorch#175189).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Limit torch to `get_core_count()` threads. It ignores a container's quota and `--threads`."""
    previous_count = torch.get_num_threads()
    # After a fork, OpenMP would deadlock waiting for the parent's threads.
    max_count = get_core_count() if _OPENMP_POOL.claim_threads() else 1
    if previous_count <= max_count:
        yield
        return
    torch.set_num_threads(max_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host `tensor` to `device`. On CUDA, the host does not wait for the queued work."""
    if device.type != "cuda":  # only CUDA keeps the source of a non-blocking copy alive
        return tensor.to(device)
    if tensor.nbytes > MAX_PAGEABLE_BYTES:
        with torch.cuda.device(device), suppress(RuntimeError):  # pinned memory is limited
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def get_free_gpu_bytes(device: torch.device) -> int:
    """Return the free memory of a CUDA device, including what torch has cached but does not use."""
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def convert_to_input(batch: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Convert an (N, H, W, C) uint8 `batch` to (N, C, H, W) in 0..1, in `device`'s format."""
    batch = copy_to_device(batch, device)
    return batch.permute(0, 3, 1, 2).to(dtype, memory_format=get_memory_format(device)).div_(255)


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` would reseed every GPU of the process."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def fork_generators(device: torch.device) -> AbstractContextManager[None]:
    """Return a context manager that restores the random state that `seed_generators` changes."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
