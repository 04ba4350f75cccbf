"""Resolves "auto" for the device and the precision, for both inference and training.

Without a GPU driver, torch is not imported, because that takes seconds.
"""

import ctypes
import os
import re
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from darknet_py.base.errors import DarknetError, log
from darknet_py.network.channel_groups import is_depthwise
from darknet_py.network.graph import Graph

FLOAT_PRECISIONS = ("fp32", "bf16", "fp16")
# A pass with fewer BFLOPs is bound by memory and overhead, so 16-bit precision gains little.
MIN_BFLOPS_FOR_16_BITS = {"inference": 0.05, "training": 0.5}


def choose_device(name: object = "auto") -> str:
    """Return a torch device name. "auto" is CUDA if available; a number is a CUDA device index."""
    name = str(name)
    if name != "auto":
        return f"cuda:{name}" if name.isdecimal() else name
    if not _has_gpu_driver() or find_spec("torch") is None:
        return "cpu"
    return "cuda" if _can_use_cuda() else "cpu"


def _can_use_cuda() -> bool:
    """Return whether there is a GPU, and the installed torch has kernels for it."""
    import torch

    if not torch.cuda.is_available():
        return False
    if not torch.version.cuda:  # ROCm has no compute capabilities, so `open_device` tests it
        return True
    index = int(os.environ.get("LOCAL_RANK", 0))  # this creates no CUDA context
    major, minor = torch.cuda.get_device_capability(index % torch.cuda.device_count())
    for build in torch.cuda.get_arch_list():
        # A binary runs on later minor versions. PTX, "compute", is compiled for any later GPU.
        build_major, build_minor = divmod(int(re.sub(r"\D", "", build)), 10)
        if (build_major, build_minor) <= (major, minor) and (
            build_major == major or build.startswith("compute")
        ):
            return True
    log.warning(
        "using the CPU, because this torch has no kernels for the GPU's compute capability %s\n"
        "hint: install a build for it from pytorch.org, or pass --device cpu",
        f"{major}.{minor}",
    )
    return False


def get_gpu_device(gpu_index: int) -> str:
    """Return "cuda:N", or like Darknet and OpenCV, "cpu" without a GPU or if `gpu_index` < 0."""
    return f"cuda:{gpu_index}" if gpu_index >= 0 and choose_device() == "cuda" else "cpu"


def choose_precision(
    name: str, native_precisions: Collection[str], bflops: float, is_training: bool = False
) -> str:
    """Return the precision `name`, resolving "auto" to a 16-bit format if that is faster.

    Args:
        name: "auto", or one of FLOAT_PRECISIONS.
        native_precisions: The 16-bit formats for which the device has instructions.
        bflops: The cost of one pass through the network.
        is_training: Whether the pass computes gradients.
    """
    if name in FLOAT_PRECISIONS:
        return name
    if name != "auto":
        raise DarknetError(
            "precision", f"expected one of auto, {', '.join(FLOAT_PRECISIONS)}, got {name!r}"
        )
    if bflops < MIN_BFLOPS_FOR_16_BITS["training" if is_training else "inference"]:
        return "fp32"
    # fp16 has less rounding error. bf16 has the range for gradients, so it needs no loss scaling.
    preferred_precisions = ("bf16", "fp16") if is_training else ("fp16", "bf16")
    return next(
        (precision for precision in preferred_precisions if precision in native_precisions), "fp32"
    )


def choose_detection_precision(name: str, native_precisions: Collection[str], graph: Graph) -> str:
    """Return the precision for inference.

    "auto" excludes bf16 for a depthwise network, because it changes 10% of the scores by over 0.03.
    """
    if any(map(is_depthwise, graph.nodes)):
        native_precisions = {*native_precisions} - {"bf16"}
    return choose_precision(name, native_precisions, graph.bflops)


def _has_gpu_driver() -> bool:
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            ctypes.CDLL(library)
            return True
    return Path("/dev/kfd").exists()  # AMD's ROCm, which torch also calls CUDA
