"""Export of a model to another runtime, after verifying that its outputs match the source's."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import onnx

from darknet_py.base.atomic_write import write_files
from darknet_py.base.dependency_errors import require_modules
from darknet_py.base.errors import DarknetError, enforce_limit, log, suppress_logging
from darknet_py.base.files import translate_os_errors
from darknet_py.base.overwrite_policy import check_replaceable
from darknet_py.conversion.layouts import LAYOUTS
from darknet_py.conversion.onnx_model import ExportOptions, build_onnx, enlarge_input
from darknet_py.conversion.runtimes import RUNTIMES, ExportError, Runtime
from darknet_py.conversion.verification import (
    Errors,
    create_test_batch,
    describe_failure,
    measure_errors,
)
from darknet_py.inference.class_options import check_fraction
from darknet_py.models.exported_files import is_export_of
from darknet_py.models.model import Model
from darknet_py.network.graph import Graph
from darknet_py.network.layers import Cost
from darknet_py.network.weights import Weights

MAX_FLOAT_COUNT = 500_000_000  # a protobuf message is limited to 2 GB


def export_model(
    model: Model, output_path: Path, options: ExportOptions, force: bool
) -> tuple[list[Path], float, str]:
    """Export `model`. Return the paths, the maximum difference from it, and what was compared."""
    runtime = RUNTIMES[output_path.suffix.lower()]
    _check_options(options, model.graph, runtime)
    require_modules(output_path, f"exporting for {runtime.name}", *runtime.modules)
    enforce_limit(output_path, "parameters", model.graph.float_count, MAX_FLOAT_COUNT)
    paths = [output_path, *map(output_path.with_suffix, runtime.other_suffixes)]
    input_paths, model = model.files, model.load_into_memory()
    for path in paths:
        check_replaceable(path, lambda _: is_export_of(output_path, model), input_paths, force)
    if options.has_dynamic_batch:
        options = replace(options, has_dynamic_size=_is_resizable(model.graph))
    with translate_os_errors(output_path), TemporaryDirectory() as temporary_directory:
        exported_path = Path(temporary_directory, f"model{output_path.suffix.lower()}")
        try:
            errors = _write_verified_export(model, options, runtime, exported_path)
        except ExportError as error:
            location = _locate_failure(model, options, runtime, exported_path)
            hint = "export to .onnx in fp32" if options.precision != "fp32" else ""
            raise DarknetError(location, f"{output_path} is not written: {error}", hint) from error
        if options.precision == "int8" and exported_path.suffix == ".onnx":
            _warn_if_opencv_fails(exported_path, model.graph)
        write_files(
            {path: exported_path.with_suffix(path.suffix.lower()).copy for path in reversed(paths)}
        )
    name = max(errors.keys() - {"relative scores"}, key=errors.__getitem__)
    return paths, errors[name], name


def _warn_if_opencv_fails(path: Path, graph: Graph) -> None:
    """Run the int8 ONNX file in OpenCV, whose int8 layers support only some combinations."""
    try:
        network = cv2.dnn.readNetFromONNX(np.fromfile(path, np.uint8))
        network.setInput(np.zeros((1, *graph.input), np.float32))
        network.forward()
    except cv2.error:
        log.warning("OpenCV %s cannot run this file; use ONNX Runtime or OpenVINO", cv2.__version__)


def _check_options(options: ExportOptions, graph: Graph, runtime: Runtime) -> None:
    check_fraction("conf", options.conf)
    check_fraction("iou", options.iou)
    supported_layouts = LAYOUTS if graph.heads else ("raw",)
    if options.layout == "nms" and not graph.heads:
        raise DarknetError("--nms", "the network has no detection head", "omit this option")
    if options.layout not in (*supported_layouts, "nms"):
        message = f"expected one of {', '.join(supported_layouts)}, got {options.layout!r}"
        raise DarknetError("layout", message)
    if options.precision not in runtime.precisions:
        message = f"expected {' or '.join(runtime.precisions)} for {runtime.name}"
        hint = "export in fp32, and select the precision at inference time"
        raise DarknetError("precision", f"{message}, got {options.precision}", hint)
    if (options.precision == "int8") != (options.images is not None):
        hint = "pass both --precision int8 and --images DIRECTORY, with at least 100 images"
        raise DarknetError("precision", "int8, and only int8, takes calibration images", hint)
    if options.has_dynamic_batch and not runtime.has_dynamic_shapes:
        message = f"{runtime.name} supports only a batch size of 1"
        raise DarknetError("--dynamic", message, "omit this option")
    if options.layout == "nms" and not runtime.has_dynamic_shapes:
        raise DarknetError("--nms", f"{runtime.name} has no NMS layer", "omit this option")


def _is_resizable(graph: Graph) -> bool:
    try:
        enlarge_input(graph)
    except DarknetError as error:
        log.warning("only the batch size is dynamic: %s", error)
        return False
    return True


def _write_verified_export(
    model: Model, options: ExportOptions, runtime: Runtime, path: Path
) -> Errors:
    """Write `path` and return its errors. Raise ExportError if one exceeds its tolerance."""
    is_fp16 = options.precision == "fp16"
    proto = build_onnx(model, options, is_fp16 and path.suffix == ".onnx")
    batch = create_test_batch(model.graph.input)
    if options.images is not None:
        from darknet_py.conversion.quantization import load_calibration_inputs, quantize_model

        inputs = load_calibration_inputs(options.images, model.graph)
        proto, batch = quantize_model(proto, model.graph, inputs), inputs[0][None]
    data = proto.SerializeToString()
    del proto
    onnx.checker.check_model(data)
    onnx_path = path.with_name("source.onnx")
    onnx_path.write_bytes(data)
    del data
    runtime.convert_onnx(onnx_path, path, is_fp16)
    test_cases = [(model, batch)]
    if options.has_dynamic_size:
        graph = enlarge_input(model.graph)
        padding = [(0, 0), (0, graph.input.h - batch.shape[1]), (0, graph.input.w - batch.shape[2])]
        test_cases.insert(
            0, (replace(model, graph=graph), np.pad(batch, [*padding, (0, 0)], "edge"))
        )
    for source, batch in test_cases:
        errors = measure_errors(source, options, runtime, path, batch)
        if failure := describe_failure(errors, options.precision):
            raise ExportError(failure)
    return errors


def _locate_failure(model: Model, options: ExportOptions, runtime: Runtime, path: Path) -> str:
    """Return the cfg line of the layer with which an export starts to fail.

    This is a binary search over the networks that consist of the first N layers. If they are all
    correct, the error is in the decoding of a head.
    """
    graph, arrays = model.graph, model.read_weights().layers
    nodes = [
        replace(node, layer=Cost()) if node.index in graph.heads else node for node in graph.nodes
    ]
    options = replace(options, layout="raw", has_dynamic_size=False)

    def fails_at(last_index: int) -> bool:
        weights = Weights({index: arrays[index] for index in arrays if index <= last_index})
        prefix = Model(replace(graph, nodes=tuple(nodes[: last_index + 1])), weights=weights)
        try:
            with suppress_logging():
                _write_verified_export(prefix, options, runtime, path)
        except ExportError:
            return True
        return False

    index = graph.outputs[0].index
    if failed_output := next((node for node in graph.outputs if fails_at(node.index)), None):
        index = bisect_left(range(failed_output.index), True, key=fails_at)
    return graph.get_section_reader(index).format_location("")
