"""The arguments common to several commands."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from itertools import pairwise
from typing import Any

from darknet_py.base.errors import DarknetError
from darknet_py.base.terminal import parse_positive_integer
from darknet_py.models.model import Model, open_model
from darknet_py.network.config import BUNDLED_NETWORKS
from darknet_py.yolo import IOU, TILE_OVERLAP

DATA_HELP = "a directory of labelled images, a .data file, a data.yaml, a list, or a table of boxes"


def add_model_arguments(parser: ArgumentParser) -> None:
    model_help = f"{', '.join(BUNDLED_NETWORKS)}; or a .cfg, .weights, .pt, .onnx, .xml or run"
    parser.add_argument("model", metavar="MODEL", help=model_help)
    add_model_overrides(parser)


def add_model_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="FILE", help="default: the cfg's sibling weights file")
    parser.add_argument("--names", metavar="FILE", help="one class name per line; or coco, or voc")
    parser.add_argument("--size", metavar="WxH", help="the input size, such as 416 or 608x352")


def add_data_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("how to read DATA")
    group.add_argument("--images", metavar="DIR", help="the directory that has the images")
    format_help = "the labels that count: yolo, voc, labelme, coco, cvat, keras or csv"
    group.add_argument("--format", metavar="NAME", help=format_help)
    group.add_argument("--valid", metavar="DATA", help="the data set to validate on")
    group.add_argument(
        "--rename",
        type=_parse_rename,
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename or merge a class, or drop it with OLD=; may be repeated",
    )


def _parse_rename(text: str) -> tuple[str, str]:
    old_name, separator, new_name = text.rpartition("=")
    if not separator or not old_name.strip():
        raise ArgumentTypeError(f"expected OLD=NEW, got {text!r}")
    return old_name.strip(), new_name.strip()


def get_data_options(args: Namespace) -> dict[str, Any]:
    renames = dict(args.rename)
    if len(renames) < len(set(args.rename)):
        raise DarknetError("--rename", "one class has two new names", "remove one of them")
    return {"images": args.images, "format": args.format, "valid": args.valid, "rename": renames}


def add_device_options(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1 or mps")
    parser.add_argument(
        "--threads", type=parse_positive_integer, metavar="N", help="default: all cores"
    )


def add_engine_options(parser: ArgumentParser, precision: str = "auto") -> None:
    add_device_options(parser)
    parser.add_argument("--engine", default="auto", help="auto, openvino or torch")
    parser.add_argument(
        "--precision", default=precision, help="auto, fp32, bf16, fp16 or int8 (%(default)s)"
    )


def add_threshold_options(parser: ArgumentParser, default_conf: float) -> None:
    conf_help = f"minimum score ({default_conf}); or by class: a=0.2,b=0.1, or a thresholds.json"
    parser.add_argument("--conf", type=_parse_conf, help=conf_help)
    parser.add_argument("--iou", type=float, default=IOU, help="IoU threshold of NMS (%(default)s)")
    parser.add_argument(
        "--tile",
        nargs="?",
        type=lambda text: text or True,
        const=True,
        default=False,
        metavar="WxH",
        help="detect in overlapping tiles of this size (default: the scale of training)",
    )
    overlap_help = "minimum overlap of tiles, as a fraction of their side (%(default)s)"
    parser.add_argument(
        "--tile-overlap", type=float, default=TILE_OVERLAP, metavar="F", help=overlap_help
    )


def _parse_conf(text: str) -> float | str:
    """Return a number, or else `text`, which can be resolved only with the model's class names."""
    try:
        return float(text)
    except ValueError:
        return text


def add_force_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="store_true", help="overwrite existing files with other content"
    )


def add_classes_option(parser: ArgumentParser) -> None:
    def parse_class_list(text: str) -> list[str]:
        return [name.strip() for name in text.split(",")] if text else []

    classes_help = "keep only these class names or ids"
    parser.add_argument("--classes", type=parse_class_list, metavar="A,B", help=classes_help)


def add_resume_option(parser: ArgumentParser) -> None:
    parser.add_argument("--resume", action="store_true", help="resume the run in --out or MODEL")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def parse_setting(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key or not value:
        raise ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value.strip()


def add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        type=parse_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any cfg key: batch=32, jitter=0.1, 12.filters=64; may be repeated",
    )


def open_model_from_args(args: Namespace) -> Model:
    return open_model(args.model, args.weights, args.names, args.size)


def get_engine_options(args: Namespace) -> dict[str, Any]:
    return {"device": args.device, "engine": args.engine, "precision": args.precision}


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def normalize_tile_argument(arguments: list[str]) -> list[str]:
    """Return `arguments`, rewritten so that `--tile photo.jpg` is not parsed as a size."""
    for index, (argument, next_argument) in enumerate(pairwise(arguments)):
        if argument == "--tile" and not re.fullmatch(
            r"\d\d+([x×,]\d+)?|-.*", next_argument.lower()
        ):
            return ["--tile=", *arguments[:index], *arguments[index + 1 :]]
    return arguments
