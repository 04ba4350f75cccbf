"""The options that say how to read DATA, and how a run records them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from darknet_py.base.files import PathLike
from darknet_py.models.names import Names, find_name
from darknet_py.models.run_directory import Run


class DataOptions(TypedDict, total=False):
    """The keyword arguments of every function that takes a data set. `open_dataset` has details."""

    images: PathLike | None
    format: str | None
    valid: Any  # a path or a Dataset
    rename: Mapping[str, str] | None


def get_set_options(options: DataOptions) -> DataOptions:
    """Return the options that have a value. Raise TypeError for a keyword that is no option."""
    if unknown_keys := options.keys() - DataOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_keys)!r}")
    return cast(DataOptions, {key: value for key, value in options.items() if value})


def serialize_options(options: DataOptions) -> dict[str, Any]:
    """Return `options` as JSON values, with absolute paths."""
    record: dict[str, Any] = {**options}
    for key in record.keys() & {"images", "valid"}:
        record[key] = str(Path(getattr(record[key], "source", record[key])).absolute())
    return record | ({"rename": dict(record["rename"])} if "rename" in record else {})


def restore_options(
    run: Run | None,
    data: object,
    model_names: Names | None,
    options: DataOptions,
    split: str | None = None,
) -> tuple[Any, Any, DataOptions]:
    """Return `data`, its class names and `options`, completed with what `run` has recorded.

    The run's own data is read as it was in training. In other data, a class that the run has
    renamed is renamed again, unless the model has a class of the old name.
    """
    options = get_set_options(options)
    if not run or not isinstance(data, str | os.PathLike):
        return data, None, options
    renames: dict[str, str] = {}
    for source, recorded in run.read_data_sources():
        valid = None if split else recorded.get("valid")  # a `split` is one of its own
        paths = [Path(path).resolve() for path in (source, valid) if path]
        if Path(data).resolve() in paths:
            names = recorded.pop("names", None) or run.get_data_names(model_names)
            return (
                data if Path(data).resolve() == paths[0] else source,
                names,
                cast(DataOptions, recorded | options),
            )
        renames |= recorded.get("rename", {})
    renames = {
        old: new for old, new in renames.items() if find_name(old, model_names or ()) is None
    }
    return data, None, cast(DataOptions, {"rename": OptionalRenames(renames)} | options)


class OptionalRenames(dict[str, str]):
    """Renames whose old names need not be classes of the data set."""
