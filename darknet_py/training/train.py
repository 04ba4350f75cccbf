"""Starting and resuming a training run. Read `train` from top to bottom.

This package's docstring lists the module for each other concern, such as augmentation.
"""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Unpack

from torch import nn

from darknet_py.base.errors import DarknetError, log, report_problems
from darknet_py.base.files import PathLike
from darknet_py.datasets.checks import find_small_box_problems
from darknet_py.datasets.class_mapping import match_classes
from darknet_py.datasets.factory import (
    DataSources,
    describe_datasets,
    open_datasets,
    reopen_datasets,
)
from darknet_py.datasets.holdout import restore_holdout, split_for_training
from darknet_py.datasets.options import DataOptions
from darknet_py.datasets.renaming import rename_classes
from darknet_py.datasets.split_manifest import find_training_images
from darknet_py.models.model import read_checked_names
from darknet_py.models.names import Names, find_class_ids, read_names
from darknet_py.models.resolver import ModelParts, ModelSource, NamesLike, find_model
from darknet_py.models.run_directory import Run, get_run_name, reserve_run_directory
from darknet_py.models.training_metadata import TrainingMetadata, read_run_metadata
from darknet_py.network.config_edits import set_classes, set_keys
from darknet_py.network.graph import build_graph, find_activation_problems
from darknet_py.network.sizes import Size
from darknet_py.network.training_config import read_checked_plan, require_trainable
from darknet_py.training.callbacks import (
    SAVE_EVERY,
    Callbacks,
    LossCallable,
    OnSave,
    OnStep,
    OnValidation,
    Transform,
)
from darknet_py.training.distributed import ProcessGroup, open_process_group
from darknet_py.training.history import TrainingResult
from darknet_py.training.left_right import warn_left_right_flip
from darknet_py.training.memory import fit_into_memory
from darknet_py.training.pretrained import (
    add_head_branch,
    check_frozen_layers,
    find_initial_weights,
    has_same_classes,
    keep_class_order,
    measure_recall,
    report_changed_ids,
    unfreeze_branches,
)
from darknet_py.training.recipe import (
    Conditions,
    fit_to_data,
    log_key_changes,
    warn_unused_settings,
)
from darknet_py.training.time_budget import fit_into_time
from darknet_py.training.trainer import Trainer


def train(
    model: ModelSource,
    data: DataSources,
    *,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    keep_classes: bool = False,
    loss: str | LossCallable | None = None,
    transform: Transform | None = None,
    seed: int | None = None,
    freeze: int = 0,
    settings: Mapping[str, object] | None = None,
    scratch: bool = False,
    out: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    keep_seen: bool = False,
    on_step: OnStep | None = None,
    on_validation: OnValidation | None = None,
    on_save: OnSave | None = None,
    save_every: Sequence[int] = SAVE_EVERY,
    validate_every: int | None = None,
    **data_options: Unpack[DataOptions],
) -> TrainingResult:
    """Train a detector or a classifier in a new run directory.

    The cfg is fitted to the data if it is a bundled one, or with `epochs`, `minutes` or
    `keep_classes`. Otherwise it is followed as written.

    Args:
        model: A bundled name, a model's file, a run directory or a `Darknet` module.
        data: A data set, or a list of them, which are joined by class name.
        weights: The initial weights, instead of the model's.
        names: Class names, or a file of them.
        size: The input size, instead of the cfg's.
        epochs: The length of the run, in passes over the training images.
        minutes: The length of the run, in time on this machine.
        keep_classes: Add the data's classes to the model's, whose objects need no labels.
        loss: The name of a loss, or a function from maps and targets to a tensor or named terms.
        transform: A function from an augmented image and its labels to a new image and labels.
        seed: The seed of all random numbers.
        freeze: The number of leading layers to freeze.
        settings: Cfg keys that are set last, as by `cfg --set`.
        scratch: Start from random weights.
        out: The run directory. The default is runs/MODEL.
        device: "auto", or a torch device.
        precision: "auto", "fp32", "bf16" or "fp16".
        threads: The maximum number of CPU threads.
        keep_seen: Start at the step that the header of the weights gives, as Darknet does.
        on_step: Called with a `Step` after each step, instead of the progress bar. It, or
            `on_validation`, may raise `StopTraining` to validate, save and stop.
        on_validation: Called with a `Step` and the metrics after each validation.
        on_save: Called with the run and the step number after the weights are saved.
        save_every: Periods in steps. The run also saves at each multiple of a period.
        validate_every: The number of epochs between validations.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The run directory, and the validation metrics of its best.weights.

    Raises:
        DarknetError: An argument, the model or the data is invalid, or the loss diverges.
    """
    start_time = time.monotonic()
    loss_name, loss_callable = (None, loss) if callable(loss) else (loss, None)
    callbacks = Callbacks(
        loss_callable, transform, on_step, on_validation, on_save, save_every, validate_every
    )
    overrides: dict[str, object] = {
        key: value for key, value in (("loss", loss_name), ("seed", seed)) if value is not None
    }
    overrides |= settings or {}
    _check_arguments(weights, epochs, minutes, keep_classes, freeze, scratch, overrides)
    if freeze and not keep_classes:
        overrides = {f"{freeze - 1}.stopbackward": 1} | overrides
    if isinstance(model, nn.Module) and not all(
        parameter.requires_grad for parameter in model.parameters()
    ):
        log.warning("train() ignores requires_grad; pass freeze=N to freeze the first N layers")

    with open_process_group(device, threads) as group, ExitStack() as stack:
        # 1. Open the model, the run directory and the data.
        parts = find_model(model, size=size)
        run_name = get_run_name(
            model if isinstance(model, str | os.PathLike) else parts.config.source
        )
        run = Run(
            group.run_on_rank_zero(
                lambda: stack.enter_context(reserve_run_directory(out, run_name))
            )
        )
        config = (
            parts.config if keep_classes else set_keys(unfreeze_branches(parts.config), overrides)
        )
        graph = build_graph(set_classes(config))
        require_trainable(graph)
        data_names = None if names is None else read_names(names)
        datasets = open_datasets(graph, data, data_names, **data_options)
        holdout = split_for_training(datasets)
        if data_names and (renames := data_options.get("rename")):
            data_names = rename_classes(data_names, renames)[1]

        # 2. Choose the initial weights and the classes.
        initial = (
            None
            if scratch
            else group.run_on_rank_zero(lambda: find_initial_weights(parts, weights))
        )
        is_fitted = any((parts.bundled_name, epochs, minutes, keep_classes))
        class_count = len(holdout.train.names or ()) or datasets[0].class_count
        class_names = data_names or _choose_names(
            parts, holdout.train.names, class_count, is_fitted
        )
        if initial and is_fitted and class_names and not data_names:
            class_names = keep_class_order(read_names(class_names), initial.model.names)
        if data_names and is_fitted and not keep_classes:
            class_count = len(data_names)
            report_problems(match_classes(holdout.combined, data_names, class_count)[1])
        if keep_classes:
            initial, class_names = add_head_branch(
                parts, initial, data_names, holdout.train, freeze
            )
            config, class_count = set_keys(initial.model.graph.config, overrides), len(class_names)

        # 3. Derive the cfg, which holds every setting, and build a trainer for it.
        initial_recall = None
        if initial and is_fitted and graph.heads and not keep_classes:
            initial_recall = group.run_on_rank_zero(
                partial(measure_recall, initial.model, holdout.train.samples, str(group.device))
            )
        should_fit_size = bool(parts.bundled_name) and not (size or keep_classes)
        conditions = Conditions(
            group.world_size, group.device.type != "cpu", initial_recall, should_fit_size
        )

        def create_trainer(epochs: float | None, schedule: Mapping[str, int]) -> Trainer:
            run_config = config
            if is_fitted:
                labelled_names = holdout.train.names or (
                    read_names(class_names) if class_names else None
                )
                run_config = fit_to_data(
                    config,
                    holdout.train.samples,
                    class_count,
                    epochs,
                    {**overrides, **schedule},
                    conditions,
                    labelled_names,
                )
                if not parts.bundled_name:
                    log_key_changes(config, run_config)
            plan = read_checked_plan(run_config)
            report_problems(
                problem for problem in find_activation_problems(plan.graph) if problem.fatal
            )
            if keep_classes and initial:
                check_frozen_layers(initial.model.graph, plan.graph)
            plan = fit_into_memory(plan, precision, group)
            return Trainer(
                plan,
                read_checked_names(class_names, plan.graph),
                holdout,
                group,
                precision,
                callbacks,
            )

        schedule = fit_into_time(start_time + 60 * minutes, create_trainer) if minutes else {}
        trainer = create_trainer(epochs, schedule)
        warn_unused_settings(trainer.plan, overrides)
        warn_left_right_flip(trainer.plan, holdout.train.names or trainer.network.names)

        # 4. Write the run directory, and train from its checkpoint as a resumed run does.
        report_problems(find_small_box_problems(holdout.train, trainer.plan.graph))
        model_names = trainer.network.names
        record = {
            **describe_datasets(datasets),
            "data_classes": data_names and model_names and find_class_ids(data_names, model_names),
            "precision": precision,
            "started_from": initial and initial.origin,
        } | callbacks.to_record()
        parent = initial.metadata if initial else TrainingMetadata()
        if seen_paths := find_training_images(holdout.valid.samples, parent.image_hashes):
            message = "%d validation images were trained on before, so the metrics will be too high"
            log.warning(message, len(seen_paths))
        if initial:
            report_changed_ids(initial.model.names, model_names)
        group.run_on_rank_zero(
            lambda: trainer.create_run(run, initial and initial.model, keep_seen, record, parent)
        )
        return trainer.fit(
            run, initial is not None and has_same_classes(initial.model, trainer.network)
        )


def resume_training(
    run: Run,
    data: DataSources | None,
    group: ProcessGroup,
    precision: str | None,
    callbacks: Callbacks,
    data_options: DataOptions,
) -> TrainingResult:
    """Continue `run`, which rank zero has locked, with its cfg as it is now."""
    record = group.run_on_rank_zero(run.read_record)
    if missing_names := [
        name for name in record.get("callables", ()) if getattr(callbacks, name, None) is None
    ]:
        message = f"the run was trained with a Python callable as {' and '.join(missing_names)}"
        arguments = ", ".join(f"{name}=..." for name in missing_names)
        raise DarknetError(
            run.directory, message, f"in Python, call resume(directory, {arguments})"
        )
    parts = group.run_on_rank_zero(lambda: find_model(run.cfg))
    plan = read_checked_plan(parts.config)
    names = group.run_on_rank_zero(lambda: read_checked_names(parts.names, plan.graph))
    # The other machines have the data, but not the run directory.
    holdout = group.run_on_rank_zero(
        lambda: restore_holdout(
            reopen_datasets(plan.graph, run, data, run.get_data_names(names), data_options), run
        )
    )
    trainer = Trainer(
        plan,
        names,
        holdout,
        group,
        precision or record["precision"],
        callbacks,
    )
    # The cfg's input size may have been edited, which changes the scale.
    group.run_on_rank_zero(lambda: trainer.save_metadata(run, read_run_metadata(run)))
    if callbacks.to_record():  # they may be new to this run
        group.run_on_rank_zero(lambda: run.write_record(**record | callbacks.to_record()))
    return trainer.fit(run)


def _check_arguments(
    weights: PathLike | None,
    epochs: int | None,
    minutes: float | None,
    keep_classes: bool,
    freeze: int,
    scratch: bool,
    overrides: Mapping[str, object],
) -> None:
    has_max_batches = any(key.lower().endswith("max_batches") for key in overrides)
    conflicts = {
        ("--scratch", "--weights"): scratch and weights is not None,
        ("--scratch", "--keep-classes"): scratch and keep_classes,
        ("--epochs", "--set max_batches"): epochs and has_max_batches,
        ("--minutes", "--epochs"): minutes and epochs,
        ("--minutes", "--set max_batches"): minutes and has_max_batches,
    }
    for (option, other_option), is_conflict in conflicts.items():
        if is_conflict:
            raise DarknetError(option, f"conflicts with {other_option}", "omit one of them")
    if (epochs is not None and epochs < 1) or freeze < 0:
        raise DarknetError(
            "train", f"expected epochs >= 1 and freeze >= 0, got {epochs} and {freeze}"
        )
    if minutes is not None and not 0 < minutes < math.inf:
        raise DarknetError("--minutes", f"expected a finite number > 0, got {minutes}")


def _choose_names(
    parts: ModelParts, data_names: Names | None, class_count: int, is_fitted: bool
) -> NamesLike | None:
    """Return the data's names for a fitted cfg, and the cfg's names otherwise.

    If the data has no names, a user's fitted cfg keeps its names if it has `class_count` of them.
    """
    if not is_fitted:
        return parts.names
    if parts.bundled_name or data_names or parts.names is None:
        return data_names
    return parts.names if len(read_names(parts.names)) == class_count else None
