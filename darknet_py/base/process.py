"""Every process-wide setting that is changed: heap, OpenMP, garbage collector and telemetry.

docs/python.md lists them for users. The heap functions do nothing without glibc.
"""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

OPENMP_SPIN_COUNT = "5000"
HEAP_BLOCK_BYTES = 16 << 20  # glibc allocates a block from its heap only if it is under 32 MB


def release_free_memory() -> None:
    """Return freed heap memory to the OS. glibc would keep it in the arena of its thread."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reserve_heap(size: int) -> Iterator[None]:
    """Reserve `size` bytes of glibc's heap for large tensors within the `with` block.

    glibc returns large blocks to the OS when they are freed, so each step would page-fault them in
    again, which takes a third of its time on a CPU. But glibc first searches its heap for free
    space, and can shrink the heap only from the top. So the heap is grown, and its top block stays
    allocated. The reserved range uses address space, and physical memory only where it is written.

    `mallopt` has the same effect, but disables glibc's dynamic tuning for the rest of the process.
    """
    if not _has_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    # After one such block is freed, glibc allocates blocks of this size from the heap.
    libc.free(libc.malloc(HEAP_BLOCK_BYTES))
    blocks = sorted(libc.malloc(HEAP_BLOCK_BYTES) or 0 for _ in range(size // HEAP_BLOCK_BYTES + 2))
    top_block = blocks.pop()
    for block in blocks:
        libc.free(block)
    try:
        yield
    finally:
        libc.free(top_block)
        release_free_memory()


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@contextmanager
def limit_openmp_spin_count() -> Iterator[None]:
    """Shorten OpenMP's busy wait if the block is the first to import torch, which reads it once.

    On Linux, torch's threads spin for milliseconds before they sleep. On busy cores that starves
    the thread they wait for, and costs up to ten times the CPU time. No spinning costs idle cores
    10%. A short spin covers the gap between two layers, and loses little in either case.
    """
    if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & {*os.environ}:
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = OPENMP_SPIN_COUNT
    try:
        yield
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)


def disable_telemetry() -> None:
    """Call before importing openvino, nncf or onnxruntime."""
    # OpenVINO and NNCF fall back on a no-op stub when their telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@contextmanager
def defer_full_collections() -> Iterator[None]:
    """Make full garbage collections rarer: with torch loaded, each takes 0.1 s and frees little."""
    atexit.register(_skip_final_collection)
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 20 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _skip_final_collection() -> None:
    """Save 0.1 s at exit, unless triton is loaded: it reports uncollected objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
