"""The command line. Each command has a function that adds its arguments, and one that runs it.

Slow imports are deferred to the `run_*` functions, so that --help and `info` start fast.
"""

import argparse
import io
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from darknet_py import __version__
from darknet_py.base.dependency_errors import is_out_of_memory, translate_import_errors
from darknet_py.base.errors import DarknetError, log
from darknet_py.base.process import defer_full_collections, limit_openmp_spin_count
from darknet_py.cli import datasets, inference, models, options, training


class Command(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]


COMMANDS = {
    "demo": Command(
        "train a small detector on synthetic shapes, offline, and evaluate it",
        training.add_demo_arguments,
        training.run_demo,
    ),
    "detect": Command(
        "detect objects in images, videos or a camera stream",
        inference.add_detect_arguments,
        inference.run_detect,
    ),
    "train": Command(
        "train a model on your labelled images", training.add_train_arguments, training.run_train
    ),
    "shrink": Command(
        "make a model several times smaller and faster, for your images",
        training.add_shrink_arguments,
        training.run_shrink,
    ),
    "eval": Command(
        "evaluate a model on labelled images", datasets.add_eval_arguments, datasets.run_eval
    ),
    "check": Command(
        "list every problem in a model, a data set or both",
        datasets.add_check_arguments,
        datasets.run_check,
    ),
    "cfg": Command(
        "write a cfg with other classes, size or keys", models.add_cfg_arguments, models.run_cfg
    ),
    "anchors": Command(
        "fit anchors to a data set", datasets.add_anchors_arguments, datasets.run_anchors
    ),
    "convert": Command(
        "convert to .weights, .pt, ONNX, OpenVINO or NCNN",
        models.add_convert_arguments,
        models.run_convert,
    ),
    "info": Command("show a model's layers and size", models.add_info_arguments, models.run_info),
    "explain": Command(
        "draw a model's network, its anchors and its target assignment",
        models.add_explain_arguments,
        models.run_explain,
    ),
    "classify": Command(
        "classify images with a network that ends in softmax",
        inference.add_classify_arguments,
        inference.run_classify,
    ),
    "download": Command(
        "download official weights into the cache",
        models.add_download_arguments,
        models.run_download,
    ),
}
DARKNET_COMMANDS = {
    "detector": "Darknet-compatible: test, train, valid, map, recall, demo, calc_anchors",
    "classifier": "Darknet-compatible: predict, train, valid",
    "partial": "Darknet-compatible: write a backbone file",
}


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return level + record.getMessage()


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # OpenCV would log errors for files that this package already reports.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with translate_import_errors(), warnings.catch_warnings(), _handle_sigterm():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", module="PIL")  # large images, invalid EXIF data
            with limit_openmp_spin_count(), defer_full_collections():
                exit_status = _dispatch_command(argv)
        sys.stdout.flush()
        return exit_status or 0
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DarknetError, OSError) as error:
        log.error("%s", error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        log.error("out of memory\nhint: use a smaller --size")
    except Terminated:
        return 143
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
    return 1


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which Docker and systemd send. Files are closed as after Ctrl-C."""


@contextmanager
def _handle_sigterm() -> Iterator[None]:
    def raise_terminated(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _dispatch_command(argv: list[str]) -> int | None:
    name, *arguments = _move_leading_flags(argv) or [""]
    summaries = {name: command.summary for name, command in COMMANDS.items()} | DARKNET_COMMANDS
    if name not in summaries:
        parser = argparse.ArgumentParser(
            "darknet-py",
            description="YOLO from Darknet's .cfg and .weights files.",
            suggest_on_error=True,
        )
        parser.add_argument("--version", action="version", version=__version__)
        subparsers = parser.add_subparsers(metavar="COMMAND")
        for name, summary in summaries.items():
            subparsers.add_parser(name, help=summary)
        parser.parse_args(argv)
        parser.print_help()
        return 0
    parser = argparse.ArgumentParser(
        f"darknet-py {name}", description=summaries[name], allow_abbrev=False, suggest_on_error=True
    )
    if name in DARKNET_COMMANDS or (name == "detect" and _is_darknet_detect(arguments)):
        from darknet_py.compat.command_line import run_darknet_command

        return run_darknet_command(parser, name, arguments)
    COMMANDS[name].add_arguments(parser)
    args = parser.parse_intermixed_args(options.normalize_tile_argument(arguments))
    if getattr(args, "threads", None) is None:
        return COMMANDS[name].run(args)
    from darknet_py.base.parallel import using_threads  # it imports OpenCV

    with using_threads(args.threads):
        return COMMANDS[name].run(args)


def _move_leading_flags(argv: list[str]) -> list[str]:
    """Move -i N and -nogpu, which Darknet also accepts before the command, to the end of `argv`."""
    token_count = {"-i": 2, "-nogpu": 1}.get(argv[0], 0) if argv else 0
    return [*_move_leading_flags(argv[token_count:]), *argv[:token_count]] if token_count else argv


def _is_darknet_detect(arguments: list[str]) -> bool:
    """Return whether `arguments` are those of Darknet's `detect`.

    The native `detect` also accepts CFG WEIGHTS, but requires a source and has no single-dash flag.
    """
    suffixes = [Path(argument).suffix.lower() for argument in arguments]
    has_flag = any(
        re.fullmatch("-[a-zA-Z_]+", argument) and argument != "-h" for argument in arguments
    )
    return suffixes == [".cfg", ".weights"] or (has_flag and ".cfg" in suffixes)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    log.warning("%s", message)
