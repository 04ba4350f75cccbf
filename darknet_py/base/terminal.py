"""The terminal: progress bars, text tables and types of command-line arguments."""

import sys
import threading
from argparse import ArgumentTypeError
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):
    """A tqdm bar with a thread lock.

    tqdm's default is a multiprocessing lock, which starts a resource tracker process and fixes the
    caller's start method.
    """


ProgressBar.set_lock(threading.RLock())


def is_notebook() -> bool:
    return "ipykernel" in sys.modules


def create_progress_bar(
    items: Any = None, is_printing_results: bool = False, **options: Any
) -> Any:
    """Create a tqdm bar that appears in a terminal or a notebook after 0.5 s.

    With `is_printing_results`, it is disabled if stdout is a terminal too.
    """
    is_interactive = is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    has_terminal_output = is_printing_results and sys.stdout.isatty()
    defaults: dict[str, Any] = {
        "disable": has_terminal_output or not is_interactive,
        "delay": 0.5,
        "leave": False,
    }
    return ProgressBar(items, unit_scale=options.get("unit") == "B", **(defaults | options))


def format_table(rows: Sequence[Sequence[object]], text_column_count: int = 1) -> str:
    """Align `rows` as text: the first `text_column_count` columns left, and the others right."""
    from tabulate import tabulate  # 70 ms, which `detect` does not need

    alignments = ["left"] * text_column_count + ["right"] * (len(rows[0]) - text_column_count)
    options: dict[str, Any] = {"disable_numparse": True, "preserve_whitespace": True}
    return tabulate(rows, tablefmt="plain", colalign=alignments, **options)


def parse_nonnegative_integer(text: str, minimum: int = 0) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"expected an integer >= {minimum}, got {text!r}")
    return int(text)


def parse_positive_integer(text: str) -> int:
    return parse_nonnegative_integer(text, minimum=1)
