"""The `cfg` command: writing a cfg for custom classes or data."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Unpack

from darknet_py.base.atomic_write import write_files
from darknet_py.base.errors import DarknetError, log, report_problems
from darknet_py.base.files import PathLike
from darknet_py.base.overwrite_policy import back_up_file, has_content
from darknet_py.datasets.options import DataOptions
from darknet_py.models.model import read_checked_names
from darknet_py.models.names import Names, check_names_file, read_names, write_names
from darknet_py.models.resolver import ModelSource, NamesLike, find_model
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_classes, set_keys
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.sizes import Size


def write_cfg(
    model: ModelSource,
    out: PathLike,
    *,
    classes: int | None = None,
    names: NamesLike | None = None,
    data: PathLike | None = None,
    size: Size | None = None,
    settings: Mapping[str, object] | None = None,
    **data_options: Unpack[DataOptions],
) -> Config:
    """Write an edited copy of a model's cfg, and a sibling .names file if there are class names.

    The `filters` before each head always match the class count.

    Args:
        model: A bundled name, a model's file or a run directory.
        out: The .cfg file to write. An existing file with other content is backed up.
        classes: The class count. The default is that of `names` or `data`, or else the model's.
        names: Class names, or a file of them.
        data: A data set to fit the classes, the anchors and the schedule to.
        size: The input size, in place of the cfg's.
        settings: Cfg keys that are set last, as by `cfg --set`.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The cfg that was written.

    Raises:
        DarknetError: An argument, the model or the data is invalid, or an existing .names file
            conflicts with the classes.
    """
    if classes is not None and classes < 1:
        raise DarknetError("classes", f"expected at least 1, got {classes}")
    config = find_model(model, size=size).config
    class_names = None if names is None else read_names(names)
    if data is not None:
        from darknet_py.datasets.factory import open_dataset_for_graph
        from darknet_py.training.recipe import fit_to_data

        dataset = open_dataset_for_graph(
            build_graph(set_classes(config)), data, class_names, **data_options
        )
        split = dataset.load_split(dataset.main_split)
        report_problems(split.problems)
        class_names = dataset.names if "rename" in dataset.options else class_names or dataset.names
        config = fit_to_data(
            config,
            split.samples,
            len(class_names or ()) or dataset.class_count,
            None,
            settings,
            names=class_names,
        )
    config = set_classes(config, classes or (len(class_names) if class_names else None))
    graph = build_graph(set_keys(config, settings or {}))
    report_problems(graph.problems)
    save_cfg(graph, read_checked_names(class_names, graph), Path(out))
    return graph.config


def save_cfg(graph: Graph, names: Names | None, path: Path) -> None:
    """Write the cfg to `path`, and `names` to a sibling .names file.

    An existing cfg is backed up, because weights in any directory may depend on it.
    """
    if path.suffix.lower() != ".cfg":
        raise DarknetError(path, "the output path must end in .cfg")
    names_path = path.with_suffix(".names")
    check_names_file(names_path, names, graph.classes)
    if backup_path := back_up_file(path, graph.config.encode()):
        log.warning(
            "%s: the previous cfg is backed up as %s; weights trained with it still need it",
            path,
            backup_path.name,
        )
    writers: dict[Path, Callable[[Path], None]] = {path: graph.config.save}
    if names and not has_content(names_path):
        writers[names_path] = partial(write_names, names=names)
    write_files(writers)
