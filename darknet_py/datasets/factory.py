"""Creating a `Dataset` from a DATA argument."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Unpack, cast

from darknet_py.base.errors import DarknetError, Problem, collect_errors, report_problems
from darknet_py.base.files import PathLike, translate_os_errors
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.formats.annotation import PathFormat
from darknet_py.datasets.layout.discovery import find_layout
from darknet_py.datasets.layout.image_classification import find_class_layout
from darknet_py.datasets.layout.schema import Layout, Listing, read_annotation
from darknet_py.datasets.options import (
    DataOptions,
    OptionalRenames,
    get_set_options,
    serialize_options,
)
from darknet_py.datasets.renaming import check_old_names
from darknet_py.models.names import Names, read_names
from darknet_py.models.resolver import NamesLike
from darknet_py.models.run_directory import Run
from darknet_py.network.graph import Graph

type DataSources = PathLike | Dataset | list[PathLike | Dataset] | tuple[PathLike | Dataset, ...]


def open_dataset(
    data: PathLike | Dataset,
    names: NamesLike | None = None,
    *,
    for_classifier: bool = False,
    images: PathLike | None = None,
    format: str | None = None,
    valid: PathLike | Dataset | None = None,
    rename: Mapping[str, str] | None = None,
) -> Dataset:
    """Open a data set in any supported format.

    Args:
        data: A directory, a .data file, a data.yaml, an image list, a COCO, CSV or CVAT file,
            or a `Dataset`.
        names: The class names to use if the data set has only class ids.
        for_classifier: Read one class for each image instead of boxes.
        images: The directory that has the images, in it or in its subdirectories.
        format: The only label format to read, such as "yolo", "voc" or "coco".
        valid: Another data set, which replaces the valid split.
        rename: New class names by old name. Equal new names merge classes, and "" drops one.

    Returns:
        A `Dataset`, whose splits are validated on first use.

    Raises:
        DarknetError: `data` is not a readable data set, or another argument is invalid.
    """
    class_names = None if names is None else read_names(names)
    options = get_set_options(
        {"images": images, "format": format, "valid": valid, "rename": rename}
    )
    if isinstance(data, Dataset):
        if images or format or (rename and "rename" in data.options):
            hint = "pass them to the open_dataset call that opens it"
            raise DarknetError("data", "cannot change the options of an open data set", hint)
        if not options and (data.layout.names or not class_names):
            return data
        layout = replace(data.layout, names=data.layout.names or class_names)
        options = data.options | options
    else:
        layout = _find_layout(data, class_names, for_classifier, images, format)
    if valid:
        valid_layout = _find_valid_layout(valid, layout, images, format)
        layout = _replace_valid_split(layout, valid_layout)
    if rename:  # a misspelt class is in the labels, but not in the class list
        entries = (entry for entry in layout.iterate_entries() if entry.annotation)
        labels = {box.label for x in entries for box in read_annotation(x, layout.format).boxes}
        layout.add_names(tuple(name for name in rename if name in labels))
    dataset = Dataset(layout, options)
    if rename and not isinstance(rename, OptionalRenames):
        check_old_names(rename, dataset.original_names or ())
    return dataset


def _find_layout(
    data: object,
    names: Names | None,
    for_classifier: bool,
    images: PathLike | None,
    format: str | None,
) -> Layout:
    if not isinstance(data, str | os.PathLike):
        message = f"expected a path or a Dataset, got {type(data).__name__}"
        raise DarknetError("data", message, "pass the data set's path")
    with translate_os_errors(data):
        find = find_class_layout if for_classifier else find_layout
        layout = find(Path(data), names, Path(images) if images else None, format)
    if not layout.splits and not layout.lazy_splits:
        report_problems(replace(problem, fatal=True) for problem in layout.problems)
    return layout


def _find_valid_layout(
    valid: PathLike | Dataset, layout: Layout, images: PathLike | None, format: str | None
) -> Layout:
    """Return the layout of `valid`. Its own images come first, and it may have another format."""
    if isinstance(valid, Dataset):
        if valid.options:
            raise DarknetError("valid", "this data set has options of its own", "pass its path")
        return valid.layout
    errors: list[Problem] = []
    is_classification = isinstance(layout.format, PathFormat)
    for arguments in dict.fromkeys(
        [(None, format), (images, format), (None, None), (images, None)]
    ):
        with collect_errors(errors):
            valid_layout = _find_layout(valid, layout.names, is_classification, *arguments)
            if any(valid_layout.iterate_entries()):
                return valid_layout
            raise DarknetError(valid, "none of its images were found", "add --images DIR")
    raise DarknetError(errors[-1].where, errors[-1].message, errors[-1].hint)


def _replace_valid_split(layout: Layout, valid_layout: Layout) -> Layout:
    """Return `layout` with the split of `valid_layout` that `eval` would use as its valid split."""
    split_names = [*valid_layout.splits, *valid_layout.lazy_splits]
    name = next(name for name in ("valid", "test", *split_names) if name in split_names)
    if valid_layout.names and not layout.names:
        message = (
            f"it has no class names, which matching its classes to {valid_layout.source} requires"
        )
        raise DarknetError(layout.source, message, "put its names in a classes.txt")
    listing = valid_layout.load_listing(name)
    entries = [
        replace(
            entry,
            annotation=read_annotation(entry, valid_layout.format),
            names=entry.names or valid_layout.names,
        )
        for entry in listing.entries
    ]
    # A warning that these images are not used would now be false.
    used_paths = {path for entry in entries for path in (entry.image_path, entry.image_path.parent)}
    used_locations = {path.resolve() for path in (*used_paths, valid_layout.source)}
    problems = [
        problem
        for problem in chain(layout.problems, valid_layout.problems)
        if "not used" not in problem.message or Path(problem.where).resolve() not in used_locations
    ]
    # An image of `valid_layout` may lie inside DATA, and must not be trained on.
    splits, resolve_directory = dict(layout.splits), cache(Path.resolve)
    valid_keys = {(resolve_directory(x.image_path.parent), x.image_path.name) for x in entries}
    for split in splits.keys() - {"valid", "test"}:
        if other_entries := [
            entry
            for entry in splits[split].entries
            if (resolve_directory(entry.image_path.parent), entry.image_path.name) not in valid_keys
        ]:
            splits[split] = replace(splits[split], entries=other_entries)
    layout = replace(
        layout,
        splits=splits | {"valid": Listing(entries, listing.problems)},
        lazy_splits={name: load for name, load in layout.lazy_splits.items() if name != "valid"},
        problems=problems,
    )
    layout.add_names(valid_layout.names or ())
    return layout


def open_dataset_for_graph(
    graph: Graph,
    data: PathLike | Dataset,
    names: NamesLike | None = None,
    **options: Unpack[DataOptions],
) -> Dataset:
    """Open `data` with the labels that `graph` needs: boxes, or one class for each image."""
    is_classifier = graph.softmax is not None
    dataset = open_dataset(data, names, for_classifier=is_classifier, **options)
    if isinstance(dataset.layout.format, PathFormat) != is_classifier:
        message = (
            f"it was opened as {dataset.format}, which is incompatible with {graph.config.source}"
        )
        raise DarknetError(dataset.source, message, "pass its path instead")
    return dataset


def open_datasets(
    graph: Graph, data: DataSources, names: NamesLike | None = None, **options: Unpack[DataOptions]
) -> list[Dataset]:
    """Apply `open_dataset_for_graph` to one data set or to a list of them."""
    if not (sources := list_sources(data)):
        raise DarknetError("data", "the list of data sets is empty")
    renames = options.get("rename") or {}
    options["rename"] = OptionalRenames(renames)  # one of the data sets must have each class
    datasets = [open_dataset_for_graph(graph, source, names, **options) for source in sources]
    if not isinstance(renames, OptionalRenames):
        check_old_names(
            renames, tuple(chain(*(dataset.original_names or () for dataset in datasets)))
        )
    return datasets


def list_sources(data: DataSources) -> list[PathLike | Dataset]:
    return list(data) if isinstance(data, list | tuple) else [data]


def describe_datasets(datasets: list[Dataset]) -> dict[str, Any]:
    """Return the fields of run.json with which `reopen_datasets` opens `datasets` again."""
    records = [serialize_options(dataset.options) for dataset in datasets]
    for record, dataset in zip(records, datasets, strict=True):
        if "rename" in record and dataset.layout.names:  # the model no longer has these names
            record["names"] = dataset.layout.names
    sources = [str(dataset.source.absolute()) for dataset in datasets]
    return {"data": sources if sources[1:] else sources[0]} | (
        {"data_options": records} if any(records) else {}
    )


def reopen_datasets(
    graph: Graph,
    run: Run,
    data: DataSources | None,
    names: NamesLike | None,
    options: DataOptions,
) -> list[Dataset]:
    """Open the data sets of `run` as it recorded them, or at their new locations `data`."""
    recorded = run.read_data_sources()
    sources = [source for source, _ in recorded] if data is None else list_sources(data)
    if not sources:
        raise DarknetError(run.record, "it names no data set", "pass DATA after the run directory")
    records = [record for _, record in recorded[: len(sources)]]
    datasets = []
    for source, record in zip_longest(sources, records):
        record = {} if isinstance(source, Dataset) else dict(record or {})
        source_names = record.pop("names", names)
        record |= {"rename": OptionalRenames(record.get("rename", {}))} | get_set_options(options)
        datasets.append(
            open_dataset_for_graph(graph, source, source_names, **cast(DataOptions, record))
        )
    return datasets
