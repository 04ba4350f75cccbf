"""C Darknet's command lines: `detector`, `classifier`, `partial` and the short form of `detect`."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from darknet_py.base.errors import DarknetError
from darknet_py.base.parallel import using_threads
from darknet_py.base.terminal import parse_nonnegative_integer, parse_positive_integer
from darknet_py.compat import evaluation_commands, inference_commands, train_command
from darknet_py.conversion.converter import convert
from darknet_py.datasets.layout.descriptors import read_data_values

COCO_DATA_PATH = Path("cfg/coco.data")
MODES: dict[str, dict[str, Callable[[Namespace], int | None]]] = {
    "detector": {
        "test": inference_commands.run_test,
        "demo": inference_commands.run_demo,
        "train": train_command.run_train,
        "valid": evaluation_commands.run_valid,
        "map": evaluation_commands.run_map,
        "recall": evaluation_commands.run_recall,
        "calc_anchors": evaluation_commands.run_calc_anchors,
    },
    "classifier": {
        "predict": inference_commands.run_predict,
        "valid": evaluation_commands.run_classifier_valid,
        "train": train_command.run_train,
    },
    "detect": {"test": inference_commands.run_test},  # short for `detector test cfg/coco.data`
}
# The keys of a .data file that change the result of a mode in Darknet.
UNSUPPORTED_DATA_KEYS = {
    ("detector", "map"): "difficult",
    ("detector", "valid"): "map",
    ("classifier", "valid"): "leaves",
}


def parse_gpu_list(text: str) -> list[int]:
    return [parse_nonnegative_integer(gpu_id.strip()) for gpu_id in text.split(",")]


# Each flag's type (bool for a switch) and Darknet's default. Other flags are rejected by name.
FLAGS: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(("dont_show", "ext_output", "save_labels", "letter_box"), (bool, False)),
    **dict.fromkeys(("map", "topk", "clear", "show", "show_imgs"), (bool, False)),
    **dict.fromkeys(("nogpu", "benchmark"), (bool, False)),
    **dict.fromkeys(
        ("width", "height", "mAP_epochs", "mjpeg_port"), (parse_positive_integer, None)
    ),
    **dict.fromkeys(("points", "c", "t"), (parse_nonnegative_integer, 0)),
    **dict.fromkeys(("out", "json_file_output"), (str, None)),
    "thresh": (float, None),  # its default depends on the command
    "iou_thresh": (float, 0.5),
    "out_filename": (Path, None),
    "num_of_clusters": (parse_positive_integer, 5),
    "i": (int, None),
    "gpus": (parse_gpu_list, None),
}


def run_darknet_command(parser: ArgumentParser, command: str, arguments: list[str]) -> int | None:
    """Parse the `arguments` that follow `command` with an empty `parser`, and run the command."""
    parser.add_argument(
        "--force", action="store_true", help="overwrite existing files with other content"
    )
    parser.add_argument("--threads", type=parse_positive_integer, help="default: all cores")
    parser.add_argument("--insecure", action="store_true", help="accept any TLS certificate")
    if command == "partial":
        return _run_partial(parser, arguments)
    if command == "detect":
        parser.set_defaults(mode="test", data=COCO_DATA_PATH if COCO_DATA_PATH.is_file() else None)
    else:
        parser.add_argument("mode", choices=MODES[command])
        parser.add_argument("data", type=Path, help="the .data file")
    for name in ("cfg", "weights", "input"):
        parser.add_argument(name, nargs="?")
    for flag, (flag_type, default) in FLAGS.items():
        argument_options: dict = (
            {"action": "store_true"} if flag_type is bool else {"type": flag_type}
        )
        parser.add_argument(f"-{flag}", default=default, **argument_options)
    parser.set_defaults(
        command=command, arguments=arguments, thresh=0.24 if command == "detect" else 0.25
    )
    for argument in arguments:  # argparse would read -hier as -h, and -chart as -c
        if re.match("-[a-zA-Z]", argument) and argument[1:] not in (*FLAGS, "h"):
            raise _create_flag_error(argument)
    args = parser.parse_intermixed_args(arguments)
    if args.cfg is None and args.mode != "calc_anchors":
        raise DarknetError(args.mode, "CFG is missing", f"{command} {args.mode} DATA CFG WEIGHTS")
    if args.mjpeg_port and args.mode != "train":
        raise _create_flag_error("-mjpeg_port")
    if not 0 <= args.iou_thresh <= 1:
        raise DarknetError(
            "-iou_thresh",
            f"expected a value between 0 and 1, got {args.iou_thresh}",
            "write 50% as 0.5",
        )
    key = UNSUPPORTED_DATA_KEYS.get((command, "map" if args.map else args.mode))
    if key and (entry := read_data_values(args.data).get(key)):
        raise DarknetError(entry.location, f"the key {key} is not supported", "remove it")
    args.letter_box &= args.mode in ("test", "demo", "map")  # Darknet's other modes ignore it
    args.dont_show |= args.benchmark
    with using_threads(args.threads):
        return MODES[command][args.mode](args)


def _run_partial(parser: ArgumentParser, arguments: list[str]) -> int:
    for name in ("cfg", "weights", "output"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument(
        "layers", metavar="N", type=parse_positive_integer, help="number of layers to keep"
    )
    args = parser.parse_intermixed_args(arguments)
    with using_threads(args.threads):
        print(
            convert(
                args.cfg, args.output, weights=args.weights, layers=args.layers, force=args.force
            )
        )
    return 0


def _create_flag_error(flag: str) -> DarknetError:
    hint = "remove it; docs/moving.md lists the flags of each mode"
    return DarknetError(flag, "this Darknet flag is not supported", hint)
