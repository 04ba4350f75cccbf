"""Resuming a run of `train` or of `shrink`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike
from darknet_py.compression.shrink import resume_shrink
from darknet_py.datasets.factory import DataSources
from darknet_py.datasets.options import DataOptions
from darknet_py.models.run_directory import Run
from darknet_py.training.callbacks import (
    Callbacks,
    LossCallable,
    OnSave,
    OnStep,
    OnValidation,
    Transform,
)
from darknet_py.training.distributed import open_process_group
from darknet_py.training.history import TrainingResult
from darknet_py.training.train import resume_training


def resume(
    directory: PathLike,
    data: DataSources | None = None,
    *,
    loss: LossCallable | None = None,
    transform: Transform | None = None,
    device: str = "auto",
    precision: str | None = None,
    threads: int | None = None,
    on_step: OnStep | None = None,
    on_validation: OnValidation | None = None,
    on_save: OnSave | None = None,
    **data_options: Unpack[DataOptions],
) -> TrainingResult:
    """Continue a run from its checkpoint.

    Args:
        directory: The run directory.
        data: The new location of a data set that has moved.
        loss: The run's loss function, if it has one. A loss's name is a key of the run's cfg.
        transform: The run's transform, if it has one.
        device: "auto", or a torch device.
        precision: The default is the run's.
        threads: The maximum number of CPU threads.
        on_step: As for `train`.
        on_validation: As for `train`.
        on_save: As for `train`.
        **data_options: `images` and `valid`, if those have moved too.

    Returns:
        What `train` or `shrink` returns.

    Raises:
        DarknetError: The run is invalid or locked, or its data or one of its callables is missing.
    """
    run, callbacks = (
        Run(Path(directory)),
        Callbacks(loss, transform, on_step, on_validation, on_save),
    )
    with open_process_group(device, threads) as group, ExitStack() as stack:
        is_shrink_run = "shrink" in group.run_on_rank_zero(run.read_record)
        if is_shrink_run and callbacks != Callbacks(on_save=on_save):
            raise DarknetError(
                directory,
                "a run of `shrink` takes no `loss`, `transform`, `on_step` or `on_validation`",
            )
        group.run_on_rank_zero(lambda: stack.enter_context(run.lock_directory()))
        if is_shrink_run:
            return resume_shrink(run, data, group, precision, data_options)
        return resume_training(run, data, group, precision, callbacks, data_options)
