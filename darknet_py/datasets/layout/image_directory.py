"""Finding images by name under the directory that the user passes as --images."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.layout.conventions import (
    count_common_parts,
    extract_group_tokens,
    normalize_name,
)
from darknet_py.datasets.layout.index import FileIndex, get_stem
from darknet_py.media.images import IMAGE_SUFFIXES


class ImageDirectory:
    def __init__(self, root: Path, index: FileIndex) -> None:
        if not root.is_dir():
            raise DarknetError(root, "expected a directory for --images")
        self.root = root
        self.paths = [
            path
            for directory in index.list_tree(root)
            for path in index.list_files(directory, *IMAGE_SUFFIXES)
        ]
        self._paths_by_name: dict[str, list[Path]] = defaultdict(list)  # also by stem
        for path in self.paths:
            self._paths_by_name[normalize_name(path.name)].append(path)
            self._paths_by_name[normalize_name(get_stem(path.name))].append(path)
        # If names repeat, the images are numbered per directory, and a name identifies nothing.
        self._numbered_directories: dict[tuple[str, ...], set[Path]] = defaultdict(set)
        for paths in self._paths_by_name.values():
            directories = {path.parent for path in paths}
            for directory in directories if len(directories) > 1 else ():
                tokens = extract_group_tokens(*directory.relative_to(root).parts)[::-1]
                self._numbered_directories[tokens].add(directory)

    def find_image(
        self, name: str, directory_names: Sequence[str], location: object
    ) -> Path | None:
        """Return the image with the file name or stem `name`, or None.

        Of several, the one whose directories end like `directory_names` is returned. Raise
        DarknetError at `location` if that leaves two.
        """
        candidates = self._paths_by_name.get(normalize_name(name), [])
        expected_tokens = extract_group_tokens(*directory_names)[::-1]
        if expected_directories := {
            directory
            for length in range(1, len(expected_tokens) + 1)
            for directory in self._numbered_directories.get(expected_tokens[:length], ())
        }:
            candidates = [path for path in candidates if path.parent in expected_directories]
        if len(candidates) < 2:
            return next(iter(candidates), None)

        def score_path(path: Path) -> tuple[int, bool]:
            tokens = extract_group_tokens(*path.absolute().parent.parts)[::-1]
            return count_common_parts([tokens, expected_tokens]), name in (path.name, path.stem)

        best_path, second_path, *_ = sorted(candidates, key=score_path, reverse=True)
        if score_path(best_path) == score_path(second_path):
            message = f"{name} matches both {best_path} and {second_path}"
            raise DarknetError(location, message, "pass the one directory with --images")
        return best_path
