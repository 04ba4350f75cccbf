"""The layout of a run directory: the files needed to use its model, repeat it or resume it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from darknet_py.base.atomic_write import (
    create_unique_directory,
    find_partial_files,
    remove_path,
    write_directory_atomically,
    write_text,
)
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import (
    PathLike,
    check_format_version,
    parse_record,
    read_json,
    translate_os_errors,
)
from darknet_py.base.overwrite_policy import check_empty_directory
from darknet_py.media.directories import RUN_METADATA_NAME, is_run_directory

FORMAT = 1  # the format version of the run directory and of its checkpoint
# The version of a run.json that has this key. A release that ignored it would resume incorrectly.
_FORMAT_BY_KEY = {"callables": 2, "data_options": 3}
_LOCK_FILE_NAME = ".lock"
RUNS_DIRECTORY = Path("runs")
BEST_STEM, LAST_STEM = "best", "last"


class Origin(TypedDict):
    """The initial weights of a run."""

    path: NotRequired[str | None]


class StoredDataOptions(TypedDict, total=False):
    images: str
    format: str
    valid: str
    rename: dict[str, str]
    names: list[str]  # the data's class names before they were renamed


class RunRecord(TypedDict):
    """The fields of run.json. `shrink` has its own types for "shrink" and "result"."""

    data: str | list[str] | None  # None if `shrink` has labelled the images
    precision: str
    data_classes: NotRequired[list[int] | None]
    started_from: NotRequired[Origin | None]
    callables: NotRequired[list[str]]
    publishing_stage: NotRequired[int]  # set while the model's files are being replaced


@dataclass(frozen=True)
class Run:
    directory: Path

    @property
    def cfg(self) -> Path:
        return self.directory / "model.cfg"

    @property
    def record(self) -> Path:
        return self.directory / RUN_METADATA_NAME

    @property
    def names(self) -> Path:
        return self.cfg.with_suffix(".names")

    @property
    def best(self) -> Path:
        return self.directory / f"{BEST_STEM}.weights"

    @property
    def last(self) -> Path:
        return self.directory / f"{LAST_STEM}.weights"

    @property
    def checkpoint(self) -> Path:
        return self.directory / "checkpoint.pt"

    @property
    def stable_checkpoint(self) -> Path:
        """An earlier checkpoint, after which the loss stayed low. A finished run has none."""
        return self.directory / ".stable-checkpoint.pt"

    @property
    def metrics(self) -> Path:
        return self.directory / "metrics.csv"

    @property
    def chart(self) -> Path:
        return self.directory / "chart.png"

    @property
    def sample_sheet(self) -> Path:
        return self.directory / "samples.jpg"

    @property
    def image_lists(self) -> tuple[Path, Path]:
        """The paths of the training and validation image lists."""
        return self.directory / "train.txt", self.directory / "valid.txt"

    @property
    def image_hashes(self) -> Path:
        """The path of the listed images' hashes. An older run may lack this file."""
        return self.directory / "pictures.json"

    @property
    def training_metadata(self) -> Path:
        return self.directory / "training.json"

    @property
    def stages(self) -> Path:
        """The directory for the original model and the stages of `shrink`, until it finishes."""
        return self.directory / "stages"

    @property
    def model_labelled(self) -> Path:
        """The directory of the data set that `shrink` creates from unlabelled images."""
        return self.directory / "model-labelled"

    @property
    def replaced(self) -> Path:
        """The directory for backups of the weights files that `detector train` overwrites."""
        return self.directory / "replaced"

    def read_record(self) -> dict[str, Any]:
        if not is_run_directory(self.directory):
            raise DarknetError(self.directory, "not a training run directory")
        path = self.record
        if not isinstance(record := read_json(path), dict):
            raise DarknetError(path, "the file is corrupt: expected a JSON object")
        check_format_version(path, record.get("format"), _get_record_format(record))
        parse_record(record, RunRecord, path)
        return record

    def read_field[T](self, key: str, field_type: type[T]) -> T:
        """Return the value of `key` in run.json, converted to `field_type`."""
        return parse_record(self.read_record().get(key), field_type, self.record)

    def read_image_hashes(self) -> list[list[str]]:
        """Return the SHA-256 of each row of the two image lists."""
        path = self.image_hashes
        record = parse_record(read_json(path), dict, path)
        check_format_version(path, record.get("format"), FORMAT)
        return [parse_record(record.get(key), list[str], path) for key in ("train", "valid")]

    def get_data_names(self, names: Sequence[str] | None) -> list[str] | None:
        """Return the names that `--names` assigned to the data's classes, looked up in `names`.

        The record stores class ids, so the classes may be renamed in `names`.
        """
        class_ids = self.read_record().get("data_classes")
        return (
            [names[class_id] for class_id in class_ids]
            if class_ids and names and max(class_ids) < len(names)
            else None
        )

    def read_data_sources(self) -> list[tuple[str, dict[str, Any]]]:
        """Return the path and the options of each data set that the run was started with."""
        record = self.read_record()
        sources = [record["data"]] if isinstance(record["data"], str) else record["data"] or []
        options = parse_record(record.get("data_options", []), list[StoredDataOptions], self.record)
        return [
            (source, dict(options[index]) if options[index:] else {})
            for index, source in enumerate(sources)
        ]

    @contextmanager
    def create_atomically(self) -> Iterator[Run]:
        """Yield a temporary run that atomically becomes this one, which can then be resumed."""
        with write_directory_atomically(
            self.directory, marker_name=RUN_METADATA_NAME
        ) as temporary_directory:
            yield Run(temporary_directory)

    def is_shrink_run(self) -> bool:
        """Return whether `shrink`, rather than `train`, created this run."""
        return is_run_directory(self.directory) and "shrink" in self.read_record()

    def write_record(self, **record: Any) -> None:
        record["format"] = _get_record_format(record)
        write_text(self.record, json.dumps(record, indent=1))

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the directory for this process, and remove a killed process's partial files."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.directory / _LOCK_FILE_NAME)
        with translate_os_errors(self.directory):
            try:
                lock.acquire(timeout=0)
            except Timeout:
                message = "another process is training in this directory"
                raise DarknetError(self.directory, message) from None
        try:
            for path in find_partial_files(self.directory):
                remove_path(path)
            yield
        finally:
            lock.release()


def _get_record_format(record: dict[str, Any]) -> int:
    return max((_FORMAT_BY_KEY.get(key, FORMAT) for key in record), default=FORMAT)


def find_run(directory: Path) -> Run | None:
    return Run(directory) if is_run_directory(directory) else None


def get_run_name(model: PathLike) -> str:
    path = Path(model).absolute()
    return path.name if is_run_directory(path) else path.stem


def get_shrink_run_name(model: PathLike) -> str:
    return f"{get_run_name(model)}-shrunk"


@contextmanager
def reserve_run_directory(out: PathLike | None, name: str) -> Iterator[Path]:
    """Yield an empty, locked directory: `out`, or by default runs/NAME, runs/NAME-2 and so on.

    It is created and locked immediately, so concurrent runs never use the same directory.
    """
    requested_directory = Path(out) if out else RUNS_DIRECTORY / name
    new_parents = [parent for parent in requested_directory.parents if not parent.exists()]
    is_preexisting = bool(out) and requested_directory.exists()
    if is_preexisting:
        _require_empty_directory(requested_directory)
    directory = requested_directory if out else create_unique_directory(requested_directory)
    with translate_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    created_directories = [] if is_preexisting else [directory, *new_parents]
    try:
        with Run(directory).lock_directory():
            _require_empty_directory(directory)  # another process may have used it before the lock
            try:
                yield directory
            finally:
                if not is_run_directory(directory):  # the run did not start, so clean up
                    with suppress(OSError):  # on Windows, releasing the lock removes its file
                        (directory / _LOCK_FILE_NAME).unlink()
    finally:
        with suppress(OSError):  # a directory that has a run, or a lock, is not empty
            for created_directory in created_directories:
                created_directory.rmdir()


def _require_empty_directory(directory: Path) -> None:
    hint = "add --resume to continue the run, or " if is_run_directory(directory) else ""
    check_empty_directory(
        directory,
        f"{hint}choose another --out",
        [*find_partial_files(directory), directory / _LOCK_FILE_NAME],
    )


def find_latest_run_directory(name: str) -> Path:
    numbered_paths = [
        path for path in RUNS_DIRECTORY.glob("*") if path.name.rstrip("0123456789") == f"{name}-"
    ]
    run_directories = [
        path for path in (RUNS_DIRECTORY / name, *numbered_paths) if is_run_directory(path)
    ]
    if not run_directories:
        raise DarknetError(
            RUNS_DIRECTORY / name, "there is no run to resume", "pass its path with --out"
        )
    return max(
        run_directories, key=lambda directory: (directory / RUN_METADATA_NAME).stat().st_mtime
    )
