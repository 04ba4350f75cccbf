"""The layout of a classification dataset whose classes are in tables."""

from pathlib import Path

from darknet_py.datasets.formats.annotation import PathFormat
from darknet_py.datasets.formats.class_table import CLASS_TABLE_FORMATS
from darknet_py.datasets.formats.registry import detect_table_format
from darknet_py.datasets.layout.class_lists import resolve_class_names
from darknet_py.datasets.layout.image_directory import ImageDirectory
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.paths import PathFinder, find_search_root
from darknet_py.datasets.layout.schema import Layout
from darknet_py.datasets.layout.tables import build_directory_table_layout, build_table_layout
from darknet_py.models.names import Names


def find_class_table_layout(
    path: Path, index: FileIndex, images: ImageDirectory | None, names: Names | None
) -> Layout | None:
    """Return the layout of the table `path`, or of the tables under it; None if there is none."""
    directory = path if path.is_dir() else path.parent
    paths = PathFinder(index, find_search_root(directory, index), [], images)
    if path.is_dir():
        layouts = (
            build_directory_table_layout(path, paths, format) for format in CLASS_TABLE_FORMATS
        )
        layout = next(filter(None, layouts), None)
    else:
        format = detect_table_format(path, CLASS_TABLE_FORMATS)
        layout = build_table_layout(path, paths, format, {"all": [path]}) if format else None
    if layout:
        entries = list(layout.iterate_entries())
        resolve_class_names(layout, entries, index, directory, None, names)
        layout.names, layout.format = layout.names or names, PathFormat(layout.format.name)
        layout.report_unlabelled_images()
    return layout
