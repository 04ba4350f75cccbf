"""The arguments common to Darknet's commands: the .data file, the device and the model."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import PathLike
from darknet_py.base.overwrite_policy import reject_input_overwrite
from darknet_py.datasets.layout.descriptors import Descriptor, read_data_file, read_data_values
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.inference.detector import Detector
from darknet_py.media.drawing import require_display
from darknet_py.models.model import open_model
from darknet_py.models.names import Names, read_names
from darknet_py.nn.devices import get_gpu_device

STDIN_DESCRIPTOR = 0


def get_device(args: Namespace) -> str:
    gpu_index = args.gpus[0] if args.gpus else args.i
    return "cpu" if args.nogpu else "auto" if gpu_index is None else get_gpu_device(gpu_index)


def open_detector(args: Namespace) -> Detector:
    model = open_model(args.cfg, args.weights, args.data and read_data_names(args.data))
    for output_path in filter(None, (args.out, args.out_filename, args.json_file_output)):
        reject_input_overwrite(Path(output_path), [*model.files, *list_input_paths(args)])
    model = model.load_into_memory()
    graph = replace(model.graph, letter_box=True) if args.letter_box else model.graph
    return Detector(replace(model, graph=graph), device=get_device(args), precision="fp32")


def list_input_paths(args: Namespace) -> list[PathLike | int | None]:
    """Return the .data file, the files that it names, the image or video, and stdin."""
    input_paths: list[PathLike | int | None] = [args.data, args.input, STDIN_DESCRIPTOR]
    if args.data is None:
        return input_paths
    descriptor, path_finder = open_data_file(args.data)
    input_paths.append(descriptor.class_list.file if descriptor.class_list else None)
    for path_entry in chain(*descriptor.path_entries.values()):
        with suppress(DarknetError):  # stock .data files name lists that usually do not exist
            input_paths.append(descriptor.resolve_entry(path_entry, path_finder))
    return input_paths


def can_show_window(args: Namespace) -> bool:
    try:
        if not args.dont_show:
            require_display()
    except DarknetError as error:
        log.warning(
            "%s, so no window opens; -dont_show suppresses this warning", error.problem.message
        )
        return False
    return not args.dont_show


def open_data_file(data_path: Path) -> tuple[Descriptor, PathFinder]:
    path_finder = PathFinder(FileIndex(), data_path.parent, [])
    return read_data_file(data_path, path_finder), path_finder


def read_data_directory(data_path: Path, key: str) -> Path:
    """Return the directory for `key` (`backup` or `results`). Darknet's default is `key`."""
    path_entry = read_data_values(data_path).get(key)
    return Path(path_entry.text if path_entry else key)


def read_data_names(data_path: Path) -> Names | None:
    """Return the class names from the `names` key, or else a classifier's `labels` key."""
    (descriptor, path_finder), values = open_data_file(data_path), read_data_values(data_path)
    if descriptor.class_list:
        return descriptor.class_list.names
    return (
        read_names(descriptor.resolve_entry(values["labels"], path_finder))
        if "labels" in values
        else None
    )


def read_required_names(data_path: Path) -> Names:
    if names := read_data_names(data_path):
        return names
    raise DarknetError(
        data_path, "the class names are missing", "add a line such as names = obj.names"
    )


def read_data_integer(data_path: Path, key: str, default: int) -> int:
    if (entry := read_data_values(data_path).get(key)) is None:
        return default
    if not entry.text.isdecimal() or not int(entry.text):
        message = f"expected an integer > 0 for {key}, got {entry.text[:40]!r}"
        raise DarknetError(entry.location, message)
    return int(entry.text)


def get_label_format(data_path: Path, label_format: str = "yolo") -> str | None:
    """Return `label_format` if the data set has such labels. Darknet reads only the default."""
    from darknet_py.datasets.factory import open_dataset

    with suppress(DarknetError):
        open_dataset(data_path, format=label_format)
        return label_format
    return None


def create_unsupported_error(name: str) -> DarknetError:
    return DarknetError(name, "this is not supported", "docs/moving.md lists what is")
