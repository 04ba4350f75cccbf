"""`--minutes`: choosing the number of steps by timing a few steps and validations."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import islice

from darknet_py.base.errors import DarknetError, log, suppress_logging
from darknet_py.training.memory import reserve_memory
from darknet_py.training.trainer import STEPS_PER_ROW, Trainer

TIMING_FRACTION, MAX_TIMING_SECONDS = 0.02, 15
WARM_UP_STEPS, MIN_TIMED_STEPS = 3, 3
TIMED_IMAGE_COUNT = 32


def fit_into_time(
    deadline: float, create_trainer: Callable[[float | None, dict[str, int]], Trainer]
) -> dict[str, int]:
    """Return `batch` and `max_batches` for a run that ends near `deadline`, a monotonic time.

    `create_trainer` takes a number of epochs. A longer run has larger batches, which have a
    different throughput, so each candidate batch size is timed.
    """
    epochs, timed_batches = None, set[int]()
    with suppress_logging():
        while (trainer := create_trainer(epochs, {})).schedule.batch not in timed_batches:
            batch, step_seconds = trainer.schedule.batch, _measure_step_seconds(trainer, deadline)
            step_count = trainer.group.run_on_rank_zero(
                partial(_count_steps, trainer, step_seconds, deadline)
            )
            timed_batches.add(batch)
            epochs = step_count * batch / trainer.task.train_count
    log.info("the time budget allows %d steps (%.1f epochs)", step_count, epochs)
    return {"batch": batch, "max_batches": step_count}


def _measure_step_seconds(trainer: Trainer, deadline: float) -> float:
    hint = "raise subdivisions with --set, or lower --size"
    with reserve_memory(trainer.plan, trainer.precision, trainer.group, hint):
        _time_steps(trainer, WARM_UP_STEPS)
        seconds = _time_steps(trainer, MIN_TIMED_STEPS)
        budget_seconds = min(TIMING_FRACTION * (deadline - time.monotonic()), MAX_TIMING_SECONDS)
        step_count = trainer.group.run_on_rank_zero(lambda: int(budget_seconds / seconds))
        return _time_steps(trainer, step_count) if step_count > 0 else seconds


def _count_steps(trainer: Trainer, step_seconds: float, deadline: float) -> int:
    image_count = min(trainer.task.valid_count, TIMED_IMAGE_COUNT)
    # The first validation is a warm-up.
    _, setup_seconds, total_seconds = (
        _time_validation(trainer, count) for count in (1, 1, image_count)
    )
    # Saving and drawing the chart take about twice as long as a validation's setup.
    image_seconds = max(total_seconds - setup_seconds, 0) / image_count
    validation_seconds = 3 * setup_seconds + image_seconds * trainer.task.valid_count
    remaining_seconds = deadline - time.monotonic()
    step_count = max(int(remaining_seconds / step_seconds), 1)
    # Starting the run counts as one more validation.
    validation_count = math.ceil(step_count / trainer.get_validation_period(step_count)) + 1
    step_count = int((remaining_seconds - validation_count * validation_seconds) / step_seconds)
    if step_count < STEPS_PER_ROW:
        message = f"too short to start, train and validate; a step takes {step_seconds:.2g} s"
        raise DarknetError("--minutes", message, "allow more time, or lower --size")
    return step_count


def _time_validation(trainer: Trainer, image_count: int) -> float:
    start_time = time.monotonic()
    trainer.task.validate_weights(trainer.get_weights(), image_count)
    return time.monotonic() - start_time


def _time_steps(trainer: Trainer, step_count: int) -> float:
    """Return the mean duration in seconds of the first `step_count` steps."""
    start_time, trainer.step = time.monotonic(), 0
    terms = list(islice(trainer.iterate_steps(), step_count))
    trainer.group.reduce_sum(terms[-1])  # synchronizes with the GPU and the other ranks
    return (time.monotonic() - start_time) / len(terms)
