"""The manifest of a run's training and validation images, and matching it to samples."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path

import numpy as np

from darknet_py.base.atomic_write import write_files, write_text
from darknet_py.base.errors import log
from darknet_py.base.files import (
    compute_sha256,
    read_rows,
)
from darknet_py.base.parallel import get_core_count, map_ordered
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.layout.conventions import count_common_parts
from darknet_py.datasets.samples import BoxType, Sample
from darknet_py.models import run_directory
from darknet_py.models.model import Model
from darknet_py.models.run_directory import Run
from darknet_py.models.training_metadata import (
    HASH_LENGTH,
    TrainingMetadata,
    compute_scale,
    shorten_hashes,
)
from darknet_py.network.graph import Graph
from darknet_py.yolo.boxes import get_sizes

type SampleMatches = list[Sample | None]  # for each row of an image list


def write_image_lists(train: list[Sample], valid: list[Sample], run: Run) -> None:
    """Write the two splits as Darknet image lists, with one absolute path per row."""
    # A line break in a file name is replaced. Such an image is found again by its hash.
    texts = (
        "".join(re.sub("[\r\n]", "?", str(sample.image.absolute())) + "\n" for sample in samples)
        for samples in (train, valid)
    )
    pairs = zip(run.image_lists, texts, strict=True)
    write_files({path: partial(write_text, text=text) for path, text in pairs})


def write_split_manifest(train: list[Sample], valid: list[Sample], run: Run) -> None:
    """Write the image lists, and the SHA-256 of each row's image to `run.image_hashes`."""
    write_image_lists(train, valid, run)
    digests = {
        name: hash_samples(samples) for name, samples in (("train", train), ("valid", valid))
    }
    write_text(run.image_hashes, json.dumps({"format": run_directory.FORMAT, **digests}, indent=0))


def describe_training(
    samples: list[Sample], graph: Graph, parent: TrainingMetadata
) -> TrainingMetadata:
    """Return the metadata of a model that starts from `parent`'s and is trained on `samples`."""
    boxes = np.concatenate([sample.boxes[sample.box_type == BoxType.OBJECT] for sample in samples])
    # The heads that --keep-classes froze were trained on objects of other sizes.
    has_object_sizes = len(boxes) and graph.heads == graph.trainable_heads
    return TrainingMetadata(
        shorten_hashes([*parent.image_hashes, *hash_samples(samples)]),
        compute_scale([(sample.width, sample.height) for sample in samples], graph),
        float(np.percentile(get_sizes(boxes).max(1), 99)) if has_object_sizes else None,
    )


def find_recorded_samples(run: Run, pool: list[Sample]) -> tuple[SampleMatches, SampleMatches]:
    """Return the sample in `pool` for each row of the run's two lists, even if it has moved."""
    image_lists = _read_image_lists(run)
    train, valid = _match_by_path(image_lists, pool)
    if not run.image_hashes.exists():
        return train, valid
    digest_by_path = {
        sample.image: digest for sample, digest in zip(pool, hash_samples(pool), strict=True)
    }
    sample_by_digest = {digest_by_path[sample.image]: sample for sample in pool}

    def match_by_digest(path: Path, sample: Sample | None, digest: str) -> Sample | None:
        if sample and digest_by_path[sample.image] == digest:
            return sample
        modified_sample = sample if sample and sample.image.absolute() == path else None
        return sample_by_digest.get(digest, modified_sample)

    digest_lists = run.read_image_hashes()
    if list(map(len, image_lists)) != list(map(len, digest_lists)):  # the user edited the lists
        return train, valid
    train, valid = (
        list(map(match_by_digest, *columns, strict=True))
        for columns in zip(image_lists, (train, valid), digest_lists, strict=True)
    )
    return train, valid


def get_training_hashes(model: Model, dataset: Dataset) -> tuple[str, ...]:
    """Return the hashes of a model's training images. A run without any is matched to `dataset`."""
    hashes, run = model.training_metadata.image_hashes, model.run
    if hashes or not run or not all(path.is_file() for path in run.image_lists):
        return hashes
    pool = [sample for name in dataset.split_names for sample in dataset.split(name).samples]
    return shorten_hashes(hash_samples(_find_moved_training_samples(run, pool)))


def find_training_images(samples: list[Sample], training_hashes: Iterable[str]) -> set[Path]:
    """Return the image paths of the `samples` that have one of the shortened `training_hashes`."""
    if not (hashes := set(training_hashes)):
        return set()
    pairs = zip(samples, hash_samples(samples), strict=True)
    return {sample.image for sample, digest in pairs if digest[:HASH_LENGTH] in hashes}


def _find_moved_training_samples(run: Run, pool: list[Sample]) -> list[Sample]:
    """Return the training samples of a run without hashes, if `pool` is its data set, moved."""
    image_lists = _read_image_lists(run)
    train, valid = _match_by_path(image_lists, pool)
    matches = [sample for sample in train if sample]
    if not matches:
        return []
    root_depth = _compute_root_depth(image_lists)
    suffix = image_lists[0][0].parts[root_depth - 1 :]  # includes the root directory's name
    if all(train + valid) and matches[0].image.absolute().parts[-len(suffix) :] == suffix:
        return matches
    log.warning(
        "%s lists %d images of the same names as these, but those files no longer exist, "
        "so all images are evaluated\n"
        "hint: if they are the same images, the metrics are too high; move them back",
        run.image_lists[0],
        len(matches),
    )
    return []


def _match_by_path(
    image_lists: list[list[Path]], pool: list[Sample]
) -> tuple[SampleMatches, SampleMatches]:
    """Match rows to samples by their path relative to the common root directory of the rows."""
    root_depth = _compute_root_depth(image_lists)
    samples_by_suffix: dict[tuple[str, ...], dict[Path, Sample]] = defaultdict(dict)
    for part_count in {len(path.parts) - root_depth for paths in image_lists for path in paths}:
        for sample in pool:
            path = sample.image.absolute()
            samples_by_suffix[path.parts[-part_count:]][path] = sample

    def find_sample(path: Path) -> Sample | None:
        candidates = samples_by_suffix.get(path.parts[root_depth:], {})
        return next(iter(candidates.values())) if len(candidates) == 1 else candidates.get(path)

    train, valid = ([find_sample(path) for path in paths] for paths in image_lists)
    return train, valid


def _compute_root_depth(image_lists: list[list[Path]]) -> int:
    return count_common_parts([path.parts[:-1] for paths in image_lists for path in paths])


def _read_image_lists(run: Run) -> list[list[Path]]:
    return [[Path(text) for _, text in read_rows(path)] for path in run.image_lists]


def hash_samples(samples: list[Sample]) -> list[str]:
    return hash_files([sample.image for sample in samples])


def hash_files(paths: Sequence[Path]) -> list[str]:
    """Return each file's SHA-256, cached by path, size and modification time."""
    stats = ((path, path.stat()) for path in paths)
    keys = [(os.fspath(path.absolute()), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
    chunks = batched(keys, 256, strict=False)
    digest_chunks = map_ordered(
        lambda chunk: [_hash_file(*key) for key in chunk], chunks, get_core_count()
    )
    return [digest for chunk in digest_chunks for digest in chunk]


@lru_cache(2**20)
def _hash_file(path: str, size: int, mtime_ns: int) -> str:
    return compute_sha256(Path(path))
