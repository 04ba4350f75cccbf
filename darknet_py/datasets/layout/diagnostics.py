"""Errors that identify an input that is not a readable dataset."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from darknet_py.base.errors import DarknetError, Problem, report_problems
from darknet_py.datasets.formats.registry import SIDECAR_FORMATS, is_in_format
from darknet_py.datasets.formats.unsupported import detect_unsupported_labels, has_box_keywords
from darknet_py.datasets.formats.yolo import YOLO
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.schema import IMAGES_HINT, Listing
from darknet_py.media.images import IMAGE_SUFFIXES


class NoLabelsError(DarknetError):
    """The source has only unlabelled images or is empty: it has no unreadable label files."""


def raise_missing_labels(source: Path, index: FileIndex, listings: dict[str, Listing]) -> NoReturn:
    """Raise the DarknetError that explains why `source` has no readable labels."""
    problems = [problem for listing in listings.values() for problem in listing.problems]
    listed_paths = [entry.image_path for listing in listings.values() for entry in listing.entries]
    if problems and not listed_paths:
        report_problems(replace(problem, fatal=True) for problem in problems)
    directories = (
        index.list_tree(source)
        if source.is_dir()
        else sorted({path.parent for path in listed_paths})
    )
    files = [file for directory in directories for file in index.list_files(directory, "")]
    image_paths = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
    image_stems = {image_path.stem for image_path in image_paths}
    unlabelled_error = None  # for a file in an unsupported format that may not contain labels
    row_problems: list[Problem] = []  # for text files that are named like labels
    # Files with the stem of an image come first, because they are almost certainly labels.
    for file in sorted(
        set(files) - set(image_paths),
        key=lambda file: (file.stem not in image_stems, "submission" in file.name, file),
    ):
        if format := next(
            (candidate for candidate in SIDECAR_FORMATS if is_in_format(file, candidate)), None
        ):
            hint = IMAGES_HINT
            raise DarknetError(file, f"no image was found for these {format.name} labels", hint)
        if error := detect_unsupported_labels(file):
            if has_box_keywords(file):
                raise error
            unlabelled_error = unlabelled_error or NoLabelsError(
                file, error.problem.message, error.problem.hint
            )
        if file.stem in image_stems and file.suffix.lower() == YOLO.suffix and not row_problems:
            row_problems = YOLO.read(file).problems
    report_problems(row_problems)
    if unlabelled_error:
        raise unlabelled_error
    if not image_paths:
        raise NoLabelsError(
            source,
            "no images were found",
            "pass the directory that contains the labels, and that of the images with --images",
        )
    hint = "add NAME.txt (YOLO) or NAME.xml (Pascal VOC) for each image, or a COCO or CSV file"
    hint += "; if the labels are elsewhere, pass those as DATA and this directory with --images"
    hint += "; if the images contain no objects, name their directory `background`"
    hint += "; if its subdirectories are classes, pass a classifier such as darknet53 as MODEL"
    raise NoLabelsError(
        source, f"no labels were found for its {len(listed_paths or image_paths)} images", hint
    )


def create_not_dataset_error(file: Path) -> DarknetError:
    if file.name.lower().endswith(IMAGE_SUFFIXES):
        return DarknetError(file, "expected a dataset, got one image", "pass the dataset directory")
    if format := next(
        (candidate for candidate in SIDECAR_FORMATS if is_in_format(file, candidate)), None
    ):
        return DarknetError(
            file,
            f"expected a dataset, got the {format.name} labels of one image",
            "pass its directory",
        )
    hint = "pass a .data file, a data.yaml, a list, a COCO or CSV file, or the dataset directory"
    return detect_unsupported_labels(file) or DarknetError(file, "this is not a dataset", hint)
