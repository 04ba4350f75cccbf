"""Saving a run's files while another program has one open, so that Windows refuses to replace it.

The new content then waits in a pending file, which replaces the old one at a later save.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from darknet_py.base.errors import DarknetError, log
from darknet_py.models.run_directory import Run

FINAL_TIMEOUT = 10  # seconds for which a run that has ended waits for its files


def save_run_file(path: Path, save: Callable[[Path], object]) -> None:
    """Call `save` with `path`, or with a pending path if `path` cannot be replaced."""
    earlier_paths = _list_pending_paths(path)
    try:
        save(path)
    except DarknetError as error:
        if not (isinstance(error.__cause__, PermissionError) and path.exists()):
            raise
        save(path.with_stem(f"{path.stem}.pending-{time.time_ns()}"))
        if not earlier_paths:
            log.warning("%s is in use by another program, and will be updated later", path)
    for earlier_path in earlier_paths:
        earlier_path.unlink()


def find_latest_version(path: Path) -> Path:
    return max(_list_pending_paths(path), default=path)


def publish_pending_files(run: Run, timeout: float = 0) -> list[Path]:
    """Rename each pending file to its path, for up to `timeout` seconds. Return those left."""
    deadline, paths = time.monotonic() + timeout, (run.best, run.last, run.checkpoint)
    while True:
        for path in paths:
            with suppress(PermissionError):
                for pending_path in _list_pending_paths(path):
                    pending_path.replace(path)
        pending_paths = [pending for path in paths for pending in _list_pending_paths(path)]
        if not pending_paths or time.monotonic() >= deadline:
            return pending_paths
        time.sleep(0.1)


def finish_run_files(run: Run) -> None:
    for path in publish_pending_files(run, FINAL_TIMEOUT):
        log.warning(
            "%s is newer than the file that it could not replace\n"
            "hint: close the program that has that file open, and run `train %s --resume`",
            path,
            run.directory,
        )


def _list_pending_paths(path: Path) -> list[Path]:
    """Return the pending versions of `path`, oldest first."""
    return sorted(path.parent.glob(f"{path.stem}.pending-*{path.suffix}"))
