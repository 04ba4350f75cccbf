"""Timing on a noisy machine: measurements are interleaved, and their medians are compared."""

import subprocess
import sys
import time
import timeit
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median

import psutil

from benchmarks.inputs import REPOSITORY_ROOT

DARKNET_PY_CLI = [sys.executable, "-m", "darknet_py"]
DARKNET_PY_WORKER = [sys.executable, REPOSITORY_ROOT / "benchmarks/darknet_py_worker.py"]
OPENCV_BASELINE = [
    REPOSITORY_ROOT / ".venv-opencv4/bin/python",
    REPOSITORY_ROOT / "benchmarks/opencv_baseline.py",
]
OPENVINO_BASELINE = [sys.executable, REPOSITORY_ROOT / "benchmarks/openvino_baseline.py"]


def run_interleaved(timers, round_count):
    """Call each timer, a function that returns seconds, once per round. Return times by key."""
    times = {name: [] for name in timers}
    for _ in range(round_count):
        for name, timer in timers.items():
            time.sleep(0.05)  # the previous timer's threads spin-wait briefly
            times[name].append(timer())
    return times


def time_workers(commands, call_count, round_count=9):
    """Start a worker process for each command, and return each worker's interleaved times.

    A worker reads `call_count` from a line of stdin, and prints the median seconds per call.
    """

    def request_time(worker):
        print(call_count, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(map(str, command), **pipe_options))
            for command in commands
        ]
        timers = {worker.pid: partial(request_time, worker) for worker in workers}
        run_interleaved(timers, 1)  # warm-up: every worker loads and compiles before timing
        return list(run_interleaved(timers, round_count).values())


def format_milliseconds(times):
    return f"{1000 * median(times):.3g}" if median(times) < 1 else f"{1000 * median(times):.0f}"


def format_speedup(baseline_times, times, decimals=1):
    """Format the median of the per-round ratios, so that a slow period affects both sides."""
    ratios = (
        baseline_seconds / seconds
        for baseline_seconds, seconds in zip(baseline_times, times, strict=True)
    )
    return f"{median(ratios):.{decimals}f}x"


def make_call_timer(function, call_count):
    """Return a timer for the median seconds of `call_count` calls of `function`."""
    return lambda: median(timeit.repeat(function, number=1, repeat=call_count))


def make_process_timer(*command):
    """Return a timer for the wall-clock seconds of `command`."""

    def time_process():
        start_time = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return time.perf_counter() - start_time

    return time_process


def profile_process(*command):
    """Run `command`. Return its wall-clock seconds, and its RSS in MB sampled every 20 ms."""
    start_time, rss_samples = time.perf_counter(), []
    child = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while child.poll() is None:
        with suppress(psutil.NoSuchProcess):
            rss_samples.append(child.memory_info().rss / 1e6)
        time.sleep(0.02)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return time.perf_counter() - start_time, rss_samples
