"""The commands that read a data set: `check`, `eval` and `anchors`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import product
from pathlib import Path

from darknet_py.base.errors import DarknetError, Problem, group_problems, log
from darknet_py.base.terminal import parse_nonnegative_integer, parse_positive_integer
from darknet_py.cli import options
from darknet_py.commands.cfg import save_cfg
from darknet_py.media.output_manifest import OutputDirectory
from darknet_py.models.model import open_model
from darknet_py.models.resolver import is_model_name
from darknet_py.network.config_edits import format_anchors
from darknet_py.network.graph import build_graph
from darknet_py.yolo import EVAL_CONF


def add_check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "targets", metavar="MODEL|DATA", nargs="+", help="a model, a data set or both"
    )
    options.add_model_overrides(parser)
    parser.add_argument(
        "--out", metavar="DIR", type=Path, help="directory for a contact sheet of samples"
    )
    options.add_data_options(parser)
    options.add_force_option(parser)
    options.add_json_option(parser)


def run_check(args: Namespace) -> int:
    from darknet_py.commands.check import check

    models: list[str | None] = [target for target in args.targets if is_model_name(target)]
    data_sources = [target for target in args.targets if target not in models]
    if args.out and len(data_sources) != 1:
        raise DarknetError(
            "--out",
            f"expected 1 data set to draw samples from, got {len(data_sources)}",
            "pass exactly one",
        )
    check_options = {
        "weights": args.weights,
        "names": args.names,
        "size": args.size,
        "out": args.out,
        "force": args.force,
        **options.get_data_options(args),
    }
    pairs = list(product(models or [None], data_sources or [None]))
    results = [check(model, data, **check_options) for model, data in pairs]
    problems = group_problems(problem for result in results for problem in result.problems)
    error_count = sum(problem.fatal for problem in problems)
    if args.json:
        split_statistics = {
            f"{data}: {name}" if len(data_sources) > 1 else name: statistics
            for (_, data), result in zip(pairs, results, strict=True)
            for name, statistics in result.parts.items()
        }
        formats = ", ".join(dict.fromkeys(result.format for result in results if result.format))
        serialized_problems = [_serialize_problem(problem) for problem in problems]
        options.print_json(
            {
                "ok": not error_count,
                "problems": serialized_problems,
                "format": formats or None,
                "parts": split_statistics,
            }
        )
    else:
        for problem in problems:
            print("error:" if problem.fatal else "warning:", problem)
        summary = [line for result in results for line in result.summary]
        print(*summary, f"errors: {error_count}, warnings: {len(problems) - error_count}", sep="\n")
    return 1 if error_count else 0


def _serialize_problem(problem: Problem) -> dict[str, object]:
    fields = ("where", "message", "hint", "fatal", "count", "repeats")
    return {name: getattr(problem, name) for name in fields}


def add_eval_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA", help=options.DATA_HELP)
    parser.add_argument("--split", metavar="NAME", help="default: valid, or else all images")
    options.add_threshold_options(parser, EVAL_CONF)
    options.add_classes_option(parser)
    for metric in ("recall", "precision"):
        target_help = f"choose a threshold for each class that reaches this {metric}, in 0..1"
        parser.add_argument(
            f"--target-{metric}", type=float, metavar=metric[0].upper(), help=target_help
        )
    parser.add_argument("--baseline", metavar="MODEL", help="compare with this model")
    parser.add_argument(
        "--out", metavar="DIR", help="directory for a report of the detection errors"
    )
    options.add_data_options(parser)
    options.add_force_option(parser)
    options.add_json_option(parser)
    options.add_engine_options(parser, precision="fp32")


def run_eval(args: Namespace) -> None:
    from darknet_py.evaluation.evaluator import evaluate

    result = evaluate(
        options.open_model_from_args(args),
        args.data,
        split=args.split,
        conf=args.conf,
        iou=args.iou,
        tile=args.tile,
        tile_overlap=args.tile_overlap,
        target_recall=args.target_recall,
        target_precision=args.target_precision,
        baseline=args.baseline,
        classes=args.classes or None,
        **options.get_data_options(args),
        **options.get_engine_options(args),
    )
    if args.json:
        options.print_json(result.figures)
    else:
        print(result)
    if args.out:
        result.save(args.out, force=args.force)


def add_anchors_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=options.DATA_HELP)
    model_help = "compare with this model's anchors, and use its anchor count, size and resize mode"
    parser.add_argument("--model", metavar="MODEL", help=model_help)
    parser.add_argument("--count", type=parse_positive_integer, help="number of anchors (9)")
    parser.add_argument("--size", metavar="WxH", help="network input size (416)")
    parser.add_argument("--letter-box", action="store_true", help="for a cfg with letter_box=1")
    parser.add_argument("--split", metavar="NAME", help="default: train, or else all images")
    parser.add_argument("--seed", type=parse_nonnegative_integer, default=0)
    out_help = "a .png or a directory, for a plot; or a .cfg, for the model with the new anchors"
    parser.add_argument("--out", metavar="PATH", type=Path, help=out_help)
    options.add_data_options(parser)
    options.add_force_option(parser)
    options.add_json_option(parser)


def run_anchors(args: Namespace) -> None:
    from darknet_py.datasets.anchors import fit_anchors, plot_anchors, refit_anchors
    from darknet_py.datasets.factory import open_dataset

    is_cfg_output = args.out and args.out.suffix.lower() == ".cfg"
    if is_cfg_output and not args.model:
        raise DarknetError(args.out, "a .cfg output requires a model", "add --model MODEL")
    if args.out and args.out.suffix.lower() in (".txt", ".json"):
        raise DarknetError(args.out, "--out must be a plot or a .cfg", "save the text with > FILE")
    if args.model and (args.count or args.letter_box):
        raise DarknetError(
            "--model", "the model determines --count and --letter-box", "remove those options"
        )
    dataset = open_dataset(args.data, **options.get_data_options(args))
    old_fit, fit_options = None, {"split": args.split, "seed": args.seed}
    if args.model:
        model = open_model(args.model, size=args.size)
        old_fit, new_fit, config = refit_anchors(model, dataset, **fit_options)
    else:
        anchor_count, size = args.count or 9, args.size or 416
        new_fit = fit_anchors(
            dataset, anchor_count, size, letter_box=args.letter_box, **fit_options
        )
    anchors = [
        [int(side) if side.is_integer() else side for side in anchor]
        for anchor in new_fit.anchors.tolist()
    ]
    if args.json:
        model_metrics = {"model_mean_iou": old_fit.mean_iou} if old_fit else {}
        options.print_json({"anchors": anchors, "mean_iou": new_fit.mean_iou, **model_metrics})
    else:
        comparison = f"; the model's anchors reach {old_fit.mean_iou:.4f}" if old_fit else ""
        print(f"anchors={format_anchors(anchors)}")
        print(f"# mean IoU {new_fit.mean_iou:.4f} over {len(new_fit.shapes):,} boxes{comparison}")
    if is_cfg_output:
        save_cfg(build_graph(config), model.names, args.out)
        log.info("wrote %s; the weights must be trained with the new anchors", args.out)
    elif args.out:
        is_file = args.out.suffix.lower() in (".png", ".jpg", ".svg", ".pdf")
        plot_path = args.out if is_file else args.out / "anchors.png"
        OutputDirectory(plot_path.parent, dataset.iterate_image_paths(), args.force).write_files(
            {plot_path.name: partial(plot_anchors, new_fit)}
        )
