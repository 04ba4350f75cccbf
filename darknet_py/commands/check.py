"""The `check` command: every problem of a model, a data set or both, in one pass."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from darknet_py.base.errors import Problem, collect_errors, group_problems
from darknet_py.base.files import PathLike
from darknet_py.base.terminal import format_table
from darknet_py.datasets.checks import find_small_box_problems
from darknet_py.datasets.class_mapping import match_classes
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.factory import open_dataset, open_dataset_for_graph
from darknet_py.datasets.formats.annotation import PathFormat
from darknet_py.datasets.holdout import create_holdout
from darknet_py.datasets.options import DataOptions, restore_options
from darknet_py.datasets.samples import BoxType, Sample
from darknet_py.datasets.split_manifest import write_image_lists
from darknet_py.media.drawing import SHEET_IMAGE_COUNT, create_contact_sheet, draw_boxes
from darknet_py.media.images import read_image, write_image
from darknet_py.media.output_manifest import OutputDirectory
from darknet_py.media.resizing import Resize
from darknet_py.models.model import Model, build_model
from darknet_py.models.names import Names, create_numeric_names, format_name_list, read_names
from darknet_py.models.resolver import ModelParts, ModelSource, NamesLike, find_model
from darknet_py.models.run_directory import Run
from darknet_py.network.graph import find_activation_problems
from darknet_py.network.sizes import Size
from darknet_py.network.training_config import read_plan
from darknet_py.yolo.boxes import get_sizes

THUMBNAIL_SIZE = 480
MAX_CLASS_ROWS = 1000


@dataclass
class CheckResult:
    problems: list[Problem] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    format: str | None = None  # the data set's format
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)  # statistics by split name

    @property
    def ok(self) -> bool:
        """Whether no problem is fatal."""
        return not any(problem.fatal for problem in self.problems)


def check(
    model: ModelSource | None = None,
    data: PathLike | Dataset | None = None,
    *,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    out: PathLike | None = None,
    force: bool = False,
    **data_options: Unpack[DataOptions],
) -> CheckResult:
    """Check a model, a data set or both, and collect every problem instead of raising it.

    Args:
        model: A bundled name, a model's file or a run directory.
        data: A data set, or its path.
        weights: The weights file, in place of the model's.
        names: Class names, or a file of them.
        size: The input size, in place of the cfg's.
        out: A directory for a contact sheet of samples and the lists of the held-out split.
        force: Overwrite existing files in `out` that have other content.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The problems, the summary lines, the data set's format and the statistics of each split.
    """
    result, checked_model = CheckResult(), None
    if model is not None:
        with collect_errors(result.problems):
            checked_model = _check_model(result, find_model(model, weights, names, size))
    if data is not None:
        with collect_errors(result.problems):
            class_count: int | None
            if checked_model:
                class_names, class_count = checked_model.names, checked_model.graph.classes
                if (
                    checked_model.graph.softmax
                    and checked_model.bundled_name
                    and checked_model.weights is None
                ):
                    class_count = None  # the cfg will be fitted to the data
            else:
                class_names = None if names is None else read_names(names)
                class_count = len(class_names) if class_names else None
            names_override = class_names if names is not None else None
            run = checked_model.run if checked_model else None
            data, run_names, data_options = restore_options(run, data, class_names, data_options)
            names_override = names_override or run_names
            dataset = (
                open_dataset_for_graph(checked_model.graph, data, names_override, **data_options)
                if checked_model
                else open_dataset(data, names_override, **data_options)
            )
            if checked_model is None and class_names and "rename" in dataset.options:
                class_names = class_count = None  # they were the data's names before renaming
            dataset = Dataset(dataset.layout, dataset.options, decode=True)
            _check_data(result, dataset, class_names, class_count, out, force)
            if checked_model:
                split = dataset.split(dataset.main_split)
                result.problems += find_small_box_problems(split, checked_model.graph)
    result.problems = group_problems(result.problems)
    return result


def _check_model(result: CheckResult, parts: ModelParts) -> Model:
    model = build_model(parts, result.problems)
    graph = model.graph
    for problem in find_activation_problems(graph):  # `detect` only warns
        result.problems[result.problems.index(replace(problem, fatal=False))] = problem
    if parts.weights is not None:
        with collect_errors(result.problems):
            model.load_into_memory()
    if graph.heads or (graph.softmax and graph.get_section_reader().read_text("max_batches")):
        training_problems: list[Problem] = []
        with collect_errors(training_problems):
            read_plan(graph, training_problems)
        # These are not fatal, because the model can still detect.
        result.problems += [
            Problem(problem.where, f"for training, {problem.message}", problem.hint)
            for problem in training_problems
        ]
    result.summary.append(
        f"{graph.config.source}: {len(graph.nodes)} layers, input {graph.input}, "
        f"{graph.classes} classes, {'with' if model.names else 'no'} names, "
        f"{'no sibling weights file' if parts.weights is None else 'with weights'}"
    )
    return model


def _check_data(
    result: CheckResult,
    dataset: Dataset,
    names: Names | None,
    class_count: int | None,
    out: PathLike | None,
    force: bool,
) -> None:
    """Add the data set's problems and statistics to `result`.

    `names` and `class_count` are the model's, if there is a model.
    """
    splits = {name: dataset.split(name) for name in dataset.split_names}
    result.format = dataset.format
    result.problems += dataset.problems + [
        problem for split in splits.values() for problem in split.problems
    ]
    holdout = None
    if dataset.training_split is None:
        result.problems.append(
            Problem(
                str(dataset.source), "the data set has no train split, so it can only be evaluated"
            )
        )
    elif len(splits) > 1 or out is not None:
        holdout = create_holdout(dataset)
        result.problems += holdout.combined.problems
    samples = list(
        {sample.image: sample for split in splits.values() for sample in split.samples}.values()
    )
    if class_count:
        result.problems += match_classes(
            replace(splits[dataset.main_split], samples=samples), names, class_count
        )[1]
    data_class_count = max(
        [dataset.class_count, *(1 + max(sample.class_id.tolist(), default=0) for sample in samples)]
    )
    dataset_names = dataset.names or ()
    display_names = (*dataset_names, *create_numeric_names(data_class_count)[len(dataset_names) :])
    result.parts = {
        name: compute_split_statistics(split.samples, display_names)
        for name, split in splits.items()
    }
    if not samples:
        return
    result.summary += [
        f"{dataset.source}: {dataset.format}",
        *(f"  {note}" for note in dataset.layout.notes),
    ]
    if polygon_count := sum(split.polygon_counts.total() for split in splits.values()):
        result.summary.append(f"  polygons converted to bounding boxes: {polygon_count:,}")
    result.summary += format_summary_lines(
        result.parts, samples, not isinstance(dataset.layout.format, PathFormat)
    )
    if out is not None:
        run = Run(Path(out))  # the file names are those of a run directory
        OutputDirectory(out, dataset.iterate_image_paths(), force).write_files(
            {run.sample_sheet.name: partial(save_sample_sheet, samples, display_names)}
        )
        is_new_split = holdout and "valid" not in splits and not holdout.is_valid_trained_on
        if holdout and is_new_split and not any(path.exists() for path in run.image_lists):
            write_image_lists(holdout.train.samples, holdout.valid.samples, run)


def compute_split_statistics(samples: list[Sample], names: Names) -> dict[str, Any]:
    """Return one split's entry in `check --json`. Classes with the same name are merged."""
    class_ids = np.concatenate([np.empty(0, int), *(sample.class_id for sample in samples)])
    box_types = np.concatenate([np.empty(0, int), *(sample.box_type for sample in samples)])
    class_counts = np.bincount(class_ids[box_types == BoxType.OBJECT], minlength=len(names))
    box_counts: Counter[str] = Counter()
    for name, count in zip(names, class_counts.tolist(), strict=True):
        box_counts[name] += count
    return {
        "images": len(samples),
        "background": sum(not len(sample.boxes) for sample in samples),
        "boxes": dict(box_counts),
        "ignored_boxes": int((box_types != BoxType.OBJECT).sum()),
        "picture_folders": sorted({os.path.dirname(sample.image) or "." for sample in samples}),  # noqa: PTH120 (speed)
    }


def format_summary_lines(
    split_statistics: dict[str, dict[str, Any]], samples: list[Sample], has_boxes: bool
) -> Iterator[str]:
    """Yield the directories, the table of counts and the box size percentiles of the splits."""
    for name, split in split_statistics.items():
        yield f"  {name} is in {format_name_list(split['picture_folders'], 5) or 'no directory'}"
    splits = list(split_statistics.values())
    rows = [["", *split_statistics], ["images", *(split["images"] for split in splits)]]
    if has_boxes:
        rows.append(["  background", *(split["background"] for split in splits)])
        rows.append(["boxes", *(sum(split["boxes"].values()) for split in splits)])
    class_rows = [
        [f"  {name}", *(split["boxes"][name] for split in splits)] for name in splits[0]["boxes"]
    ]
    rows += [row for row in class_rows if len(class_rows) <= MAX_CLASS_ROWS or any(row[1:])]
    if any(split["ignored_boxes"] for split in splits):
        rows.append(["crowd or difficult", *(split["ignored_boxes"] for split in splits)])
    yield from (f"  {line}" for line in format_table(rows).splitlines())
    box_sizes = get_sizes(np.concatenate([sample.boxes for sample in samples]))
    if has_boxes and len(box_sizes):
        low, median, high = (
            f"{w:.0f}x{h:.0f}" for w, h in np.percentile(box_sizes, (5, 50, 95), 0)
        )
        yield f"  box sizes in pixels: {low} (5%), {median} (median), {high} (95%)"


def save_sample_sheet(samples: list[Sample], names: Names, path: Path) -> None:
    selected_samples = samples[:: max(1, len(samples) // SHEET_IMAGE_COUNT)][:SHEET_IMAGE_COUNT]
    thumbnails = []
    for sample in selected_samples:
        max_size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
        size = Resize.from_sizes(sample.width, sample.height, max_size, letter_box=True).scaled
        image = Resize((sample.width, sample.height), size, size).resize_image(
            read_image(sample.image)
        )
        boxes = sample.boxes * (size[0] / sample.width)
        thumbnails.append(draw_boxes(image, boxes, sample.class_id, names))
    write_image(
        path, create_contact_sheet(thumbnails, [sample.image for sample in selected_samples])
    )
