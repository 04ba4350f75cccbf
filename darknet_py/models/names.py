"""Class names: reading them, comparing them, and using them in file names."""

import ntpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from darknet_py.base.atomic_write import generate_numbered_paths, write_text
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PADDING, PathLike, read_rows
from darknet_py.base.overwrite_policy import check_replaceable
from darknet_py.network import limits
from darknet_py.network.config import BUNDLED_NAME_LISTS, get_bundled_path
from darknet_py.network.file_types import FileType, detect_file_type

type Names = tuple[str, ...]
YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_FILE_HINT = "pass a file with one name per line"

# Darknet keeps Pascal VOC's spelling of these COCO classes.
_SYNONYMS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def read_names(source: PathLike | Iterable[str], class_count: int | None = None) -> Names:
    """Read class names.

    Args:
        source: A list, a file with one name per line, a data.yaml, or "coco" or "voc".
        class_count: The expected number of names, which decides whether a blank line is a class.
    """
    if not isinstance(source, str | Path) and isinstance(source, Iterable):
        return clean_names(_order_names(source, "names"))
    path = Path(source)
    if str(source) in BUNDLED_NAME_LISTS and not path.is_file():
        path = get_bundled_path(str(source), ".names")
    if path.suffix.lower() in YAML_SUFFIXES:
        from darknet_py.base.yaml_files import read_yaml

        rows = list(enumerate(_order_names(read_yaml(path).get("names", []), path), 1))
    else:
        # A class may be called `[net]` or `a.jpg`, so these files are not judged by content.
        is_names_file = path.suffix.lower() == ".names" or path.name.lower() == "classes.txt"
        if not is_names_file and (file_type := detect_file_type(path)) not in (None, FileType.TEXT):
            raise DarknetError(
                path, f"expected a list of class names, got {file_type}", _NAMES_FILE_HINT
            )
        rows = read_rows(path, 100 * limits.MAX_CLASSES)
    for line_number, name in rows:
        if re.search(r"[\x00-\x08\ud800-\udfff]", name):
            raise DarknetError(
                f"{path}:{line_number}",
                "the class name is not UTF-8 text",
                "save the file as UTF-8",
            )
        if not name:
            raise DarknetError(path, "a class name is empty", "give each class a name")
    if not rows:
        raise DarknetError(path, "the file contains no class names", _NAMES_FILE_HINT)
    return clean_names(_resolve_blank_lines(dict(rows), class_count, path))


def _resolve_blank_lines(rows: dict[int, str], class_count: int | None, path: Path) -> Names:
    """Return the names in `rows`, which maps 1-based line numbers to non-blank lines.

    Darknet counts a blank line as a class, and other tools skip it. Raise DarknetError if neither
    `class_count` nor double spacing resolves the ambiguity.
    """
    last_line = max(rows)
    is_double_spaced = not any(line + 1 in rows for line in rows)
    if class_count == last_line:
        return tuple(rows.get(line, str(line - 1)) for line in range(1, last_line + 1))
    if len(rows) in (last_line, class_count) or is_double_spaced:
        return tuple(rows.values())
    blank_line = next(line for line in range(1, last_line) if line not in rows)
    next_line = min(line for line in rows if line > blank_line)
    message = (
        f"this line is blank, so {rows[next_line]} is class {next_line - 1} in Darknet, "
        f"and class {blank_line - 1} in tools that skip blank lines"
    )
    raise DarknetError(f"{path}:{blank_line}", message, "delete the line, or write a name on it")


def write_names(path: Path, names: Names) -> None:
    write_text(path, "".join(f"{name}\n" for name in clean_names(names)))


def clean_names(names: Iterable[object]) -> Names:
    """Return `names` as a names file stores them: each one non-empty line of UTF-8 text."""
    texts = (str(name).encode("utf-8", "backslashreplace").decode() for name in names)
    return tuple(
        re.sub(r"[\x00-\x08\n-\r]+", " ", text).strip(PADDING) or str(class_id)
        for class_id, text in enumerate(texts)
    )


def _order_names(names: object, location: object) -> Names:
    """Return `names`, a list or a mapping from class id to name, in class id order."""
    if isinstance(names, Mapping):
        names_by_id = {str(class_id): name for class_id, name in names.items()}
        names = [names_by_id.get(class_id) for class_id in create_numeric_names(len(names_by_id))]
    is_ordered = isinstance(names, Iterable) and not isinstance(names, str | set | frozenset)
    entries = list(names) if is_ordered else [None]  # type: ignore[call-overload]
    if any(name is None or isinstance(name, list | dict) for name in entries):
        raise DarknetError(location, "names must be a list, or a mapping from 0, 1, 2... to names")
    return tuple(map(str, entries))


def create_numeric_names(class_count: int) -> Names:
    return tuple(map(str, range(class_count)))


@lru_cache(4096)
def normalize_class_name(name: str) -> str:
    """Return the canonical form of `name`, which is equal for "Potted plant" and "pottedplant"."""
    # A separator between digits, and a minus sign at either end, are part of the name.
    words = re.sub(r"(?<=\d)[\s_-]+(?=\d)", "\0", unicodedata.normalize("NFC", name).casefold())
    normalized_name = re.sub(r"[\s_]|(?<=.)-(?=.)", "", words.strip())
    return _SYNONYMS.get(normalized_name, normalized_name)


def find_name(name: str, names: Names) -> int | None:
    """Return the index of `name` in `names`, preferring an exact match to a normalized one."""
    if name in names:
        return names.index(name)
    normalized_name = normalize_class_name(name)
    return next(
        (
            index
            for index, candidate in enumerate(names)
            if normalize_class_name(candidate) == normalized_name
        ),
        None,
    )


def merge_names(name_lists: Iterable[Names]) -> Names:
    """Return the first list, extended by each later name that matches none of the earlier lists."""
    merged, *remaining_lists = name_lists
    for names in remaining_lists:
        merged += tuple(name for name in dict.fromkeys(names) if find_name(name, merged) is None)
    return merged


def find_class_ids(requested_names: Names, names: Names) -> list[int] | None:
    """Return the index in `names` of each requested name, or None if any is missing.

    Equal lists map index to index, even if they contain a duplicate name.
    """
    indices = (
        range(len(names))
        if requested_names == names
        else [find_name(name, names) for name in requested_names]
    )
    class_ids = [index for index in indices if index is not None]
    return class_ids if len(class_ids) == len(requested_names) else None


def format_name_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` names for a message, and append the number of omitted ones."""
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count} more" if names[max_count:] else ""
    )


@lru_cache(4)
def create_file_names(names: Names) -> dict[str, str]:
    """Map each class name to a path component that is valid and unique on every file system."""
    file_names: dict[str, str] = {}
    used_keys = set()  # Windows and macOS ignore case, and macOS also the Unicode normal form
    # A name that is already valid is assigned first, so that it is kept.
    for name in sorted(dict.fromkeys(names), key=lambda name: _sanitize_file_name(name) != name):
        for path in generate_numbered_paths(Path(_sanitize_file_name(name))):
            if (key := unicodedata.normalize("NFC", path.name.casefold())) not in used_keys:
                used_keys.add(key)
                file_names[name] = path.name
                break
    return file_names


def _sanitize_file_name(name: str) -> str:
    """Return `name` as a path component of about 60 characters at most, also valid on Windows."""
    file_name = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$', "_", name[:60])
    return f"_{file_name}" if not file_name or ntpath.isreserved(file_name) else file_name


def check_names_file(path: Path, names: Names | None, class_count: int) -> None:
    """Raise DarknetError if `path` exists and differs from `names`.

    Without `names`, only the number of names in the file is compared with `class_count`.
    """
    check_replaceable(
        path,
        lambda _: (
            read_names(path, class_count) == names
            if names
            else len(read_names(path, class_count)) == class_count
        ),
        message="the file exists, and its class names differ from the model's",
        hint="move it, or choose another output name",
    )
