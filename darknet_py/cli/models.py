"""The commands on model files: `info`, `cfg`, `convert`, `explain` and `download`."""

from argparse import ArgumentParser, Namespace

from darknet_py.base.terminal import format_table, parse_positive_integer
from darknet_py.cli import options
from darknet_py.commands.cfg import write_cfg
from darknet_py.models.weights_registry import OFFICIAL_WEIGHTS, fetch_official_weights
from darknet_py.network.graph import Node
from darknet_py.network.heads import Head
from darknet_py.network.layers import Conv, MaxPool
from darknet_py.yolo import CONF, IOU


def add_info_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_json_option(parser)


def run_info(args: Namespace) -> None:
    graph = options.open_model_from_args(args).graph
    parameter_count = sum(node.parameter_count for node in graph.nodes)
    box_count = graph.box_count
    if args.json:
        layers = [
            {"type": node.layer.section, "output": node.shape, "parameters": node.parameter_count}
            for node in graph.nodes
        ]
        totals = {"parameters": parameter_count, "bflops": graph.bflops, "boxes": box_count}
        options.print_json(
            {"input": graph.input, "weights_bytes": graph.weights_bytes, **totals, "layers": layers}
        )
        return
    rows = [
        [
            node.index,
            node.layer.section,
            _describe_layer(node),
            str(node.shape),
            *([f"{node.parameter_count:,}", f"{node.bflops:.3f}"] if node.arrays else ["", ""]),
        ]
        for node in graph.nodes
    ]
    print(format_table([["layer", "type", "", "output", "parameters", "BFLOPs"], *rows], 3))
    print(f"\ninput {graph.input}, {'letterboxed' if graph.letter_box else 'stretched'}")
    print(f"{graph.classes:,} classes" + (f", {box_count:,} boxes" if box_count else ""))
    print(f"{parameter_count:,} parameters, {graph.bflops:.3f} BFLOPs")
    print(f"{graph.weights_bytes:,} bytes of weights")


def _describe_layer(node: Node) -> str:
    layer = node.layer
    if isinstance(layer, Head):
        return f"mask {','.join(map(str, layer.mask))}"
    if isinstance(layer, Conv | MaxPool):
        return f"{layer.size}x{layer.size}/{layer.stride[1]} {getattr(layer, 'activation', '')}"
    return "" if node.inputs == (node.index - 1,) else ", ".join(map(str, node.inputs))


def add_cfg_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a bundled name, or any other model")
    class_group = parser.add_mutually_exclusive_group()
    class_group.add_argument("--classes", type=parse_positive_integer, metavar="N")
    class_group.add_argument("--names", metavar="FILE", help="one class name per line")
    class_group.add_argument("--data", metavar="DATA", help="also fit the anchors and the schedule")
    parser.add_argument("--size", metavar="WxH", help="the input size, such as 416 or 608x352")
    options.add_set_option(parser)
    options.add_data_options(parser)
    parser.add_argument("--out", metavar="FILE", required=True, help="the .cfg to write")


def run_cfg(args: Namespace) -> None:
    edits = {name: getattr(args, name) for name in ("classes", "names", "data", "size")}
    write_cfg(
        args.model, args.out, **edits, settings=dict(args.set), **options.get_data_options(args)
    )
    print(args.out)


def add_convert_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "output",
        metavar="OUTPUT",
        help="a .weights, .pt, .onnx, .xml (OpenVINO) or .param (NCNN) file",
    )
    layers_help = "write only the first N layers, as a backbone file"
    parser.add_argument("--layers", type=parse_positive_integer, metavar="N", help=layers_help)
    options.add_force_option(parser)
    eps_help = "batch norm epsilon of a PyTorch file that another port trained"
    parser.add_argument("--batch-norm-eps", type=float, metavar="EPS", help=eps_help)
    export_group = parser.add_argument_group("for ONNX, OpenVINO and NCNN")
    export_group.add_argument("--layout", help="centres (the default), yolov5, hank or raw")
    nms_help = "include NMS: the output is (batch, 300, 6) corners, score and class"
    export_group.add_argument("--nms", action="store_true", help=nms_help)
    export_group.add_argument("--conf", type=float, default=CONF, help="of --nms (%(default)s)")
    export_group.add_argument("--iou", type=float, default=IOU, help="of --nms (%(default)s)")
    dynamic_help = "accept any batch size, height and width"
    export_group.add_argument("--dynamic", action="store_true", help=dynamic_help)
    export_group.add_argument("--precision", default="fp32", help="fp32, fp16 or int8")
    export_group.add_argument("--images", metavar="SOURCE", help="calibration images for int8")


def run_convert(args: Namespace) -> None:
    from darknet_py.conversion.converter import convert

    export_names = ("layout", "nms", "conf", "iou", "dynamic", "precision", "images")
    convert_options = {
        name: getattr(args, name) for name in (*export_names, "layers", "force", "batch_norm_eps")
    }
    print(convert(options.open_model_from_args(args), args.output, **convert_options))


def add_explain_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    data_help = "labelled images; anchors and the target assignment are drawn on the first"
    parser.add_argument("data", metavar="DATA", nargs="?", help=data_help)
    parser.add_argument("--out", metavar="DIR", required=True, help="directory for the figures")
    options.add_data_options(parser)
    options.add_force_option(parser)


def run_explain(args: Namespace) -> None:
    from darknet_py.commands.explain import explain

    print(
        *explain(
            options.open_model_from_args(args),
            args.data,
            out=args.out,
            force=args.force,
            **options.get_data_options(args),
        ),
        sep="\n",
    )


def add_download_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help=", ".join(OFFICIAL_WEIGHTS))


def run_download(args: Namespace) -> None:
    for name in args.names:
        print(fetch_official_weights(name, verify=True))
