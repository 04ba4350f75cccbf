"""Starting and resuming `shrink`, and its result."""

import math
import os
from dataclasses import asdict, dataclass
from typing import TypedDict, Unpack

import numpy as np

from darknet_py.base.atomic_write import remove_path
from darknet_py.base.errors import DarknetError, report_problems
from darknet_py.base.files import PathLike
from darknet_py.base.terminal import format_table
from darknet_py.compression.channel_pruning import keep_model_classes
from darknet_py.compression.pseudo_labels import open_labelled_or_unlabelled, write_pseudo_labels
from darknet_py.compression.stages import Goal, ModelMetrics, StageRunner, save_model
from darknet_py.datasets.class_mapping import match_classes
from darknet_py.datasets.factory import (
    DataSources,
    describe_datasets,
    reopen_datasets,
)
from darknet_py.datasets.holdout import Holdout, restore_holdout, split_for_training
from darknet_py.datasets.options import DataOptions
from darknet_py.datasets.samples import has_objects
from darknet_py.datasets.split_manifest import describe_training, write_split_manifest
from darknet_py.inference.class_options import Classes, resolve_class_ids
from darknet_py.inference.detector import Detector
from darknet_py.models.model import Model, ModelLike, open_model
from darknet_py.models.names import format_name_list, write_names
from darknet_py.models.resolver import NamesLike
from darknet_py.models.run_directory import Run, get_shrink_run_name, reserve_run_directory
from darknet_py.models.training_metadata import read_run_metadata
from darknet_py.network.sizes import Size
from darknet_py.network.training_config import require_trainable
from darknet_py.nn.devices import choose_precision
from darknet_py.training.distributed import ProcessGroup, open_process_group
from darknet_py.training.history import TrainingResult

DEFAULT_STEPS = 400


class StoredResult(TypedDict):
    """The "result" of run.json."""

    before: ModelMetrics
    after: ModelMetrics
    images: int
    is_agreement: bool
    unscored: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class ShrinkResult(TrainingResult):
    """The run directory of `shrink`, and the metrics of the original and the pruned model."""

    before: ModelMetrics
    after: ModelMetrics
    images: int  # the number of validation images
    is_agreement: bool  # there were no labels, so AP is against the original's detections
    unscored: list[str]  # the names of the classes without objects in the validation images

    @property
    def speedup(self) -> float:
        return self.before.milliseconds / self.after.milliseconds

    def __repr__(self) -> str:
        before, after = self.before, self.after
        table = format_table(
            [
                ["", "original", "shrunk", ""],
                [
                    "time (ms)",
                    f"{before.milliseconds:.2f}",
                    f"{after.milliseconds:.2f}",
                    f"{self.speedup:.1f}x as fast",
                ],
                [
                    "file (MB)",
                    f"{before.file_bytes / 1e6:.2f}",
                    f"{after.file_bytes / 1e6:.2f}",
                    f"{before.file_bytes / after.file_bytes:.1f}x smaller",
                ],
                ["BFLOPs", f"{before.bflops:.2f}", f"{after.bflops:.2f}", ""],
                *(
                    [name, f"{old:.3f}", f"{new:.3f}", f"{100 * (new - old):+.1f} points"]
                    for name, old, new in (
                        ("AP50", before.ap50, after.ap50),
                        ("AP", before.ap, after.ap),
                    )
                ),
            ]
        )
        return "\n".join([table, "", *self._format_notes()])

    __str__ = __repr__

    def _format_notes(self) -> list[str]:
        notes = [f"Times are measured on this machine, and AP on {self.images} validation images."]
        if self.is_agreement:
            notes.append(
                "There were no labels, so AP measures agreement with the original, not accuracy:\n"
                "both models are evaluated against the original's detections in shifted images."
            )
        if self.unscored:
            names = format_name_list(self.unscored)
            notes.append(f"These classes are not in those images, and may go undetected: {names}.")
        notes.append(f"{self.folder} is fitted to images like these, and may fail on others.")
        return notes


def shrink(
    model: ModelLike,
    data: DataSources,
    *,
    out: PathLike | None = None,
    speedup: float | None = None,
    classes: Classes | None = None,
    steps: int = DEFAULT_STEPS,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    **data_options: Unpack[DataOptions],
) -> ShrinkResult:
    """Make a detector smaller and faster, by default losing at most 1 point of AP50 and of AP.

    Args:
        model: Any MODEL that has weights.
        data: Data sets, or images, directories and videos without labels.
        out: The run directory. The default is runs/MODEL-shrunk.
        speedup: Prune until the model is this many times as fast on this machine, at any AP loss.
        classes: The names or ids of the only classes to keep, in their new order.
        steps: The number of training steps per stage.
        weights: A file that overrides the model's weights.
        names: Class names, or a file of them, that override the model's.
        size: The input size, in place of the cfg's.
        seed: The seed of all random numbers.
        device: "auto", or a torch device.
        precision: The training precision: "auto", "fp32", "bf16" or "fp16".
        threads: The maximum number of CPU threads.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The run directory, and the measurements before and after.

    Raises:
        DarknetError: An argument, the model or the data is invalid.
    """
    if speedup is not None and not 1 < speedup < math.inf:
        raise DarknetError(
            "--speedup", f"expected a number above 1, got {speedup}", "twice as fast is 2"
        )
    if steps < 1:
        raise DarknetError("--steps", f"expected a number above 0, got {steps}")
    original = open_model(model, weights, names, size)
    if not original.graph.heads:
        raise DarknetError(
            original.graph.config.source, "shrink requires a detection head, and this cfg has none"
        )
    require_trainable(original.graph)
    original = original.load_into_memory()
    original.read_weights()  # raises for an ONNX file, which cannot be pruned
    kept_ids = resolve_class_ids(
        range(original.graph.classes) if classes is None else classes, original.labels
    )
    if not kept_ids:
        raise DarknetError("--classes", "expected at least 1 class, got none")
    run_name = get_shrink_run_name(
        model if isinstance(model, str | os.PathLike) else original.graph.config.source
    )
    choose_precision(precision, (), 0)  # raises for an unknown name
    with open_process_group(device, threads) as group:
        _require_one_process(group)
        with reserve_run_directory(out, run_name) as directory:
            _create_run(
                Run(directory),
                original,
                data,
                Goal(kept_ids, speedup, steps, seed),
                str(group.device),
                precision,
                data_options,
            )
            return resume_shrink(Run(directory), None, group, precision, {})


def resume_shrink(
    run: Run,
    data: DataSources | None,
    group: ProcessGroup,
    precision: str | None,
    data_options: DataOptions,
) -> ShrinkResult:
    """Continue `run`, which this process has locked. `data` is for a data set that has moved."""
    _require_one_process(group)
    record = run.read_record()
    if "result" not in record:
        goal, original = (
            run.read_field("shrink", Goal),
            open_model(run.stages / "original.cfg").load_into_memory(),
        )
        is_agreement = record["data"] is None
        data = run.model_labelled if is_agreement else data
        datasets = reopen_datasets(original.graph, run, data, None, data_options)
        if not run.image_hashes.exists():  # model-labelled images have their final paths only now
            holdout = split_for_training(datasets)
            write_split_manifest(holdout.train.samples, holdout.valid.samples, run)
        holdout, has_all_classes = _select_classes(
            restore_holdout(datasets, run), original, goal.classes
        )
        metadata = describe_training(holdout.train.samples, original.graph, read_run_metadata(run))
        metadata.save(run.training_metadata)
        stages = StageRunner(
            run,
            original,
            goal,
            holdout,
            has_all_classes and not is_agreement,
            group,
            precision or record["precision"],
        )
        before, after = stages.run_stages()
        valid = holdout.valid
        labelled_ids = {
            class_id for sample in valid.samples for class_id in sample.get_objects()[1].tolist()
        }
        record["result"] = {
            "before": asdict(before),
            "after": asdict(after),
            "images": len(valid.samples),
            "is_agreement": is_agreement,
            "unscored": [
                name for index, name in enumerate(valid.names or ()) if index not in labelled_ids
            ],
        }
        record.pop("publishing_stage", None)
        run.write_record(**record)
    remove_path(run.stages)
    result = run.read_field("result", StoredResult)
    return ShrinkResult(run.directory, result["after"].ap50, result["after"].ap, **result)


def _require_one_process(group: ProcessGroup) -> None:
    if group.world_size > 1:
        raise DarknetError(
            "shrink", f"expected 1 process, got {group.world_size}", "start it without torchrun"
        )


def _create_run(
    run: Run,
    original: Model,
    data: DataSources,
    goal: Goal,
    device: str,
    precision: str,
    data_options: DataOptions,
) -> None:
    """Check `data` and write `run`. On failure, no files remain."""
    (datasets, sources), student = (
        open_labelled_or_unlabelled(original, data, data_options),
        keep_model_classes(original, goal.classes),
    )
    with run.create_atomically() as new_run:
        if datasets:
            holdout = split_for_training(datasets)
            _select_classes(holdout, original, goal.classes)
            write_split_manifest(holdout.train.samples, holdout.valid.samples, new_run)
        else:
            write_pseudo_labels(
                sources,
                Detector(original, device=device),
                goal.classes,
                student.labels,
                new_run.model_labelled,
            )
        save_model(original, new_run.stages / "original.cfg", new_run.stages / "original.weights")
        if original.names:
            write_names(new_run.stages / "original.names", original.names)
        if original.names or student.labels != original.labels:
            write_names(new_run.names, student.labels)
        original.training_metadata.save(new_run.training_metadata)
        save_model(student, new_run.cfg, new_run.best, new_run.last)
        new_run.write_record(
            **(describe_datasets(datasets) if datasets else {"data": None}),
            precision=precision,
            shrink=asdict(goal),
            started_from={"sha256": original.read_weights().compute_sha256()},
        )


def _select_classes(holdout: Holdout, model: Model, kept_ids: list[int]) -> tuple[Holdout, bool]:
    """Return `holdout` with only the model's classes `kept_ids`, and whether it has all of them."""
    source, kept_names = holdout.train.source, tuple(model.labels[index] for index in kept_ids)
    if holdout.is_valid_trained_on:
        message = "there are no images to hold out for measuring the AP loss"
        raise DarknetError(source, message, "pass more images, or a validation split")
    model_names = model.labels if holdout.train.names == kept_names else model.names
    mapping, problems = match_classes(holdout.combined, model_names, model.graph.classes)
    report_problems(problems)
    new_ids = np.array(
        [kept_ids.index(index) if index in kept_ids else -1 for index in mapping.tolist()]
    )
    train, valid = (
        split.map_classes(new_ids, kept_names) for split in (holdout.train, holdout.valid)
    )
    if not has_objects(valid.samples):
        message = "the validation images contain none of the kept classes, so AP is undefined"
        raise DarknetError(source, message, "pass images that contain those classes")
    return Holdout(train, valid), set(kept_ids) <= set(mapping.tolist())
