"""The CPU engine: OpenVINO, running an ONNX model that is built in memory."""

import os
import platform
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.base.native_threads import FIRST_USE_LOCK, defer_forks, serialize_first_call
from darknet_py.base.parallel import get_core_count
from darknet_py.base.process import release_free_memory
from darknet_py.engines import winograd
from darknet_py.engines.onnx_builder import Builder
from darknet_py.engines.onnx_graph import INPUT_NAME, add_network, get_map_names
from darknet_py.engines.openvino_runtime import compile_for_cpu, core, ops, ov, stream_pool
from darknet_py.models.exported_files import has_recorded_bin
from darknet_py.models.model import Model
from darknet_py.network.file_types import FileType, detect_file_type
from darknet_py.nn.devices import choose_detection_precision

ELEMENT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
# Each compiled model has a packed copy of the weights. A network above this size uses only the
# LATENCY model once that is compiled: its layers are large enough to parallelize well across cores.
MAX_FLOATS_TO_COMPILE_TWICE = 30_000_000

type InferenceFunction = Callable[[np.ndarray], list[np.ndarray]]


class OpenVinoEngine:
    name, batch_size = "openvino", 1  # each core is fastest on an image of its own

    def __init__(self, model: Model, precision: str, has_uint8_input: bool = True) -> None:
        with FIRST_USE_LOCK:
            self._load_network(model, precision)
        self._has_uint8_input = has_uint8_input
        self._is_prepared = False
        # By process id and performance hint. A forked child lacks the threads of its parent's.
        self._inference_functions: dict[int, dict[str, InferenceFunction]] = defaultdict(dict)

    def _load_network(self, model: Model, precision: str) -> None:
        self._capabilities = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self._network = (
            _read_exported_network(model) if model.export_path else _build_network(model)
        )
        is_quantized = any(op.get_type_name() == "FakeQuantize" for op in self._network.get_ops())
        if precision == "int8" and not is_quantized:
            raise DarknetError(
                model.export_path, "the model was not converted with --precision int8"
            )
        # An int8 model has some layers in floating point, which `eval` runs as `detect` does.
        self._float_precision = self._choose_float_precision(
            "auto" if is_quantized else precision, model
        )
        self.precision = "int8" if is_quantized else self._float_precision
        self._is_large = model.graph.float_count > MAX_FLOATS_TO_COMPILE_TWICE

    def __call__(self, batch: np.ndarray, throughput: bool = False) -> list[np.ndarray]:
        return self._get_inference_function(throughput)(batch)

    def _get_inference_function(self, throughput: bool) -> InferenceFunction:
        """Use all cores for one image, or with `throughput` one core for each image."""
        functions = self._inference_functions[os.getpid()]
        hint = "THROUGHPUT" if throughput and stream_pool.claim_threads() else "LATENCY"
        if self._is_large and (hint == "LATENCY" or "LATENCY" in functions):
            functions.pop("THROUGHPUT", None)
            hint = "LATENCY"
        if function := functions.get(hint):
            return function
        with FIRST_USE_LOCK:
            function = functions[hint] = functions.get(hint) or self._compile_network(hint)
            return function

    def _compile_network(self, performance_hint: str) -> InferenceFunction:
        if not self._is_prepared:
            self._prepare_network()
        options = {
            "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[self._float_precision],
            "PERFORMANCE_HINT": performance_hint,
            "INFERENCE_NUM_THREADS": get_core_count(),
            "ENABLE_CPU_PINNING": False,  # the cores are shared with decoding threads
        }
        compiled_model = compile_for_cpu(self._network, options)
        release_free_memory()
        return serialize_first_call(partial(_infer_batch, compiled_model, SimpleQueue()))

    def _choose_float_precision(self, requested_precision: str, model: Model) -> str:
        # WINOGRAD indicates AVX-512. Without AVX-512, BF16 means conversions but no arithmetic.
        native_precisions = ["bf16"] if {"BF16", "WINOGRAD"} <= set(self._capabilities) else []
        precision = choose_detection_precision(requested_precision, native_precisions, model.graph)
        if precision.upper() not in self._capabilities:
            hint = "use --precision auto"
            raise DarknetError("precision", f"this CPU has no {precision} instructions", hint)
        return precision

    def _prepare_network(self) -> None:
        """Rewrite the network at first use, when the weights read from the file have been freed."""
        # Intel's CPUs with FP16 have AMX as well, whose bf16 products cost less than transforms.
        winograd_precisions = ("fp32",) if "FP16" in self._capabilities else ("fp32", "bf16")
        if (
            platform.machine().lower() in ("x86_64", "amd64")
            and self.precision in winograd_precisions
        ):
            winograd.rewrite_convolutions(self._network, self.precision)
        if self._has_uint8_input:
            self._network = _add_uint8_input(self._network)
        release_free_memory()  # the memory of the replaced kernels
        self._is_prepared = True


def _infer_batch(
    compiled_model: Any, idle_requests: SimpleQueue, batch: np.ndarray
) -> list[np.ndarray]:
    with defer_forks():
        try:
            request = idle_requests.get_nowait()
        except Empty:
            request = compiled_model.create_infer_request()
        results = [request.infer(image[None], share_inputs=True).to_tuple() for image in batch]
        idle_requests.put(request)
    if len(results) == 1:
        return list(results[0])
    return [np.concatenate(maps) for maps in zip(*results, strict=True)]


def _build_network(model: Model) -> Any:
    graph, builder = model.graph, Builder()
    add_network(builder, graph, model.read_weights())
    shapes = [[1, *node.shape] for node in graph.outputs]
    outputs: dict = dict(zip(get_map_names(graph), shapes, strict=True))
    proto = builder.build_model(
        {INPUT_NAME: [1, *graph.input]}, outputs, has_embedded_weights=False
    )
    network = core.read_model(proto.SerializeToString())
    # Weights are passed by reference: through protobuf they would be copied three times.
    image, *parameters = network.get_parameters()
    for parameter in parameters:
        array = np.ascontiguousarray(builder.weights[parameter.get_friendly_name()])
        parameter.output(0).replace(ov.op.Constant(array, shared_memory=True).output(0))
    return ov.Model(network.get_results(), [image])


def _read_exported_network(model: Model) -> Any:
    """Read a file that `convert` wrote, truncated at the raw maps, before decoding and NMS."""
    path, shape = model.export_path, [1, *model.graph.input]
    assert path
    if detect_file_type(path) == FileType.OPENVINO:
        bin_path, hint = path.with_suffix(".bin"), f"copy it together with {path.name}"
        if not bin_path.is_file():
            raise DarknetError(bin_path, "the weights file is missing", hint)
        if not has_recorded_bin(path):
            raise DarknetError(bin_path, "the file is corrupt, or belongs to another model", hint)
    try:
        exported = core.read_model(path)
        network = ov.Model(
            exported.add_outputs(get_map_names(model.graph)), exported.get_parameters()
        )
        input_shape = network.input().partial_shape
        if not input_shape.compatible(ov.PartialShape(shape)):
            message = f"the input size is fixed at {input_shape[3]}x{input_shape[2]}"
            raise DarknetError(path, message, "pass --size or --dynamic to `convert` instead")
        network.reshape(shape)
    except RuntimeError as error:
        raise DarknetError(path, "the file is corrupt: OpenVINO cannot read it") from error
    return network


def _add_uint8_input(network: Any) -> Any:
    """Prepend the conversion of (N, H, W, C) uint8 to (N, C, H, W) in 0..1, for speed.

    On a flat array, OpenVINO cannot move the transpose in front of the arithmetic. After it, the
    transpose costs nothing, because the first convolution converts back to channels-last.
    """
    (image,) = network.get_parameters()
    _, c, h, w = image.shape
    divisor = _adjust_input_divisor(image)
    pixels = ops.parameter([1, h, w, c], ov.Type.u8)
    flat = ops.convert(ops.reshape(pixels, [1, -1], False), ov.Type.f32)
    normalized = ops.reshape(ops.divide(flat, np.float32(divisor)), [1, h, w, c], False)
    image.output(0).replace(ops.transpose(normalized, [0, 3, 1, 2]).output(0))
    return ov.Model(network.get_results(), [pixels])


def _adjust_input_divisor(image: Any) -> int:
    """Return the divisor that normalizes the pixels of `image`: 256 if possible, otherwise 255.

    If only convolutions read `image`, their kernels are scaled by 256/255 to compensate. bf16
    represents each uint8 / 256 exactly. Rounded pixels would increase the error of the scores.
    """
    consumers = [port.get_node() for port in image.output(0).get_target_inputs()]
    if any(node.get_type_name() != "Convolution" for node in consumers):
        return 255
    for node in consumers:
        kernel = ops.multiply(node.input_value(1), np.float32(256 / 255))
        node.input(1).replace_source_output(kernel.output(0))
    return 256
