"""The layout of a dataset: its files, before any image is opened or any box is validated."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.datasets.formats.annotation import (
    Annotation,
    PathFormat,
    SidecarFormat,
    TableFormat,
)
from darknet_py.models.names import Names, merge_names

IMAGES_HINT = "pass the directory of the images with --images DIR"


@dataclass(slots=True)
class Entry:
    """An image and its labels. It is unlabelled if `label_file` and `annotation` are both None."""

    image_path: Path
    label_file: Path | None = None
    annotation: Annotation | None = None  # set if the label file has already been read
    names: Names | None = None  # names of its class ids, if it has a separate class list
    # The image's labels in other formats, which must agree with these.
    alternatives: tuple[tuple[Entry, Layout], ...] = ()


@dataclass
class Listing:
    """The entries of one split."""

    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


@dataclass
class Layout:
    source: Path
    format: SidecarFormat | TableFormat | PathFormat
    splits: dict[str, Listing] = field(default_factory=dict)  # only "all" if there are no splits
    lazy_splits: dict[str, Callable[[], Listing]] = field(default_factory=dict)  # very large splits
    names: Names | None = None
    has_class_order: bool = True  # False if the labels name their classes but do not order them
    class_count: int | None = None  # `classes` of a .data file, used if there are no names
    category_ids: list[int] | None = None  # COCO's id of each class
    labelled_paths: set[Path] = field(default_factory=set)  # image paths
    unlabelled_paths: list[Path] = field(default_factory=list)  # images that are in no split
    has_image_lists: bool = False  # whether lists decide which images are used
    scored_tables: list[Path] = field(default_factory=list)  # of a model's detections
    problems: list[Problem] = field(default_factory=list)  # excluded files, with the reasons
    notes: list[str] = field(default_factory=list)  # how paths were resolved

    def load_listing(self, split: str) -> Listing:
        if split in self.lazy_splits:
            self.splits[split] = self.lazy_splits.pop(split)()
        return self.splits[split]

    def report_unused_files(self, files: Sequence[Path], message: str, hint: str = "") -> None:
        """Add one warning that counts and lists `files`, unless `files` is empty."""
        if files:
            locations = tuple(map(str, files))
            self.problems.append(Problem(locations[0], message, hint, repeats=locations[1:]))

    def add_names(self, names: Names) -> None:
        """Append those of `names` that the layout lacks. The ids of its classes stay."""
        if self.names and not set(names) <= set(self.names):
            self.names = merge_names([self.names, names])
            if len(self.names) != len(self.category_ids or ()):
                self.category_ids = None

    def iterate_entries(self) -> Iterator[Entry]:
        """Yield the entries of the splits that have been loaded."""
        for listing in self.splits.values():
            yield from listing.entries

    def report_unlabelled_images(self) -> None:
        for directory, image_count in Counter(
            path.parent for path in self.unlabelled_paths
        ).items():
            message = f"{image_count:,} of its images have no labels, and are not used"
            hint = "to train on an image as background, add an empty label for it"
            self.problems.append(
                Problem(str(directory), message, hint, group_key="unused directory")
            )


def read_annotation(entry: Entry, format: SidecarFormat | TableFormat | PathFormat) -> Annotation:
    if entry.annotation is not None:
        return entry.annotation
    if entry.label_file is None or not isinstance(format, SidecarFormat):
        return Annotation("")
    try:
        return format.read(entry.label_file)
    except DarknetError as error:
        return Annotation(f"{entry.label_file}:", problems=[error.problem])
