"""Naming conventions: the split and the image group that a directory or file name identifies."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Tokens that identify the type of a directory's files, not a group of images.
_IMAGE_TOKEN = r"(?:jpe?g|png)?(?:images?|imgs?)|jpe?gs?|pngs?|pictures?|pics?|photos?"
_LABEL_TOKEN = r"labels?|annotations?|annots?|annos?|anns?|xmls?|txts?|jsons?|b?box(?:es)?|gt"
_NEUTRAL_TOKEN = r"data(?:set)?|set|obj|yolo|voc|darknet|coco|instances|default|files"
_GENERIC_TOKEN = f"{_IMAGE_TOKEN}|{_LABEL_TOKEN}|{_NEUTRAL_TOKEN}"
# Also matches compounds such as trainset.
_SPLIT_TOKEN = re.compile(f"(?:{_GENERIC_TOKEN})?({'|'.join(_SPLIT_ALIASES)})(?:{_GENERIC_TOKEN})?")


def normalize_name(name: str) -> str:
    """Return `name` in NFC and lower case, as Windows and macOS compare file names."""
    return unicodedata.normalize("NFC", name).lower()


def _tokenize_name(name: str) -> list[str]:
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", normalize_name(spaced_name))


@lru_cache(4096)
def _extract_name_tokens(name: str) -> tuple[str, ...]:
    tokens = [token for token in _tokenize_name(name) if not re.fullmatch(_GENERIC_TOKEN, token)]
    return tuple(
        _SPLIT_ALIASES[match[1]] if (match := _SPLIT_TOKEN.fullmatch(token)) else token
        for token in tokens
    )


def extract_group_tokens(*names: str) -> tuple[str, ...]:
    """Return the tokens of `names` that distinguish one group of images from another.

    Validation_Images and labels/val both give ("valid",); JPEGImages and Annotations give ().
    """
    return tuple(token for name in names for token in _extract_name_tokens(name))


def parse_split_name(name: str) -> str | None:
    """Return "train", "valid" or "test" for a directory name, file name or key, or else None."""
    split_names = set(extract_group_tokens(name)) & set(_SPLIT_ALIASES.values())
    return split_names.pop() if len(split_names) == 1 else None


def extract_non_split_tokens(name: str) -> tuple[str, ...]:
    """Return the group tokens of `name`, excluding split names and numbers.

    train2017 gives (), and test_tube gives ("tube",).
    """
    return tuple(
        token
        for token in extract_group_tokens(name)
        if token not in _SPLIT_ALIASES and not token.isdecimal()
    )


def count_common_parts(paths: Sequence[tuple[str, ...]]) -> int:
    """Return the number of leading components that all `paths` have in common."""
    return len(os.path.commonprefix(paths))  # noqa: RUF071 (compares components)


def get_parts_below(root: Path, path: Path) -> tuple[str, ...]:
    """Return the components of `path` after its common prefix with `root`."""
    path_parts, root_parts = path.absolute().parts, root.absolute().parts
    return path_parts[count_common_parts([path_parts, root_parts]) :]


def is_image_directory_name(directory: Path) -> bool:
    return any(re.fullmatch(_IMAGE_TOKEN, token) for token in _tokenize_name(directory.name))


def is_label_directory_name(directory: Path) -> bool:
    return any(re.fullmatch(_LABEL_TOKEN, token) for token in _tokenize_name(directory.name))


def list_enclosing_directories(directory: Path) -> list[Path]:
    """Return `directory`, and the parent of each layout directory such as images/train."""
    directories = [directory]
    for ancestor in (directory.absolute(), *directory.absolute().parents):
        is_layout_directory = (
            is_image_directory_name(ancestor)
            or is_label_directory_name(ancestor)
            or parse_split_name(ancestor.name)
        )
        if extract_non_split_tokens(ancestor.name) or not is_layout_directory:
            break
        directories.append(ancestor.parent)
    return directories


def is_background_directory(directory: Path) -> bool:
    """Return whether the name of `directory` states that its images contain no objects."""
    pattern = r"(backgrounds?|negatives?|bg|empty)(.?(images|samples))?"
    return bool(re.fullmatch(pattern, directory.absolute().name, re.IGNORECASE))
