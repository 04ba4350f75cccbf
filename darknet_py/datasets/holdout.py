"""The only module that decides which images are trained on and which are evaluated.

1. An image of a test split, or a copy of one, is never trained on.
2. A data set's valid split is used, without any copies of training images.
3. Without a valid split, 15% of the images are held out: still images by their SHA-256, so that
   adding images reassigns no others, and a video's last frames, as adjacent frames are similar.
   Single images then change sides if a class has no training image, or no object is held out.
   For a video that `shrink` labels itself, `assign_video_frame` holds out every fifth segment.
4. An existing run keeps the split that it recorded (see split_manifest.py).
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from darknet_py.base.errors import DarknetError, Problem, log, report_problems
from darknet_py.datasets.checks import NoBoxesProblem
from darknet_py.datasets.class_mapping import concat_splits
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.layout.conventions import parse_split_name
from darknet_py.datasets.layout.schema import Listing
from darknet_py.datasets.samples import BoxType, Sample, Split, has_objects
from darknet_py.datasets.split_manifest import (
    find_recorded_samples,
    find_training_images,
    get_training_hashes,
    hash_files,
    hash_samples,
)
from darknet_py.media.jpeg import read_frame_comment
from darknet_py.media.output_manifest import read_manifest
from darknet_py.models.model import Model
from darknet_py.models.run_directory import Run

HOLDOUT_FRACTION = 0.15
MAX_HOLDOUT_COUNT = 2000
MIN_IMAGES_TO_SPLIT = 20
VIDEO_SEGMENT_COUNT, HOLDOUT_SEGMENT_PERIOD = 20, 5


@dataclass(frozen=True)
class Holdout:
    """The training and validation splits of a run, which have the same classes."""

    train: Split
    valid: Split
    is_valid_trained_on: bool = False  # no other images exist, so the metrics are too high

    @property
    def combined(self) -> Split:
        """The samples and the problems of both splits."""
        train, valid = self.train, self.valid
        return replace(
            train, samples=train.samples + valid.samples, problems=train.problems + valid.problems
        )


def split_for_training(datasets: Sequence[Dataset]) -> Holdout:
    """Return the holdout for a new run. Raise DarknetError if the data cannot be trained on."""
    holdout = create_holdout(*datasets)
    report_problems(holdout.combined.problems)
    if not has_objects(holdout.train.samples):
        raise DarknetError(holdout.train.source, "the data set has no boxes to train on")
    return holdout


def create_holdout(*datasets: Dataset) -> Holdout:
    """Split one data set, or several that are concatenated, by rules 1 to 3."""
    train, valid = _load_splits(datasets[0]) if len(datasets) == 1 else _concat_holdouts(datasets)
    test_listings = _load_test_listings(datasets)
    problems = [
        problem for listing in test_listings for problem in listing.problems if problem.fatal
    ]
    test_paths = [entry.image_path for listing in test_listings for entry in listing.entries]
    samples = exclude_duplicates(train.samples, test_paths, "test", "trained on", problems)
    if train.samples and not samples:
        message = "every training image is also in the test split, which is never trained on"
        problems.append(Problem(str(train.source), message, "remove the test split", fatal=True))
    train = replace(train, samples=samples, problems=train.problems + problems)
    if valid is None:
        return _split_by_content(train)
    return Holdout(train, *_exclude_training_images(valid, [sample.image for sample in samples]))


def restore_holdout(datasets: Sequence[Dataset], run: Run) -> Holdout:
    """Return the splits that `run` recorded, in their order, although the data may have changed."""
    dataset = datasets[0]
    splits = (
        [create_holdout(*datasets).combined]
        if datasets[1:]
        else [
            dataset.load_split(name)
            for name in dataset.split_names
            if name in (dataset.training_split, "valid")
        ]
    )
    report_problems(problem for split in splits for problem in split.problems)
    pool = [sample for split in splits for sample in split.samples]
    matches = find_recorded_samples(run, pool)
    if not all(map(all, matches)) and not datasets[1:] and "test" in dataset.split_names:
        splits.append(dataset.split("test"))  # the data set has been split again since the run
        matches = find_recorded_samples(run, pool + splits[-1].samples)
    for path, rows in zip(run.image_lists, matches, strict=True):
        if missing_count := sum(sample is None for sample in rows):
            message = f"{missing_count} of its {len(rows)} images are not in the data set"
            report_problems([Problem(str(path), message, fatal=missing_count >= len(rows) / 2)])
    train, valid = (replace(splits[0], samples=list(filter(None, rows))) for rows in matches)
    _warn_about_new_images(datasets, pool, train.samples + valid.samples, run)
    overlap = set(hash_samples(train.samples)) & set(hash_samples(valid.samples))
    return Holdout(train, valid, bool(overlap))


def _warn_about_new_images(
    datasets: Sequence[Dataset], pool: list[Sample], recorded: list[Sample], run: Run
) -> None:
    recorded_hashes = set(hash_samples(recorded))
    pairs = zip(pool, hash_samples(pool), strict=True)
    samples = [sample for sample, digest in pairs if digest not in recorded_hashes]
    test_paths = [
        entry.image_path for listing in _load_test_listings(datasets) for entry in listing.entries
    ]
    if samples := exclude_duplicates(samples, test_paths, "test", "trained on", []):
        message = f"{len(samples)} images are not used, because they were added after the run began"
        hint = f"to train on them too, start a new run with {run.directory} as MODEL"
        log.warning("%s", Problem(str(samples[0].image), message, hint))


def _load_test_listings(datasets: Sequence[Dataset]) -> list[Listing]:
    return [
        dataset.layout.load_listing("test") for dataset in datasets if "test" in dataset.split_names
    ]


def choose_split(dataset: Dataset, name: str | None) -> tuple[str, Split]:
    """Return a title and the split `name`; "train" and "valid" are as training uses them.

    The default is the valid split, or else the test split, or else all images.
    """
    name = name or next((role for role in ("valid", "test") if role in dataset.split_names), None)
    role = parse_split_name(name or "")
    if role == "train" or (role == "valid" and "valid" not in dataset.split_names):
        holdout = create_holdout(dataset)
        is_train = role == "train" or holdout.is_valid_trained_on
        return ("train", holdout.train) if is_train else ("held-out", holdout.valid)
    name = name or dataset.main_split
    split = dataset.load_split(name)
    if role == "valid" and dataset.training_split in dataset.layout.splits:
        entries = dataset.layout.load_listing(str(dataset.training_split)).entries
        split, is_trained_on = _exclude_training_images(
            split, [entry.image_path for entry in entries]
        )
        return "train" if is_trained_on else name, split
    return name, split


def choose_evaluation_split(
    dataset: Dataset, requested_name: str | None, models: Sequence[Model]
) -> tuple[Split, str]:
    """Return the split to evaluate and its description, without the training images of `models`."""
    name, split = choose_split(dataset, requested_name)
    report_problems(
        replace(problem, fatal=False) if isinstance(problem, NoBoxesProblem) else problem
        for problem in split.problems
    )
    description = "" if name == "all" else f" of the {name} split"
    # A run's holdout is every image that it was not trained on, regardless of rule 3.
    candidates = dataset.split(dataset.main_split).samples if name == "held-out" else split.samples
    hashes = [digest for model in models for digest in get_training_hashes(model, dataset)]
    if not (training_paths := find_training_images(candidates, hashes)):
        return split, description
    subject = "the model or the baseline" if models[1:] else "the model"
    unseen_samples = [sample for sample in candidates if sample.image not in training_paths]
    if unseen_samples and parse_split_name(requested_name or "valid") in ("valid", "test"):
        log.info("excluding the %d images that %s was trained on", len(training_paths), subject)
        description = "neither model was" if models[1:] else "the model was not"
        return replace(split, samples=unseen_samples), f" that {description} trained on"
    overlap_count = sum(sample.image in training_paths for sample in split.samples)
    log.warning(
        "%s was trained on %d of these images, so the metrics are too high", subject, overlap_count
    )
    return split, f", {overlap_count} of them training images"


def select_holdout_hashes(hashes: set[str]) -> set[str]:
    """Return the SHA-256 hashes in the lowest HOLDOUT_FRACTION of the range.

    The result has 1 to MAX_HOLDOUT_COUNT hashes, or none below MIN_IMAGES_TO_SPLIT `hashes`.
    """
    if len(hashes) < MIN_IMAGES_TO_SPLIT:
        return set()
    holdout_count = sum(int(digest, 16) < HOLDOUT_FRACTION * 2**256 for digest in hashes)
    return set(sorted(hashes)[: min(max(holdout_count, 1), MAX_HOLDOUT_COUNT)])


def assign_video_frame(frame_index: int, frame_count: int) -> str | None:
    """Return "train", "valid" or None (unused) for a frame. Every fifth segment is held out."""
    segment, position = divmod(frame_index * VIDEO_SEGMENT_COUNT / frame_count, 1)
    if segment % HOLDOUT_SEGMENT_PERIOD != HOLDOUT_SEGMENT_PERIOD // 2:
        return "train"
    return "valid" if 0.1 <= position < 0.9 else None  # its ends resemble the training frames


def _load_splits(dataset: Dataset) -> tuple[Split, Split | None]:
    if dataset.training_split is None:
        message = f"expected a train split, got only a {' and a '.join(dataset.split_names)} split"
        raise DarknetError(
            dataset.source,
            message,
            "pass the training images as DATA, and these with --valid",
        )
    valid = dataset.split("valid") if "valid" in dataset.split_names else None
    return dataset.load_split(dataset.training_split), valid


def _concat_holdouts(datasets: Sequence[Dataset]) -> tuple[Split, Split | None]:
    """Return the concatenated train and valid splits, after splitting each data set separately.

    If some have a valid split, only those are validated on, and the others are entirely trained on.
    """
    holdouts = [create_holdout(dataset) for dataset in datasets if "valid" in dataset.split_names]
    valid_paths = [sample.image for holdout in holdouts for sample in holdout.valid.samples]
    valid_holdouts = iter(holdouts)
    train_splits, valid_splits = [], []
    for dataset in datasets:
        if holdouts and "valid" not in dataset.split_names:
            train, problems = _load_splits(dataset)[0], list[Problem]()
            samples = exclude_duplicates(
                train.samples, valid_paths, "valid", "trained on", problems
            )
            train_splits.append(replace(train, samples=samples, problems=train.problems + problems))
            valid_splits.append(replace(train, samples=[], problems=[]))
        else:
            holdout = next(valid_holdouts, None) or create_holdout(dataset)
            train_splits.append(holdout.train)
            samples = [] if holdout.is_valid_trained_on else holdout.valid.samples
            valid_splits.append(replace(holdout.valid, samples=samples))
    train, valid = concat_splits(train_splits), concat_splits(valid_splits)
    log.info(
        "joined %d data sets, which have %d classes in total", len(datasets), len(train.names or ())
    )
    train = replace(train, problems=train.problems + valid.problems)
    return train, valid if valid.samples else None


def _exclude_training_images(valid: Split, training_paths: list[Path]) -> tuple[Split, bool]:
    """Return `valid` without `training_paths` and False; or if none remain, all of it and True."""
    problems = list(valid.problems)
    samples = exclude_duplicates(valid.samples, training_paths, "train", "validated on", problems)
    if samples or not valid.samples:
        return replace(valid, samples=samples, problems=problems), False
    message = "all its validation images are trained on, so the metrics will be too high"
    return replace(valid, problems=[*valid.problems, Problem(str(valid.source), message)]), True


def _split_by_content(split: Split) -> Holdout:
    pairs = list(zip(split.samples, hash_samples(split.samples), strict=True))
    if not (holdout_hashes := _balance_classes(pairs, _select_stills_and_video_ends(pairs))):
        message = (
            "too few labelled images to hold any out, so the training images will be evaluated"
        )
        split = replace(split, problems=[*split.problems, Problem(str(split.source), message)])
        return Holdout(split, split, is_valid_trained_on=True)
    return Holdout(
        replace(
            split, samples=[sample for sample, digest in pairs if digest not in holdout_hashes]
        ),
        replace(split, samples=[sample for sample, digest in pairs if digest in holdout_hashes]),
    )


def _balance_classes(pairs: list[tuple[Sample, str]], holdout_hashes: set[str]) -> set[str]:
    """Adjust `holdout_hashes` so that every class is trained on, and some object is held out.

    Return an empty set if that is impossible.
    """
    if not holdout_hashes:
        return holdout_hashes
    classes_by_hash: dict[str, set[int]] = defaultdict(set)
    for sample, digest in sorted(pairs, key=lambda pair: pair[1]):
        classes_by_hash[digest].update(sample.class_id[sample.box_type == BoxType.OBJECT].tolist())
    training_counts = Counter(
        chain(*(classes_by_hash[digest] for digest in classes_by_hash.keys() - holdout_hashes))
    )
    holdout_hashes = set(holdout_hashes)
    for digest in sorted(holdout_hashes, reverse=True):
        if not all(training_counts[class_id] for class_id in classes_by_hash[digest]):
            holdout_hashes.remove(digest)
            training_counts.update(classes_by_hash[digest])
    if any(classes_by_hash[digest] for digest in holdout_hashes):
        return holdout_hashes
    for digest, class_ids in classes_by_hash.items():
        if class_ids and all(training_counts[class_id] > 1 for class_id in class_ids):
            return holdout_hashes | {digest}
    return set()


def _select_stills_and_video_ends(pairs: list[tuple[Sample, str]]) -> set[str]:
    """Return the hashes to hold out. For a video from `detect --labels`, use its last frames."""
    if len({digest for _, digest in pairs}) < MIN_IMAGES_TO_SPLIT:
        return set()
    read_cached_manifest, still_hashes = cache(read_manifest), set()
    videos: dict[str, dict[str, str]] = defaultdict(dict)  # each frame's hash, by its sort key
    for sample, digest in pairs:
        # Release 0.6 and earlier recorded the frames only in the manifest.
        entry = read_cached_manifest(sample.image.parent.parent).get(f"images/{sample.image.name}")
        if entry and entry.stem != sample.image.stem:
            videos[entry.source][sample.image.name] = digest
        elif frame := read_frame_comment(sample.image):
            videos[frame[0]][f"{frame[1]:012} {digest}"] = digest
        else:
            still_hashes.add(digest)
    fraction, end_hashes = min(HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT / len(pairs)), set[str]()
    for frames in videos.values():
        if end_count := round(fraction * len(frames)):
            end_hashes.update(frames[name] for name in sorted(frames)[-end_count:])
        else:  # too few frames, so they are treated as still images
            still_hashes.update(frames.values())
    return select_holdout_hashes(still_hashes) | end_hashes


def exclude_duplicates(
    samples: list[Sample],
    excluded_paths: list[Path],
    split_name: str,
    usage: str,
    problems: list[Problem],
) -> list[Sample]:
    """Return the `samples` whose image differs in content from all of `excluded_paths`.

    Each duplicate is added to `problems` as being in the split `split_name`, and so not `usage`.
    """
    sizes = [sample.image.stat().st_size for sample in samples]
    excluded_sizes = {path: path.stat().st_size for path in excluded_paths if path.is_file()}
    common_sizes = set(sizes) & set(excluded_sizes.values())  # only these files need hashing
    excluded_paths = [path for path, size in excluded_sizes.items() if size in common_sizes]
    excluded_by_digest = dict(zip(hash_files(excluded_paths), excluded_paths, strict=True))
    candidate_paths = [
        sample.image for sample, size in zip(samples, sizes, strict=True) if size in common_sizes
    ]
    duplicates = {
        path: excluded_by_digest[digest]
        for path, digest in zip(candidate_paths, hash_files(candidate_paths), strict=True)
        if digest in excluded_by_digest
    }
    for path, duplicate_path in duplicates.items():
        prefix = "it is" if duplicate_path.samefile(path) else f"its copy {duplicate_path} is"
        problems.append(
            Problem(
                str(path),
                f"{prefix} in the {split_name} split, so it is not {usage}",
                group_key=usage,
            )
        )
    return [sample for sample in samples if sample.image not in duplicates]
