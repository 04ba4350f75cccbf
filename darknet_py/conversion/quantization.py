"""int8 quantization with NNCF, calibrated on the user's images."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from darknet_py.base.dependency_errors import require_modules
from darknet_py.base.errors import DarknetError, handle_errors, log, log_as_warning
from darknet_py.base.files import PathLike
from darknet_py.base.process import disable_telemetry
from darknet_py.engines.onnx_graph import convert_to_input, get_map_names
from darknet_py.media.images import read_image
from darknet_py.media.resizing import prepare_network_input
from darknet_py.media.sources import expand_sources
from darknet_py.network.graph import Graph

MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 20, 200
FLOAT_LAYER_COUNT = 3


def load_calibration_inputs(images: PathLike, graph: Graph) -> list[np.ndarray]:
    require_modules("precision", "int8 quantization", "nncf", "onnxruntime")
    paths = [
        source for source in expand_sources(images, log_as_warning) if isinstance(source, Path)
    ]
    inputs = []
    for index in np.random.default_rng(0).permutation(len(paths))[:MAX_IMAGE_COUNT]:
        with handle_errors(log_as_warning):
            inputs.append(prepare_network_input(read_image(paths[index], graph.input.c), graph)[0])
    if not inputs:
        raise DarknetError(images, "no calibration images found")
    if len(inputs) < MIN_IMAGE_COUNT:
        log.warning(
            "%s: expected at least %d images for accurate calibration, got %d",
            images,
            MIN_IMAGE_COUNT,
            len(inputs),
        )
    return inputs


def quantize_model(proto: ModelProto, graph: Graph, inputs: list[np.ndarray]) -> ModelProto:
    disable_telemetry()
    import nncf

    logging.getLogger("nncf").setLevel(logging.ERROR)
    input_name = proto.graph.input[0].name
    dataset = nncf.Dataset(inputs, lambda image: {input_name: convert_to_input(image[None])})
    node_names = [node.name for node in proto.graph.node]
    decoding_names = node_names[node_names.index(get_map_names(graph)[0]) :]
    # The first maps have the widest range of values and the fewest channels to distribute it over.
    first_conv_names = [node.name for node in proto.graph.node if node.op_type == "Conv"][
        :FLOAT_LAYER_COUNT
    ]
    # NNCF would give a depthwise convolution's input a scale for each channel, on which ONNX
    # Runtime fails. One scale for all channels is too coarse.
    depthwise_names = [
        node.name
        for node in proto.graph.node
        if any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    ]
    # OpenVINO fuses mish into its convolution only if none of its nodes is quantized.
    mish_names = [node.name for node in proto.graph.node if node.op_type == "Softplus"]
    for _ in ("Tanh", "Mul"):  # a node's output has the node's name
        mish_names += [node.name for node in proto.graph.node if {*node.input} & {*mish_names}]
    advanced_parameters = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.DISABLE,  # the first layers stay in floating point
        disable_bias_correction=True,  # it increases the error of yolov3-tiny's maps
    )
    with redirect_stdout(sys.stderr):  # NNCF prints progress bars
        quantized_proto = nncf.quantize(
            proto,
            dataset,
            subset_size=len(inputs),
            preset=nncf.QuantizationPreset.MIXED,  # leaky activations are far from symmetric
            ignored_scope=nncf.Scope(
                names=first_conv_names + depthwise_names + mish_names + decoding_names,
                validate=False,
            ),
            advanced_parameters=advanced_parameters,
        )
    _make_activations_unsigned(quantized_proto)
    _quantize_pool_outputs(quantized_proto)
    return quantized_proto


def _make_activations_unsigned(proto: ModelProto) -> None:
    """Shift int8 activations to the equivalent uint8 activations.

    OpenVINO's CPU kernels give incorrect results for signed activations with a zero point:
    yolov3-tiny loses a third of its AP50 there, and none in ONNX Runtime.
    """
    nodes = [node for node in proto.graph.node if node.op_type == "QuantizeLinear"]
    zero_points = {node.input[2] for node in nodes}
    for tensor in proto.graph.initializer:
        if tensor.name in zero_points and tensor.data_type == TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype(np.int16) + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))


def _quantize_pool_outputs(proto: ModelProto) -> None:
    """Quantize the output of each max pool that has a quantized input, which changes no value.

    OpenCV 5.1 runs such a pool in int8, and fails unless the output is quantized too.
    """
    nodes, parameters = [], {}  # the scale and zero point of each dequantized tensor
    for node in proto.graph.node:
        nodes.append(node)
        output = node.output[0]
        if node.op_type == "DequantizeLinear":
            parameters[output] = node.input[1:]
        elif node.op_type == "MaxPool" and node.input[0] in parameters:
            parameters[output] = parameters[node.input[0]]
            pooled, quantized = f"{output}_pooled", f"{output}_quantized"
            node.output[0] = pooled
            nodes += [
                helper.make_node("QuantizeLinear", [pooled, *parameters[output]], [quantized]),
                helper.make_node("DequantizeLinear", [quantized, *parameters[output]], [output]),
            ]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
