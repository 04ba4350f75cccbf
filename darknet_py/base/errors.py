"""User-facing errors and warnings, each with a location, a message and a hint."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches

from darknet_py.base.urls import redact_secrets

log = logging.getLogger("darknet_py")
MAX_LISTED_REPEATS = 4


class DarknetError(Exception):
    """An error in the user's files or arguments. The command line prints it without a traceback.

    Args:
        location: The file, "file:line" or argument that is invalid. URL secrets are redacted.
        message: The description of the error.
        hint: A suggested fix.
    """

    def __init__(self, location: object, message: str, hint: str = "") -> None:
        redacted_location = redact_secrets(str(location or ""))
        super().__init__(redacted_location, message, hint)
        self.problem = Problem(redacted_location, message, hint, fatal=True)

    def __str__(self) -> str:
        return str(self.problem)


@dataclass(frozen=True, slots=True)
class Problem:
    """An error or a warning. If it is not `fatal`, it has been worked around."""

    where: str
    message: str
    hint: str = ""
    fatal: bool = False
    group_key: str = ""  # groups occurrences of one problem whose messages differ
    repeats: tuple[str, ...] = ()  # the locations of the other occurrences

    @property
    def count(self) -> int:
        return 1 + len(self.repeats)

    @property
    def counted_message(self) -> str:
        if not self.repeats:
            return self.message
        ellipsis = ", ..." if len(self.repeats) > MAX_LISTED_REPEATS else ""
        locations = ", ".join(self.repeats[:MAX_LISTED_REPEATS]) + ellipsis
        return f"{self.message} ({self.count:,} times; also {locations})"

    def __str__(self) -> str:
        text = f"{self.where}: {self.counted_message}" if self.where else self.counted_message
        return f"{text}\nhint: {self.hint}" if self.hint else text


def group_problems(problems: Iterable[Problem]) -> list[Problem]:
    """Return each problem once, at its first location, with the other locations in `repeats`."""
    groups: dict[tuple[bool, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.fatal, problem.group_key or problem.message), []).append(problem)
    grouped_problems = []
    for group in groups.values():
        locations = dict.fromkeys(
            location for occurrence in group for location in (occurrence.where, *occurrence.repeats)
        )
        grouped_problems.append(replace(group[0], repeats=tuple(locations)[1:]))
    return grouped_problems


def report_problems(problems: Iterable[Problem], max_warning_count: int = 5) -> None:
    """Raise the first fatal problem. If there is none, log up to `max_warning_count` warnings."""
    problems = group_problems(problems)
    if errors := [problem for problem in problems if problem.fatal]:
        first_error, *other_errors = errors
        suffix = (
            f" ({len(other_errors)} more: `darknet-py check` lists them)" if other_errors else ""
        )
        raise DarknetError(
            first_error.where, first_error.counted_message + suffix, first_error.hint
        )
    for problem in problems[:max_warning_count]:
        log.warning("%s", problem)
    if len(problems) > max_warning_count:
        log.warning(
            "%d more warnings: `darknet-py check` lists them", len(problems) - max_warning_count
        )


type OnError = Callable[[DarknetError], None] | None


@contextmanager
def handle_errors(on_error: OnError) -> Iterator[None]:
    """Pass the block's DarknetError to `on_error` and continue; re-raise if `on_error` is None."""
    try:
        yield
    except DarknetError as error:
        if on_error is None:
            raise
        on_error(error)


@contextmanager
def collect_errors(problems: list[Problem]) -> Iterator[None]:
    """Append the block's DarknetError to `problems`, so that one pass can list every error."""
    with handle_errors(lambda error: problems.append(error.problem)):
        yield


@contextmanager
def suppress_logging(min_level: int = logging.ERROR) -> Iterator[None]:
    """Drop log records below `min_level`, for work that another process or a later call logs."""
    previous_level = log.level
    log.setLevel(max(min_level, log.getEffectiveLevel()))
    try:
        yield
    finally:
        log.setLevel(previous_level)


def suggest_match(word: str, candidates: Iterable[str], default_hint: str = "") -> str:
    """Return a hint with the closest match of `word` in `candidates`, or else `default_hint`."""
    matches = get_close_matches(word[:100], list(candidates), n=1)
    return f"did you mean {matches[0]}?" if matches else default_hint


def log_as_warning(error: DarknetError) -> None:
    """Log `error` as a warning. This is an `on_error` callback."""
    log.warning("%s", error)


class ErrorCounter:
    """An `on_error` callback that logs and counts errors, so a command can finish and exit 1."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: DarknetError) -> None:
        log.error("%s", error)
        self.count += 1

    @property
    def exit_status(self) -> int:
        return 1 if self.count else 0


def enforce_limit(location: object, unit: str, value: int, limit: int, hint: str = "") -> None:
    """Raise DarknetError if `value`, a number of `unit`, exceeds `limit`."""
    if value > limit:
        raise DarknetError(location, f"{value:,} {unit} exceeds the limit of {limit:,}", hint)
