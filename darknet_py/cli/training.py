"""The `train`, `shrink` and `demo` commands."""

import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

from darknet_py.base.errors import DarknetError, log
from darknet_py.base.terminal import parse_nonnegative_integer, parse_positive_integer
from darknet_py.cli import options
from darknet_py.media.directories import is_run_directory
from darknet_py.models.run_directory import (
    Run,
    find_latest_run_directory,
    get_run_name,
    get_shrink_run_name,
)
from darknet_py.network.settings import LOSSES

# The options that only a new run accepts.
TRAIN_OPTIONS = (
    "weights",
    "names",
    "size",
    "epochs",
    "minutes",
    "keep_classes",
    "loss",
    "seed",
    "freeze",
    "scratch",
    "set",
)
SHRINK_OPTIONS = ("weights", "names", "size", "speedup", "classes", "steps", "seed")


def add_train_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "data", metavar="DATA", nargs="*", help=f"{options.DATA_HELP}; several are concatenated"
    )
    parser.add_argument(
        "--epochs",
        type=parse_positive_integer,
        help="number of epochs; also fits the cfg to the data",
    )
    parser.add_argument(
        "--minutes", type=float, help="like --epochs, but a training time on this machine"
    )
    keep_classes_help = "add the data's classes to the model's classes"
    parser.add_argument("--keep-classes", action="store_true", default=None, help=keep_classes_help)
    loss_help = "default: aligned for a fitted cfg, and darknet for one that is used as written"
    parser.add_argument("--loss", choices=LOSSES, help=loss_help)
    parser.add_argument("--seed", type=parse_nonnegative_integer, help="default: 0")
    freeze_help = "freeze the weights of the first N layers"
    parser.add_argument("--freeze", type=parse_nonnegative_integer, metavar="N", help=freeze_help)
    parser.add_argument(
        "--scratch", action="store_true", default=None, help="start from random weights"
    )
    options.add_set_option(parser)
    parser.add_argument("--out", metavar="DIR", help="the run directory (runs/MODEL)")
    options.add_data_options(parser)
    options.add_resume_option(parser)
    options.add_device_options(parser)
    parser.add_argument("--precision", help="auto, fp32, bf16 or fp16")


def run_train(args: Namespace) -> None:
    if not args.data and not args.resume:
        raise DarknetError("train", "DATA is missing", f"pass {options.DATA_HELP}")
    overrides = _get_new_run_options(args, TRAIN_OPTIONS)
    from darknet_py.commands.resume import resume
    from darknet_py.training.train import train

    if args.resume:
        result = resume(
            _find_training_run(args),
            args.data or None,
            device=args.device,
            **options.get_data_options(args),
            precision=args.precision,
        )
    else:
        settings = dict(overrides.pop("set", ()))
        result = train(
            args.model,
            args.data,
            **overrides,
            settings=settings,
            out=args.out,
            device=args.device,
            **options.get_data_options(args),
            precision=args.precision or "auto",
        )
    if os.environ.get("RANK", "0") == "0":
        print(result)
        command = "detect %s IMAGE --out detections" if result.top1 is None else "classify %s IMAGE"
        log.info(f"try it: darknet-py {command}", quote(str(result.folder)))


def add_shrink_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    images_help = "a data set, or unlabelled images, directories and videos"
    parser.add_argument("sources", metavar="IMAGES", nargs="*", help=images_help)
    parser.add_argument("--out", metavar="DIR", help="the run directory (runs/MODEL-shrunk)")
    speedup_help = "target speedup factor; by default, lose at most 1 point of AP50 and of AP"
    parser.add_argument("--speedup", type=float, metavar="N", help=speedup_help)
    options.add_classes_option(parser)
    parser.add_argument(
        "--steps", type=parse_positive_integer, help="training steps per stage (400)"
    )
    parser.add_argument("--seed", type=parse_nonnegative_integer, help="default: 0")
    options.add_data_options(parser)
    options.add_resume_option(parser)
    options.add_device_options(parser)
    parser.add_argument("--precision", help="training precision: auto, fp32, bf16 or fp16")


def run_shrink(args: Namespace) -> None:
    if not args.sources and not args.resume:
        raise DarknetError("shrink", "IMAGES is missing", "pass a data set, a directory or a video")
    overrides = _get_new_run_options(args, SHRINK_OPTIONS)
    from darknet_py.commands.resume import resume
    from darknet_py.compression.shrink import shrink

    if args.resume:
        result = resume(
            _find_shrink_run(args),
            args.sources or None,
            device=args.device,
            **options.get_data_options(args),
            precision=args.precision,
        )
    else:
        result = shrink(
            args.model,
            args.sources,
            **overrides,
            out=args.out,
            device=args.device,
            **options.get_data_options(args),
            precision=args.precision or "auto",
        )
    print(result)
    log.info("try it: darknet-py detect %s IMAGE --out detections", quote(str(result.folder)))


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, help="default: runs/demo")


def run_demo(args: Namespace) -> None:
    from darknet_py.commands.demo import demo

    result = demo(args.out)
    print(f"AP50 {result.ap50:.3f} on unseen images")
    print(f"annotated images are in {result.output_directory}")
    is_on_path = shutil.which("darknet-py") is not None
    program = "darknet-py" if is_on_path else f"{quote(sys.executable)} -m darknet_py"
    print(
        f"\nNow try one of your images:\n  {program} detect yolov3-tiny photo.jpg --out detections"
    )


def _get_new_run_options(args: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the options in `names` that are set. Raise DarknetError for any with --resume."""
    values = {name: getattr(args, name) for name in names if getattr(args, name) not in (None, [])}
    if values and args.resume:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in values)
        hint = (
            "a resumed run keeps its settings; start a new run, or for `train` edit its model.cfg"
        )
        raise DarknetError(flags, "cannot be combined with --resume", hint)
    return values


def _find_training_run(args: Namespace) -> Path:
    model_path = Path(args.model)
    if (
        args.out
        and is_run_directory(model_path)
        and model_path.resolve() != Path(args.out).resolve()
    ):
        raise DarknetError(
            "--resume",
            f"both {model_path} and --out {args.out} could be the run to resume",
            "remove one of them",
        )
    return Path(
        args.out
        or (
            model_path
            if is_run_directory(model_path) or int(os.environ.get("RANK", 0))  # only rank 0 has it
            else find_latest_run_directory(get_run_name(model_path))
        )
    )


def _find_shrink_run(args: Namespace) -> Path:
    """Return the directory of the `shrink` run to resume.

    MODEL may be that run, or the original model, as when a command is repeated with --resume.
    """
    run = Run(Path(args.out or args.model))
    # A finished run has no stages, and counts as an original model.
    if not args.out and not (run.is_shrink_run() and run.stages.exists()):
        with suppress(DarknetError):
            run = Run(find_latest_run_directory(get_shrink_run_name(args.model)))
    if not run.is_shrink_run():
        raise DarknetError(
            run.directory, "not a run of `shrink`", "pass the run directory with --out"
        )
    return run.directory
