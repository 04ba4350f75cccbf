"""What a model records of its training images: their hashes and their scale.

A run directory and a converted .weights file have it as a JSON file. A .pt and an .onnx file embed
it. It contains no paths, since exports are published.
"""

import json
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from darknet_py.base.atomic_write import is_stream, write_text
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import (
    MALFORMED_JSON_ERRORS,
    check_format_version,
    compute_sha256,
    read_json,
    read_rows,
)
from darknet_py.models.run_directory import Run, find_run
from darknet_py.network.config import Config
from darknet_py.network.graph import Graph, build_graph

FORMAT = 1
HASH_LENGTH = 16  # hex digits of an image's SHA-256
SIDECAR_SUFFIX = ".training.json"
MAX_MEASURED_IMAGES = 50  # of a run that has no metadata file


@dataclass(frozen=True)
class TrainingMetadata:
    image_hashes: tuple[str, ...] = ()  # including those of the models that it was trained from
    scale: tuple[float, float] | None = None  # image pixels per input pixel, in x and y
    large_object_size: float | None = None  # the 99th percentile of longer sides, in image pixels

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, document: Any, path: Path) -> Self:
        try:
            check_format_version(path, document["format"], FORMAT)
            scale, size = document["scale"], document["large_object_size"]
            if not all(0 < value < math.inf for value in [*(scale or ()), size or 1]):
                raise ValueError("expected a finite, positive scale and size")
            return cls(
                tuple(map(str, document["image_hashes"])),
                scale and (float(scale[0]), float(scale[1])),
                size and float(size),
            )
        except MALFORMED_JSON_ERRORS as error:
            raise DarknetError(path, f"the training metadata is corrupt: {error!r}") from error

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_dict(), indent=0))


def shorten_hashes(digests: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({digest[:HASH_LENGTH] for digest in digests}))


def compute_scale(image_sizes: Sequence[tuple[int, int]], graph: Graph) -> tuple[float, float]:
    """Return the median factors by which images of these (width, height) shrink to the input."""
    factors = [(width / graph.input.w, height / graph.input.h) for width, height in image_sizes]
    if graph.letter_box:
        factors = [(max(pair), max(pair)) for pair in factors]
    x_factors, y_factors = zip(*factors, strict=True)
    return statistics.median(x_factors), statistics.median(y_factors)


def read_metadata_file(weights_path: Path) -> TrainingMetadata | None:
    """Return the metadata in the sidecar file of a .weights file, or else in its run directory."""
    path = weights_path.with_suffix(SIDECAR_SUFFIX)
    if not path.is_file() and (run := find_run(weights_path.parent)):
        path = run.training_metadata
    return TrainingMetadata.from_dict(read_json(path), path) if path.is_file() else None


def get_metadata_writers(
    metadata: TrainingMetadata, weights_path: Path
) -> dict[Path, Callable[[Path], None]]:
    """Return the writer of a .weights file's sidecar file, for `write_files`.

    For empty `metadata` it writes nothing, which removes the sidecar of the overwritten weights.
    """
    writer = (lambda _: None) if metadata == TrainingMetadata() else metadata.save
    return {} if is_stream(weights_path) else {weights_path.with_suffix(SIDECAR_SUFFIX): writer}


def read_run_metadata(run: Run | None, descendants: tuple[Path, ...] = ()) -> TrainingMetadata:
    """Return the metadata of `run`. Without its file, derive it from its images and its parent."""
    if run and run.training_metadata.is_file():
        return TrainingMetadata.from_dict(read_json(run.training_metadata), run.training_metadata)
    if not run or not run.image_lists[0].is_file():
        return TrainingMetadata()
    from darknet_py.media.images import inspect_image

    paths = [path for _, text in read_rows(run.image_lists[0]) if (path := Path(text)).is_file()]
    digests = (
        run.read_image_hashes()[0] if run.image_hashes.exists() else map(compute_sha256, paths)
    )
    sizes = []
    for path in paths[:: len(paths) // MAX_MEASURED_IMAGES + 1]:
        with suppress(DarknetError):
            sizes.append(inspect_image(path).size)
    scale = compute_scale(sizes, build_graph(Config.read(run.cfg))) if sizes else None
    parent_path = (run.read_record().get("started_from") or {}).get("path")
    parent = find_run(Path(parent_path).parent) if parent_path else None
    lineage = (*descendants, run.directory.resolve())
    if parent and parent.directory.resolve() not in lineage:
        digests = [*digests, *read_run_metadata(parent, lineage).image_hashes]
    return TrainingMetadata(shorten_hashes(digests), scale)
