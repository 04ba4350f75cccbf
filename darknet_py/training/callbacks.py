"""The callbacks of a training run, early stopping and signal handling.

A stopping rule is an `on_step` or `on_validation` function that raises `StopTraining`.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from darknet_py.base.errors import DarknetError
from darknet_py.models.run_directory import Run

SAVE_EVERY = (1000,)


class StopTraining(Exception):
    """Raise this in a callback to end the run, which then validates, saves and returns."""


class Step(NamedTuple):
    number: int  # from 1
    remaining: int
    epoch: float
    images: int  # seen so far
    loss: float  # the sum of `terms`
    learning_rate: float
    terms: dict[str, float]  # each loss term by its name in metrics.csv


# From the network's maps and the targets to a scalar tensor, or a dict or named tuple of them.
type LossCallable = Callable[[list[Tensor], Tensor], Any]
# From an (H, W, C) RGB uint8 image and its labels to a new image and labels.
type Transform = Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]
type OnStep = Callable[[Step], object]
type OnValidation = Callable[[Step, dict[str, float]], object]
type OnSave = Callable[[Run, int], object]


@dataclass(frozen=True)
class Callbacks:
    """The arguments of `train` that a cfg cannot store. Only rank zero calls `on_*`."""

    loss: LossCallable | None = None
    transform: Transform | None = None
    on_step: OnStep | None = None
    on_validation: OnValidation | None = None
    on_save: OnSave | None = None
    save_every: Sequence[int] = SAVE_EVERY  # steps
    validate_every: int | None = None  # epochs

    def __post_init__(self) -> None:
        for name in ("loss", "transform", "on_step", "on_validation", "on_save"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise DarknetError(name, f"expected a callable, got {type(value).__name__}")
        if any(
            period is not None and period < 1 for period in (*self.save_every, self.validate_every)
        ):
            raise DarknetError("train", "expected periods >= 1 for save_every and validate_every")

    def to_record(self) -> dict[str, list[str]]:
        """Return the entry of run.json that names the callables on which the weights depend."""
        names = [name for name in ("loss", "transform") if getattr(self, name) is not None]
        return {"callables": names} if names else {}


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that the run can save before it stops.

    A signal more than a second after the first one raises KeyboardInterrupt immediately.
    """
    signal_numbers, times = list[int](), list[float]()

    def record_signal(number: int, _frame: object) -> None:
        signal_numbers.append(number)
        times.append(time.monotonic())
        if times[-1] - times[0] > 1:  # a launcher that forwards a signal makes it arrive twice
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    deferred_signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {number: signal.signal(number, record_signal) for number in deferred_signals}
    try:
        yield signal_numbers
    except KeyboardInterrupt:
        if signal.SIGTERM in signal_numbers and callable(handler := handlers[signal.SIGTERM]):
            handler(signal.SIGTERM, None)  # the program's handler decides its exit status
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
